"""One entry for each way of calling an op. `test`, `bench` and `build` all work from this list."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.ops.activation import ACTIVATIONS

DROPOUT_P = 0.1
SCALE = 0.25
EPS = 1e-5
LABEL_SMOOTHING = 0.1
FEATURES = (
    64  # of linear_cross_entropy's input: so few that the logits, not the products, take the time
)

EXPERTS, EXPERTS_A_TOKEN = 16, 4
QUERIES_PER_GROUP = 4

Inputs = dict[str, Tensor]
Drop = Callable[[Tensor], Tensor]


class Dtypes(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    other: torch.dtype  # of a norm's output, or of a residual

    @classmethod
    def all(cls, dtype: torch.dtype) -> "Dtypes":
        return cls(dtype, dtype, dtype)


@dataclass
class Maker:
    """Makes seeded random inputs, without touching torch's own generators."""

    shape: tuple[int, ...]
    dtypes: Dtypes
    device: torch.device
    seed: int = 0

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(self.seed)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def x(self, spread: float = 1.0, parts: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        shape = (*self.shape[:-1], parts * self.shape[-1])
        return self.normal(shape, dtype or self.dtypes.x).mul_(spread).add_(0.5).requires_grad_()

    def parameter(self, centre: float, parts: int = 1) -> Tensor:
        values = self.uniform(parts * self.shape[-1]) - 0.5 + centre
        return values.to(self.dtypes.parameters).requires_grad_()

    def mask(self) -> Tensor:
        """Returns a random attention mask that all heads share, as Megatron's is."""
        return self.uniform(self.shape[0], 1, *self.shape[2:]) < 0.25


@dataclass(frozen=True)
class Workload:
    name: str
    op: str  # what --ops calls it
    inputs: Callable[[Maker], Inputs]  # Maker's shape has four axes
    fused: Callable[..., Any]  # takes the dtypes, then the inputs by name
    eager: Callable[..., Any]  # in plain torch; takes a dropout function, then the inputs
    passes: tuple[float, float]  # the least traffic each way, in tensors of Maker's shape
    mixes: str = ""  # which fields of Dtypes, other than x, it has a use for
    causal: bool = False
    drops: bool = False
    least_width: int = 1
    model_width: int = 2048  # at which the quick test meets the kernels of a real model
    like: str = ""  # a workload whose kernels differ from these only in an element's arithmetic


def _softmax(name: str, masked: bool, causal: bool, drops: bool) -> Workload:
    def inputs(make: Maker) -> Inputs:
        return {"x": make.x(spread=8), **({"mask": make.mask()} if masked else {})}

    def fused(_: Dtypes, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return mk.scaled_masked_softmax(x, mask, SCALE, causal=causal, dropout_p=DROPOUT_P * drops)

    def eager(drop: Drop, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if causal:
            queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
            future = keys > queries[:, None] + len(keys) - len(queries)
            mask = future if mask is None else mask | future
        if mask is None:
            return drop(torch.softmax(x * SCALE, -1))
        y = torch.softmax((x * SCALE).masked_fill(mask, torch.finfo(x.dtype).min), -1)
        return drop(y.masked_fill(mask, 0))

    return Workload(name, "softmax", inputs, fused, eager, (2, 3), causal=causal, drops=drops)


def _eager_norm(x: Tensor, weight: Tensor, norm_bias: Tensor | None = None) -> Tensor:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if norm_bias is None:
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), EPS)
    return F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), norm_bias.to(dtype), EPS)


def _norm_parameters(make: Maker, rms: bool) -> Inputs:
    return {"weight": make.parameter(1), **({} if rms else {"norm_bias": make.parameter(0)})}


def _norm(op: str, from_output: bool) -> Workload:
    def inputs(make: Maker) -> Inputs:
        return {"x": make.x(spread=2), **_norm_parameters(make, op == "rms_norm")}

    def fused(dtypes: Dtypes, x: Tensor, **parameters: Tensor) -> Tensor:
        options = {"eps": EPS, "out_dtype": dtypes.other, "memory_efficient": from_output}
        return getattr(mk, op)(x, x.shape[-1], *parameters.values(), **options)

    def eager(_: Drop, x: Tensor, **parameters: Tensor) -> Tensor:
        return _eager_norm(x, **parameters)

    name = f"{op}_from_output" if from_output else op
    return Workload(name, op, inputs, fused, eager, (2, 3), mixes="parameters other")


def _activation(name: str, op: str, fused: Any, eager: Any, parts: int, like: str = "") -> Workload:
    return Workload(
        name,
        op,
        lambda make: {"x": make.x(2, parts), "bias": make.parameter(0, parts)},
        lambda _, x, bias: fused(x, bias),
        lambda _, x, bias: eager(x + bias),
        passes=(1 + parts, 1 + 2 * parts),
        mixes="parameters",
        like=like,
    )


