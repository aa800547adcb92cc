"""Fused attention against stand-ins for the vendors' kernels, each with a fault of the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from megatron_kernels import torch_private
from megatron_kernels.checks.attention import Problem
from megatron_kernels.megatron.fused import sdpa
from megatron_kernels.megatron.patching import Options, Session

SWITCHES = {  # in the order that torch prefers on an H100
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
}


def formula(q, k, v, rate, scale, bias=0, drop=F.dropout):
    """On [batch, heads, sequence, features]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return drop((q @ k.mT * scale + bias).masked_fill(future, -torch.inf).softmax(-1), rate) @ v


@pytest.fixture
def gpu(monkeypatch):
    """A test replaces entries of `kernels`, and `takes`, which says whether one accepts a call."""
    gpu = SimpleNamespace(kernels=dict.fromkeys(SWITCHES, formula), takes=lambda *_: True, ran=[])

    def choose(q, k, v, mask, dropout_p, **_):
        for name, is_on in SWITCHES.items():
            if is_on() and gpu.takes(name, q, dropout_p):
                return int(getattr(SDPBackend, name))
        raise RuntimeError("No available kernel")

    def attend(q, k, v, mask, dropout_p, scale, **_):
        gpu.ran.append(SDPBackend(choose(q, k, v, mask, dropout_p)).name)
        return gpu.kernels[gpu.ran[-1]](q, k, v, dropout_p, scale)

    monkeypatch.setattr(torch_private, "_attention_choice", choose)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(sdpa, "_allowed_kernels", lambda: list(SWITCHES))
    torch.manual_seed(0)
    return gpu


def projection(length=16):
    """Q, K and V as the model has them: strided views, with a batch."""
    return torch.randn(length, 2, 4, 3, 16, requires_grad=True).unbind(3)


def examine(rate=0.0, length=16, **options):
    return sdpa.examine(Problem.of(*projection(length), rate, **options))


def test_the_kernel_that_training_gets_is_the_one_that_is_checked(gpu):
    gpu.takes = lambda name, q, rate: name != "CUDNN_ATTENTION" or not rate
    assert (examine().kernel, gpu.ran.clear()) == ("CUDNN_ATTENTION", None)
    assert examine(0.1).kernel == "FLASH_ATTENTION"
    assert set(gpu.ran) == {"FLASH_ATTENTION"}  # without dropout too


def with_dropout(drop):
    return lambda *args: formula(*args, drop=drop)


def same_mask_always(x, rate):
    kept = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= rate
    return x * kept / (1 - rate)


def no_mask_in_backward(x, rate):
    return x + (F.dropout(x, rate) - x).detach()


@pytest.mark.parametrize(
    ("kernel", "says"),
    [
        (with_dropout(lambda x, rate: F.dropout(x, round(rate * 16) / 16)), "drops 12."),
        (with_dropout(lambda x, rate: F.dropout(x, rate) * (1 - rate)), "differs"),
        (with_dropout(same_mask_always), "the same scores in every call"),
        (with_dropout(no_mask_in_backward), "differs"),
        (lambda q, *rest: formula(q if q.stride(2) < 50 else q.flip(0), *rest), "differs"),
    ],
    ids=["sixteenths", "scale", "fixed seed", "backward", "strides"],
)
def test_a_kernel_with_a_fault_gives_way_to_the_next(gpu, kernel, says):
    gpu.kernels["CUDNN_ATTENTION"] = kernel
    assert examine(0.1) == sdpa.Verdict(kernel="FLASH_ATTENTION")
    gpu.kernels = dict.fromkeys(SWITCHES, kernel)
    assert says in examine(0.1).obstacle


def test_a_recomputed_layer_drops_the_same_scores(gpu):
    """On sm_86, flash attention takes wide heads only where no gradient is wanted."""
    needs_grad = lambda q: torch.is_grad_enabled() and q.requires_grad  # noqa: E731
    flipped = with_dropout(lambda x, rate: F.dropout(x.flip(0), rate).flip(0))
    gpu.kernels = dict.fromkeys(
        SWITCHES, lambda q, *rest: (formula if needs_grad(q) else flipped)(q, *rest)
    )
    inputs, verdict, results = projection(), examine(0.25), []
    assert verdict.obstacle is None

    def attend(*inputs):
        results.append(sdpa.attend(verdict, *inputs, 0.25, 0.25))
        return results[-1]

    checkpoint(attend, *inputs, use_reentrant=True).sum().backward()
    assert torch.equal(*results)


def test_stored_scores_are_not_taken_for_fused_attention(gpu, monkeypatch):
    assert "stores the scores" in examine(length=64).obstacle
    monkeypatch.setattr(torch_private, "_attention_choice", lambda *_, **__: int(SDPBackend.MATH))
    assert "torch has no fused attention" in examine().obstacle


def test_on_rocm_each_call_gets_random_numbers_of_its_own(gpu, monkeypatch):
    generator = SimpleNamespace(offset=8)
    generator.get_offset = lambda: generator.offset
    generator.set_offset = lambda offset: setattr(generator, "offset", offset)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for rate in (0.0, 0.1):
        sdpa.attend(sdpa.Verdict(), *projection(), 0.25, rate)
    assert generator.offset == 8 + 2 * 4 * 16 * 16


@pytest.mark.parametrize("sign", [-1, 1])
def test_alibi_goes_to_flash_attn_if_that_is_installed_and_right(gpu, monkeypatch, sign):
    def flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, alibi_slopes):
        assert causal and alibi_slopes.dtype == torch.float32 and q.shape[-1] == 16
        keys = torch.arange(k.shape[1])
        bias = sign * alibi_slopes[:, None, None] * (keys[:, None] - keys).abs()
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return formula(*inputs, dropout_p, softmax_scale, bias).transpose(1, 2)

    assert examine(0.1, alibi=True).kernel == "CUDNN_ATTENTION"
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=flash_attn_func))
    assert examine(0.1, alibi=True).kernel == ("flash-attn" if sign < 0 else "CUDNN_ATTENTION")
    assert examine(0.1).kernel == "CUDNN_ATTENTION"


def test_a_kernel_that_takes_no_views_gets_copies(gpu):
    """As XPU's flash attention in torch 2.10."""
    gpu.takes = lambda name, q, rate: q.transpose(1, 2).is_contiguous()
    verdict = examine()
    assert (verdict.obstacle, verdict.needs_copies) == (None, True)
    q, k, v = projection()
    expected = formula(*(x.permute(1, 2, 0, 3) for x in (q, k, v)), 0.0, 0.25).permute(2, 0, 1, 3)
    torch.testing.assert_close(sdpa.attend(verdict, q, k, v, 0.25), expected)


def test_with_a_mask_cudnn_is_tried_last(gpu):
    examine(masked=True)  # which these kernels ignore, so that all are tried
    assert list(dict.fromkeys(gpu.ran)) == [*list(SWITCHES)[1:], "CUDNN_ATTENTION"]


def test_nothing_is_tried_while_a_graph_is_captured(gpu, monkeypatch):
    session, seen = Session(Options()), Problem.of(*projection(), 0.0)
    assert sdpa.verdict(session, seen).obstacle is None
    gpu.ran.clear()
    with monkeypatch.context() as capture:
        capture.setattr(sdpa, "is_capturing", lambda device: True)
        assert sdpa.verdict(session, seen).obstacle is None
        assert "captured" in sdpa.verdict(session, seen._replace(rate=0.1)).obstacle
    assert not gpu.ran
    assert sdpa.verdict(session, seen._replace(rate=0.1)).obstacle is None
