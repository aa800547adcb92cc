"""Makes a job compute the function of the weights that it loads, and a new model the right one.

patching/conventions.py has the record. The patches that it steers read `session.conventions`.
"""

import importlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.legacy import checkpoints, layer, positions
from megatron_kernels.megatron.patching import Function, Job, Patch, Session, conventions
from megatron_kernels.megatron.patching.conventions import Record, Saved, describe


class Choice(NamedTuple):
    """One convention that matters to a job. Each family yields its own, from `choices.py`."""

    name: str
    forks: str  # the value that the fork computes in this job, if left alone
    right: str  # the value that a new model gets
    patch: str  # the patch that can change the fork's value
    others: tuple[str, ...] = ()  # the values that this patch can give
    is_in_weights: bool = False  # a checkpoint with no record holds tensors that decide it


Choices = Callable[[Job], Iterator[Choice]]


def order_of_qkv(job: Job, may_reorder: bool) -> Iterator[Choice]:
    transformer = importlib.import_module(layer.TRANSFORMER)
    if job.option("num_key_value_heads") in (False, job.args.num_attention_heads):
        order = "thirds" if layer.slices_in_thirds(transformer) else "heads"
        yield Choice("qkv", order, order, "qkv-order", ("heads", "thirds") if may_reorder else ())


def precision_of_positions(job: Job) -> Iterator[Choice]:
    importlib.import_module(layer.TRANSFORMER)  # and with it the rotary embedding
    if positions.kind(job) == "alibi":
        yield Choice("positions", "rounded", "fp32", positions.NAME, ("fp32",))
    elif positions.kind(job) == "rotary":
        has_buffer = positions.has_buffer()
        rounds = has_buffer and not positions.are_outside(job) and positions.casts_buffers(job)
        others = ("fp32", "rounded") if has_buffer else ()
        yield Choice("positions", "rounded" if rounds else "fp32", "fp32", positions.NAME, others)


def _asked(session: Session, choice: Choice) -> dict[str, Any]:
    if choice.patch in session.options.enabled:
        return {"asked": choice.right, "option": f"--enable {choice.patch}"}
    if choice.patch in session.options.disabled:
        return {"asked": choice.forks, "option": f"--disable {choice.patch}"}
    return {}


def settle(choices: Choices, session: Session, args: Namespace, *folders: str | None) -> None:
    """Gives the job the function of the first checkpoint in these folders, or a new model's."""
    job = Job(args)
    record = Record(session, args, partial(_read, choices, job, *folders))
    for choice in choices(job):
        asked = _asked(session, choice)
        is_unrecorded = record.path is not None and choice.name not in record.stored
        if is_unrecorded and choice.is_in_weights and not asked:
            session.note("positions in fp32, with the checkpoint's own frequencies", "model")
            continue
        value = record.settle(choice.name, new=choice.right, unrecorded=choice.forks, **asked)
        is_moot = choice.name == "positions" and args.params_dtype == torch.float32
        if value == choice.forks or is_moot:
            continue
        wanted = f"{record.path or 'a new model'} needs {describe(choice.name, value)}"
        if value not in choice.others:
            raise SettingError(
                f"{wanted}, but with these arguments the fork has "
                f"{describe(choice.name, choice.forks)}. Load it with the fork and the kind of "
                "parallelism that trained it"
            )
        if not session.holds(choice.patch):
            why = session.refused.get(choice.patch, "the script has replaced some of its code")
            raise SettingError(
                f"{wanted}, but {choice.patch} is not applied: {why}. If the edit leaves the "
                f"result alone, give `run` the option `--trust {choice.patch}`. For a new model "
                f"that computes what your code does, give `--disable {choice.patch}`"
            )


def _read(choices: Choices, job: Job, *folders: str | None) -> Saved | None:
    found = (checkpoints.saved_in(job, Path(folder)) for folder in folders if folder)
    if saved := next(filter(None, found), None):
        _expect_same_split(choices, job, saved)
    return saved


def _expect_same_split(choices: Choices, job: Job, saved: Saved) -> None:
    """Refuses to change the number of ranks, where the meaning of the weights depends on it."""
    values = {choice.name: choice.forks for choice in choices(job) if choice.name == "qkv"}
    values.update(conventions.read(saved))
    for name, value, size in (
        ("qkv", "thirds", "tensor_model_parallel_size"),
        ("offsets", "rank", "ds_sequence_parallel_size"),
    ):
        before = getattr(saved.args, size, job.option(size))
        if values.get(name) == value and before != job.option(size):
            raise SettingError(
                f"{saved.path} was split over {before} ranks with {describe(name, value)}, so "
                f"another split would be another model. Give --{size.replace('_', '-')} {before}"
            )


def _initialize(choices: Choices, session: Session, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    result, job = theirs(*args, **kwargs), layer.current_job()
    # The scripts in tasks/ start from the second, if the first holds nothing yet.
    settle(choices, session, job.args, job.option("load"), job.option("pretrained_checkpoint"))
    return result


def _load(choices: Choices, session: Session, theirs: Function, *args: Any, **kwargs: Any) -> Any:
    job = layer.current_job()
    folder = checkpoints.folder_to_load(job, *args, **kwargs)
    # A script may load other weights than it was started with, such as a teacher's.
    record = Record(Session(session.options), Namespace(), partial(_read, choices, job, folder))
    for choice in choices(job) if record.path else ():
        needed = record.stored.get(choice.name, _asked(session, choice).get("asked", choice.forks))
        if (own := session.conventions.get(choice.name, needed)) != needed:
            action = "enable" if needed == choice.right else "disable"
            raise SettingError(
                f"{record.path} needs {describe(choice.name, needed)}, but this job was set up "
                f"with {describe(choice.name, own)}. Start it with that folder as --load, or give "
                f"`run` the option `--{action} {choice.patch}`"
            )
    return theirs(*args, **kwargs)


def patches(choices: Choices) -> tuple[Patch, Patch]:
    initialize, load = partial(_initialize, choices), partial(_load, choices)
    return (
        Patch.forwarding("conventions", "megatron.initialize", "initialize_megatron", initialize),
        Patch.forwarding("conventions", "megatron.checkpointing", "load_checkpoint", load),
    )
