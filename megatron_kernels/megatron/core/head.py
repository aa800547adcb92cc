"""The output layer and the loss of core's language models, where only the loss needs the logits.

Large logits are never made whole. Smaller ones are, and backward writes their gradient over them.
"""

import ast
import importlib
import inspect
import sys
import textwrap
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.core import prediction, promises
from megatron_kernels.megatron.core.loss import FUSED_FUNCTION, SpareLogits, UnmadeLogits
from megatron_kernels.megatron.fused.loss import our_smoothing, wants_linear
from megatron_kernels.megatron.patching import Fusion, Plan, Session, guards, plain, variant

NAME = "linear-cross-entropy"
_GPT = "megatron.core.models.gpt.gpt_model"
_HYBRID = "megatron.core.models.hybrid.hybrid_model"
_BASE = "megatron.core.models.common.language_module.language_module"
_LAYERS = "megatron.core.tensor_parallel.layers"
_BASE_METHODS = ("compute_language_model_loss", "_scale_logits")
# With any of these in the config, the logits are more than the loss's argument.
_NEEDS_LOGITS = (
    "mtp_kl_loss_weight",
    "use_mup",
    "defer_embedding_wgrad_compute",
    "config_logger_dir",
    "batch_invariant_mode",
    "batch_invariant_tp_shards",
    "liger_fused_linear_cross_entropy",
)
_LOSSES = ("vocab_parallel_cross_entropy", "unfused_cross_entropy", FUSED_FUNCTION)
_ENGINES_LOSSES = ("te_parallel_cross_entropy", "vocab_parallel_logsumexp")
_SPECIAL_CALLS = ("inference_context", "runtime_gather_output", "output_processor")
_CAP = "final_logit_softcapping"  # OpenEuroLLM's; other configs have it for other code


def _postprocess(session: Session, theirs: Any, self: Any, *args: Any, **given: Any) -> Any:
    if args or not _may_skip_logits(session, self, given):
        return theirs(self, *args, **given)
    cap = getattr(self.config, _CAP) if _CAP in inspect.unwrap(theirs).__code__.co_names else None
    if not _wants_linear(session, self, given):
        has_other_users = cap or self.config.mtp_num_layers
        return theirs(self if has_other_users else _with_spare_logits(self), **given)
    if not self.config.mtp_num_layers:
        return _losses(session, self, cap=cap, **given)
    why = "the heads' logits are capped" if cap else prediction.obstacle(session, sys.modules[_GPT])
    if why:
        session.decline(NAME, why)
        return theirs(self, **given)
    unmade = partial(_unmade_logits, session, self.output_layer)
    return theirs(prediction.without_logits(self, given, unmade), **given)


def _hybrids_forward(session: Session, theirs: Any, self: Any, *args: Any, **given: Any) -> Any:
    if _may_skip_logits(session, self, given):
        # Not in the plan: Megatron-LM imports this model for every job, and most never make one.
        if why := plain.unknown_code(session, NAME, _HYBRID, "HybridModel.forward"):
            session.decline(NAME, why)
        elif self.config.mtp_num_layers:
            session.decline(NAME, "--mtp-num-layers needs the logits in a hybrid model")
        elif _wants_linear(session, self, given):
            given["output_processor"] = partial(_losses, session, self)
        else:
            self = _with_spare_logits(self)
    return theirs(self, *args, **given)


def _with_spare_logits(model: Any) -> Any:
    """Returns a copy of the model that lets the loss overwrite its logits."""

    def losses(labels: Tensor, logits: Tensor) -> Tensor:
        return model.compute_language_model_loss(labels, SpareLogits(logits))

    return variant(model, compute_language_model_loss=losses)


def _losses(session: Session, model: Any, cap: Any = None, **given: Any) -> Tensor:
    layer = model.output_layer
    plain.wait_for_parameters(layer)
    is_shared = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if is_shared else layer.weight
    terms = given["hidden_states"], weight, given.get("loss_mask")
    logits = _unmade_logits(session, layer, *terms, cap)
    return model.compute_language_model_loss(given["labels"], logits)


def _unmade_logits(
    session: Session, layer: Any, x: Tensor, weight: Tensor, mask: Tensor | None, cap: Any = None
) -> UnmadeLogits:
    if layer.sequence_parallel:
        gather = sys.modules[_LAYERS].gather_from_sequence_parallel_region
        x = gather(x, group=layer.tp_group)  # whose backward sums the gradient

    def loss(target: Tensor, label_smoothing: float = 0.0, **options: Any) -> Any:
        if not options.get("return_logsumexp"):  # whose gradient nobody promises
            options.update(promises.promise(session, x, weight, mask))
        factor, main_grad = promises.with_main_grad(layer, x, weight)
        return session.run(
            NAME,
            mk.linear_cross_entropy,
            x,
            factor,
            target,
            label_smoothing=our_smoothing(label_smoothing, len(weight), layer.tp_group),
            group=layer.tp_group,
            soft_cap=cap,
            reduce_hidden_gradient=not layer.sequence_parallel,
            main_grad=main_grad,
            **options,
        )

    return UnmadeLogits(loss, lambda positions: x[positions].detach() @ weight.detach().T)


def _wants_linear(session: Session, model: Any, given: dict[str, Any]) -> bool:
    words = model.vocab_size // model.config.tensor_model_parallel_size
    return wants_linear(session, given["labels"].numel() * words, model.config.params_dtype)


def _may_skip_logits(session: Session, model: Any, given: dict[str, Any]) -> bool:
    """Says whether the logits would go from a plain output layer to our loss, and nowhere else."""
    is_for_loss = given.get("labels") is not None and model.post_process
    if not is_for_loss or any(map(given.get, _SPECIAL_CALLS)) or not session.holds(NAME):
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
    if observation and any(map(observation.is_observing_tensor, ("output_logits", "mtp_logits"))):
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


def _expect_logits_only_in_losses(method: Any) -> None:
    """Checks that a method, which is otherwise free, does nothing with `logits` but pass it on."""
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    uses = {node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "logits"}
    passed = {
        node.args[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and node.args
        if ast.unparse(node.func).rpartition(".")[2] in (*_LOSSES, *_ENGINES_LOSSES)
    }
    if tree.decorator_list or not uses or not uses <= passed:
        raise guards.Mismatch(f"{method.__name__} does more with the logits than take their loss")


def _plan(plan: Plan, gpt: ModuleType) -> None:
    plan.expect_known(gpt, "GPTModel._postprocess")
    _expect_logits_only_in_losses(gpt.LanguageModule.compute_language_model_loss)
    if hasattr(gpt.GPTModel, "_scale_logits"):
        plan.expect_known(_BASE, "LanguageModule._scale_logits")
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


def _plan_hybrid(plan: Plan, hybrid: ModuleType) -> None:
    importlib.import_module(_GPT)  # whose plan checks the code that the two models share
    plan.forward(hybrid.HybridModel, "forward", _hybrids_forward)


PATCHES = (Fusion(NAME, _GPT, _plan, insists=True), Fusion(NAME, _HYBRID, _plan_hybrid))
