"""Every call gives the right answer or a clear error, before anything is launched."""

import math
import random

import pytest
import torch
from op_checks import BF16, relayout

import megatron_kernels as mk
from megatron_kernels.checks import accuracy
from megatron_kernels.checks.cases import as_tuple
from megatron_kernels.ops import launch_counts, norm, softmax

X, ROW = torch.zeros(2, 3, 8), torch.zeros(8)
WORDS = torch.zeros(2, 3, dtype=torch.int64)
SOFTMAX, LAYER_NORM = mk.scaled_masked_softmax, mk.layer_norm
CROSS_ENTROPY = mk.vocab_parallel_cross_entropy


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SOFTMAX([1.0]), TypeError, "x must be a tensor, not list"),
        (lambda: SOFTMAX(X.long()), TypeError, "x is torch.int64, but must be bfloat16"),
        (lambda: SOFTMAX(X.to_sparse()), TypeError, "x is torch.sparse_coo"),
        (lambda: SOFTMAX(ROW, causal=True), ValueError, r"x has shape \[8\], but needs 2"),
        (lambda: SOFTMAX(X, X), TypeError, "mask is torch.float32, but must be bool"),
        (lambda: SOFTMAX(X, ROW[:7] > 0), ValueError, r"mask .* broadcast to \[2, 3, 8\]"),
        (lambda: SOFTMAX(X, (X > 0).to("meta")), ValueError, "mask is on meta"),
        (lambda: SOFTMAX(X, None, "1"), TypeError, "scale must be a number, not str"),
        (lambda: SOFTMAX(X, None, math.nan), ValueError, "scale is nan"),
        (lambda: SOFTMAX(X, None, 1e39), ValueError, "scale is 1e.39"),
        (lambda: SOFTMAX(X, None, ROW), ValueError, "scale .* 0-d tensor"),
        (lambda: SOFTMAX(X, None, ROW[0].clone().requires_grad_()), ValueError, "scale requires"),
        (lambda: SOFTMAX(X, causal="no"), TypeError, "causal must be True or False"),
        (
            lambda: SOFTMAX(X, dropout_p=1.5),
            ValueError,
            "dropout_p is 1.5, but must be from 0 to 1",
        ),
        (lambda: LAYER_NORM(X, 7), ValueError, r"normalized_shape is \[7\]"),
        (lambda: LAYER_NORM(X, ()), ValueError, r"normalized_shape is \[\]"),
        (lambda: LAYER_NORM(X, None), TypeError, "normalized_shape must be"),
        (lambda: LAYER_NORM(X, 8, ROW[:7]), ValueError, r"weight has shape \[7\]"),
        (lambda: LAYER_NORM(X, 8, ROW, ROW.int()), TypeError, "bias is torch.int32"),
        (lambda: LAYER_NORM(X, 8, eps=-1), ValueError, "eps is -1"),
        (lambda: LAYER_NORM(X, 8, out_dtype=torch.int8), TypeError, "out_dtype is torch.int8"),
        (
            lambda: mk.bias_gelu(X, X),
            ValueError,
            r"bias has shape \[2, 3, 8\], but must have \[8\]",
        ),
        (lambda: mk.bias_gelu(X, approximate="erf"), ValueError, '"tanh" or "none"'),
        (lambda: mk.swiglu(X[..., :7]), ValueError, "last size must be even"),
        (lambda: mk.bias_dropout_add(X, None, ROW), ValueError, "residual has shape"),
        (lambda: mk.bias_dropout_add_layer_norm(X, None, X, norm_bias=X), ValueError, "norm_bias"),
        (lambda: CROSS_ENTROPY(X, WORDS.float()), TypeError, "target is torch.float32"),
        (lambda: CROSS_ENTROPY(X, WORDS[0]), ValueError, r"target has shape \[3\]"),
        (lambda: CROSS_ENTROPY(X, WORDS, 2), ValueError, "label_smoothing is 2"),
        (lambda: CROSS_ENTROPY(X, WORDS, group=0), TypeError, "group must be a process group"),
        (lambda: CROSS_ENTROPY(X, WORDS, z_loss=-1), ValueError, "z_loss is -1"),
        (lambda: CROSS_ENTROPY(X, WORDS, soft_cap=0), ValueError, "soft_cap is 0"),
        (lambda: mk.linear_cross_entropy(X, X[0].T, WORDS), ValueError, r"weight has shape \[8, 3"),
        (lambda: mk.linear_cross_entropy(X, X[0], WORDS, bias=ROW), ValueError, "bias has shape"),
        (lambda: mk.gated_activation(X, activation="tanh"), ValueError, "one of .*gelu_tanh"),
        (lambda: mk.rotary_embedding_qk(X, X.half(), ROW, ROW), TypeError, "k is torch.float16"),
        (lambda: mk.rotary_embedding_qk(X, X[..., :4], ROW, ROW), ValueError, "features of k"),
        (lambda: mk.rotary_embedding(X, ROW[:3], ROW[:3]), ValueError, "must be even"),
        (lambda: mk.rotary_embedding(X, ROW, ROW[:4]), ValueError, "sin has shape"),
        (lambda: softmax.softmax_backward(ROW, X, 1.0, False), ValueError, "dy has shape"),
        (
            lambda: norm.norm_backward(X, X, ROW, ROW, None, None, 0, False, False, False, X.dtype),
            ValueError,
            "rstd has shape",
        ),
    ],
)
def test_the_error_names_the_argument(call, error, message):
    launch_counts.clear()
    with mk.use_backend("cuda-emulated"), pytest.raises(error, match=message):
        call()
    assert not launch_counts


