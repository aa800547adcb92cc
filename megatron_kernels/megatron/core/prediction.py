"""Multi-token prediction with the linear loss. Core's own code runs, on unmade logits."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron.core.loss import UnmadeLogits
from megatron_kernels.megatron.fused.loss import LINEAR
from megatron_kernels.megatron.patching import Fusion, Patch, Plan, Session, plain, variant

_MODULE = "megatron.core.transformer.multi_token_prediction"
_LOSSES, _COUNTS = "process_mtp_loss", "_compute_mtp_acceptance_counts"
_PARTS = 8  # in which the logits are made for the count of right guesses


def obstacle(session: Session, gpt: ModuleType) -> str | None:
    """Returns why the heads' code may do more with their logits than we know of, or None."""
    names = [name for name in (_LOSSES, _COUNTS) if hasattr(sys.modules[_MODULE], name)]
    for name in names:
        caller = gpt if name == _LOSSES else sys.modules[_MODULE]
        if not session.originals.has(getattr(caller, name, None), _MODULE, name):
            return f"the script has replaced {name}"
    return plain.unknown_code(session, LINEAR, _MODULE, *names)


def without_logits(model: Any, given: dict[str, Any], unmade: Callable[..., UnmadeLogits]) -> Any:
    """Returns a copy of the model whose output layer gives `unmade(x, weight, loss_mask)`."""
    layer, masks = model.output_layer, _masks(model.config, given)

    def forward(x: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[UnmadeLogits, None]:
        return unmade(x, layer.weight if weight is None else weight, next(masks)), None

    return variant(model, output_layer=variant(layer, forward=forward))


def _masks(config: Any, given: dict[str, Any]) -> Iterator[Tensor | None]:
    """Yields the loss mask of each head, where that is a plain shift, and then the model's own."""
    mask = given.get("loss_mask")
    has_seams = config.context_parallel_size > 1 or given.get("packed_seq_params") is not None
    is_plain = not has_seams and given.get("mtp_input_mask") is None
    for ahead in range(1, config.mtp_num_layers + 1):
        yield F.pad(mask, (0, ahead))[:, ahead:] if is_plain and mask is not None else None
    yield mask


def _count(theirs: Any, logits: Any, labels: Tensor, mask: Tensor, *args: Any, **how: Any) -> Any:
    if not isinstance(logits, UnmadeLogits):
        return theirs(logits, labels, mask, *args, **how)
    size = -(-labels.shape[1] // _PARTS)
    parts = (slice(start, start + size) for start in range(0, labels.shape[1], size))
    counts = [theirs(logits.make(at), labels[:, at], mask[:, at], *args, **how) for at in parts]
    return tuple(map(sum, zip(*counts, strict=True)))


def _plan(plan: Plan, module: ModuleType) -> None:
    if hasattr(module, _COUNTS):  # from core 0.19 on
        plan.wrap(module, _COUNTS, _count)


def _tie(theirs: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Marks a weight that both embeds and predicts on a later stage, as core does on a lone one.

    Without the mark, DDP drops the embedding's gradient once the output layer has added its own.
    """
    theirs(model, *args, **kwargs)
    if model.share_embeddings_and_output_weights and getattr(model, "mtp_process", False):
        model.shared_embedding_or_output_weight().zero_out_wgrad = True


def _plan_tie(plan: Plan, module: ModuleType) -> None:
    plan.wrap(module.LanguageModule, "setup_embeddings_and_output_layer", _tie)


PATCHES = (
    Fusion(LINEAR, _MODULE, _plan),
    Patch(
        "mtp-embedding", "megatron.core.models.common.language_module.language_module", _plan_tie
    ),
)
