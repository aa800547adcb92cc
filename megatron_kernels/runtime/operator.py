"""Makes a torch.library op, with its fake kernel and autograd, from one class.

The class is a NamedTuple of the op's arguments, whose annotations give the schema. It has:

    check(self)                   raises on bad arguments
    outputs(self)                 allocates the results; this is also the fake kernel
    launch(self, launch, *outs)   fills them with a compiled kernel, if there is one
    formula(self)                 returns their values in plain torch; None skips one

An op of several steps has `fill(self, launch, *outs)` in place of the last two, and gets a `launch`
of None where kernels cannot run. Results are zero if the first argument is empty, or if there is
an `is_empty(self)` and it says so.

An op with a gradient also has:

    save(self, ctx, *outs)        keeps what backward needs
    backward(ctx, dy, …)          a static method: from the gradients of the leading outputs to
                                  those of the leading arguments
"""

import numbers
import re
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.backends import backend_for
from megatron_kernels.runtime import prebuild, replay, traced
from megatron_kernels.runtime.arguments import check_storage
from megatron_kernels.runtime.autograd import Gradient
from megatron_kernels.runtime.kernel import replays
from megatron_kernels.runtime.launch import Launch

NAMESPACE = "megatron_kernels"
_library = torch.library.Library(NAMESPACE, "DEF")
call_types: dict[str, Any] = {}  # each op's class, by the op's name

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results", covariant=True)


class Call(Protocol[Results]):
    def check(self) -> None: ...

    def outputs(self) -> Results: ...


class _Kind(NamedTuple):
    in_schema: str
    in_message: str
    accepted: tuple[type, ...]


_KINDS: dict[object, _Kind] = {
    Tensor: _Kind("Tensor", "a tensor", (Tensor,)),
    Tensor | None: _Kind("Tensor?", "a tensor or None", (Tensor, type(None))),
    float: _Kind("float", "a number", (float, int, numbers.Real)),
    int: _Kind("int", "a whole number", (int,)),
    int | torch.SymInt: _Kind("SymInt", "a whole number", (int, torch.SymInt)),  # a size
    bool: _Kind("bool", "True or False", (bool, int)),
    str: _Kind("str", "a string", (str,)),
    torch.dtype: _Kind("ScalarType", "a torch.dtype", (torch.dtype,)),
    torch.dtype | None: _Kind("ScalarType?", "a torch.dtype or None", (torch.dtype, type(None))),
}


def define(
    call_type: Callable[Arguments, Call[Results]], changes: str = ""
) -> Callable[Arguments, Results]:
    """Registers the op, and returns the function that calls it, with the class's arguments.

    `changes` names an argument that it writes to. It is then `<name>_in_place`, with no gradient.
    """
    operator = _Operator(call_type, changes)
    op, dynamic_op, call_eagerly = operator.op, operator.dynamic_op, operator.call_eagerly
    fields, float_fields = operator.fields, operator.float_fields

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return call_eagerly(call_type(*args, **kwargs))
        # torch 2.4 cannot trace a zip of unequal lengths.
        given = {**dict(zip(fields[: len(args)], args, strict=True)), **kwargs}
        if any(traced.may_change(given.get(field)) for field in float_fields):
            whole = call_type(*args, **kwargs)
            return dynamic_op(*traced.with_tensors(whole, fields, float_fields))
        return op(*args, **kwargs)

    return call


