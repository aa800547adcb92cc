"""Trains the user's model with the kernels, without them and in fp32, and compares the runs.

All runs share one process, since a rank can start MPI only once, and Aurora's jobs need it. The
fused run goes first, so that it meets the process as `run` would.
"""

import bisect
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_kernels import backends, megatron
from megatron_kernels.distributed import failures
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron.patching import Options, Session
from megatron_kernels.megatron.patching.session import STARTUP_CHECK, gather
from megatron_kernels.megatron.verify import comparison, dropout, replicas, training
from megatron_kernels.megatron.verify.arguments import Sandbox
from megatron_kernels.megatron.verify.comparison import Bounds, Report
from megatron_kernels.megatron.verify.routing import Routing
from megatron_kernels.megatron.verify.training import Training

__all__ = ["NOT_COMPARED", "Report", "verify"]

NOT_COMPARED = 3  # the exit status

# As torch words it for CUDA and ROCm, for XPU, and for the host.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out.?of.?(device.|host.)?(memory|resou)|can't alloc", re.I
)
_SHRINK = (
    "For `verify` alone, lower --micro-batch-size (in the DeepSpeed config too) or, without "
    "--load, --num-layers; or add --checkpoint-activations (in Megatron-LM, "
    "--recompute-activations). The kernels stay the same. Lower --seq-length last, since it "
    "chooses the softmax kernel"
)
_UNFUSED = ("kernels", "sdpa")
# These build on other fusions. They are suspected first, so that the least is switched off.
_BUILT_ON_OTHERS = ("linear-cross-entropy", "half-logits", "attention-dropout", "dropout-add-norm")


def verify(
    options: Options, start: Callable[[], object], script: Path, steps: int, in_fp32: bool = True
) -> Report:
    """Trains with and without the kernels, and returns the comparison on every rank.

    `start` runs `script`. Every rank must call this.
    """
    os.environ["WANDB_MODE"] = "disabled"
    with ExitStack() as cleanup:
        judge = _Judge(options, start, script, steps, Sandbox(cleanup))
        fused = judge.train(without=[])
        suspects = _suspects(judge.session.applied)
        judge.find_references(fused, in_fp32)
        report = judge.report(fused, without=[])
        if report.failures and report.comparable:
            report = dataclasses.replace(report, at_fault=_at_fault(suspects, judge.passes_without))
        judge.session.close()
    return report


