"""Tells the user what the first step fused and what it did not, and later whatever is new.

All that it says of a fusion is what that fusion's forward told the session.
"""

import atexit
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron_kernels import backends
from megatron_kernels.distributed import devices, failures
from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.megatron.environment import transformer_engine
from megatron_kernels.megatron.patching import Function, Fusion, Job, Plan, Session, forks
from megatron_kernels.megatron.patching.session import gather, is_first_rank
from megatron_kernels.megatron.startup import mends

OBSOLETE_WARNING = "constraints for invoking optimized fused softmax"  # the forks print it
_LISTS = ("fused", "fixes", "attention", "disabled", "trusted")  # each is printed as one line
Line = tuple[str, str]  # a label and a text


def plan(plan: Plan, training: ModuleType) -> None:
    def train_step(session: Session, theirs: Function, *args: Any, **kwargs: Any) -> Any:
        job = Job(training.get_args(), kwargs["model"] if "model" in kwargs else args[2])
        session.steps += 1
        if session.steps == 1:  # in which the kernels are built and checked
            mends.expect_applied(session, job)
            session.memory = min(gather(session.memory))
            with failures.ending_together("first step", MegatronKernelsError, status=1):
                outcome = theirs(*args, **kwargs)
            _after_first_step(session, job)
            return outcome
        outcome, mpu = theirs(*args, **kwargs), training.mpu
        # The stages of a pipeline have different modules, so one rank speaks for each.
        if session.has_news and mpu.get_data_parallel_rank() == 0:
            _tell(session, _facts(session, job), mpu.get_tensor_model_parallel_rank() == 0)
        return outcome

    plan.forward(training, "train_step", train_step)


def expect_any_script(session: Session) -> None:
    """Gives a script with no train_step its summary too: after an optimizer's step, or at exit."""

    def tell() -> None:
        if session.has_news:
            _tell(session, _facts(session, Job()), is_first_rank())

    def after_step(*_: Any) -> None:
        # DeepSpeed's fp16 optimizer takes a step to make its state, before the model has run.
        if not session.steps and (session.fused or session.declined):
            tell()

    if "startup" not in session.off:
        hook = register_optimizer_step_post_hook(after_step)
        session.cleanup.callback(hook.remove)
        session.cleanup.callback(atexit.unregister, atexit.register(tell))


def so_far(session: Session) -> str:
    """Returns this rank's summary, for a caller that prints it at a moment of its own."""
    return _news(session, _facts(session, Job()))


def warn_if_unknown(plan: Plan, _: ModuleType) -> None:
    if text := forks.unknown_checkout():
        plan.session.warn(text)


def _after_first_step(session: Session, job: Job) -> None:
    """Prints the summary of all ranks, and stops a job that did not get what it asked for."""
    trials = {str(problem): verdict.obstacle for problem, verdict in session.verdicts.items()}
    ranks = gather((list(_facts(session, job)), trials))
    facts = list(dict.fromkeys(line for lines, _ in ranks for line in lines))
    fusions = [patch for patch in session.tried if isinstance(patch, Fusion)]
    unused = [fusion for fusion in fusions if ("fused", fusion.name) not in facts]
    for fusion in unused:
        if why := fusion.ruled_out_by(job):
            facts.append(("not used", f"{fusion.name}: {why}"))
    unmet = [fusion for fusion in unused if fusion.name in session.options.asked_for]
    for name in (fusion.name for fusion in unmet if not _reasons(facts, fusion.name)):
        facts.append(("not used", f"{name}: the model does not call the code that it replaces"))
    disputes = _drop_disputed_attention(session, [tried for _, tried in ranks])
    _tell(session, [*facts, *(("not used", f"sdpa: {why}") for why in disputes)], is_first_rank())

    if disputes and session.options.attention == "sdpa":
        raise MegatronKernelsError(
            f"`--attention sdpa` cannot be honoured: {disputes[0]}. Try another node, or leave "
            "that option out"
        )
    for name in (fusion.name for fusion in unmet if fusion.insists):
        raise SettingError(
            f"`{'--attention' if name == 'sdpa' else '--enable'} {name}` cannot be honoured: "
            f"{_reasons(facts, name)[0].removeprefix(f'{name}: ')}. Leave that option out"
        )