def valid_call(rng):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 9]) for _ in range(rng.randint(0, 3))]
    cols = rng.choice([8, 16, rng.randint(4, 60)])
    x, p = torch.randn(*shape, cols), rng.choice([0.0, 0.3])

    def row(size=cols):
        return rng.choice([None, torch.rand(size) + 0.5, torch.rand(size) + 0.5])

    def broadcast(last):
        return torch.rand([rng.choice([1, size]) for size in shape] + [last])

    def coin():
        return rng.random() < 0.5

    mask = rng.choice([None, broadcast(rng.choice([1, cols])) < 0.3])
    add = {"bias": row(), "residual": torch.randn_like(x), "p": p, "training": coin()}
    norm = {"weight": row(), "eps": 1e-3, "zero_centered": coin(), "out_dtype": None}
    plain_norm = {**norm, "normalized_shape": cols, "memory_efficient": coin()}
    angles = broadcast(2 * rng.randint(1, cols // 2))
    op, arguments = rng.choice(
        [
            (
                SOFTMAX,
                {"mask": mask, "scale": rng.uniform(-2, 2), "causal": coin(), "dropout_p": p},
            ),
            (LAYER_NORM, {**plain_norm, "bias": row()}),
            (mk.rms_norm, plain_norm),
            (mk.bias_gelu, {"bias": row(), "approximate": rng.choice(["tanh", "none"])}),
            (mk.swiglu, {"bias": row(), "gate": rng.choice(["first", "second"])}),
            (mk.bias_dropout_add, add),
            (mk.bias_dropout_add_layer_norm, {**add, **norm, "norm_bias": row()}),
            (CROSS_ENTROPY, {"target": torch.randint(-1, cols, shape), "label_smoothing": p}),
            (mk.rotary_embedding, {"cos": angles.cos(), "sin": angles.sin()}),
        ]
    )
    return op, {"logits" if op is CROSS_ENTROPY else "x": x, **arguments}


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
        if name not in ("cos", "sin", "scale")
    ]
    torch.manual_seed(0)
    try:
        outputs = as_tuple(op(**arguments))
    except (TypeError, ValueError) as error:
        assert any(name in str(error) for name in arguments), error
        return error
    grads = [torch.randn_like(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)]


@pytest.mark.backends("cuda-emulated", "hip-emulated")
def test_fuzzed_calls_agree_with_the_formula(device, fuzz_seed):
    rng = random.Random(fuzz_seed)
    for number in range(100):
        torch.manual_seed(rng.getrandbits(32))
        op, arguments = valid_call(rng)
        arguments = {k: relayout(v, rng) if torch.is_tensor(v) else v for k, v in arguments.items()}
        spoiled = rng.choice(list(arguments)) if rng.random() < 0.5 else None
        if spoiled:
            arguments[spoiled] = spoil(arguments[spoiled], rng)
        about = f"call {number}, {op.__name__} with {spoiled} spoiled: {arguments}"

        actual = outcome(op, arguments)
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
