"""Programs written against these names, arguments and flags must keep working. Only add to them."""

import inspect
import operator

import pytest
import torch

import megatron_kernels as mk
from megatron_kernels.cli.main import COMMANDS, command_parser

NORM_OPTIONS = "zero_centered=False, out_dtype=None"
ADD = "x, bias, residual, p=0.0, training=True"
LOSS_OPTIONS = "group=None, z_loss=0.0, soft_cap=None"
SIGNATURES = {
    "scaled_masked_softmax": "x, mask=None, scale=1.0, *, causal=False, dropout_p=0.0",
    "layer_norm": "x, normalized_shape, weight=None, bias=None, eps=1e-05, *, "
    f"{NORM_OPTIONS}, memory_efficient=False",
    "rms_norm": "x, normalized_shape, weight=None, eps=None, *, "
    f"{NORM_OPTIONS}, memory_efficient=False",
    "bias_gelu": "x, bias=None, *, approximate='tanh'",
    "swiglu": "x, bias=None, *, gate='first'",
    "bias_dropout_add": ADD,
    "bias_dropout_add_layer_norm": f"{ADD}, *, weight=None, norm_bias=None, eps=1e-05, "
    f"{NORM_OPTIONS}, memory_efficient=False",
    "bias_dropout_add_rms_norm": f"{ADD}, *, weight=None, eps=None, {NORM_OPTIONS}",
    "gated_activation": "x, bias=None, *, activation='silu', gate='first'",
    "vocab_parallel_cross_entropy": f"logits, target, label_smoothing=0.0, *, {LOSS_OPTIONS}, "
    "return_logsumexp=False",
    "linear_cross_entropy": "hidden, weight, target, label_smoothing=0.0, *, bias=None, "
    f"{LOSS_OPTIONS}, reduce_hidden_gradient=True, return_logsumexp=False",
    "rotary_embedding_qk": "q, k, cos, sin",
    "backends.default_device": "",
    "distributed.current_job": "",
    "rotary_embedding": "x, cos, sin",
    "backend_for": "tensor_or_device",
    "use_backend": "name",
    "ops.prebuilding": "progress=None",
    "nn.FusedScaleMaskSoftmax": "scale=1.0, *, causal=False, dropout_p=0.0",
    **dict.fromkeys(
        ["nn.LayerNorm", "nn.RMSNorm"],
        f"normalized_shape, *args, {NORM_OPTIONS}, memory_efficient=False, "
        "sequence_parallel=False, **kwargs",
    ),
    "install": "*, disable=(), enable=(), trust=()",
    "distributed.init": "backend=None, *, timeout=600",
    "distributed.reduce": "tensor, dst, op=<RedOpType.SUM: 0>, group=None",
}
ERRORS = {"MegatronKernelsError", "BuildError", "LaunchError", "SettingError"}
FLAGS = {
    "info": "--json",
    "test": "--backend --ops --json --quick --timeout",
    "bench": "--backend --ops --json --dtype --width --peers --mib --plot --tune "
    "--retune --minutes",
    "report": "--backend --ops --json --minutes --out",
    "build": "--backend --ops --json --arch --dtype --width --kernel --run",
    "run": "--attention --workers --disable --enable --trust",
    "verify": "--steps --no-fp32 --json --attention --workers --disable --enable --trust",
    "cache": "--clear --tuning --json",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(mk)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_every_public_name_is_pinned():
    pinned = {name.partition(".")[0] for name in SIGNATURES} - {"ops", "backends"}
    assert set(mk.__all__) == pinned | ERRORS
    assert all(issubclass(getattr(mk, name), mk.MegatronKernelsError) for name in ERRORS)


def test_launches_are_counted_by_backend_and_kernel():
    before = mk.ops.launch_counts.copy()
    with mk.use_backend("cuda-emulated"):
        mk.layer_norm(torch.ones(2, 37), 37)
    assert mk.ops.launch_counts - before == {("cuda-emulated", "norm_forward"): 1}


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    flags = {flag for action in command_parser(command)._actions for flag in action.option_strings}
    assert flags == {"-h", "--help", *FLAGS[command].split()}
