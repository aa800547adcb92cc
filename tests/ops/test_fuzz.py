"""Random calls, half of them spoiled, give the formula's answer or the same clear error."""

import copy
import math
import random
import sys

import pytest
import torch
from op_checks import BF16, FP32, case, relayout

import megatron_kernels as mk
from megatron_kernels.checks import accuracy
from megatron_kernels.checks.cases import as_tuple
from megatron_kernels.checks.workloads import WORKLOADS

CPU = torch.device("cpu")
PUBLIC_OPS = {
    function.__code__: function
    for function in vars(mk).values()
    if getattr(function, "__module__", "").startswith("megatron_kernels.ops.")
}


def public_call(drawn, inputs):
    """The public function that a workload calls, and all its arguments by name."""
    calls = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code in PUBLIC_OPS:
            calls.append((PUBLIC_OPS[frame.f_code], dict(frame.f_locals)))

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        with mk.use_backend("torch"):
            drawn.forward(inputs)
    finally:
        sys.setprofile(previous)
    return calls[0]


def test_every_public_op_has_a_workload():
    every = [case(name, (1, 1, 1, 8), FP32) for name in WORKLOADS]
    called = {public_call(c, c.workload.inputs(c.maker(CPU)))[0] for c in every}
    assert called == set(PUBLIC_OPS.values())


def valid_call(rng):
    """A workload's call, with up to three leading axes and its options drawn anew."""
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 9]) for _ in range(rng.randint(0, 3))]
    cols, unused = rng.choice([8, 16, rng.randint(4, 60)]), 3 - len(shape)
    name = rng.choice(list(WORKLOADS))
    drawn = case(name, (*[1] * unused, *shape, cols), FP32)
    inputs = drawn.workload.inputs(drawn.maker(CPU, rng.getrandbits(31)))
    op, given = public_call(drawn, inputs)

    def broadcast(last):
        return torch.rand([rng.choice([1, size]) for size in shape] + [last])

    angles = torch.rand(2 * rng.randint(1, cols // 2))
    choices = {
        "mask": [None, broadcast(rng.choice([1, cols])) < 0.3],
        "scale": [rng.uniform(-2, 2)],
        "target": [torch.randint(-1, cols, shape)],
        "token_weights": [None, torch.rand(shape)],
        "approximate": ["tanh", "none"],
        "gate": ["first", "second"],
        "eps": [1e-3],
        "out_dtype": [None],
        "z_loss": [0.0, 0.01],
        "soft_cap": [None, 4.0],
    }
    angles = angles if "k" in given else broadcast(len(angles))
    if "routing_map" in given:
        routing_map = torch.rand(*shape, rng.randint(1, 20)) < rng.random()
        rows = max(0, int(routing_map.sum()) + rng.randint(-2, 2))
        probs = [None, torch.rand(routing_map.shape)]
        choices |= {"routing_map": [routing_map], "rows": [rows], "probs": probs}
    elif "probs" in given and "places" not in given:
        choices["probs"] = [torch.rand(shape)]
    choices |= {"cos": [angles.cos()], "sin": [angles.sin()]}
    choices |= dict.fromkeys(["p", "dropout_p", "label_smoothing"], (0.0, 0.3))

    arguments = {}
    for name, value in given.items():
        if name in choices:
            value = rng.choice(choices[name])
        elif isinstance(value, bool):
            value = rng.random() < 0.5
        elif torch.is_tensor(value) and value.dim() == 4:
            value = value.detach()[(0,) * unused]
        elif torch.is_tensor(value) and value.dim() == 1:  # a parameter, which may be absent
            value = rng.choice([None, value.detach(), value.detach()])
        arguments[name] = value.detach() if torch.is_tensor(value) else value
    return op, arguments


def spoil(value, rng):
    junk = [None, -1, 2, 2**70, 1e39, math.nan, "x", [3], (), 1j, torch.int8, torch.tensor(0.5)]
    if not torch.is_tensor(value) or rng.random() < 0.2:
        return rng.choice([*junk, torch.ones(3), torch.ones(0)])
    return rng.choice(
        [
            lambda: value[None],
            lambda: value.flatten(),
            lambda: value.flatten()[1:],
            lambda: value[..., 1:] if value.dim() else value,
            lambda: value.transpose(0, -1),
            lambda: value.to(rng.choice([torch.int64, torch.bool, torch.complex64, torch.float64])),
            lambda: value.to(BF16),
            lambda: value.to_sparse(),
            lambda: value + 2**40,
        ]
    )()


def outcome(op, arguments):
    """The outputs and gradients, or the error."""
    leaves = [
        value.requires_grad_()
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
        if name not in ("cos", "sin", "scale", "token_weights")
    ]
    torch.manual_seed(0)
    try:
        results = as_tuple(op(**arguments))
    except (TypeError, ValueError) as error:
        assert any(name in str(error) for name in arguments), error
        return error
    outputs = [y for y in results if y is not None and y.is_floating_point()]
    grads = [torch.randn_like(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)]


@pytest.mark.backends("cuda-emulated", "hip-emulated")
def test_fuzzed_calls_agree_with_the_formula(device, fuzz_seed):
    rng = random.Random(fuzz_seed)
    for number in range(100):
        torch.manual_seed(rng.getrandbits(32))
        op, arguments = valid_call(rng)
        arguments = {k: relayout(v, rng) if torch.is_tensor(v) else v for k, v in arguments.items()}
        # Only permute_tokens makes places. test_permute.py has what others may do.
        spoiled = (
            rng.choice([name for name in arguments if name != "places"])
            if rng.random() < 0.5
            else None
        )
        if spoiled:
            arguments[spoiled] = spoil(arguments[spoiled], rng)
        about = f"call {number}, {op.__name__} with {spoiled} spoiled: {arguments}"

        actual = outcome(op, copy.deepcopy(arguments))  # since it may overwrite the logits
        with mk.use_backend("torch"):
            expected = outcome(op, arguments)
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            assert repr(actual) == repr(expected), about
            continue
        tensors = [t for t in arguments.values() if torch.is_tensor(t)]
        if any(
            t.numel() and t.double().abs().max() > 1e6 for t in tensors if t.is_floating_point()
        ):
            continue  # ill-conditioned: it is enough that nothing crashed
        # Both sides round, and a gradient that cancels is judged against its unit-sized terms.
        tolerance = 8 * max(accuracy.rounding_floor(t.dtype) for t in actual)
        for ours, theirs in zip(actual, expected, strict=True):
            scale = max(1, float(theirs.detach().nan_to_num().abs().max())) if theirs.numel() else 1
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True, msg=about
            )
