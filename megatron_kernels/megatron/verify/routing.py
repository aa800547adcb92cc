"""Sends each token to the same experts in every run, though rounding would choose others."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.patching import Function, is_a

_ROUTERS = ("TopKRouter", "TopKGate")  # megatron-core's and DeepSpeed's
_CHOOSERS = ((torch, "topk"), (Tensor, "topk"), (torch, "argmax"))


class Routing:
    """Keeps every choice that a router makes in the first run, and gives it to the later ones.

    Each run still computes its own scores, and their gradients.
    """

    def __init__(self) -> None:
        self._choices: list[Tensor] = []
        self._replay: Iterator[Tensor] | None = None
        self._restore = ExitStack()

    def attach(self, modules: Iterable[torch.nn.Module]) -> None:
        """Starts a run of the model that has these modules."""
        self._replay = iter(self._choices) if self._choices else None
        for module in modules:
            if is_a(module, *_ROUTERS):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(lambda *_: self._restore.close(), always_call=True)

    def _enter(self, *_: Any) -> None:
        for owner, name in _CHOOSERS:
            self._restore.callback(setattr, owner, name, theirs := getattr(owner, name))
            ours = partial(self._choose, theirs)
            setattr(owner, name, lambda *args, _ours=ours, **kwargs: _ours(*args, **kwargs))

    def _choose(self, theirs: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = theirs(input, *args, **kwargs)
        own = result if isinstance(result, Tensor) else result.indices
        if self._replay is None:
            dtype = torch.int16 if max(input.shape) < 2**15 else torch.int32
            self._choices.append(own.to(dtype).to("cpu", non_blocking=True))
            return result
        first = next(self._replay, None)
        if first is None or first.shape != own.shape:  # the runs differ, as verify will find
            return result
        chosen = first.to(own.device, non_blocking=True).long()
        if result is own:
            return chosen
        dim = args[1] if len(args) > 1 else kwargs.get("dim", -1)
        return type(result)((input.gather(dim, chosen), chosen))
