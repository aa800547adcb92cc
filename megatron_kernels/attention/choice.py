"""Chooses the kernel for each kind of call: the first that passes its trial."""

import functools
import itertools
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend

from megatron_kernels import torch_private
from megatron_kernels.attention import kernels
from megatron_kernels.attention.kernels import FLASH_ATTN, VARLEN, Verdict
from megatron_kernels.attention.trial import Problem, Trial
from megatron_kernels.checks.calls import apart_from_training, is_capturing


def verdict(known: dict[Problem, Verdict], problem: Problem) -> Verdict:
    """Returns how to make such a call. Each kind is examined once, and added to `known`."""
    if problem not in known:
        if (kind := problem.roughly()) not in known:
            if is_capturing(problem.device):
                return Verdict(f"no kernel can be tried for {problem} while a graph is captured")
            known[kind] = examine(problem)
        known[problem] = known[kind]
    return known[problem]


def examine(problem: Problem) -> Verdict:
    """Returns the first way to attend that passes its trial, or why there is none."""
    with apart_from_training(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says why not for each of its kernels
        try:
            return _first_to_pass(Trial(problem))
        except torch.cuda.OutOfMemoryError:
            return Verdict(f"there is no memory to try a kernel for {problem}")


def _first_to_pass(trial: Trial) -> Verdict:
    obstacle = f"torch has no fused attention for {trial.problem}"
    for way in _ways(trial):
        try:
            fault = trial.fault(functools.partial(kernels.attend, way))
        except torch.cuda.OutOfMemoryError:
            fault = "runs out of memory in its trial"
        except Exception:  # it is missing or refuses this case, each in its own way
            continue
        if fault is None:
            return way
        obstacle = f"the kernel {way.kernel.lower()} {fault} for {trial.problem}"
    return Verdict(obstacle)


def _ways(trial: Trial) -> Iterator[Verdict]:
    """Yields the kernels that might take the call of training, the best first."""
    problem, (q, k, v) = trial.problem, trial.inputs
    groupings = [False] if q.shape == k.shape else [True, False]
    if problem.causal and not problem.masked:
        is_cut_up = problem.documents or problem.windowed
        if problem.alibi:
            yield Verdict(None, True, FLASH_ATTN)  # which needs no extra features
        if is_cut_up and not problem.rate:
            yield from (Verdict(None, groups, VARLEN) for groups in groupings)
        if is_cut_up:
            yield Verdict(None, True, FLASH_ATTN)
    for copies, groups in itertools.product([False, True], groupings):
        way = Verdict(takes_groups=groups, needs_copies=copies)
        arguments, options, _ = kernels.sdpa_call(way, q, k, v, trial.sight, trial.slopes)
        left, order = _allowed_kernels(), []
        while kernel := torch_private.choose_attention(left, *arguments, problem.rate, **options):
            left.remove(kernel)
            order.append(kernel)
        # With a mask, torch's preference for cuDNN is misplaced (pytorch/pytorch#196678).
        order.sort(key=lambda kernel: arguments[3] is not None and kernel == "CUDNN_ATTENTION")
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
