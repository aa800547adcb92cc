"""Repairs of what stops these forks on a current stack, or slows them."""

import sys
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Function, Patch, Plan, StandIn, importing

_IPEX, _LAYER_NORM = "intel_extension_for_pytorch", "megatron.model.fused_layer_norm"


def _plan_no_deepspeed(plan: Plan, training: ModuleType) -> None:
    def get_model(theirs: Function, *args: Any, **kwargs: Any) -> Any:
        vars(training.get_args()).setdefault("deepspeed_config_dict", None)  # the scripts read it
        return theirs(*args, **kwargs)

    if patching.contains(training, "if args.deepspeed: args.deepspeed_config_dict ="):
        plan.wrap(training, "get_model", get_model)


class _TorchWithoutScalarCopies(ModuleType):
    """torch, except that a scalar is filled in on the device: a copy would wait for its stream."""

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(torch, name)
        return value

    @staticmethod
    def tensor(data: Any, **options: Any) -> torch.Tensor:
        if isinstance(data, float):
            return torch.full((), data, **options)
        return torch.tensor(data, **options)


def _plan_scalar_copies(plan: Plan, transformer: ModuleType) -> None:
    if patching.contains(transformer.ParallelTransformerLayer, "torch.tensor(0.0, device="):
        plan.replace(transformer, "torch", _TorchWithoutScalarCopies("torch"))


def _keep_input(theirs: Function, norm: Any, *args: Any, **kwargs: Any) -> None:
    """Makes LayerNorm save its input. The output cannot give it back where a weight is near 0."""
    theirs(norm, *args, **kwargs)
    norm.mem_efficient_ln = False


def _name_cross_attention_mask(
    _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turns the language model's seventh argument into the keyword `enc_dec_attn_mask`.

    T5 passes that mask seventh, where the retriever's input has since been put.
    """
    return args[:6], {**kwargs, "enc_dec_attn_mask": args[6]}


def _plan_t5(plan: Plan, t5_model: ModuleType) -> None:
    # Only the fork's own script is mended, which crashes on this line. A script that works may
    # have trained checkpoints without the mask, and their model must not change.
    if not patching.script_contains("lm_loss_ = output_tensor.float()"):
        return
    if not patching.contains(t5_model.T5Model, "enc_moe_losses if self.return_moe_loss else"):
        return
    plan.expect_known(t5_model, "T5Model.forward")

    def forward(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = self.language_model.register_forward_pre_hook
        with hook(_name_cross_attention_mask, with_kwargs=True):
            output = theirs(self, *args, **kwargs)
        has_loss = self.post_process and self.add_decoder and isinstance(output, tuple)
        return output[0] if has_loss and not self.return_moe_loss else output

    def construct(theirs: Function, *args: Any, **kwargs: Any) -> None:
        given = t5_model.get_args()  # the fork's own example has --num-layers only
        given.decoder_num_layers = given.decoder_num_layers or given.num_layers
        theirs(*args, **kwargs)

    plan.wrap(t5_model.T5Model, "__init__", construct)
    plan.wrap(t5_model.T5Model, "forward", forward)


def _unavailable(why: str, functions: str) -> dict[str, object]:
    def refuse(function: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise MegatronKernelsError(f"{function} {why}")

    return {function: partial(refuse, function) for function in functions.split()}


_COMPRESSION = _unavailable(
    "is gone from this DeepSpeed; remove compression_training from the DeepSpeed config, "
    "or install an older DeepSpeed",
    "init_compression redundancy_clean",
)
_KNN_MONITOR = _unavailable(
    "needs torchvision; install it", "compute_feature_bank get_feature_bank knn_predict"
)


def _fork_is_importing_ipex() -> bool:
    """Returns whether the fork, on an XPU, has begun to import its model but not yet its RMSNorm.

    The stand-in must not be seen by anyone who would use it, as DeepSpeed and transformers do.
    """
    accelerators = sys.modules.get("deepspeed.accelerator.real_accelerator")
    accelerator = getattr(accelerators, "ds_accelerator", None)
    return (
        "megatron.model" in sys.modules
        and "megatron.model.rmsnorm" not in sys.modules
        and accelerator is not None
        and accelerator.device_name() == "xpu"
    )


def _withdraw_ipex(plan: Plan, _: ModuleType) -> None:
    if importing.is_supplied(_IPEX):
        del sys.modules[_IPEX]


PATCHES = (
    StandIn("compression", "deepspeed.compression.compress", lambda _: _COMPRESSION),
    StandIn(
        "torchvision",
        "megatron.model.vision.knn_monitor",
        lambda _: _KNN_MONITOR,
        offered=lambda: not importing.exists("torchvision"),
        shadows=True,
    ),
    StandIn("ipex", _IPEX, lambda _: {}, _fork_is_importing_ipex),
    Patch("ipex", "megatron.model.rmsnorm", _withdraw_ipex),
    Patch("no-deepspeed", "megatron.training", _plan_no_deepspeed),
    Patch.wrapping("norm-input", _LAYER_NORM, "MixedFusedLayerNorm.__init__", _keep_input),
    Patch("t5", "megatron.model.t5_model", _plan_t5),
    Patch("scalar-copies", "megatron.model.transformer", _plan_scalar_copies),
)
