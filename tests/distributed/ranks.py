"""What each rank of a test's job does. The first argument picks the function."""

import os
import signal
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

import megatron_kernels as mk
from megatron_kernels import ops
from megatron_kernels.cli.preflight import run_preflight
from megatron_kernels.distributed import devices


def collectives():
    assert not [name for name in os.environ if name.startswith("CCL_")]
    assert mk.distributed.init("gloo", timeout=120) == mk.distributed.init() == torch.device("cpu")
    rank = dist.get_rank()
    assert (rank, dist.get_world_size()) == (int(os.environ["PMI_RANK"]), 2)

    def check_reduce(strided):
        own = torch.arange(4096.0).view(64, 64) + rank
        tensor = own.t().contiguous().t() if strided else own.clone()
        mk.distributed.reduce(tensor, 1)
        assert torch.equal(tensor, 2 * own - 1 if rank == 1 else own)

    for strided in (False, True):
        check_reduce(strided)
        for error in (NotImplementedError(), RuntimeError("Backend ccl does not support reduce")):
            with mock.patch.object(dist, "reduce", side_effect=error):
                check_reduce(strided)
    largest = torch.tensor([float(rank)])
    mk.distributed.reduce(largest, 0, dist.ReduceOp.MAX)
    mk.distributed.reduce(largest, 0, group=dist.new_group([0]))
    assert largest.item() == 1
    print(f"rank {rank} agrees", flush=True)
    dist.destroy_process_group()


def deepspeed_training(local_rank=None):
    import deepspeed

    # It would spend a minute compiling an all-reduce for CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    mk.distributed.init("gloo", timeout=120)
    rank = deepspeed.comm.get_rank()
    assert local_rank in (None, f"--local_rank={rank}")  # as DeepSpeed's launcher passes it

    def build(norm):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(8, 32), norm(32), torch.nn.Linear(32, 1))

    ours, plain = build(mk.nn.LayerNorm), build(torch.nn.LayerNorm)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    engine, *_ = deepspeed.initialize(
        model=ours,
        optimizer=torch.optim.SGD(ours.parameters(), 0.05),
        config={"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0},
    )
    for batch in torch.randn(3, 2, 4, 8):
        engine.backward(engine(batch[rank]).square().mean())
        engine.step()
        optimizer.zero_grad()
        plain(batch).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert ops.launch_counts["cuda-emulated", "norm_backward"] == 3
    print(f"rank {rank} agrees", flush=True)


def one_gpu():
    """The launcher itself saw one GPU. Then each rank picks its own, as a wrapper would."""
    job = mk.distributed.current_job()
    with mock.patch.object(torch.cuda, "device_count", lambda: 1):
        for visible in ("0", str(4 + job.rank)):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            try:
                outcome = devices.device_for(job, "cuda")
            except mk.SettingError:
                outcome = "none"
            sys.stdout.write(f"{job.rank}:{visible}:{outcome}\n")


def preflight(fault, culprit, timeout):
    def check_device(device):
        if os.environ["RANK"] != culprit:
            return []
        if fault == "dies":
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            time.sleep(600)
        if fault == "raises":
            raise RuntimeError("uncorrectable ECC error")
        if fault == "corrupts":
            broadcast = dist.broadcast
            dist.broadcast = lambda tensor, src: (broadcast(tensor, src), tensor.zero_())
        return ["softmax is off by 3"] if fault == "miscomputes" else []

    with mock.patch("megatron_kernels.cli.preflight._GRACE", 6):
        sys.exit(run_preflight(check_device, timeout=float(timeout), as_json=fault != "none"))


if __name__ == "__main__":
    arguments = sorted(sys.argv[1:], key=lambda word: word.startswith("--local_rank"))
    globals()[arguments[0]](*arguments[1:])
