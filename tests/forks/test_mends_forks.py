"""A real fork's model gives the same gradients however it is split, recomputed or masked."""

import pytest
import torch
from forks.test_deepspeedai import DROPOUT, TP2
from forks.test_life import DEEPSPEEDAI, FLAT, TURKU

pytestmark = pytest.mark.fork

JOB = {"dtype": "fp32", "steps": 3, "backend": "torch"}
PP2 = "--pipeline-model-parallel-size=2"
# Gives each weight values that depend on its name alone, and each rank its part of those.
SAME_WEIGHTS = """
import re, runpy, zlib, torch
from megatron import training
from megatron.core import mpu

def get_model(*args, theirs=training.get_model, **kwargs):
    (model,) = theirs(*args, **kwargs)
    ranks, rank = mpu.get_tensor_model_parallel_world_size(), mpu.get_tensor_model_parallel_rank()
    for path, module in model.named_modules():
        owner = model.get_submodule(re.match(r"(.*layers\\.\\d+|\\d*)", path)[0])
        for name, weight in module.named_parameters(recurse=False):
            kind = path.replace(".local_embeddings", "").rpartition(".")[2].strip("0123456789")
            label = f"{getattr(owner, 'layer_number', '')} {kind} {name}"
            shape, axis = list(weight.shape), max(weight.partition_dim, 0)
            is_split = weight.tensor_model_parallel or "local_embeddings" in path
            shape[axis] *= ranks if is_split else 1
            generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
            whole = 0.05 * torch.randn(shape, generator=generator)
            whole += name == "weight" and len(shape) == 1
            weight.data.copy_(whole.chunk(ranks, axis)[rank] if is_split else whole)
    return [model]

training.get_model = get_model
runpy.run_path("pretrain_gpt.py", run_name="__main__")
"""


def assert_same_training(ours, theirs):
    assert len(ours.losses) == JOB["steps"]
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=2e-5, atol=0)
    torch.testing.assert_close(ours.gradient_norms, theirs.gradient_norms, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("model", "split", "ranks"),
    [("", TP2, 2), (FLAT, TP2, 2), ("", f"{TP2} {PP2}", 4)],
    ids=["pipeline", "flat", "two-stages"],
)
def test_sequence_parallelism_trains_what_one_rank_does(fork, model, split, ranks):
    deepspeedai, job = fork(DEEPSPEEDAI), {**JOB, "script": "same_weights.py"}
    (deepspeedai.workspace.folder / job["script"]).write_text(SAME_WEIGHTS)
    # Grouped K and V are in one order for any number of ranks.
    model += " --num-key-value-heads=2 --make-vocab-size-divisible-by=64"
    ours = deepspeedai.train(f"{model} {split} --sequence-parallel", ranks=ranks, **job)
    assert_same_training(ours, deepspeedai.train(model, **job))


@pytest.mark.parametrize("owner", [DEEPSPEEDAI, TURKU])
def test_a_pipeline_masks_documents_as_the_other_model_does(fork, owner, tmp_path):
    checkout, masked = fork(owner), "--reset-attention-mask"
    job = {**JOB, "zero": 1, "ranks": 2}
    saving = f"{PP2} --checkpoint-activations --save={tmp_path} --save-interval=3"
    trained = checkout.train(f"{masked} {saving}", **job)
    folders = f"--input_folder={tmp_path}/global_step3", f"--output_folder={tmp_path}/one"
    checkout.tool("tools/convert_checkpoint/deepspeed_to_megatron.py", *folders, "--for_release")
    loading = f"--load={tmp_path}/one --no-load-optim --no-load-rng"
    loading += " --eval-only=1" if owner == TURKU else " --skip-train"
    same, mixed = (
        checkout.train(f"{loading} {flag}", deepspeed=False, **JOB).validation_loss
        for flag in (masked, "")
    )
    assert abs(same - trained.validation_loss) < 1e-5 < 1e-4 < abs(mixed - same)


@pytest.mark.parametrize("owner", [DEEPSPEEDAI, TURKU])
def test_a_recomputed_pipeline_has_the_gradients_of_a_stored_one(fork, owner):
    train = fork(owner).train
    assert_same_training(train(f"{DROPOUT} --checkpoint-activations", **JOB), train(DROPOUT, **JOB))
