"""A layer's two residual sums, each in one kernel with the norm that it goes to.

The kernel leaves the norm's result in `norms.handover`. The norm's own forward takes it from there
only if it is given that very sum, unchanged, and otherwise computes as usual.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import dropout_add, norms
from megatron_kernels.megatron.fusions.fusion import Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_TRANSFORMER = "megatron.model.transformer"


def _add_and_normalize(norm: Any, *terms: Any) -> Tensor:
    options = {"weight": norm.weight, **norms.options(norm)}
    if norms.is_rms(norm):
        y, total = mk.bias_dropout_add_rms_norm(*terms, **options)
    else:
        options.update(norm_bias=norm.bias, memory_efficient=norms.saves_output(norm))
        y, total = mk.bias_dropout_add_layer_norm(*terms, **options)
    norms.handover.ready = norms.Precomputed(norm, total, norms.state_of(total), y)
    return total


def _call_for(norm: Any) -> Callable[..., Tensor] | None:
    # ZeRO-3 gathers a parameter only for its own module's forward.
    usable = norm is not None and norms.is_fused(norm) and not hasattr(norm.weight, "ds_id")
    return partial(_add_and_normalize, norm) if usable else None


def _forward(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    (following,) = vars(layer).get("_next_norm", [None])
    dropout_add.upcoming.calls = _call_for(layer.post_attention_layernorm), _call_for(following)
    try:
        return original(layer, *args, **kwargs)
    finally:
        dropout_add.upcoming.calls = ()


def _plan_after_attention(transformer: ModuleType) -> list[Edit]:
    if not {"norm", "dropout-add"} <= patching.record.applied - set(patching.record.refused):
        return []
    patching.expect_known(transformer, "ParallelTransformerLayer.forward")
    return [patching.wrap(transformer.ParallelTransformerLayer, "forward", _forward)]


def _obstacle(run: Run) -> str | None:
    return (
        run.why_not(dropout_add.DROPOUT_ADD)
        or run.why_not(norms.NORM)
        or run.given("sync_tp_duplicated_parameters")
        or ("--zero-stage 3" if run.option("zero_stage") == 3 else None)
    )


def _warm_up(run: Run) -> Calls:
    terms, hidden = dropout_add.warm_up_terms(run), run.args.hidden_size
    weight = run.empty(hidden)
    if norms.run_is_rms(run):
        yield mk.bias_dropout_add_rms_norm(*terms, weight=weight, out_dtype=run.dtype)
    else:
        options: dict[str, Any] = {
            "weight": weight,
            "norm_bias": run.empty(hidden),
            "out_dtype": run.dtype,
        }
        for saves in norms.ways_to_save(run):
            yield mk.bias_dropout_add_layer_norm(*terms, **options, memory_efficient=saves)


def _link(layers: Iterable[Any]) -> None:
    if not Run.current().uses(NEXT_NORM):
        return
    for layer, following in itertools.pairwise(layers):
        # A decoder's layer has a third sum, after its cross attention.
        plain = hasattr(layer, "post_attention_layernorm") and not hasattr(layer, "inter_attention")
        if plain and type(following) is type(layer):
            layer._next_norm = [following.input_layernorm]  # in a list, so as not to own it


def _plan_stack(transformer: ModuleType) -> list[Edit]:
    if DROPOUT_ADD_NORM.name not in patching.record.applied:
        return []
    return [patching.after_init(transformer.ParallelTransformer, lambda s: _link(s.layers))]


def _plan_pipeline(gpt: ModuleType) -> list[Edit]:
    if DROPOUT_ADD_NORM.name not in patching.record.applied:
        return []
    return [patching.after_init(gpt.GPTModelPipe, lambda stage: _link(stage.forward_funcs))]


def _next_norm_obstacle(run: Run) -> str | None:
    return run.why_not(DROPOUT_ADD_NORM) or run.recomputes_layers or run.given("random_ltd")


def _has_neighbours(run: Run) -> bool:
    layers = run.option("num_layers", None) or run.option("encoder_num_layers", 1)
    return layers > run.args.pipeline_model_parallel_size


DROPOUT_ADD_NORM = Fusion(
    "dropout-add-norm", {_TRANSFORMER: _plan_after_attention}, obstacle=_obstacle, warm_up=_warm_up
)
NEXT_NORM = Fusion(
    "next-norm",
    {_TRANSFORMER: _plan_stack, "megatron.model.gpt_model": _plan_pipeline},
    wanted=_has_neighbours,
    obstacle=_next_norm_obstacle,
)
