"""The mends of gradients, with the real DeepSpeed under a few lines of a fork."""

import importlib.util
import textwrap

import pytest
from distributed import launching

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

START = """
import sys, torch, deepspeed, deepspeed.comm.torch
from deepspeed.accelerator import get_accelerator
from deepspeed.pipe import PipelineModule
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
"""
# The gradient of the weight is the mean of the inputs, so a step of size 1 from 0 gives that.
ONE_STEP = """
def gradient(is_pipeline, inputs, dtype, **config):
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    loss = lambda output, _=None: output.float().sum()
    model = PipelineModule([layer], num_stages=1, loss_fn=loss) if is_pipeline else layer
    config.update(train_batch_size=len(inputs), train_micro_batch_size_per_gpu=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    config["gradient_clipping"] = 0
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    batches = [torch.full((1, 2), x, dtype=dtype) for x in inputs]
    if is_pipeline:
        engine.train_batch(iter(zip(batches, batches)))
    for batch in () if is_pipeline else batches:
        engine.backward(loss(engine(batch)))
        engine.step()
    return -layer.weight[0, 0].item()

for is_pipeline in (False, True):
    scaled = {"enabled": True, "initial_scale_power": 8}
    print("got", gradient(is_pipeline, [1, 3], torch.half, fp16=scaled))
    # In bf16, 256 + 1 is 256.
    inputs = [256, 1, 1, 1, 1, 0, 0, 0]
    print("got", gradient(is_pipeline, inputs, torch.bfloat16, bf16={"enabled": True}))
"""
RECOMPUTED = """
from megatron.mpu.random import _CUDA_RNG_STATE_TRACKER as tracker
tracker.add("model-parallel-rng", 7)
def drop(x):
    with tracker.fork():
        return torch.nn.functional.dropout(x)
x = torch.ones(100, requires_grad=True)
y = deepspeed.checkpointing.checkpoint(drop, x)
y.sum().backward()
print("got", int(torch.equal(x.grad, y)))
"""
TRACKER = """
from deepspeed.runtime.activation_checkpointing.checkpointing import CudaRNGStatesTracker
_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()
"""


def run(folder, script, files, options="", ranks=1):
    files = {"__init__.py": "", "fused_kernels/__init__.py": "", **files}
    for name, text in files.items():
        (folder / "megatron" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "megatron" / name).write_text(textwrap.dedent(text))
    (folder / "script.py").write_text(script)
    command = [*launching.launcher("forked" if ranks > 1 else None, ranks), "megatron_kernels"]
    done = launching.run([*command, "run", *options.split(), folder / "script.py"])
    return [float(line[4:]) for line in done.stdout.splitlines() if line.startswith("got ")]


def test_the_loss_is_scaled_the_sums_are_fp32_and_recomputation_repeats_dropout(tmp_path):
    job = tmp_path, START + ONE_STEP + RECOMPUTED, {"mpu/random.py": TRACKER}
    assert run(*job) == [2, 260 / 8, 2, 260 / 8, 1]
    unmended = run(*job, "--disable=loss-scale,fp32-sums,recomputation")
    assert unmended == [2 / 2**8, 256 / 8, 2 / 2**8, 256 / 8, 0]


STAGES = """
import copy
layers = [torch.nn.Linear(4, 4) for _ in range(2)]
whole, loss, x = torch.nn.Sequential(*copy.deepcopy(layers)), torch.nn.MSELoss(), torch.randn(1, 4)
loss(whole(x), x).backward()
torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
torch.optim.SGD(whole.parameters(), lr=1).step()
model = PipelineModule(layers, num_stages=2, loss_fn=loss)
config = {"train_batch_size": 1, "gradient_clipping": 0.1}
optimizer = torch.optim.SGD(model.parameters(), lr=1)
deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].train_batch(iter([(x, x)]))
rank = torch.distributed.get_rank()
torch.testing.assert_close(layers[rank].weight, whole[rank].weight)
"""
SPLIT = """
import torch.distributed as dist
from megatron import training
x, dy = torch.randn(2, 6, 4)
whole, (part,) = torch.nn.LayerNorm(4), training.get_model(lambda: torch.nn.LayerNorm(4))
whole(x).backward(dy)
part(x.chunk(2)[dist.get_rank()]).backward(dy.chunk(2)[dist.get_rank()])
for ours, theirs in zip(part.parameters(), whole.parameters()):
    torch.testing.assert_close(ours.grad, theirs.grad)
engine = training.setup_model_and_optimizer()[0][0]
assert not engine.is_pipe_partitioned and not engine.is_grad_partitioned
"""
# Each rank has half of the vocabulary, so the input's gradient is the sum of the two ranks'.
VOCABULARY = """
from types import SimpleNamespace as Bag
from megatron_kernels import megatron as ours
from megatron_kernels.megatron.core import head
x, weight = torch.randn(3, 2, 4, requires_grad=True), torch.randn(8, 4)
labels = torch.randint(8, (3, 2))
layer = Bag(sequence_parallel=False, tp_group=dist.group.WORLD, gradient_accumulation_fusion=False)
logits = head._unmade_logits(ours.installed(), layer, x, weight.chunk(2)[dist.get_rank()], None)
whole = torch.nn.functional.cross_entropy((x @ weight.T).mT, labels, reduction="none")
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (logits.loss(labels), whole)))
"""
# Both ranks have the same default generator, as in the fork, and their own in the tracker.
DROPPED = """
from types import SimpleNamespace as Bag
sys.modules["megatron.model.transformer"] = Bag(tensor_parallel=deepspeed.checkpointing)
deepspeed.checkpointing.get_cuda_rng_tracker().add("model-parallel-rng", 7 + dist.get_rank())
torch.manual_seed(0)
from megatron.model.gpt_model import ParallelTransformerLayerPipe
masks = [torch.empty(100), torch.empty(100)]
dist.all_gather(masks, ParallelTransformerLayerPipe()(torch.ones(100)))
assert not torch.equal(*masks), "the ranks drop the same elements of different tokens"
if dist.get_rank() == 0:
    print("got 1")
"""
LAYER = """
import torch
class GPTModel(torch.nn.Module): pass
class ParallelTransformerLayerPipe(torch.nn.Dropout): pass
"""
TRAINING = """
from types import SimpleNamespace as Bag
from . import global_vars
mpu = Bag(get_tensor_model_parallel_group=lambda: None)
def get_model(provider): return [provider()]
def setup_model_and_optimizer(): return [Bag(is_pipe_partitioned=True)], None, None
"""


def test_ranks_that_split_the_layers_or_the_sequence_get_one_ranks_gradients(tmp_path):
    arguments = "import argparse\n"
    arguments += "def get_args(): return argparse.Namespace(sequence_parallel=1, deepspeed=1)"
    files = {"training.py": TRAINING, "global_vars.py": arguments, "model/gpt_model.py": LAYER}
    script = START + STAGES + SPLIT + VOCABULARY + DROPPED
    assert run(tmp_path, script, files, "--disable=startup", ranks=2) == [1]
