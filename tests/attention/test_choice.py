"""Fused attention against stand-ins for the vendors' kernels, each with a fault of the real one."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from op_checks import swept
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from megatron_kernels import torch_private
from megatron_kernels.attention import alibi, choice, kernels
from megatron_kernels.attention.kernels import CAUSAL, Verdict
from megatron_kernels.attention.masks import Sight
from megatron_kernels.attention.trial import Problem, Trial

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
    monkeypatch.setattr(choice, "_allowed_kernels", lambda: list(SWITCHES))
    torch.manual_seed(0)
    return gpu


def projection(length=16):
    """Q, K and V as the model has them: strided views, with a batch."""
    return torch.randn(length, 2, 4, 3, 16, requires_grad=True).unbind(3)


def examine(rate=0.0, length=16, **options):
    return choice.examine(Problem.of(*projection(length), rate, CAUSAL)._replace(**options))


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
    assert examine(0.1) == Verdict(kernel="FLASH_ATTENTION")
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
        results.append(kernels.attend(verdict, *inputs, 0.25, 0.25))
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
        kernels.attend(Verdict(), *projection(), 0.25, rate)
    assert generator.offset == 8 + 2 * 4 * 16 * 16


@pytest.mark.parametrize("sign", [-1, 1])
def test_alibi_goes_to_flash_attn_if_that_is_installed_and_right(gpu, monkeypatch, sign):
    def flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, alibi_slopes, **_):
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
    torch.testing.assert_close(kernels.attend(verdict, q, k, v, 0.25), expected)


def test_with_a_mask_cudnn_is_tried_last(gpu):
    examine(masked=True)  # which these kernels ignore, so that all are tried
    assert list(dict.fromkeys(gpu.ran)) == [*list(SWITCHES)[1:], "CUDNN_ATTENTION"]


def test_nothing_is_tried_while_a_graph_is_captured(gpu, monkeypatch):
    known, seen = {}, Problem.of(*projection(), 0.0, CAUSAL)
    assert choice.verdict(known, seen).obstacle is None
    gpu.ran.clear()
    with monkeypatch.context() as capture:
        capture.setattr(choice, "is_capturing", lambda device: True)
        assert choice.verdict(known, seen).obstacle is None
        assert "captured" in choice.verdict(known, seen._replace(rate=0.1)).obstacle
    assert not gpu.ran
    assert choice.verdict(known, seen._replace(rate=0.1)).obstacle is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exact_alibi_tells_the_last_keys_of_2048_apart(dtype):
    zeros = torch.zeros(2048, 1, 1, 64, dtype=dtype)
    q, k = alibi.widen(zeros[:1], zeros, (8 * 0.25,), None)
    scores = (q.flatten(1) @ k.flatten(1).T / 8)[None]
    expected = torch.tensor([0.104, 0.134, 0.172, 0.221])
    torch.testing.assert_close(scores.float().softmax(-1)[0, 0, -4:], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, swept(torch.float16)])
def test_fused_attention_has_alibi_right_at_4096_keys(dtype):
    trial = Trial(Problem.of(*torch.empty(3, 4096, 1, 2, 16, dtype=dtype), 0.0, CAUSAL, alibi=True))
    assert (
        trial.error(partial(kernels.attend, choice.examine(trial.problem)))
        < 2 * torch.finfo(dtype).eps
    )


def test_trying_fused_attention_leaves_the_generator_and_the_settings_alone():
    state = torch.get_rng_state()
    problem = Problem.of(
        torch.empty(9, 2, 4, 8), *torch.empty(2, 9, 2, 2, 8), 0.0, Sight(mask=torch.ones(1))
    )
    with torch.inference_mode():
        assert choice.examine(problem)[:2] == (None, torch.__version__ >= "2.5")
    assert "no fused attention" in choice.examine(problem._replace(rate=0.1)).obstacle
    assert torch.equal(state, torch.get_rng_state())
    assert torch.backends.cuda.math_sdp_enabled()


def by_document(q, k, v, bounds, _, longest, __, scale, window_size, rate=0.0, **___):
    """Does what torch and flash-attn document for their kernels of [tokens, heads, features]."""
    assert bounds.dtype == torch.int32 and longest >= bounds.diff().max() and window_size[1] == 0
    parts = []
    for each in zip(*(x.split(bounds.diff().tolist()) for x in (q, k, v)), strict=True):
        far = torch.ones(2 * [len(each[0])]).tril(-window_size[0] - 1) * (window_size[0] >= 0)
        heads_first = (x.transpose(0, 1)[None] for x in each)
        parts.append(formula(*heads_first, rate, scale, -1e9 * far)[0].transpose(0, 1))
    return torch.cat(parts)


def flash_varlen(*args, dropout_p, softmax_scale, window_size, **_):
    return by_document(*args, softmax_scale, window_size, dropout_p)


@pytest.fixture
def varlen(gpu, monkeypatch):
    monkeypatch.setattr("megatron_kernels.attention.trial._DROPPED", 2**14)  # so, few documents
    module = SimpleNamespace(varlen_attn=by_document)
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", module)
    monkeypatch.setitem(
        sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_varlen)
    )
    return module


@pytest.mark.parametrize("windowed", [False, True])
def test_documents_go_to_torchs_varlen_kernel_and_with_dropout_to_flash_attn(varlen, windowed):
    job = {"length": 40, "documents": True, "windowed": windowed}
    assert [examine(rate, **job).kernel for rate in (0, 0.1)] == ["varlen_attn", "flash-attn"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda *args, window_size, **o: by_document(
            *args, window_size=(window_size[0] + 1, 0), **o
        ),
        lambda q, k, v, b, _, n, m, **o: by_document(q, k, v, b[[0, -1]], _, len(q), m, **o),
    ],
    ids=["one key more", "one document"],
)
def test_a_varlen_kernel_that_sees_too_much_gives_way(varlen, fault):
    varlen.varlen_attn = fault
    assert examine(length=40, documents=True, windowed=True).kernel == "flash-attn"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kinds", ["", "masked", "documents", "windowed", "masked windowed"])
def test_torchs_own_kernel_takes_anything_as_a_dense_mask(causal, kinds):
    causal = causal or kinds not in ("", "masked")
    verdict = examine(length=40, causal=causal, **dict.fromkeys(kinds.split(), True))
    assert verdict == Verdict(kernel="FLASH_ATTENTION")


@pytest.mark.skipif(torch.__version__ < "2.12", reason="needs grouped K and V in varlen_attn")
def test_the_real_varlen_attn_takes_our_call():
    """It has no kernel for a CPU, but checks its arguments on tensors without memory."""
    q, k = (torch.empty(9, 2, heads, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    way = Verdict(None, True, kernels.VARLEN)
    assert kernels.attend(way, q, k, k, 0.25, sight=Sight(window=3)).shape == q.shape


def test_in_deterministic_mode_a_kernel_must_repeat_its_gradients(gpu):
    def atomic(q, *rest):
        (q := q.clone()).register_hook(lambda dq: dq * (1 + 1e-6 * torch.randn_like(dq)))
        return formula(q, *rest)

    gpu.kernels["CUDNN_ATTENTION"] = atomic
    found = [examine(deterministic=asked).kernel for asked in (False, True)]
    assert found == ["CUDNN_ATTENTION", "FLASH_ATTENTION"]


def test_similar_lengths_share_a_trial(monkeypatch):
    tried, known = [], {}
    monkeypatch.setattr(
        choice, "examine", lambda it: tried.append(it.layouts[0][0][0]) or Verdict()
    )
    for length in (33, 35, 63, 40, 56, 64, 65):
        choice.verdict(known, Problem.of(*projection(length), 0.0, CAUSAL))
    assert tried == [33, 40, 64, 65]


@pytest.mark.parametrize("shape", [(16, 16), (1, 16, 16), (2, 1, 1, 16), (2, 1, 16, 16)])
def test_a_mask_of_any_shape_and_strides_reaches_the_kernel_dense(shape):
    (q, k, v), hidden = (
        projection(),
        torch.rand(shape[::-1]).permute(*range(len(shape))[::-1]) < 0.3,
    )
    sight = Sight(False, hidden)
    assert kernels.sdpa_call(Verdict(), q, k, v, sight, None)[0][3].is_contiguous()
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k).masked_fill(hidden, -torch.inf) / 4
    expected = torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v)
    torch.testing.assert_close(kernels.attend(Verdict(), q, k, v, 0.25, sight=sight), expected)
