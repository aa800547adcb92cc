"""The output layer and the loss of megatron-core's GPTModel, without the logits of all tokens."""

import inspect
import sys
from types import ModuleType
from typing import Any

import megatron_kernels as mk
from megatron_kernels import torch_private
from megatron_kernels.megatron.core.loss import FUSED_FUNCTION
from megatron_kernels.megatron.patching import Fusion, Plan, Session, plain

NAME = "linear-cross-entropy"
_GPT = "megatron.core.models.gpt.gpt_model"
_BASE = "megatron.core.models.common.language_module.language_module"
_LAYERS = "megatron.core.tensor_parallel.layers"
_BASE_METHODS = ("compute_language_model_loss", "_scale_logits")
# With any of these in the config, the logits are more than the loss's argument.
_NEEDS_LOGITS = (
    "mtp_num_layers",
    "use_mup",
    "defer_embedding_wgrad_compute",
    "config_logger_dir",
    "batch_invariant_mode",
)
_LOSSES = ("vocab_parallel_cross_entropy", "unfused_cross_entropy", FUSED_FUNCTION)
_SPECIAL_CALLS = ("inference_context", "runtime_gather_output", "output_processor")


def _postprocess(session: Session, theirs: Any, self: Any, *args: Any, **given: Any) -> Any:
    is_for_loss = not args and given.get("labels") is not None and self.post_process
    if (
        not is_for_loss
        or any(map(given.get, _SPECIAL_CALLS))
        or not _may_skip_logits(session, self)
    ):
        return theirs(self, *args, **given)
    layer, x = self.output_layer, given["hidden_states"]
    for wait_for_parameters in torch_private.hooks_of(layer):  # as for --overlap-param-gather
        if plain.is_parameter_gather(wait_for_parameters):
            wait_for_parameters(layer, (x,))  # type: ignore[operator]
    is_shared = self.share_embeddings_and_output_weights
    weight = self.shared_embedding_or_output_weight() if is_shared else layer.weight
    if layer.sequence_parallel:
        gather = sys.modules[_GPT].gather_from_sequence_parallel_region
        x = gather(x, group=layer.tp_group)  # whose backward sums the gradient
    losses = session.run(
        NAME,
        mk.linear_cross_entropy,
        x,
        weight,
        given["labels"].T.contiguous(),
        group=layer.tp_group,
        reduce_hidden_gradient=not layer.sequence_parallel,
    )
    return losses.T.contiguous()


def _may_skip_logits(session: Session, model: Any) -> bool:
    if not session.holds(NAME):
        return False
    if why := _obstacle(session, model):
        return session.decline(NAME, why)
    return plain.is_plain(session, model.output_layer, NAME, "ColumnParallelLinear")


def _obstacle(session: Session, model: Any) -> str | None:
    if option := next((name for name in _NEEDS_LOGITS if getattr(model.config, name, None)), None):
        return f"--{option.replace('_', '-')} needs the logits"
    layer, base = model.output_layer, sys.modules[_BASE].LanguageModule
    for name in _BASE_METHODS:
        method = getattr(model, name, None)
        if getattr(method, "__func__", method) is not session.originals.attribute(base, name):
            return f"the model's {name} has been replaced"
    if not session.holds("cross-entropy") or not _has_our_loss(session, model):
        return "it needs cross-entropy to be the model's loss"
    flags = vars(layer)
    if getattr(layer, "bias", None) is not None or flags.get("gather_output"):
        return "the output layer has a bias, or gathers the logits"
    if flags.get("output_dtype") or flags.get("gtp_remat_size", 1) > 1:
        return "the output layer has a dtype or a sharding of its own"
    observation = sys.modules.get("megatron.core.tensor_observation")
    if observation and observation.is_observing_tensor("output_logits"):
        return "the logits are being observed"
    return None


def _has_our_loss(session: Session, model: Any) -> bool:
    """Says whether the function that would get the logits is one that we have replaced."""
    names = vars(sys.modules[_BASE])
    if chosen := model.__dict__.get("vocab_parallel_cross_entropy"):  # from core 0.20 on
        function = chosen
    elif model.config.cross_entropy_loss_fusion:
        if model.config.cross_entropy_fusion_impl != "native":
            return False
        function = names[FUSED_FUNCTION]
    else:
        function = names["tensor_parallel"].vocab_parallel_cross_entropy
    source = inspect.unwrap(function)
    where = getattr(source, "__module__", ""), getattr(source, "__name__", "")
    return where[1] in _LOSSES and session.originals.has(function, *where)


def _plan(plan: Plan, gpt: ModuleType) -> None:
    plan.expect_known(gpt, "GPTModel._postprocess")
    present = (name for name in _BASE_METHODS if hasattr(gpt.GPTModel, name))
    plan.expect_known(_BASE, *(f"LanguageModule.{name}" for name in present))
    plan.expect_known(
        _LAYERS,
        "ColumnParallelLinear.forward",
        "ColumnParallelLinear._forward_impl",
        "linear_with_grad_accumulation_and_async_allreduce",
        "LinearWithGradAccumulationAndAsyncCommunication",
    )
    if hasattr(sys.modules[_LAYERS], "_linear_forward"):
        plan.expect_known(_LAYERS, "_linear_forward")
    plan.forward(gpt.GPTModel, "_postprocess", _postprocess)


PATCHES = (Fusion(NAME, _GPT, _plan, insists=True),)
