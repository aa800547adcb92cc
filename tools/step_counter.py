"""Counts what a training step would ask of a GPU, on a CPU: launches, bytes, products and memory.

The model has its real size, but an op on a large tensor only allocates its result. A launch takes
the time of its bytes or of its arithmetic, whichever is longer, at an H200's rates. The sum of
those times is the step's floor: a bound, and no timing. There is no cache: an element that an index
names twice is moved twice. tools/time_step.py is the command.
"""

import collections
import dataclasses
import math
import sys
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_kernels.attention import choice, kernels
from megatron_kernels.attention.documents import DocumentMask
from megatron_kernels.distributed import devices
from megatron_kernels.ops import products
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import call_types

BYTES_A_SECOND = 4.27e12  # of a large copy on an H200
FLOPS = 788e12  # of a large bf16 matrix product there
MEMORY = 140 * 2**30  # bytes

_LARGE = 2**16  # elements
_NO_LAUNCH = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("_unsafe_view", "lift_fresh", "_local_scalar_dense", "scalar_tensor"),
    *("is_pinned", "is_same_size"),
}
_READS_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_READS_WHAT_IT_WRITES = {"embedding", "index", "index_select", "gather"}
# Autograd adds in place, unless a dispatch mode such as ours is watching. So both count alike.
_ADDS_AT_INDEX = {"index_add", "index_add_", "scatter_add", "scatter_add_"}
_OVERWRITES_FIRST = {"copy_", "zero_", "fill_"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_FOLLOWS_ROUTING = {"clone", "sum", "masked_select"}  # whose values decide the experts' shapes


@dataclasses.dataclass
class Tally:
    launches: int = 0
    bytes: int = 0
    seconds: float = 0.0


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Returns the total bytes of these tensors, counting an expanded axis once."""
    return sum(
        t.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(t.shape, t.stride(), strict=True))
        for t in tensors
    )


def _is_routing_map(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool and tensor.dim() == 2


def _allocate_only(op: Any, args: Any, kwargs: Any) -> Any:
    """Allocates an op's results without computing them.

    Small ones are filled with ones, so that a loss or a norm stays finite.
    """
    if "out" in kwargs:
        return kwargs["out"]
    real_of: dict[Tensor, Tensor] = {}

    def on_meta(tensor: Tensor) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        real_of[twin] = tensor
        return twin

    def on_cpu(twin: Tensor) -> Tensor:
        if twin in real_of:  # the op works in place
            return real_of[twin]
        result = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype)
        return result if twin.numel() > _LARGE else result.fill_(1)

    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    return tree_map_only(Tensor, on_cpu, op(*args, **kwargs))


def _traffic(op: Any, args: Sequence[Any], kwargs: Any, outputs: list[Tensor]) -> int:
    name, inputs = op._opname, _tensors((args, {**kwargs, "out": None}))
    read, written = _bytes(inputs), _bytes(outputs)
    if name in _READS_NOTHING:
        return written
    if name in _READS_WHAT_IT_WRITES:
        return 2 * written
    if name in _ADDS_AT_INDEX:  # it reads and writes a sum for each element that it adds
        _, index, source = inputs
        return _bytes([index]) + 3 * _bytes([source])
    if name == "index_put_":
        return 2 * _bytes(inputs[1:])
    if name in _OVERWRITES_FIRST or (name in _PRODUCTS and kwargs.get("beta") == 0):
        return read - _bytes(inputs[:1]) + written
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    if named.get("copy_values") is False:  # it leaves the values, which are as large as the keys
        return read - _bytes(outputs[1:2]) + written
    if name == "split_qkv_backward" and named["qkv"] is not None:  # no norm needs the values
        return read - _bytes([named["dv"]]) + written
    return read // 2 + written if named.get("causal") else read + written


class _CountedLaunch(Launch):
    """Counts a kernel inside an op of several steps. It moves each tensor that it is given."""

    def __init__(self, counter: "Counter") -> None:
        super().__init__(None, torch.device("cpu"))
        self._counter = counter

    def another(self) -> Launch:
        return _CountedLaunch(self._counter)

    def run(self, kernel: Any, *_: Any, **__: Any) -> None:
        idle = kernel.name == "redo_weight_gradient"  # unless a promise is broken
        self._counter.count(
            f"megatron_kernels::{kernel.name}", 0 if idle else _bytes(self._tensors)
        )


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tallies: dict[str, Tally] = collections.defaultdict(Tally)
        self.peak_bytes = 0
        self.largest_square = 0  # the side of the largest tensor whose last two axes are alike
        self._sizes: dict[int, int] = {}  # of the live storages
        self._live_bytes = 0

    def restart(self) -> None:
        self.tallies.clear()
        self.peak_bytes = self._live_bytes

    def count(self, name: str, moved: int, flops: float = 0) -> None:
        tally = self.tallies[name]
        tally.launches += 1
        tally.bytes += moved
        tally.seconds += max(moved / BYTES_A_SECOND, flops / FLOPS)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._opname, kwargs or {}
        if name in ("_fused_adamw_", "_fused_adam_"):  # reads four tensors, and writes three
            return self.count(f"aten::{name}", 7 * _bytes(args[0]))
        if op.namespace == "megatron_kernels" and hasattr(call_types.get(name), "fill"):
            return self._step_through(call_types[name](*args, **kwargs))
        launches = op.namespace in ("aten", "megatron_kernels")
        launches = launches and not op.is_view and name not in _NO_LAUNCH
        sizes = [t.numel() for t in _tensors((args, kwargs))]
        sizes += [math.prod(args[0])] if name in ("zeros", "ones", "full") else []
        # The norm of a gradient that was never computed could make DeepSpeed skip the step.
        skips = launches and (max(sizes, default=0) > _LARGE or "norm" in name)
        skips = skips or op._overloadname == "dtype_out"  # a product that only a GPU has
        if name in _FOLLOWS_ROUTING and any(map(_is_routing_map, _tensors(args))):
            skips = False
        if skips and name == "equal":  # of values that were never computed
            return True
        result = _allocate_only(op, args, kwargs) if skips else op(*args, **kwargs)
        if skips and name == "any":  # so a dense mask counts as hiding just the future
            result.zero_()
        outputs = _tensors(result)
        for output in outputs:
            if type(output) is not DocumentMask:  # which has no memory
                self._watch(output.untyped_storage())
                if output.dim() > 1 and output.shape[-1] == output.shape[-2]:
                    self.largest_square = max(self.largest_square, output.shape[-1])
        if launches:
            depth = _tensors(args)[-1].shape[-2] if name in _PRODUCTS else 0
            flops = 2 * outputs[0].numel() * depth if depth else 0
            self.count(f"{op.namespace}::{name}", _traffic(op, args, kwargs, outputs), flops)
        return result

    def _step_through(self, call: Any) -> Any:
        """Counts the products, kernels and scratch memory of one of our ops of several steps."""
        with self:
            result = call.outputs()
            call.fill(_CountedLaunch(self), *_tensors(result))
        for output in _tensors(result):
            if output.numel() <= _LARGE:
                output.fill_(output.dtype != torch.bool)  # or it would report a broken promise
        return result

    def _watch(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._sizes:
            self._sizes[key] = storage.nbytes()
            self._live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
            weakref.finalize(storage, self._release, key)

    def _release(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)


class _FlashAttention(torch.autograd.Function):
    """A dummy attention with the cost and saved tensors of a GPU's fused kernel.

    Backward has five products to forward's two.
    """

    @staticmethod
    def forward(ctx: Any, counter: Counter, keys: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`keys` is how many a query sees, on average."""
        context = torch.empty_like(q)
        ctx.counter, ctx.flops = counter, 4 * q.numel() * keys
        ctx.save_for_backward(q, k, v, context)
        counter.count("sdpa", _bytes((q, k, v, context)), ctx.flops)
        return context

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        ctx.counter.count("sdpa", 2 * _bytes(saved), 2.5 * ctx.flops)
        return None, None, *(torch.empty_like(x) for x in saved[:3])


def route_evenly(router: Any) -> None:
    """Gives each of core's experts as many tokens, since the router's scores are never computed."""
    theirs = router.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        probs, routing_map = theirs(self, *args, **kwargs)
        with _disable_current_modes():
            tokens, experts = map(torch.arange, routing_map.shape)
            routing_map.copy_((experts - tokens[:, None] * self.topk) % len(experts) < self.topk)
        return probs, routing_map

    router.forward = forward


def use_gpu_kernels(counter: Counter) -> None:
    """Makes attention, dropout and sums of products count as on a GPU, which has other kernels."""

    def attention(q: Tensor, k: Tensor, v: Tensor, *_: Any, is_causal: bool, **__: Any) -> Tensor:
        return _FlashAttention.apply(counter, k.shape[-2] / (2 if is_causal else 1), q, k, v)

    def varlen(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, *_: Any, **options: Any) -> Tensor:
        window, pairs = options["window_size"][0], 0.0
        for length in bounds.diff().tolist():
            seen = length if window < 0 else min(length, window + 1)
            pairs += seen * (length - seen / 2)
        return _FlashAttention.apply(counter, pairs / len(q), q, k, v)

    def examine(problem: Any) -> kernels.Verdict:
        is_packed = (problem.documents or problem.windowed) and not problem.masked
        has_groups = problem.layouts[0][0] != problem.layouts[1][0]
        return kernels.Verdict(None, has_groups, kernels.VARLEN if is_packed else "FLASH_ATTENTION")

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    F.scaled_dot_product_attention, F.dropout = attention, dropout
    products.multiplies_into_fp32 = lambda device, dtype: True
    choice.examine, devices.memory_bytes = examine, lambda device: MEMORY
    sys.modules["torch.nn.attention.varlen"] = types.SimpleNamespace(varlen_attn=varlen)
