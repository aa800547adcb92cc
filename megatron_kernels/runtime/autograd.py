"""Gives an op its gradient, from the `save` and `backward` of its class."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Gradient:
    def __init__(self, call_type: Any, op_name: str) -> None:
        self._call_type, self._op_name = call_type, op_name
        self._exists = hasattr(call_type, "backward")
        if self._exists:  # after ctx, it takes the gradient of each output that has one
            self._differentiable = len(inspect.signature(call_type.backward).parameters) - 1

    def save(self, ctx: Any, call: Any, result: Any) -> None:
        if not self._exists:
            return
        ctx.set_materialize_grads(False)  # or each statistic would get a gradient of zeros
        if type(result) is tuple:
            ctx.mark_non_differentiable(*result[self._differentiable :])
            call.save(ctx, *result)
        else:
            call.save(ctx, result)

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not self._exists:
            raise RuntimeError(
                f"{self._op_name} has no gradient, so double backward cannot pass through it. "
                "Use torch's own ops in the part of the model that needs second derivatives"
            )
        needed = ctx.needs_input_grad
        kept: list[Tensor | None] = [None] * len(needed)
        grads = grads[: self._differentiable]
        if grads[0] is not None or any(grad is not None for grad in grads):
            for slot, grad in enumerate(self._call_type.backward(ctx, *grads)):
                if needed[slot]:
                    kept[slot] = grad
        return tuple(kept)

    def register(self, op: Any, make_call: Callable[..., Any], library: Any) -> None:
        """Registers the gradient by torch's public API, which is slower to call than `function`."""

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            self.save(ctx, make_call(*inputs), output)

        torch.library.register_autograd(op, self.backward, setup_context=save, lib=library)

    def function(self, run: Callable[[Any], Any]) -> Any:
        """An autograd.Function around `run`, which computes a call's results."""
        call_type, save, count = self._call_type, self.save, len(self._call_type._fields)

        def forward(ctx: Any, *args: Any) -> Any:
            # The dispatcher leaves defaults out. With all there, the constructor is not needed.
            call = tuple.__new__(call_type, args) if len(args) == count else call_type(*args)
            result = run(call)
            save(ctx, call, result)
            return result

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.backward)}
        return type(call_type.__name__, (torch.autograd.Function,), methods)
