import datetime
import math
import os
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from op_checks import BF16, assert_accurate, assert_rounds_to, case

import megatron_kernels as mk
from megatron_kernels.ops import launch_counts

cross_entropy = mk.vocab_parallel_cross_entropy


def test_a_real_vocabulary(device):
    assert_accurate(case("cross_entropy", (1, 2, 3, 50304), BF16), device)


def test_only_the_logits_and_row_statistics_are_saved(device):
    logits = torch.randn(4, 2048, device=device, dtype=BF16, requires_grad=True)
    loss = cross_entropy(logits, torch.arange(4, device=device))
    assert loss.dtype == torch.float32
    assert sum(t.numel() for t in loss.grad_fn.saved_tensors if t is not logits) == 4 * (3 + 1)


def test_targets_outside_the_vocabulary(device):
    logits = torch.zeros(4, 37, device=device, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([-100, 36, 37, 2**40], device=device), 0.1)
    loss.backward(torch.ones_like(loss))
    assert_rounds_to(loss[:2], [0, math.log(37)])
    assert not logits.grad[0].any()
    assert loss[2:].isnan().all()
    assert logits.grad[2:].isnan().all()


def test_extreme_logits(device):
    logits = torch.full((3, 37), -math.inf, device=device)
    logits[:, 3], logits[:, 30] = 1e4, 1e4
    logits[1, 9], logits[2, 9] = math.inf, math.nan
    loss = cross_entropy(logits, torch.full((3,), 3, dtype=torch.int32, device=device))
    assert_rounds_to(loss[:1], math.log(2))
    assert not loss[1:].isfinite().any()


def run_shard(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    logits, dloss = (3 * torch.randn(6, 4096)).to(BF16), torch.randn(6)
    target = torch.tensor([0, 2047, 2048, 4095, -100, 7])
    for backend in ("torch", "cuda-emulated"):
        for smoothing in (0.1, 0.0):
            given = logits.clone()
            if not smoothing:
                given[5, 2048:] = -math.inf  # a shard that is all padding
            whole = given.double().requires_grad_()
            exact = F.cross_entropy(whole, target, reduction="none", label_smoothing=smoothing)
            exact.backward(dloss.double())
            shard = given.chunk(2, -1)[rank].requires_grad_()
            with mk.use_backend(backend):
                loss = cross_entropy(shard, target, smoothing, group=dist.group.WORLD)
                loss.backward(dloss)
            assert_rounds_to(loss, exact.detach())
            assert_rounds_to(shard.grad, whole.grad.chunk(2, -1)[rank])
    assert launch_counts["cuda-emulated", "cross_entropy_backward"] == 2
    dist.destroy_process_group()


def test_two_shards_equal_the_whole(tmp_path):
    script = (
        "import runpy, sys; runpy.run_path(sys.argv[1])['run_shard'](int(sys.argv[2]), sys.argv[3])"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, __file__, str(rank), tmp_path], env=env)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
