"""The accumulation patch leaves every bit of DeepSpeed's sums as it is."""

import importlib.util
import json

import pytest
import torch
from distributed import launching
from forks.test_life import BLOOM, DEEPSPEEDAI, TURKU

from megatron_kernels.megatron.legacy import accumulation

# DeepSpeed's own optimizer, on one weight that is tied, one that is used now and then, and biases.
SCRIPT = """
import json, sys, torch, deepspeed, deepspeed.comm.torch
from torch.utils._python_dispatch import TorchDispatchMode
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
torch.manual_seed(0)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tied, self.rare = torch.nn.Linear(400, 400), torch.nn.Linear(400, 400)
    def forward(self, x, detours):
        x = self.tied(self.tied(x).tanh())
        return (self.rare(x) if detours else x).float().square().mean()

class Count(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname in ("_to_copy", "_foreach_zero_", "add_"):
            passes.append(op._opname)
        return op(*args, **kwargs or {})

model, passes, seen = Model(), [], []
groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
config = {
    "train_batch_size": 3, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.01,
    "bf16": {"enabled": True}, "zero_optimization": {"stage": 1},
    "data_types": {"grad_accum_dtype": "fp32"},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
if sys.argv[2:]:
    engine.optimizer._update_hp_grad = lambda *args: None
for batch in range(9):
    loss = engine(torch.randn(2, 400).bfloat16(), batch % 4 != 1)
    with Count():
        engine.backward(loss)
    seen += [flat.clone() for flat in engine.optimizer.fp32_groups_gradients_flat]
    engine.step()
torch.save([*seen, *engine.optimizer.fp32_groups_flat_partition], sys.argv[1])
print(json.dumps(len(passes)))
"""


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_the_sums_have_the_same_bits_in_fewer_passes(tmp_path):
    (tmp_path / "megatron/fused_kernels").mkdir(parents=True)
    (tmp_path / "megatron/__init__.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)

    def train(*options, more=()):
        command = [*launching.launcher(None, 1), "megatron_kernels", "run", *options]
        done = launching.run([*command, tmp_path / "script.py", tmp_path / "sums.pt", *more])
        assert done.returncode == 0, done.stderr
        return torch.load(tmp_path / "sums.pt"), json.loads(done.stdout.splitlines()[-1])

    (ours, few), (theirs, many) = train(), train("--disable=accumulation")
    assert all(a.any() and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
    assert few < many / 2
    assert not train(more=["with a method replaced"])[0][0].any()


@pytest.mark.parametrize("width", [3, 2**17])
@pytest.mark.parametrize("missing", [None, 1])
def test_each_gradient_goes_to_its_own_sum(width, missing):
    flat = torch.ones(6 * width + 2)
    gradients = [None if i == missing else torch.randn(width, 2).bfloat16().T for i in range(3)]
    accumulation._add(flat, list(flat[:-2].view(3, -1)), gradients)
    added = [torch.zeros(2 * width) if g is None else g.flatten().float() for g in gradients]
    assert torch.equal(flat, 1 + torch.cat([*added, torch.zeros(2)]))


FP32_SUMS = {"zero": 1, "config": {"data_types": {"grad_accum_dtype": "fp32"}}}
PP2 = "--pipeline-model-parallel-size=2"


@pytest.mark.fork
@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        (DEEPSPEEDAI, PP2, {**FP32_SUMS, "ranks": 2}),
        (DEEPSPEEDAI, "--no-pipeline-parallel", {**FP32_SUMS, "ranks": 2}),
        (TURKU, f"{BLOOM} {PP2}", {"ranks": 2}),
        (TURKU, BLOOM, FP32_SUMS),
    ],
)
def test_the_real_forks_train_the_same_bits(fork, owner, arguments, job, tmp_path):
    job = {**job, "steps": 3, "config": {**job.get("config", {}), "train_batch_size": 12}}

    def train(name, options):
        saving = f"--global-batch-size=12 --save={tmp_path / name} --save-interval=3"
        result = fork(owner).train(f"{arguments} {saving}", options=options, **job)
        assert ("accumulation" in result.summary("fused")) == (not options)
        shards = sorted((tmp_path / name).rglob("bf16_*optim_states.pt"))
        states = [torch.load(path, weights_only=False)["optimizer_state_dict"] for path in shards]
        moments = [state["base_optimizer_state"]["state"] for state in states]
        return (
            result.losses,
            moments,
            [state["single_partition_of_fp32_groups"] for state in states],
        )

    ours, theirs = train("ours", ""), train("theirs", "--disable=accumulation")
    assert ours[1]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
