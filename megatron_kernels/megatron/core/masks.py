"""Makes every implementation of attention obey the sliding window and the document mask."""

import sys
from argparse import Namespace
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.attention import masks
from megatron_kernels.attention.documents import DocumentMask, Documents
from megatron_kernels.checks.calls import is_capturing
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.core.attention import SOFTMAX
from megatron_kernels.megatron.fused import softmax
from megatron_kernels.megatron.patching import Function, Job, Patch, Plan, Session, variant

DOCUMENTS = "document-masks"
_GLOBALS = "megatron.training.global_vars"
_PACKING = "from Megatron-LM 0.19 on, --dataloader-inter-document-masking"
# With the first, the model may not see every end-of-document token. With the second, the script
# never calls the model's forward.
_WITHOUT_ALL_TOKENS = ("allow_ambiguous_pad_tokens", "overlap_moe_expert_parallel_comm")


def within_window(
    theirs: Function, self: Any, input: Tensor, mask: Tensor | None, *args: Any
) -> Tensor:
    """Runs core's torch softmax with the window and the mask. Up to 0.19, it drops the mask."""
    if mask is not None and softmax.is_causal(self) and is_capturing(input.device):
        mask = masks.for_graph(mask, *input.shape[-2:])
    if self.__dict__.get("window_size") is None:
        return theirs(self, input, mask, *args)
    (sq, sk), (before, after) = input.shape[-2:], self.window_size
    after = 0 if softmax.is_causal(self) else after
    reach = [max(sq, sk) if keys < 0 else keys for keys in (before, after)]  # -1 sets no limit
    far = sys.modules[SOFTMAX].get_sliding_window_causal_mask(sq, sk, reach)
    both = far if mask is None else mask | far
    return theirs(variant(self, window_size=None), input, both, *args)


def _needs_mask(args: Any = None) -> bool:
    job = Job(args or getattr(sys.modules.get(_GLOBALS), "_GLOBAL_ARGS", Namespace()))
    is_packed = job.option("dataloader_inter_document_masking")
    return job.option("reset_attention_mask") and not is_packed


def _validate(session: Session, theirs: Function, args: Any, *rest: Any, **named: Any) -> Any:
    result = theirs(args, *rest, **named)
    if not _needs_mask(args):
        return result
    if args.pipeline_model_parallel_size > 2 or args.virtual_pipeline_model_parallel_size:
        raise SettingError(
            "with --reset-attention-mask, Megatron-LM gives the mask only to the first and the "
            "last pipeline stage, so documents would see each other in the rest. Use two stages at "
            f"most and no virtual ones, or, {_PACKING}. If your script gives every stage its "
            f"mask, add `--disable {DOCUMENTS}`"
        )
    # In these cases, the model cannot find the documents from its own input tokens.
    is_split = args.pipeline_model_parallel_size > 1 or args.context_parallel_size > 1
    may_lose_ends = is_split or Job(args).given(*_WITHOUT_ALL_TOKENS)
    has_graphs = Job(args).option("cuda_graph_impl", "none") != "none"  # no DocumentMask there
    if (may_lose_ends or has_graphs) and not args.create_attention_mask_in_dataloader:
        args.create_attention_mask_in_dataloader = True
        session.note("the data loader creates the mask, since --reset-attention-mask needs it")
    return result


def _find_documents(
    theirs: Function,
    model: Any,
    input_ids: Tensor | None,
    position_ids: Tensor | None,
    attention_mask: Tensor | None = None,
    *rest: Any,
    **named: Any,
) -> Any:
    """Gives a model that got no mask a document mask, made from its end-of-document tokens."""
    is_special = any(map(named.get, ("packed_seq_params", "inference_context", "inference_params")))
    if attention_mask is None and input_ids is not None and not is_special and _needs_mask():
        ends = input_ids == sys.modules[_GLOBALS].get_tokenizer().eod
        attention_mask = DocumentMask(Documents.ending_at(ends))
    return theirs(model, input_ids, position_ids, attention_mask, *rest, **named)


def _plan_model(name: str, plan: Plan, module: ModuleType) -> None:
    if "forward" in vars(model := getattr(module, name, object)):  # or it is another's alias
        plan.wrap(model, "forward", _find_documents)


def _engine_attends(
    session: Session,
    theirs: Function,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: Any,
    *rest: Any,
    **named: Any,
) -> Tensor:
    """Has Transformer Engine read the mask. Its fused kernels do not, if the type is causal."""
    has_mask = attention_mask is not None and not named.get("packed_seq_params")
    if has_mask and _needs_mask() and attn_mask_type.name == "causal":
        attn_mask_type = type(attn_mask_type).arbitrary
        session.note(
            "Transformer Engine stores its attention scores, since its fused kernels ignore "
            f"--reset-attention-mask. They do obey, {_PACKING}"
        )
    return theirs(self, query, key, value, attention_mask, attn_mask_type, *rest, **named)


def _plan_engine(plan: Plan, module: ModuleType) -> None:
    if getattr(module, "HAVE_TE", True):
        plan.forward(module.TEDotProductAttention, "forward", _engine_attends)


PATCHES = (
    Patch.wrapping(softmax.FIX, SOFTMAX, f"{softmax.CLASS}.forward_torch_softmax", within_window),
    Patch.forwarding(DOCUMENTS, "megatron.training.arguments", "validate_args", _validate),
    Patch(DOCUMENTS, "megatron.core.extensions.transformer_engine", _plan_engine),
    *(
        Patch(DOCUMENTS, f"megatron.core.models.{kind}.{kind}_model", partial(_plan_model, name))
        for kind, name in (("gpt", "GPTModel"), ("hybrid", "HybridModel"), ("mamba", "MambaModel"))
    ),
)