class _Operator:
    """One registered op and its layers.

    A call goes down through `call_eagerly`, autograd, `run`, the dispatcher and `execute`.
    """

    def __init__(self, call_type: Any, changes: str) -> None:
        self._call_type, self._changes = call_type, changes
        self._kinds = {field: _KINDS[hint] for field, hint in call_type.__annotations__.items()}
        if changes:
            kind = self._kinds[changes]
            in_schema = kind.in_schema.replace("Tensor", "Tensor(a!)")
            self._kinds[changes] = kind._replace(in_schema=in_schema)
        self._accepted = [kind.accepted for kind in self._kinds.values()]
        self._tensor_slots = [i for i, types in enumerate(self._accepted) if Tensor in types]

        self.fields = tuple(self._kinds)
        self.float_fields = tuple(f for f, kind in self._kinds.items() if kind is _KINDS[float])

        name = re.sub("(?<=.)(?=[A-Z])", "_", call_type.__name__).lower()
        name += "_in_place" if changes else ""
        call_types[name] = call_type
        self._gradient = Gradient(call_type, f"{NAMESPACE}::{name}")
        self.op = self._define(name)
        self.dynamic_op: Any = (
            self._define_dynamic(f"{name}_dynamic") if self.float_fields else None
        )

    def _define(self, name: str) -> Any:
        defaults = self._call_type._field_defaults
        parameters = [
            f"{kind.in_schema} {field}" + (f"={defaults[field]}" if field in defaults else "")
            for field, kind in self._kinds.items()
        ]
        op = self._register(name, parameters, self.execute, self._call_type)
        if torch_private.has_shortcuts:
            self._function = self._gradient.function(self.run)
            self._apply = torch_private.bare_apply(self._function)
            _library.impl(name, self._function.apply, "Autograd")
        elif not self._changes:
            self._gradient.register(op, self._call_type, _library)
        return op

    def _define_dynamic(self, name: str) -> Any:
        """Registers the op's twin, which takes a tensor for each float. See traced.py."""
        parameters = [
            f"{'Tensor' if field in self.float_fields else kind.in_schema} {field}"
            for field, kind in self._kinds.items()
        ]

        def with_floats_as(convert: Callable[[Tensor], Any], args: tuple[Any, ...]) -> Any:
            call = self._call_type(*args)
            return call._replace(**{f: convert(getattr(call, f)) for f in self.float_fields})

        def execute(*args: Any) -> Any:
            return self.execute(*with_floats_as(float, args))

        def make_call(*args: Any) -> Any:
            return with_floats_as(traced.Number, args)

        op = self._register(name, parameters, execute, make_call, traced.TAGS)
        if not self._changes:
            self._gradient.register(op, make_call, _library)
        return op

    def _register(
        self,
        name: str,
        parameters: list[str],
        execute: Callable[..., Any],
        make_call: Callable[..., Any],
        tags: tuple[Any, ...] = (),
    ) -> Any:
        def fake(*args: Any) -> Any:
            call = make_call(*args)
            self.check(call)
            return call.outputs()

        count = len(typing.get_args(self._call_type.outputs.__annotations__["return"])) or 1
        results = ", ".join(["Tensor"] * count)
        _library.define(f"{name}({', '.join(parameters)}) -> ({results})", tags=tags)
        _library.impl(name, execute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    def call_eagerly(self, call: Any) -> Any:
        if not all(map(isinstance, call, self._accepted)):
            if any(isinstance(value, traced.Number) for value in call):  # in dynamic_op's backward
                return self.dynamic_op(*traced.with_tensors(call, self.fields, self.float_fields))
            for value, (field, kind) in zip(call, self._kinds.items(), strict=True):
                if not isinstance(value, kind.accepted):
                    found = type(value).__name__
                    raise TypeError(f"{field} must be {kind.in_message}, not {found}")
        if not torch_private.has_shortcuts:
            return self.op(*call)
        if torch_private.functorch_is_active():
            return self._function.apply(*call)
        if torch.is_grad_enabled() or torch_private.forward_mode_is_active():
            return self._apply(*call)
        return self.run(call)

    def run(self, call: Any) -> Any:
        """Runs a call below autograd.

        A repeated call skips the dispatcher, unless a mode is watching.
        """
        unwatched = torch_private.dispatch_keys() == torch_private.USUAL_KEYS
        if unwatched and prebuild.state.recording is None:
            key, addresses = replay.signature(call, self._tensor_slots)
            if repeat := replays.get(key):
                return repeat(addresses)
        with torch_private.below_autograd():
            return self.op(*call)

    def execute(self, *args: Any) -> Any:
        call = self._call_type(*args)
        recording = prebuild.state.recording
        key, addresses = (None, []) if recording else replay.signature(call, self._tensor_slots)
        if repeat := replays.get(key):
            return repeat(addresses)

        self.check(call)
        has_fp64 = False
        for slot in self._tensor_slots:
            if call[slot] is not None:
                has_fp64 |= call[slot].dtype is torch.float64
                if key is None and recording is None:  # a freed tensor has no signature
                    check_storage(call._fields[slot], call[slot])
        result = call.outputs()
        outputs = result if type(result) is tuple else (result,)
        has_fp64 |= outputs[0].dtype is torch.float64

        device = call[0].device
        backend = (recording and recording.backend) or backend_for(device)
        launch = Launch(backend, device) if backend.compiled and not has_fp64 else None
        if launch is not None or recording is None:
            _fill(call, launch, outputs)
        if key and launch and launch.launched:
            replay.remember(key, call, outputs, launch.launched)
        return result

    def check(self, call: Any) -> None:
        device = call[0].device
        for slot in self._tensor_slots:
            tensor = call[slot]
            if tensor is None:
                continue
            name = self.fields[slot]
            if tensor.device != device:
                raise ValueError(
                    f"{name} is on {tensor.device}, but must be on {device} with {call._fields[0]}"
                )
            if tensor.layout is not torch.strided:
                raise TypeError(f"{name} is {tensor.layout}, but must be a dense tensor")
        call.check()


def _fill(call: Any, launch: Launch | None, outputs: tuple[Tensor, ...]) -> None:
    is_empty = call.is_empty() if hasattr(call, "is_empty") else call[0].numel() == 0
    if is_empty:
        for output in outputs:
            output.zero_()
    elif hasattr(call, "fill"):
        call.fill(launch, *outputs)
    elif launch is not None and hasattr(call, "launch"):
        call.launch(launch, *outputs)
    else:
        values = call.formula() if len(outputs) > 1 else (call.formula(),)
        for output, value in zip(outputs, values, strict=True):
            if value is not None:
                output.copy_(value.reshape(output.shape))