class _Judge:
    """Runs the script as often as it takes, and holds the runs that others are judged by."""

    session: Session  # of the latest run

    def __init__(
        self,
        options: Options,
        start: Callable[[], object],
        script: Path,
        steps: int,
        sandbox: Sandbox,
    ) -> None:
        self._options, self._start, self._script = options, start, script
        self._steps, self._sandbox, self._runs = steps, sandbox, 0
        self._routing = Routing()
        self._truth: Training | None = None
        self._notes: list[str] = []

    def train(self, without: Sequence[str], like: Training | None = None) -> Training:
        """Runs the script anew without these patches.

        With `like`, it repeats that run's first step in fp32.
        """
        if self._runs:
            self.session.close()
            training.forget_fork(self._script)
        self._runs += 1
        # The start-up check would stop a faulty run before it could be compared.
        disabled = self._options.disabled | {*without, STARTUP_CHECK}
        changes: Any = {"disabled": disabled, "enabled": self._options.enabled - disabled}
        self.session = megatron.start(dataclasses.replace(self._options, **changes))
        steps, is_fused = 1 if like else self._steps, without is not _UNFUSED
        run = training.Run(self.session, steps, self._sandbox, self._routing, is_fused, like)
        with failures.ending_together(f"run {self._runs}", Exception, NOT_COMPARED):
            return run.train(self._start)

    def find_references(self, fused: Training, in_fp32: bool) -> None:
        try:
            self._unfused = self.train(_UNFUSED)
        except (MemoryError, RuntimeError) as error:
            if not _OUT_OF_MEMORY.search(repr(error)):
                raise
            raise MegatronKernelsError(
                "the unfused model does not fit in memory, though the fused one did, in "
                f"{fused.peak_gib:.1f} GiB; so nothing was compared. {_SHRINK}"
            ) from error
        if fused.dtype == torch.float32:
            self._truth = self._unfused
        elif why_not := self._find_truth() if in_fp32 else "--no-fp32 was given":
            self._truth = None
            self._notes.append(
                f"There is no fp32 run to judge by, since {why_not}. The runs were compared with "
                "each other, which can reject sound kernels on trained weights."
            )

    def _find_truth(self) -> str | None:
        """Makes the fp32 run. Returns why it cannot serve as the reference, or None if it can."""
        too_large = f"it would not fit in memory. {_SHRINK}"
        # A rank that ran out of memory alone would leave the others waiting.
        if any(gather(2 * self._unfused.peak_gib > self._unfused.memory_gib)):
            return too_large
        try:
            self._truth = self.train(_UNFUSED, like=self._unfused)
        except failures.LoneFailure:
            raise
        except Exception as error:
            return too_large if _OUT_OF_MEMORY.search(repr(error)) else f"it raised {error!r}"
        if not all(gather(comparison.is_same_model(self._unfused, self._truth))):
            return "it is far from the unfused run, as where positions are rounded to 16 bits"
        return None

    def report(self, fused: Training, without: Sequence[str]) -> Report:
        rank, truth = dist.get_rank(), None if self._truth is self._unfused else self._truth
        report = comparison.merge(gather(comparison.compare(fused, self._unfused, rank, truth)))
        drops = gather(fused.drops), gather(self._unfused.drops)
        found, notes = report.failures + dropout.failures(*drops), list(self._notes)
        # In 16 bits, a small step may be rounded away and hide a drift, which the fp32 run shows.
        found += replicas.failures(gather(fused.drifted or (truth.drifted if truth else []))[0])
        if not fused.drops and fused.has_dropout:
            notes.append("Dropout was not checked, since the script ended before that step.")
        if self.session.options.trusted and self._truth and not found:
            found = self._formula_failures(self._truth, without)
        return dataclasses.replace(report, failures=found, notes=notes)

    def _formula_failures(self, truth: Training, without: Sequence[str]) -> list[str]:
        """Compares the trusted patches' formulas with the user's code in fp32; returns failures.

        The noise of 16 bits can hide an edit that a trusted patch drops, such as a z-loss.
        """
        with backends.use_backend("torch"):
            ours = self.train(without, like=self._unfused)
        theirs = dataclasses.replace(truth, losses=truth.losses[:1], weight_sums=ours.weight_sums)
        report = comparison.compare(ours, theirs, 0, bounds=Bounds.of(torch.float32, 2**-16))
        differs = any(gather(bool(report.failures)))
        return [
            "in fp32, the trusted patches compute another model than your edited code"
        ] * differs

    def passes_without(self, fusions: Sequence[str]) -> bool:
        return not self.report(self.train(fusions), fusions).failures


def _suspects(applied: set[str]) -> list[str]:
    names = [fusion.name for fusion in megatron.FUSIONS if fusion.name in applied]
    # The fork may not start without flash-sdpa. Disabling sdpa takes its fused kernel away instead.
    names = [*dict.fromkeys("sdpa" if name == "flash-sdpa" else name for name in names)]
    return sorted(names, key=lambda name: name not in _BUILT_ON_OTHERS)


def _at_fault(suspects: list[str], passes_without: Callable[[list[str]], bool]) -> list[str]:
    """Returns fusions without which the run passes, each found by bisection; or none."""
    guilty: list[str] = []
    if not suspects or not passes_without(suspects):
        return guilty
    while suspects and not (guilty and passes_without(guilty)):
        prefixes = [guilty + suspects[:count] for count in range(1, len(suspects))]
        last = bisect.bisect_left(prefixes, True, key=passes_without)
        guilty, suspects = [*guilty, suspects[last]], suspects[:last]
    return guilty
