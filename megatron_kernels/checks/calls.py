"""Compares a model's own calls of our ops, on a few rows, with the same calls on the formulas."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.backends import backend_for, use_backend
from megatron_kernels.checks.accuracy import row_error, seeded
from megatron_kernels.checks.cases import as_tuple
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.ops import launch_counts
from megatron_kernels.ops.permute import list_places
from megatron_kernels.runtime import prebuild

_MOST = 8  # places on each axis of a sample but the last
# A sample involves no other rank, and has no scale at which a softmax would be all noise.
# Nor does it add to the model's own sums, or destroy the inputs that the formula gets next.
_REPLACED = {
    "group": None,
    "scale": 0.5,
    "main_grad": None,
    "broken_promises": None,
    "overwrite_logits": False,
}
# The ops of experts, and the position of their `probs`. Only their first argument chooses a kernel.
_ROUTED = {"permute_tokens": 3, "unpermute_tokens": 2, "weighted_gated_activation": 1}


class FirstCalls:
    """Builds and checks the kernels of each kind of call, before the first such call is made."""

    def __init__(self) -> None:
        self._kinds: set[tuple[Any, ...]] = set()
        self._sound: set[prebuild.Request] = set()

    def check(
        self, name: str, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Raises if a kernel of this call is wrong. `name` is the one to give `--disable`."""
        is_routed = getattr(op, "__name__", "") in _ROUTED
        kinds = (_kind(args[0]), *map(type, args)) if is_routed else map(_kind, args)
        kind = (op, torch.is_grad_enabled(), *kinds, *map(_kind, kwargs.values()))
        if kind in self._kinds:
            return
        x, has_gradients = args[0], torch.is_grad_enabled()
        backend = backend_for(x.device)
        is_real = type(x) is Tensor and x.numel() and prebuild.state.recording is None
        if not (backend.compiled and is_real) or is_capturing(x.device):
            return
        with apart_from_training():
            call = _sample(op, args, kwargs, has_gradients)
            with prebuild.recording() as recorded:
                _both_passes(call, x.device)
            if not self._sound.issuperset(recorded.requests):
                recorded.build()  # forward and backward side by side
                if fault := disagreement(call, x.device):
                    raise MegatronKernelsError(
                        f"a kernel disagrees with its formula on {socket.gethostname()}, "
                        f"{backend.device_name(x.device)} ({x.device}, backend {backend.name}): "
                        f"{fault}. To train without it, give `run` the option `--disable {name}`. "
                        "Please also run `megatron-kernels report` on that device, and attach its "
                        "folder to a bug report."
                    )
        self._sound.update(recorded.requests)
        self._kinds.add(kind)


def _kind(value: Any) -> Any:
    """Returns as much of an argument as can choose a kernel."""
    if isinstance(value, Tensor):
        is_rows = value.dtype.is_floating_point and value.dim() > 0
        return value.dtype, value.requires_grad, is_rows and value.shape[-1]
    return value != 0 if isinstance(value, float) else value


def _sample(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_gradients: bool
) -> partial[Any]:
    """Returns the call on a few rows of random values. Widths and dtypes choose the kernels."""
    generator, words = torch.Generator(args[0].device).manual_seed(0), args[0].shape[-1]

    def like(value: Any, shape: tuple[int, ...] = (), spread: float = 0) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_words = not value.dtype.is_floating_point and value.dtype.itemsize > 1
        rows = value.shape if is_words else value.shape[:-1]
        shape = shape or (*(min(size, _MOST) for size in rows), *value.shape[len(rows) :])
        uniform = torch.rand(shape, generator=generator, device=value.device)
        if not value.dtype.is_floating_point:  # a mask has one byte an element
            return (uniform * (words - 1) if is_words else uniform < 0.25).to(value.dtype)
        values = 1 + (spread or (8 if rows else 1)) * (uniform - 0.5)  # which suit a weight too
        return values.to(value.dtype).requires_grad_(value.requires_grad and has_gradients)

    options = {key: _REPLACED[key] if key in _REPLACED else like(x) for key, x in kwargs.items()}
    name = getattr(op, "__name__", "")
    if name in _ROUTED:
        return partial(_routed_sample(name, op, args, like), **options)
    if name != "linear_cross_entropy":
        return partial(op, *map(like, args), **options)
    hidden, weight, *rest = args  # here the kernels' rows are as wide as the weight is long
    words = len(weight)
    if options.get("token_weights") is not None:  # a broken promise, so that every kernel works
        options["token_weights"] = like(rest[0]).float()
    factors = like(hidden[..., :_MOST]), like(weight, (words, min(hidden.shape[-1], _MOST)), 0.25)
    return partial(op, *factors, *map(like, rest), **options)


def _routed_sample(
    name: str, op: Callable[..., Any], args: tuple[Any, ...], like: Callable[..., Any]
) -> partial[Any]:
    """Returns a call of an op of experts, whose tensors must agree on one routing."""
    x, probs = args[0], (*args, None)[_ROUTED[name]]
    rows = 3 * _MOST  # of which the routing leaves some empty
    if name == "weighted_gated_activation":
        return partial(op, like(x, (rows, x.shape[-1])), like(probs, (rows,)))
    routing_map = like(x.new_empty((), dtype=torch.bool), (_MOST, _MOST))

    def permute(x: Tensor, probs: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(y for y in op(x, routing_map, rows, probs)[:2] if y is not None)

    def unpermute(x: Tensor, probs: Tensor | None) -> Tensor:
        return op(x, list_places(routing_map, rows)[0], probs)

    if name == "permute_tokens":
        return partial(permute, like(x, (_MOST, x.shape[-1])), like(probs, routing_map.shape))
    return partial(unpermute, like(x, (rows, x.shape[-1])), like(probs, (rows,)))


@contextlib.contextmanager
def apart_from_training() -> Iterator[None]:
    """Lets a check use autograd amid a forward pass, unseen by that pass's recomputation."""
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_hooks:
        yield


def is_capturing(device: torch.device) -> bool:
    """Says whether a graph is being recorded, during which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def disagreement(call: partial[Any], device: torch.device) -> str | None:
    """Returns what differs in the results or the gradients, or None.

    It leaves the generators and the counts of launches as they were.
    """
    counts = launch_counts.copy()
    try:
        actual = _both_passes(call, device)
        kernels = ", ".join(kernel for _, kernel in launch_counts - counts)
    finally:
        launch_counts.clear()
        launch_counts.update(counts)
    with use_backend("torch"):
        expected = _both_passes(call, device)
    # Both compute in fp32 and round once, so few elements differ, and those by one step.
    spacing = max(2**-14, *(torch.finfo(tensor.dtype).eps for tensor in actual.values()))
    for (name, ours), truth in zip(actual.items(), expected.values(), strict=True):
        worst = row_error(ours, truth.double())
        overall = float(torch.dist(ours.double(), truth.double()) / truth.double().norm())
        if worst > 4 * spacing or overall > spacing:
            return f"{kernels}: {name}, {_describe(ours)}, is off by {worst:.2%}"
    return None


def _both_passes(call: partial[Any], device: torch.device) -> dict[str, Tensor]:
    arguments = (*call.args, *call.keywords.values())
    leaves = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    with seeded(device, 0):
        outputs = as_tuple(call())
        found = {f"result {i}": y for i, y in enumerate(outputs, start=1)}
        if outputs := tuple(y for y in outputs if y.requires_grad):
            gradients = torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)))
            found |= {f"gradient {i}": dx for i, dx in enumerate(gradients, start=1)}
    return {name: tensor.detach().cpu() for name, tensor in found.items()}  # some GPUs lack fp64


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
