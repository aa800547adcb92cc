"""Records in a checkpoint which function its weights were trained to compute.

The same arguments can mean different models: one fork rounds rotary positions to bf16, say, and
another does not. Each such difference is a *convention*, and a job must follow its checkpoint's.

The record is a line of JSON in an attribute of `args`. Every fork saves its `args` whole, the
converters copy them, and a fork that runs without this package never reads that attribute.
"""

import json
import math
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.megatron.patching.session import Session

ATTRIBUTE, VERSION = "megatron_kernels_conventions", 1
# How the summary describes each value of a convention. One that is a number has a format string.
# Checkpoints hold these names and values, so none may change or go. A new one needs a new VERSION.
MEANINGS: dict[str, Mapping[str, str] | str] = {
    "positions": {"fp32": "positions in fp32", "rounded": "positions rounded as the weights are"},
    "rotary": {"angles": "RoPE", "cosines": "rotary embedding that takes cosines for angles"},
    "offsets": {
        "sequence": "rotary positions that run through the sequence",
        "rank": "rotary positions that start from 0 on each Ulysses rank",
    },
    "qkv": {"heads": "Q, K and V head by head", "thirds": "all of Q, then K, then V"},
    "rope-factor": "Llama 3's rotary scaling by {:g}",
    "interpolation": "rotary positions divided by {:g}",
    "clamp": "a gate that is clamped at {:g} (0 is no clamp)",
}


class Saved(NamedTuple):
    """The checkpoint that a job will load."""

    path: str
    args: Any


class Record:
    """Settles a job's conventions, for `session.conventions` and for the `args` that it saves.

    Every rank makes one, before the model is built. Only rank 0 calls `find`, which returns None
    for a new model. All that the checkpoint records is saved again, even if no one asks about it.
    """

    def __init__(self, session: Session, args: Namespace, find: Callable[[], Saved | None]) -> None:
        def read_saved() -> tuple[str | None, dict[str, Any]]:
            saved = find()
            return (saved.path, read(saved)) if saved else (None, {})

        self._session, self._args = session, args
        self.path, self.stored = _from_first_rank(read_saved)
        session.conventions = dict(self.stored)
        write(args, session.conventions)

    def settle(
        self, name: str, *, new: Any, unrecorded: Any, asked: Any = None, option: str = ""
    ) -> Any:
        """Returns a convention's value: the checkpoint's, or the one that `option` has `asked` for.

        Otherwise a new model gets `new`, and a checkpoint that does not say gets `unrecorded`.
        Whichever it is gets saved, so that no later job has to be told again.
        """
        if name in self.stored:
            value, origin = self.stored[name], "as the checkpoint records"
            if asked not in (None, value):
                raise SettingError(
                    f"`{option}` asks for {describe(name, asked)}, but {self.path} was trained "
                    f"with {describe(name, value)}. Leave that option out"
                )
        elif asked is not None:
            value, origin = asked, f"as `{option}` asks"
        elif self.path is None:
            value, origin = new, "as a new model gets"
        else:
            value, origin = unrecorded, "since the checkpoint has no record"
        self._session.conventions[name] = value
        self._session.note(f"{describe(name, value)}, {origin}", "model")
        write(self._args, self._session.conventions)
        return value


def describe(name: str, value: Any) -> str:
    words = MEANINGS[name]
    return words.format(value) if isinstance(words, str) else words[value]


def write(args: Namespace, values: Mapping[str, Any]) -> None:
    setattr(args, ATTRIBUTE, json.dumps({"version": VERSION, **values}))


def read(saved: Saved) -> dict[str, Any]:
    """Returns the conventions that a checkpoint records, which are none in an older one."""
    if not hasattr(saved.args, ATTRIBUTE):
        return {}
    text = getattr(saved.args, ATTRIBUTE)
    try:
        values = json.loads(text)
        version = values.pop("version")
    except (TypeError, ValueError, KeyError, AttributeError):
        version = None
    if type(version) is int and version > VERSION:
        raise MegatronKernelsError(
            f"{saved.path} was saved by a later release of megatron_kernels, and this one cannot "
            f"tell which function its weights compute: it records {text}. Upgrade the package"
        )
    if type(version) is not int or version < 1 or not all(map(_is_valid, values.items())):
        raise MegatronKernelsError(
            f"the record in {saved.path} of which function its weights compute is damaged: "
            f"args.{ATTRIBUTE} is {text!r}. Load another checkpoint, or copy that attribute from "
            "one of the same model"
        )
    return dict(values)


def _is_valid(entry: tuple[str, Any]) -> bool:
    words, value = MEANINGS.get(entry[0], {}), entry[1]
    if isinstance(words, str):
        return type(value) in (int, float) and math.isfinite(value)
    return isinstance(value, str) and value in words


def _from_first_rank(function: Callable[[], Any]) -> Any:
    """Returns the first rank's result on every rank, or raises its error on every rank."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except MegatronKernelsError as error:
            outcome[1] = str(error)
        except Exception as error:  # the other ranks would wait for ever
            outcome[1] = f"the checkpoint's arguments cannot be read: {error!r}"
    dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise MegatronKernelsError(outcome[1])
    return outcome[0]
