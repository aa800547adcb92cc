"""torch's private functions and settings that the package uses, each with a fallback.

They are looked up once, here, so a torch that renames one costs some speed and nothing else.
"""

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


# What an op needs to go around the dispatcher. If one is missing, `has_shortcuts` is False, and
# every call takes the public route.

dispatch_keys = _find("_C._dispatch_tls_local_include_set")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
functorch_is_active = _find("_C._are_functorch_transforms_active")
_function_base = _find("_C._FunctionBase")
_key_set = _find("_C.DispatchKeySet")
_usual_keys = [_find("_C.DispatchKey.BackendSelect"), _find("_C.DispatchKey.ADInplaceOrView")]

has_shortcuts = all(
    found is not None
    for found in (
        dispatch_keys,
        below_autograd,
        functorch_is_active,
        _function_base,
        _key_set,
        *_usual_keys,
        _find("autograd.forward_ad._current_level"),
    )
)

# Fake tensors, make_fx, tracing and every other mode add a key to these. In torch 2.4 no two sets
# are equal, so there every call goes through the dispatcher.
USUAL_KEYS = functools.reduce(operator.or_, map(_key_set, _usual_keys)) if has_shortcuts else None


def forward_mode_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which is slow and is there for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Streams and devices. The public calls build Python objects, and take several microseconds.

cuda_device_index: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
cuda_raw_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
xpu_raw_stream: Callable[[int], int] | None = _find("_C._xpu_getCurrentRawStream")
built_for_xpu: Callable[[], bool] = _find("xpu._is_compiled", torch.xpu.is_available)

# The key-value store of the job. Without it, a rank that fails alone cannot tell the others.
default_store = _find("distributed.distributed_c10d._get_default_store")

# Whether the running backward pass keeps its graph for another. If torch cannot say, it may.
backward_keeps_graph: Callable[[], bool] = _find(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True
)


# One launch for a list of tensors.


def _multiply_each(tensors: Sequence[Tensor], factor: Any) -> list[Tensor]:
    return [tensor * factor for tensor in tensors]


def _multiply_each_in_place(tensors: Sequence[Tensor], factor: Any) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


def _copy_each(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def _norm_of_each(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


foreach_mul = _find("_foreach_mul", _multiply_each)
foreach_mul_ = _find("_foreach_mul_", _multiply_each_in_place)
foreach_copy_ = _find("_foreach_copy_", _copy_each)
foreach_norm = _find("_foreach_norm", _norm_of_each)


_attention_choice = _find("_fused_sdp_choice")


def choose_attention(kernels: list[str], *args: Any, **kwargs: Any) -> str | None:
    """Returns which of these kernels, named as in SDPBackend, torch picks for a call of sdpa.

    If torch cannot be asked, that is the first.
    """
    if not kernels or _attention_choice is None:
        return next(iter(kernels), None)
    backends = {int(getattr(SDPBackend, name)): name for name in kernels}
    try:
        with sdpa_kernel([getattr(SDPBackend, name) for name in kernels]):
            return backends.get(_attention_choice(*args, **kwargs))  # XPU may answer with MATH
    except (RuntimeError, TypeError):  # none takes it; or, before 2.5, there is no enable_gqa
        return None


# A module's hooks. If torch keeps them elsewhere, every module counts as having one.

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_global_hooks = [_find(f"nn.modules.module._global{kind}") for kind in _HOOKS]
_can_see_hooks = None not in _global_hooks and vars(torch.nn.Module()).keys() >= {*_HOOKS}
_own_hooks = operator.itemgetter(*_HOOKS)


def hooks_of(module: torch.nn.Module) -> list[object]:
    """Returns the hooks that a call of this module would run, torch's global ones included."""
    if not _can_see_hooks:
        return [object()]
    kinds = (*_own_hooks(module.__dict__), *_global_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


class RestoresParameters(torch.nn.Module):
    """A module that is told when `to`, `to_empty` and their like may have made new parameters."""

    def restore_parameters(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.restore_parameters()
        return self


def is_symbolic(number: float) -> bool:
    """Returns whether torch.compile treats this number as a variable.

    An older torch cannot say, so this is False there, and it compiles again for each value.
    """
    try:
        from torch.fx.experimental import symbolic_shapes  # slow to import
    except ImportError:
        return False
    if not hasattr(symbolic_shapes, "has_static_value"):
        return False
    return not symbolic_shapes.has_static_value(number)


def keep_compiled_buffers() -> None:
    """Lets a compiled backward run more than once."""
    try:
        config: Any = importlib.import_module("torch._functorch.config")
    except ImportError:
        return
    if hasattr(config, "donated_buffer"):
        config.donated_buffer = False