def _drop_disputed_attention(session: Session, trials: list[dict[str, str | None]]) -> list[str]:
    """Turns off on all ranks any fused attention that failed its trial on some. Returns why."""
    passed = {kind for tried in trials for kind, obstacle in tried.items() if not obstacle}
    disputes = {
        kind: f"it passes its trial on some ranks, but on rank {rank} {tried[kind]}"
        for rank, tried in enumerate(trials)
        for kind in sorted(passed)
        if tried.get(kind)
    }
    for problem, verdict in session.verdicts.items():
        if why := disputes.get(str(problem)):
            session.verdicts[problem] = verdict._replace(obstacle=why)
    return list(disputes.values())


def _reasons(facts: list[Line], name: str) -> list[str]:
    about = re.compile(rf"{name}: |\S+ runs without [^:]*{name}")
    return [text for label, text in facts if label in ("not used", "left") and about.match(text)]


def _facts(session: Session, job: Job) -> Iterator[Line]:
    """Yields the lines of this rank's summary, whether they have been printed or not."""
    backend = backends.backend_for(devices.accelerator_type())
    yield "backend", backend.name + ("" if backend.compiled else " (plain formulas, no kernels)")
    yield "fork", forks.name()
    yield from (("fused", name) for name in session.fused)
    fusions = {patch.name for patch in session.tried if patch.is_fusion}
    yield from (("fixes", name) for name in session.applied - fusions - session.refused.keys())
    passed = (verdict for verdict in session.verdicts.values() if not verdict.obstacle)
    yield from (("attention", verdict.kernel.lower()) for verdict in passed)
    yield from (("disabled", name) for name in session.options.disabled)
    yield from (("trusted", name) for name in session.options.trusted)
    for name, why in (*session.refused.items(), *session.declined):
        yield "not used", f"{name}: {why}"
    yield from (("left", text) for text in _left_alone(session, job))
    if text := transformer_engine.share_of_the_work(job):
        yield "others", text
    yield from session.notes
    if text := forks.unknown_checkout():
        yield "WARNING", text


def _left_alone(session: Session, job: Job) -> Iterator[str]:
    """Yields a sentence for each group of unfused modules that has not been reported yet."""
    names: dict[Any, str] = {m: name for chunk in job.chunks for name, m in chunk.named_modules()}
    groups = defaultdict(list)
    for module, reasons in session.left_alone.items():
        name = re.sub(r"^(module\b\.?)+", "", names.get(module, "")) or type(module).__name__
        for why in dict.fromkeys(reasons.values()):
            if (id(module), why) not in session.told:
                session.told.add((id(module), why))
                patches = " or ".join(patch for patch in reasons if reasons[patch] == why)
                groups[patches, why, re.sub(r"\b\d+\b", "*", name, count=1)].append(name)
    for (patches, why, pattern), alike in groups.items():
        yield f"{_together(alike, pattern)} runs without {patches}: {why}"


def _together(names: list[str], pattern: str) -> str:
    """Writes layers.0.mlp and layers.1.mlp as layers.{0,1}.mlp."""
    if len(set(names)) == 1:
        return names[0]
    before, _, after = pattern.partition("*")
    numbers = sorted(int(name.removeprefix(before).removesuffix(after)) for name in names)
    return f"{before}{{{','.join(map(str, numbers))}}}{after}"


def _tell(session: Session, facts: Iterable[Line], speaks: bool) -> None:
    if (news := _news(session, facts)) and speaks:
        print(news, flush=True)


def _news(session: Session, facts: Iterable[Line]) -> str:
    """Returns the summary of the facts that have not been told yet, or an empty text."""
    every = dict.fromkeys(facts)
    news = [line for line in every if line not in session.told]
    session.told.update(news)
    session.has_news = False
    lines = [line for line in news if line[0] in ("backend", "fork")]
    for label in _LISTS:
        names = ", ".join(sorted(text for each, text in news if each == label))
        if names or (label == "fused" and lines):
            lines.append((label, names or "nothing"))
    for label, text in (line for line in news if line not in lines and line[0] not in _LISTS):
        is_partly = label == "not used" and ("fused", text.partition(":")[0]) in every
        lines.append(("in part" if is_partly else label, text))
    wrapper = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False)
    wrapper.subsequent_indent = " " * 12
    filled = [wrapper.fill(f"  {label:<10}{text}") for label, text in lines]
    return "\n".join(["megatron-kernels:", *filled]) if filled else ""
