"""Lets torch.load build the types that the forks store beside their tensors."""

import enum
import os
import pkgutil
import zipfile
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron.patching import Function, Patch, Plan

# What the forks and DeepSpeed store beside tensors. Unpickling these runs no other code.
_STORED = frozenset(
    {
        "argparse.Namespace",
        "deepspeed.runtime.data_pipeline.curriculum_scheduler.CurriculumScheduler",
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
        "numpy._core.multiarray._reconstruct",
        "numpy.core.multiarray._reconstruct",
        "numpy.dtype",
        "numpy.ndarray",
    }
)
_ENUM_MODULES = ("megatron.enums", "megatron.core.enums", "megatron.model.enums")


def _enum_member(kind: Any, name: str) -> enum.Enum:
    """Stands in for getattr while a checkpoint loads, and looks up only members of enums.

    Some versions of Python pickle a member as a call of getattr, which is not safe in itself.
    """
    if not isinstance(kind, enum.EnumMeta):
        raise TypeError(f"the checkpoint reads {name!r} of {kind!r}, which is not an enum")
    return kind[name]


def _list_for_deque(*_: Any) -> list[Any]:
    """Stands in for deque while a checkpoint loads, since torch's loader fills only lists.

    The one deque is the saved --skip-train-iteration-range.
    """
    return []


_SUBSTITUTES = {"builtins.getattr": _enum_member, "collections.deque": _list_for_deque}


def _allowed_in(path: Any) -> list[Any]:
    """Returns the globals to allow for loading this checkpoint, importing only those it names."""
    named = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    allowed: list[Any] = [(pkgutil.resolve_name(name), name) for name in named & _STORED]
    listed = [pkgutil.resolve_name(n) for n in named if n.rpartition(".")[0] in _ENUM_MODULES]
    allowed += [kind for kind in listed if isinstance(kind, enum.EnumMeta)]
    allowed += [(_SUBSTITUTES[name], name) for name in named & _SUBSTITUTES.keys()]
    if "numpy.dtype" in named:
        import numpy

        allowed.append(type(numpy.dtype("uint32")))  # of its generator's state
    return [each for each in allowed if each not in torch.serialization.get_safe_globals()]


def _plan(plan: Plan, module: ModuleType) -> None:
    if not hasattr(module.serialization, "get_unsafe_globals_in_checkpoint"):
        return  # before torch 2.6, anything loads

    def load(theirs: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike)
        if "weights_only" in kwargs or not is_path or not zipfile.is_zipfile(f):
            return theirs(f, *args, **kwargs)
        try:
            allowed = _allowed_in(f)
        except ValueError:  # a TorchScript archive, which torch.load hands on
            allowed = []
        with torch.serialization.safe_globals(allowed):
            return theirs(f, *args, **kwargs)

    plan.wrap(module, "load", load)


# The forks' converters load checkpoints without importing the fork first.
PATCHES = (Patch("checkpoint-types", "torch", _plan),)
