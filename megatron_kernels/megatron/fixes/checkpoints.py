"""Loading a checkpoint on a current torch and DeepSpeed, and failing loudly where it cannot be."""

import enum
import os
import pkgutil
import zipfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

# What the forks and DeepSpeed store beside tensors. To build one of these runs nothing else.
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


def _plan_types(module: ModuleType) -> list[Edit]:
    if not hasattr(module.serialization, "get_unsafe_globals_in_checkpoint"):
        return []  # before torch 2.6, anything loads

    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike)
        if "weights_only" in kwargs or not is_path or not zipfile.is_zipfile(f):
            return original(f, *args, **kwargs)
        try:
            allowed = _allowed_in(f)
        except ValueError:  # a TorchScript archive, which torch.load hands on
            allowed = []
        with torch.serialization.safe_globals(allowed):
            return original(f, *args, **kwargs)

    return [patching.wrap(module, "load", load)]


def _exit_with_error(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except SystemExit as stop:
        if stop.code:
            raise
        cause = repr(stop.__context__) if stop.__context__ else "rank 0's output says why"
        raise SystemExit(f"megatron-kernels: error: no checkpoint was loaded: {cause}") from stop


def _plan_status(checkpointing: ModuleType) -> list[Edit]:
    loaders = ("load_checkpoint", "load_args_from_checkpoint")
    present = [name for name in loaders if hasattr(checkpointing, name)]
    return [patching.wrap(checkpointing, name, _exit_with_error) for name in present]


def _plan_bf16(engine: ModuleType) -> list[Edit]:
    """Makes DeepSpeed load its bf16 optimizer's shards, which without ZeRO it only writes."""
    load = engine.DeepSpeedEngine._load_checkpoint
    if patching.contains(load, "self.zero_optimization() or self.bfloat16_enabled()"):
        return []  # an older DeepSpeed, which reads them
    patching.expect(load, "has_zero_optimizer_state = self.zero_optimization() if")
    patching.expect(load, "load_optimizer_states=True", "load_module_only=False")
    bf16_optimizer = engine.BF16_Optimizer

    def load_with_shards(
        original: Callable[..., Any], self: Any, folder: str, tag: str, **options: Any
    ) -> Any:
        if self.zero_optimization() or not isinstance(self.optimizer, bf16_optimizer):
            return original(self, folder, tag, **options)
        path, state = original(self, folder, tag, **{**options, "load_optimizer_states": False})
        if path is None:
            return path, state
        resumes = options.get("load_optimizer_states", True) and not options.get("load_module_only")
        if resumes or self.load_universal_checkpoint():
            self._load_zero_checkpoint(folder, tag, load_optimizer_states=resumes)
        else:
            self.optimizer.refresh_fp32_params()  # or the first step would undo the load
        if self.load_universal_checkpoint():
            self.optimizer.update_lp_params()
        return path, state

    def state_with_shapes(original: Callable[..., Any], self: Any, *args: Any) -> Any:
        state = original(self, *args)
        if isinstance(self.optimizer, bf16_optimizer) and state["param_shapes"] is None:
            state["param_shapes"] = self._get_zero_param_shapes()  # the converters need them
        return state

    edits = [patching.wrap(engine.DeepSpeedEngine, "_load_checkpoint", load_with_shards)]
    if hasattr(engine.DeepSpeedEngine, "_common_checkpoint_state"):
        edits += [
            patching.wrap(engine.DeepSpeedEngine, "_common_checkpoint_state", state_with_shapes)
        ]
    return edits


PATCHES = (
    # The forks' converters load checkpoints without importing the fork first.
    Patch("checkpoint-types", "torch", _plan_types, where="anywhere"),
    Patch("load-errors", "megatron.checkpointing", _plan_status),
    Patch("bf16-resume", "deepspeed.runtime.engine", _plan_bf16),
)