def _gated(activation: str) -> Workload:
    def eager(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return ACTIVATIONS[activation].value(a) * b

    if activation == "silu":
        return _activation("swiglu", "swiglu", mk.swiglu, eager, 2)
    fused = partial(mk.gated_activation, activation=activation)
    return _activation(f"gated_{activation}", "gated_activation", fused, eager, 2, like="swiglu")


def _dropout_add(norm: str = "", from_output: bool = False) -> Workload:
    op = f"bias_dropout_add_{norm}".rstrip("_")

    def inputs(make: Maker) -> Inputs:
        residual = make.x(dtype=torch.promote_types(make.dtypes.x, make.dtypes.other))
        parameters = _norm_parameters(make, norm == "rms_norm") if norm else {}
        return {"x": make.x(), "bias": make.parameter(0), "residual": residual, **parameters}

    def normed_dtype(x: Tensor, bias: Tensor, residual: Tensor) -> torch.dtype:
        """Returns the dtype of the norm's output: the parameters' if the residual is fp32.

        That covers autocast, which leaves all but x in fp32.
        """
        return bias.dtype if residual.dtype == torch.float32 else x.dtype

    def fused(_: Dtypes, x: Tensor, bias: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
        options = (
            {**parameters, "eps": EPS, "out_dtype": normed_dtype(x, bias, residual)} if norm else {}
        )
        saving = {"memory_efficient": True} if from_output else {}
        return getattr(mk, op)(x, bias, residual, DROPOUT_P, **options, **saving)

    def eager(drop: Drop, x: Tensor, bias: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
        total = (residual + drop(x + bias)).to(residual.dtype)
        if not norm:
            return total
        return _eager_norm(total, **parameters).to(normed_dtype(x, bias, residual)), total

    passes = (4, 5) if norm else (3, 2)
    name = f"{op}_from_output" if from_output else op
    return Workload(name, op, inputs, fused, eager, passes, "parameters other", drops=True)


def _target(make: Maker) -> Tensor:
    return (make.uniform(*make.shape[:-1]) * make.shape[-1]).long().clamp(max=make.shape[-1] - 1)


def _eager_loss(x: Tensor, target: Tensor, z_loss: float = 0, soft_cap: float = 0) -> Tensor:
    logits = x.flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32))
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    smoothing = LABEL_SMOOTHING
    loss = F.cross_entropy(logits, target.flatten(), reduction="none", label_smoothing=smoothing)
    if z_loss:
        loss = loss + z_loss * logits.logsumexp(-1).square()
    return loss.view(target.shape)


def _cross_entropy(name: str, like: str = "", **options: Any) -> Workload:
    return Workload(
        name,
        "cross_entropy",
        lambda make: {"x": make.x(spread=3), "target": _target(make)},
        lambda _, x, target: mk.vocab_parallel_cross_entropy(x, target, LABEL_SMOOTHING, **options),
        lambda _, x, target: _eager_loss(x, target, **options),
        passes=(1, 2),
        like=like,
    )


def _output_layer(make: Maker, features: int) -> Inputs:
    x = make.normal((*make.shape[:-1], features), make.dtypes.x)
    weight = make.normal((make.shape[-1], features), make.dtypes.parameters).mul_(features**-0.5)
    return {"x": x.requires_grad_(), "weight": weight.requires_grad_()}


def _linear_cross_entropy() -> Workload:
    """Returns the workload of linear_cross_entropy, whose case shape is that of the logits."""

    def inputs(make: Maker) -> Inputs:
        return {**_output_layer(make, FEATURES), "bias": make.parameter(0), "target": _target(make)}

    def fused(_: Dtypes, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return mk.linear_cross_entropy(x, weight, target, LABEL_SMOOTHING, bias=bias)

    def eager(_: Drop, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return _eager_loss(F.linear(x, weight.to(x.dtype), bias.to(x.dtype)), target)

    name = "linear_cross_entropy"
    return Workload(name, name, inputs, fused, eager, passes=(2, 6), mixes="parameters")


def _linear_in_three_products() -> Workload:
    """Returns the workload that keeps its promise: its result is the masked mean loss."""

    def inputs(make: Maker) -> Inputs:
        # A job's features for a job's tokens, so that the timing is of the products.
        features = 2048 if math.prod(make.shape[:-1]) >= 4096 else FEATURES
        weights = (make.uniform(*make.shape[:-1]) < 0.9).float()
        return {**_output_layer(make, features), "target": _target(make), "weights": weights}

    def fused(_: Dtypes, x: Tensor, weight: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        loss = mk.linear_cross_entropy(x, weight, target, LABEL_SMOOTHING, token_weights=weights)
        return (loss * weights).mean()

    def eager(_: Drop, x: Tensor, weight: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        return (_eager_loss(F.linear(x, weight), target) * weights).mean()

    op = "linear_cross_entropy"
    return Workload(f"{op}_promised", op, inputs, fused, eager, passes=(6, 0), like=op)


def _tables(make: Maker, dtype: torch.dtype) -> Inputs:
    """Returns cos and sin, with positions on the first axis. An odd last feature is not rotated."""
    angles = make.uniform(make.shape[0], 1, 1, make.shape[-1] // 2 * 2) * 2 * math.pi
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def _rotary_inputs(make: Maker) -> Inputs:
    tables = _tables(make, make.dtypes.parameters)
    return {"x": make.x(), **tables}


def _eager_rotary(_: Drop, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = rotated.chunk(2, -1)
    return torch.cat([rotated * cos + torch.cat([-b, a], -1) * sin, rest], -1)


def _rotary_qk() -> Workload:
    """Returns the workload that rotates queries x and keys k.

    The third axis of k has one head, which all those of x share.
    """

    def inputs(make: Maker) -> Inputs:
        k = make.normal((*make.shape[:2], min(1, make.shape[2]), make.shape[3]), make.dtypes.x)
        return {**_rotary_inputs(make), "k": k.requires_grad_()}

    def fused(_: Dtypes, x: Tensor, cos: Tensor, sin: Tensor, k: Tensor) -> Any:
        return mk.rotary_embedding_qk(x, k, cos, sin)

    def eager(drop: Drop, x: Tensor, cos: Tensor, sin: Tensor, k: Tensor) -> Any:
        return _eager_rotary(drop, x, cos, sin), _eager_rotary(drop, k, cos, sin)

    passes = (2.25, 2.25)  # with the eight heads that are timed
    return Workload(
        "rotary_qk", "rotary", inputs, fused, eager, passes, "parameters", least_width=2
    )


def _split_qkv() -> Workload:
    """Returns the workload whose case shape is that of the keys."""
    heads = QUERIES_PER_GROUP + 2

    def inputs(make: Maker) -> Inputs:
        weights = {"q_weight": make.parameter(1), "k_weight": make.parameter(1)}
        tables = _tables(make, torch.promote_types(make.dtypes.x, torch.float32))
        return {"x": make.x(2, heads), **tables, **weights}

    def fused(_: Dtypes, x: Tensor, **others: Any) -> Any:
        return mk.split_qkv(x, QUERIES_PER_GROUP, eps=EPS, **others)

    def eager(drop: Drop, x: Tensor, cos: Tensor, sin: Tensor, **weights: Tensor) -> Any:
        q, k, v = x.unflatten(-1, (heads, -1)).split([QUERIES_PER_GROUP, 1, 1], -2)
        q, k = (
            _eager_rotary(drop, _eager_norm(y.flatten(-3, -2), weights[name]), cos, sin).to(x.dtype)
            for y, name in ((q, "q_weight"), (k, "k_weight"))
        )
        return q, k, v.squeeze(-2).contiguous()

    name, passes = "split_qkv", (2 * heads, 3 * heads - 1)
    return Workload(
        name, name, inputs, fused, eager, passes, "parameters", least_width=2, model_width=128
    )


def _probs(make: Maker, *shape: int) -> Tensor:
    dtype = torch.promote_types(make.dtypes.x, torch.float32)
    return make.uniform(*shape).to(dtype).requires_grad_()


def _weighted(name: str, activation: str, like: str = "") -> Workload:
    def eager(_: Drop, x: Tensor, probs: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return (ACTIVATIONS[activation].value(a) * b * probs[..., None]).to(x.dtype)

    return Workload(
        name,
        "weighted_gated_activation",
        lambda make: {"x": make.x(2, parts=2), "probs": _probs(make, *make.shape[:-1])},
        lambda _, x, probs: mk.weighted_gated_activation(x, probs, activation=activation),
        eager,
        passes=(3, 5),
        like=like,
    )


def _routing_map(make: Maker) -> Tensor:
    return make.uniform(*make.shape[:-1], EXPERTS).argsort() < EXPERTS_A_TOKEN


def _marks(routing_map: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the token and the expert of each row, without waiting for the device."""
    by_expert = routing_map.flatten(0, -2).T
    tokens = by_expert.shape[1]
    marks = by_expert.flatten().argsort(descending=True, stable=True)[: tokens * EXPERTS_A_TOKEN]
    return marks % tokens, marks // tokens


def _permute() -> Workload:
    def inputs(make: Maker) -> Inputs:
        probs = _probs(make, *make.shape[:-1], EXPERTS)
        return {"x": make.x(), "routing_map": _routing_map(make), "probs": probs}

    def fused(_: Dtypes, x: Tensor, routing_map: Tensor, probs: Tensor) -> Any:
        rows = routing_map.numel() // EXPERTS * EXPERTS_A_TOKEN
        return mk.permute_tokens(x, routing_map, rows, probs)[:2]

    def eager(_: Drop, x: Tensor, routing_map: Tensor, probs: Tensor) -> Any:
        tokens, experts = _marks(routing_map)
        return x.flatten(0, -2).index_select(0, tokens), probs.flatten(0, -2)[tokens, experts]

    return Workload("permute", "permute", inputs, fused, eager, (1 + EXPERTS_A_TOKEN,) * 2)


def owners_of(places: Tensor) -> Tensor:
    """Returns the token of each row."""
    rows = places[..., -EXPERTS_A_TOKEN:].flatten().long()
    tokens = torch.arange(len(rows), device=rows.device) // EXPERTS_A_TOKEN
    return torch.empty_like(rows).scatter_(0, rows, tokens)


def _unpermute() -> Workload:
    """Returns the workload of the weighted sum, whose case shape is that of the tokens."""

    def inputs(make: Maker) -> Inputs:
        routing_map = _routing_map(make)
        owners, _ = _marks(routing_map)
        # What permute_tokens would return, made here so that the workload launches only its own op.
        rows = owners.argsort(stable=True).view(*make.shape[:-1], EXPERTS_A_TOKEN)
        places = F.pad(F.pad(rows, (1, 0), value=len(owners)), (1, 0), value=EXPERTS_A_TOKEN).int()
        x = make.normal((len(owners), make.shape[-1]), make.dtypes.x).requires_grad_()
        return {"x": x, "probs": _probs(make, len(x)), "places": places}

    def fused(_: Dtypes, x: Tensor, probs: Tensor, places: Tensor) -> Tensor:
        return mk.unpermute_tokens(x, places, probs)

    def eager(_: Drop, x: Tensor, probs: Tensor, places: Tensor) -> Tensor:
        weighted, shape = x * probs[:, None], (*places.shape[:-1], x.shape[1])
        zeros = weighted.new_zeros(shape).flatten(0, -2)
        return zeros.index_add(0, owners_of(places), weighted).to(x.dtype).view(shape)

    passes = (1 + EXPERTS_A_TOKEN, 1 + 2 * EXPERTS_A_TOKEN)
    return Workload("unpermute", "permute", inputs, fused, eager, passes)


_GELU_ERF = partial(mk.bias_gelu, approximate="none")
WORKLOADS = {
    workload.name: workload
    for workload in (
        _softmax("causal_softmax", masked=False, causal=True, drops=False),
        _softmax("masked_softmax", masked=True, causal=False, drops=False),
        _softmax("plain_softmax", masked=False, causal=False, drops=False),
        _softmax("causal_masked_softmax", masked=True, causal=True, drops=False),
        _softmax("causal_softmax_dropout", masked=False, causal=True, drops=True),
        _softmax("masked_softmax_dropout", masked=True, causal=False, drops=True),
        _norm("layer_norm", from_output=False),
        _norm("layer_norm", from_output=True),
        _norm("rms_norm", from_output=False),
        _norm("rms_norm", from_output=True),
        _activation("bias_gelu", "bias_gelu", mk.bias_gelu, partial(F.gelu, approximate="tanh"), 1),
        _activation("bias_gelu_erf", "bias_gelu", _GELU_ERF, F.gelu, 1, like="bias_gelu"),
        *map(_gated, ACTIVATIONS),
        _dropout_add(),
        _dropout_add("layer_norm"),
        _dropout_add("layer_norm", from_output=True),
        _dropout_add("rms_norm"),
        _cross_entropy("cross_entropy"),
        _cross_entropy("cross_entropy_capped", like="cross_entropy", z_loss=0.01, soft_cap=8.0),
        _linear_cross_entropy(),
        _linear_in_three_products(),
        Workload(
            "rotary",
            "rotary",
            _rotary_inputs,
            lambda _, x, cos, sin: mk.rotary_embedding(x, cos, sin),
            _eager_rotary,
            passes=(2, 2),
            mixes="parameters",
            least_width=2,
        ),
        _rotary_qk(),
        _split_qkv(),
        _weighted("weighted_swiglu", "silu"),
        _weighted("weighted_gated_gelu", "gelu", like="weighted_swiglu"),
        _permute(),
        _unpermute(),
    )
}
OPS = tuple(dict.fromkeys(workload.op for workload in WORKLOADS.values()))
