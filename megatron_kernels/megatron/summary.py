"""Tells the user what a job will use, and later which modules a fusion had to leave alone."""

import atexit
import re
import textwrap
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from megatron_kernels import backends
from megatron_kernels.distributed import devices
from megatron_kernels.megatron import choices, forks, plain
from megatron_kernels.megatron.attention import flash
from megatron_kernels.megatron.fixes.hazards import HAZARDS
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.patching import record
from megatron_kernels.megatron.patching.patches import is_first_rank
from megatron_kernels.megatron.stand_ins import extensions

Lines = Iterable[tuple[str, str]]  # a label and a text each

_CORE_SWITCHES = (
    "softmax, the activations and dropout-add run where the model's config sets "
    "masked_softmax_fusion, bias_activation_fusion and bias_dropout_fusion"
)
_models: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()  # in which modules have names
_told: set[tuple[str, str]] = set()
_speaks = False


def announce(job: Job | None, chunks: list[torch.nn.Module], speaks: bool) -> None:
    """Prints the summary, unless this is a second model such as a teacher.

    Without a job, as for megatron-core without Megatron-LM, it goes by the patches alone.
    """
    global _speaks
    if not _models:
        text, _speaks = _block(_lines(job)), speaks  # every rank tries its own device
        if is_first_rank():
            print(text, flush=True)
    _models.update(chunks)


def _lines(job: Job | None) -> Lines:
    backend = backends.backend_for(devices.accelerator_type())
    reasons = _reasons(job)
    yield "backend", backend.name + ("" if backend.compiled else " (plain formulas, no kernels)")
    yield "fork", forks.name()
    yield "fused", ", ".join(name for name, why in reasons.items() if why is None) or "nothing"
    yield "fixes", ", ".join(sorted(record.applied - choices.FUSIONS.keys())) or "none"
    if job and (kernel := choices.attention_kernel(job)):
        yield "attention", kernel
    if record.trusted:
        yield "trusted", ", ".join(sorted(record.trusted))
    yield from (("not used", f"{name}: {why}") for name, why in reasons.items() if why)
    notes = [
        extensions.note(),
        *([_sdpa_would_save(job), *job.notes()] if job else [_CORE_SWITCHES]),
    ]
    yield from (("note", text) for text in notes if text)
    hazards = [hazard(job) for hazard in HAZARDS] if job and forks.fork_on_path() else []
    yield from (("WARNING", text) for text in (forks.unknown_checkout(), *hazards) if text)


def _reasons(job: Job | None) -> dict[str, str | None]:
    """Returns, by patch, why it will not run, or None for a fusion that will."""
    if job is None:
        return {name: None for name in choices.FUSIONS if name in record.applied} | record.refused
    fusions = choices.fusions(job)
    asked_for = (name for name in fusions if name not in choices.OPT_IN or name in record.enabled)
    wanted = (name for name in asked_for if fusions[name].wanted(job))
    return {name: choices.why_not(job, name) for name in wanted} | record.refused


def _sdpa_would_save(job: Job) -> str | None:
    stores_scores = choices.uses(job, "softmax") and "sdpa" in record.off
    if not stores_scores or not job.is_causal or flash.flag(job):
        return None
    args = job.args
    stages = args.pipeline_model_parallel_size
    layers = (
        args.num_layers // stages * min(stages, job.micro_batches)
    )  # that the first stage holds
    if job.recomputes_layers or job.option("recompute_granularity") == "selective":
        layers = 1
    heads = args.num_attention_heads // args.tensor_model_parallel_size
    copies = 2 if args.attention_dropout else 1  # dropout keeps the input beside the output
    scores = layers * copies * args.micro_batch_size * heads * args.seq_length**2
    mib = scores * job.dtype.itemsize / 2**20
    size = f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.3g} MiB"
    exact = " --enable fp32-positions" * (job.positions == "alibi" and job.dtype != torch.float32)
    return f"`--attention sdpa{exact}` would save about {size} of stored scores on a device"


@atexit.register  # for a script that only evaluates or generates
def say_what_was_left() -> None:
    """Prints the modules and functions that fusions have stepped back from since the last call."""
    left = defaultdict(list)
    for name, why, patches in _left_alone():
        if (name, why) not in _told:
            _told.add((name, why))
            left[patches, why, re.sub(r"\b\d+\b", "*", name, count=1)].append(name)
    lines = [
        ("left", f"{_together(names, pattern)} runs without {patches}: {why}")
        for (patches, why, pattern), names in left.items()
    ]
    if lines and _speaks:
        print(_block(lines), flush=True)


def _left_alone() -> Iterator[tuple[str, str, str]]:
    """Yields a name, the reason, and the patches that stepped back for that reason."""
    for patch, code in plain.replaced_code.items():
        yield code, "the script has replaced it", patch
    if plain.left_alone:
        names: dict[Any, str] = {m: name for model in _models for name, m in model.named_modules()}
        for module, reasons in plain.left_alone.items():
            name = re.sub(r"^(module\b\.?)+", "", names.get(module, "")) or type(module).__name__
            for why in dict.fromkeys(reasons.values()):
                yield name, why, " or ".join(patch for patch in reasons if reasons[patch] == why)
        plain.left_alone.clear()


def _together(names: list[str], pattern: str) -> str:
    """Writes layers.0.mlp and layers.1.mlp as layers.{0,1}.mlp."""
    if len(names) == 1:
        return names[0]
    before, _, after = pattern.partition("*")
    numbers = sorted(int(name.removeprefix(before).removesuffix(after)) for name in names)
    return f"{before}{{{','.join(map(str, numbers))}}}{after}"


def _block(lines: Lines) -> str:
    wrapper = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False)
    wrapper.subsequent_indent = " " * 12
    filled = (wrapper.fill(f"  {label:<10}{text}") for label, text in lines)
    return "\n".join(["megatron-kernels:", *filled])
