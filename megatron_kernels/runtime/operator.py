"""Makes a torch.library op, with its fake kernel and autograd, from one class.

The class is a NamedTuple of the op's arguments, whose annotations give the schema. It has:

    check(self)                   raises on bad arguments
    outputs(self)                 allocates the results; this is also the fake kernel
    launch(self, launch, *outs)   fills them with a compiled kernel, if there is one
    formula(self)                 returns their values in plain torch; None skips one

and, if it has a gradient:

    save(self, ctx, *outs)        keeps what backward needs
    backward(ctx, *grads)         a static method: the gradients of the leading arguments
    differentiable                how many of the leading outputs carry one; 1 by default
"""

import numbers
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from megatron_kernels.backends import backend_for
from megatron_kernels.runtime import prebuild, replay
from megatron_kernels.runtime.kernel import replays
from megatron_kernels.runtime.launch import Launch

NAMESPACE = "megatron_kernels"
_library = torch.library.Library(NAMESPACE, "DEF")

# Fake tensors, make_fx, tracing and every other mode add a key to these. In torch 2.4 no two sets
# are equal, so there every call goes through the dispatcher.
_dispatch_keys = torch._C._dispatch_tls_local_include_set
_USUAL_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect) | torch._C.DispatchKeySet(
    torch._C.DispatchKey.ADInplaceOrView
)

# An annotation's name in a schema and in a message, and the Python types that it accepts.
_TYPES: dict[object, tuple[str, str, tuple[type, ...]]] = {
    Tensor: ("Tensor", "a tensor", (Tensor,)),
    Tensor | None: ("Tensor?", "a tensor or None", (Tensor, type(None))),
    float: ("float", "a number", (float, int, numbers.Real)),
    int: ("int", "a whole number", (int,)),
    bool: ("bool", "True or False", (bool, int)),
    str: ("str", "a string", (str,)),
    torch.dtype: ("ScalarType", "a torch.dtype", (torch.dtype,)),
    torch.dtype | None: ("ScalarType?", "a torch.dtype or None", (torch.dtype, type(None))),
}


def define(call_type: Any) -> Callable[..., Any]:
    """Registers the op, and returns the function that calls it."""
    name = re.sub("(?<=.)(?=[A-Z])", "_", call_type.__name__).lower()
    types = {field: _TYPES[hint] for field, hint in call_type.__annotations__.items()}
    results = len(typing.get_args(call_type.outputs.__annotations__["return"])) or 1
    defaults = {field: f"={value}" for field, value in call_type._field_defaults.items()}
    parameters = ", ".join(f"{types[f][0]} {f}{defaults.get(f, '')}" for f in types)
    _library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})")
    op = getattr(getattr(torch.ops, NAMESPACE), name).default

    tensor_slots = [i for i, kind in enumerate(types.values()) if Tensor in kind[2]]
    accepted = [kind[2] for kind in types.values()]

    def run(call: Any) -> Any:
        """Below autograd. A repeated call skips the dispatcher, unless a mode is watching."""
        unwatched = _dispatch_keys() == _USUAL_KEYS and prebuild.state.recording is None
        if unwatched and (repeat := replays.get(replay.signature(call, tensor_slots))):
            return repeat(call)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*call)

    function = _autograd_function(call_type, name, run)
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def execute(*args: Any) -> Any:
        return _execute(call_type(*args), tensor_slots)

    def fake(*args: Any) -> Any:
        arguments = call_type(*args)
        _check(arguments, tensor_slots)
        return arguments.outputs()

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*args)
        if not all(map(isinstance, args, accepted)):
            for value, (field, (_, wanted, kinds)) in zip(args, types.items(), strict=False):
                if not isinstance(value, kinds):
                    raise TypeError(f"{field} must be {wanted}, not {type(value).__name__}")
        if torch._C._are_functorch_transforms_active():
            return function.apply(*args)  # whose Python part is there for this case, and is slow
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return apply(*args)
        return run(call_type(*args))

    _library.impl(name, execute, "CompositeExplicitAutograd")
    _library.impl(name, function.apply, "Autograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return call


def _check(call: Any, tensor_slots: Sequence[int]) -> bool:
    """Raises on bad arguments. Returns whether any is fp64, for which there are no kernels."""
    device = call[0].device
    has_fp64 = False
    for slot in tensor_slots:
        tensor = call[slot]
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(
                f"{call._fields[slot]} is on {tensor.device}, "
                f"but must be on {device} with {call._fields[0]}"
            )
        if tensor.layout is not torch.strided:
            raise TypeError(f"{call._fields[slot]} is {tensor.layout}, but must be a dense tensor")
        has_fp64 |= tensor.dtype is torch.float64
    call.check()
    return has_fp64


def _execute(call: Any, tensor_slots: Sequence[int]) -> Any:
    recording = prebuild.state.recording
    key = None if recording else replay.signature(call, tensor_slots)
    if repeat := replays.get(key):
        return repeat(call)

    has_fp64 = _check(call, tensor_slots)
    first = call[0]
    device = first.device
    result = call.outputs()
    outputs = result if type(result) is tuple else (result,)
    has_fp64 |= outputs[0].dtype is torch.float64
    backend = (recording and recording.backend) or backend_for(device)
    if first.numel() == 0:
        for output in outputs:
            output.zero_()
    elif backend.compiled and not has_fp64 and hasattr(call, "launch"):
        launch = Launch(backend, device)
        call.launch(launch, *outputs)
        if key and launch.launched:
            replay.remember(key, call, outputs, launch.launched)
    elif recording is None:
        values = call.formula()
        for output, value in zip(outputs, values if outputs is result else (values,), strict=True):
            if value is not None:
                output.copy_(value.reshape(output.shape))
    return result


def _autograd_function(call_type: Any, name: str, run: Callable[[Any], Any]) -> Any:
    has_gradient = hasattr(call_type, "backward")
    differentiable = getattr(call_type, "differentiable", 1)

    def forward(ctx: Any, *args: Any) -> Any:
        call = call_type(*args)
        result = run(call)
        if has_gradient:
            outputs = result if type(result) is tuple else (result,)
            ctx.set_materialize_grads(False)  # or each statistic would get a gradient of zeros
            ctx.mark_non_differentiable(*outputs[differentiable:])
            call.save(ctx, *outputs)
        return result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not has_gradient:
            raise RuntimeError(
                f"{NAMESPACE}::{name} has no gradient, so double backward cannot pass through "
                "it. Use torch's own ops in the part of the model that needs second derivatives"
            )
        needed = ctx.needs_input_grad
        grads = grads[:differentiable]
        found = () if all(g is None for g in grads) else call_type.backward(ctx, *grads)
        kept = [grad if need else None for grad, need in zip(found, needed, strict=False)]
        return (*kept, *[None] * (len(needed) - len(kept)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(call_type.__name__, (torch.autograd.Function,), methods)
