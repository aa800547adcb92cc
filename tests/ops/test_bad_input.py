"""Every call gives the right answer or a clear error, before anything is launched."""

import math

import pytest
import torch
from op_checks import BF16, DISTINCT, FP32, case

import megatron_kernels as mk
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


def free(tensor):
    tensor.untyped_storage().resize_(0)


def in_a_flat_buffer(tensor):
    """As FSDP keeps parameters: once it is freed, the address is the offset and not null."""
    flat = tensor.new_empty(64 + tensor.numel())
    return flat[64:].view(tensor.shape).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_freed_argument_raises_in_a_new_call_and_in_a_repeated_one(device, name, fresh_instances):
    drawn = case(name, (2, 3, 5, 37), FP32)
    inputs = drawn.workload.inputs(drawn.maker(device))
    for _ in range(2):
        for key, tensor in inputs.items():
            for freed in (tensor.detach().clone(), in_a_flat_buffer(tensor)):
                free(freed)
                with pytest.raises(ValueError, match="storage has been freed"):
                    drawn.forward({**inputs, key: freed})
        drawn.forward(inputs)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_tensor_freed_before_backward_raises(device, name):
    drawn = case(name, (2, 3, 5, 37), FP32)

    def backward(freeing):
        """Frees one of the tensors that backward reads, and returns how many there are."""
        outputs = drawn.forward(drawn.workload.inputs(drawn.maker(device)))
        grads = [torch.ones_like(y) for y in outputs]
        ours = [g for g, y in zip(grads, outputs, strict=True) if y.grad_fn is outputs[0].grad_fn]
        read = [*ours, *(t for t in outputs[0].grad_fn.saved_tensors if t is not None)]
        read = [t for t in read if t.numel()]
        if freeing is not None:
            free(read[freeing])
        torch.autograd.backward(outputs, grads)
        return len(read)

    for index in range(backward(None)):
        with pytest.raises(ValueError, match="storage has been freed"):
            backward(index)


@pytest.mark.parametrize(
    ("name", "like", "call"),
    [
        ("weight", ROW.to(BF16), lambda freed: LAYER_NORM(X, 8, freed, ROW)),
        ("residual", X.to(BF16), lambda freed: mk.bias_dropout_add(X, None, freed)),
        ("target", WORDS.int(), lambda freed: CROSS_ENTROPY(X, freed)),
        ("scale", ROW[0].to(BF16), lambda freed: SOFTMAX(X, None, freed)),
    ],
)
def test_a_freed_argument_raises_before_it_is_converted(name, like, call):
    freed = like.clone()
    free(freed)
    with pytest.raises(ValueError, match=f"{name} has .* storage has been freed"):
        call(freed)
