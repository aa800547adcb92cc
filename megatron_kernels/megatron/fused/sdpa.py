"""Causal attention in a fused kernel, chosen for each kind of call by trying it on the device."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_kernels import torch_private
from megatron_kernels.checks.attention import Problem, Trial
from megatron_kernels.checks.calls import apart_from_training, is_capturing
from megatron_kernels.megatron.fused import alibi
from megatron_kernels.megatron.fused.alibi import Slopes
from megatron_kernels.megatron.patching import Session, importing

_FLASH_ATTN = "flash-attn"  # the package; the other kernels are torch's, by their SDPBackend name


class Verdict(NamedTuple):
    obstacle: str | None = None
    takes_groups: bool = False
    kernel: str = "FLASH_ATTENTION"
    needs_copies: bool = False  # XPU's flash kernel takes no strided views


def attend(
    verdict: Verdict,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    rate: float = 0.0,
    mask: Tensor | None = None,
    slopes: Slopes | None = None,
) -> Tensor:
    """Returns a view of the result of the verdict's kernel. `mask` replaces the causal rule."""
    if rate and not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        # A recomputed layer must drop the same scores twice, and torch's choice depends on this.
        with torch.enable_grad():
            q = q.detach().requires_grad_()
            return attend(verdict, q, k, v, scale, rate, mask, slopes).detach()
    if verdict.kernel == _FLASH_ATTN:
        from flash_attn import flash_attn_func

        inputs, rates = (x.transpose(0, 1) for x in (q, k, v)), _rates(slopes, scale, q.device)
        context = flash_attn_func(*inputs, rate, scale, True, alibi_slopes=rates).transpose(0, 1)
    else:
        with sdpa_kernel(getattr(SDPBackend, verdict.kernel)):
            arguments, options = _torch_call(verdict, q, k, v, mask, slopes)
            options.update(dropout_p=rate, scale=scale)
            context = F.scaled_dot_product_attention(*arguments, **options)
        context = context.permute(2, 0, 1, 3)
    if rate and torch.version.hip:
        _skip_used_numbers(q)
    return context[..., : v.shape[-1]] if context.shape[-1] != v.shape[-1] else context


def _torch_call(
    way: Verdict, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, slopes: Slopes | None
) -> tuple[list[Any], dict[str, Any]]:
    """Returns the positional arguments of torch's sdpa up to the mask, and its keyword options."""
    if slopes:
        extras = alibi.causal_features(slopes, len(q), len(k), q.dtype, q.device)
        q, k, v = map(alibi.append, (q, k, v), extras)
    if not way.takes_groups:
        k, v = _repeated(k, q.shape[2]), _repeated(v, q.shape[2])
    if way.needs_copies:
        q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v))
    visible = None if mask is None else mask.logical_not()
    options = {"is_causal": mask is None, **({"enable_gqa": True} if way.takes_groups else {})}
    return [*(x.permute(1, 2, 0, 3) for x in (q, k, v)), visible], options


@functools.lru_cache(maxsize=256)
def _rates(slopes: Any, scale: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([slope * scale for slope in slopes], dtype=torch.float32, device=device)


def _skip_used_numbers(q: Tensor) -> None:
    """Advances the GPU's generator past all the numbers that ROCm's attention may have used.

    torch advances it by 32 a head, and its kernel uses up to one a score. The next call's mask
    would be a shifted copy of this one's.
    """
    if not torch.cuda.is_current_stream_capturing():  # a graph has no offset to set
        generator, (length, batch, heads, _) = (
            torch.cuda.default_generators[q.get_device()],
            q.shape,
        )
        generator.set_offset(generator.get_offset() + 4 * math.ceil(batch * heads * length**2 / 4))


def for_stored_scores(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Returns Q, K and V with K and V repeated for each head, and batch and heads mergeable."""
    heads = q.shape[2]
    return tuple(_repeated(x, heads).flatten(1, 2).unflatten(1, (-1, heads)) for x in (q, k, v))


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[2] == heads:
        return x
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def verdict(session: Session, problem: Problem) -> Verdict:
    """Returns how to attend in such a call. Each kind of call is examined once."""
    if problem not in session.verdicts:
        if is_capturing(problem.device):
            return Verdict(f"no kernel can be tried for {problem} while a graph is captured")
        session.verdicts[problem] = examine(problem)
    return session.verdicts[problem]


def examine(problem: Problem) -> Verdict:
    """Returns the first way to attend that passes its trial, or why there is none."""
    obstacle = f"torch has no fused attention for {problem}"
    with apart_from_training(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says why not for each of its kernels
        trial = Trial(problem)
        for way in _ways(trial):
            try:
                fault = trial.fault(functools.partial(attend, way))
            except torch.cuda.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ImportError, AssertionError):  # it refuses this case
                continue
            if fault is None:
                return way
            obstacle = f"the kernel {way.kernel.lower()} {fault} for {problem}"
    return Verdict(obstacle)


def _ways(trial: Trial) -> Iterator[Verdict]:
    """Yields the kernels that would take the call of training, in torch's order of preference."""
    problem, (q, k, v) = trial.problem, trial.inputs
    if problem.alibi and not problem.masked and importing.exists("flash_attn"):
        yield Verdict(None, True, _FLASH_ATTN)  # which needs no extra features
    groupings = [False] if q.shape == k.shape else [True, False]
    for copies, groups in itertools.product([False, True], groupings):
        way = Verdict(takes_groups=groups, needs_copies=copies)
        arguments, options = _torch_call(way, q, k, v, trial.mask, trial.slopes)
        left, order = _allowed_kernels(), []
        while kernel := torch_private.choose_attention(left, *arguments, problem.rate, **options):
            left.remove(kernel)
            order.append(kernel)
        # With a mask, torch's preference for cuDNN is misplaced (pytorch/pytorch#196678).
        order.sort(key=lambda kernel: problem.masked and kernel == "CUDNN_ATTENTION")
        yield from (way._replace(kernel=kernel) for kernel in order)


def _allowed_kernels() -> list[str]:
    """Returns the names of torch's fused attention kernels that are switched on.

    The switches are in torch.backends.cuda, but hold for every device.
    """
    switches = torch.backends.cuda
    allowed = {
        "FLASH_ATTENTION": switches.flash_sdp_enabled(),
        "EFFICIENT_ATTENTION": switches.mem_efficient_sdp_enabled(),
        "CUDNN_ATTENTION": switches.cudnn_sdp_enabled(),
        "OVERRIDEABLE": hasattr(SDPBackend, "OVERRIDEABLE"),  # oneDNN's, on XPU
    }
    return [name for name in allowed if allowed[name]]
