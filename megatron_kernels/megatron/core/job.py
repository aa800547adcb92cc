"""A job of Megatron-LM: which fusions it has a use for, and the calls that those make."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import megatron_kernels as mk
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron import choices, prebuild
from megatron_kernels.megatron.choices import Fusion
from megatron_kernels.megatron.core import attention, head
from megatron_kernels.megatron.job import Job, Kind
from megatron_kernels.megatron.patching import record
from megatron_kernels.megatron.prebuild import Calls, Phase

_ENGINE = "Transformer Engine"
# What we have no kernels for, by the option that asks for it.
_NOT_COVERED = {
    "num_moe_experts": "experts",
    "multi_latent_attention": "latent attention",
    "experimental_attention_variant": "the experimental attention",
    "fp8": "FP8",
    "fp4": "FP4",
    "use_legacy_models": "the legacy model",
}


@dataclasses.dataclass(frozen=True)
class CoreJob(Job):
    """A job of Megatron-LM.

    The model's config overrides its `args`, since a script may have changed that config.
    """

    modules: Sequence[torch.nn.Module] = ()

    @classmethod
    def of(cls, args: Namespace, chunks: Sequence[torch.nn.Module]) -> "CoreJob":
        modules = [module for chunk in chunks for module in chunk.modules()]
        config = next(module.config for module in modules if hasattr(module, "config"))
        given = vars(args) | vars(config)
        if words := next(filter(None, (vars(module).get("vocab_size") for module in modules)), 0):
            given["padded_vocab_size"] = words  # which newer versions keep out of the arguments
        return cls(Namespace(**given), Kind.of(chunks), modules=modules)

    @property
    def own_fusions(self) -> Mapping[str, Any]:
        return _FUSIONS

    @property
    def own_calls(self) -> Mapping[str, Any]:
        return _CALLS

    @property
    def positions(self) -> str:
        is_rotary = self.option("position_embedding_type") in ("rope", "yarn", "mrope")
        return "rotary" if is_rotary else "absolute"

    @property
    def glu(self) -> str | None:
        if not self.args.gated_linear_unit:
            return None
        function = self.args.activation_func
        return {F.silu: "swiglu", F.gelu: "geglu"}.get(function, function.__name__)

    @property
    def key_value_heads(self) -> int:
        return int(self.args.num_query_groups)

    def children(self, name: str) -> list[Any]:
        """Returns the modules that their parents call by this name."""
        found = (getattr(module, name, None) for module in self.modules)
        return [module for module in found if isinstance(module, torch.nn.Module)]

    def notes(self) -> Iterator[str]:
        if any(map(_is_engines, self.modules)):
            remedy = "; `--transformer-impl local` takes ours instead"
            yield f"{_ENGINE}'s modules are left alone" + remedy * (
                self.option("transformer_impl") != "local"
            )
        left = [text for option, text in _NOT_COVERED.items() if self.option(option)]
        left += ["context parallelism"] * (self.option("context_parallel_size", 1) > 1)
        if left:
            yield f"left as megatron-core has it: {', '.join(left)}"

    def refuse_unmet_options(self) -> None:
        for name, option in (("sdpa", "--attention sdpa"), (head.NAME, f"--enable {head.NAME}")):
            if name in record.enabled - record.disabled and (why := choices.why_not(self, name)):
                why = f"it does not go with {why}" if why.startswith("--") else why
                raise SettingError(
                    f"`{option}` cannot be honoured: {why}. Leave it out, or add `--disable {name}`"
                )


def _is_engines(module: torch.nn.Module) -> bool:
    return any("transformer_engine" in base.__module__ for base in type(module).__mro__)


def _is_ours(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("megatron_kernels.")


def _foreign(module: torch.nn.Module, role: str) -> str:
    whose = f"{_ENGINE}'s" if _is_engines(module) else f"the spec's own {type(module).__name__}"
    return f"the {role} is {whose}"


def _attention_obstacle(job: Any) -> str | None:
    """Returns why we can serve none of the attention layers, or None if we can serve some.

    Single layers that we cannot serve are named after the first step.
    """
    reasons = [
        attention.obstacle(module) if _is_ours(module) else _foreign(module, "attention")
        for module in job.children("core_attention")
    ]
    if job.option("use_legacy_models"):
        return "--use-legacy-models"
    return reasons[0] if reasons and all(reasons) else None


def _softmax_obstacle(job: Any) -> str | None:
    if choices.uses(job, "sdpa"):
        return "--attention sdpa"
    found = job.children("core_attention")
    if found and not job.children("scale_mask_softmax"):
        return _foreign(found[0], "attention")
    no_kernel = job.option("window_size") or job.option("softmax_type", "vanilla") != "vanilla"
    if no_kernel and (why := _attention_obstacle(job)):
        return why
    return job.given("use_legacy_models") or job.switched_off("masked_softmax_fusion")


def _norms(job: Any) -> list[Any]:
    return [m for m in job.modules if type(m).__name__.endswith(("LayerNorm", "RMSNorm"))]


def _served_norms(job: Any) -> list[Any]:
    return [m for m in _norms(job) if _is_ours(m) or type(m).__name__ == "FusedLayerNorm"]


def _norm_obstacle(job: Any) -> str | None:
    found = _norms(job)
    return _foreign(found[0], "norm") if found and not _served_norms(job) else None


def _has_our_activation(job: Any) -> bool:
    return any(map(_is_ours, job.children("activation_func")))


def _activation_obstacle(job: Any) -> str | None:
    if _has_our_activation(job):
        return None
    if job.args.activation_func is not F.gelu and job.glu != "swiglu":
        return f"there is no kernel for {job.glu or job.args.activation_func.__name__}"
    if job.option("num_moe_experts") and job.option("moe_layer_freq", 1) == 1:
        return "every MLP is a mixture of experts"
    clamps = job.given("activation_func_clamp_value", "activation_func_tanh_clamp_scale")
    flag = "--no-bias-swiglu-fusion" if job.glu == "swiglu" else "--no-bias-gelu-fusion"
    unfused = None if job.args.bias_activation_fusion else flag
    return job.given("use_legacy_models", "use_te_activation_func") or clamps or unfused


def _dropout_add_obstacle(job: Job) -> str | None:
    given = job.given("use_legacy_models", "fp32_residual_connection")
    return given or job.switched_off("bias_dropout_fusion")


def _loss_obstacle(job: Job) -> str | None:
    chosen = job.option("cross_entropy_fusion_impl", "native")
    if job.option("cross_entropy_loss_fusion") and chosen != "native":
        return f"--cross-entropy-fusion-impl {chosen}"
    return job.given("batch_invariant_tp_shards")


def _linear_loss_obstacle(job: Job) -> str | None:
    if not job.model.is_gpt or job.option("use_legacy_models"):
        return "it is for the output layer of core's GPTModel"
    if why := choices.why_not(job, "cross-entropy"):
        return f"it needs cross-entropy ({why})"
    return head.config_obstacle(job.args) or job.given("logit_dtype")


def _rotary_obstacle(job: Job) -> str | None:
    if job.option("apply_rope_fusion"):
        return f"{_ENGINE} rotates; --no-rope-fusion takes ours instead"
    return job.given("use_legacy_models", "rotary_interleaved", "multi_latent_attention")


_FUSIONS = {
    "softmax": Fusion(obstacle=_softmax_obstacle),
    "attention-dropout": Fusion(
        lambda job: job.args.attention_dropout > 0,
        lambda job: choices.why_not(job, "softmax") or _attention_obstacle(job),
    ),
    "norm": Fusion(obstacle=_norm_obstacle),
    "bias-gelu": Fusion(lambda job: job.glu is None, _activation_obstacle),
    "swiglu": Fusion(lambda job: job.glu == "swiglu", _activation_obstacle),
    "glu": Fusion(lambda job: job.glu not in (None, "swiglu"), _activation_obstacle),
    "dropout-add": Fusion(obstacle=_dropout_add_obstacle),
    "cross-entropy": Fusion(obstacle=_loss_obstacle),
    head.NAME: Fusion(obstacle=_linear_loss_obstacle),
    "rotary": Fusion(lambda job: job.positions == "rotary", _rotary_obstacle),
    "sdpa": Fusion(obstacle=lambda job: _attention_obstacle(job) or choices.sdpa_obstacle(job)),
}


def _norm_calls(job: Any, phase: Phase) -> Calls:
    kinds = {
        (len(m.weight), hasattr(m, "bias"), bool(vars(m).get("memory_efficient")))
        for m in _served_norms(job)
    }
    for width, has_bias, saves in kinds:
        dtype = phase.residual_dtype if width == job.args.hidden_size else job.dtype
        terms = phase.rows(width, dtype=dtype), width, phase.tensor(width)
        call = partial(mk.layer_norm, *terms, phase.tensor(width))
        call = call if has_bias else partial(mk.rms_norm, *terms)
        centered = job.args.layernorm_zero_centered_gamma
        yield partial(call, zero_centered=centered, memory_efficient=saves, out_dtype=job.dtype)


def _activation_calls(job: Any, phase: Phase) -> Calls:
    """Yields the job's call of its activation.

    Core's fusion has GELU's tanh form and the bias. The provider's activation has neither.
    """
    is_providers = _has_our_activation(job)
    width = phase.share(job.args.ffn_hidden_size) * (2 if job.glu else 1)
    terms = phase.rows(width), None if is_providers else phase.bias(width)
    if job.glu is None:
        yield partial(mk.bias_gelu, *terms, approximate="none" if is_providers else "tanh")
    else:
        gates = {"swiglu": "silu", "geglu": "gelu" if is_providers else "gelu_tanh"}
        yield partial(mk.gated_activation, *terms, activation=gates.get(job.glu, job.glu))


def _loss_calls(job: Job, phase: Phase) -> Calls:
    if not choices.uses(job, head.NAME):
        words = phase.share(job.args.padded_vocab_size)
        yield partial(mk.vocab_parallel_cross_entropy, phase.rows(words), phase.words(words))


def _rotary_calls(job: Job, phase: Phase) -> Calls:
    features = job.args.kv_channels
    rotated = int(features * job.option("rotary_percent", 1))
    x = phase.rows(2, 3, features)[..., 0, :].detach().requires_grad_()  # a view, as K is
    angles = phase.uniform(len(x), 1, 1, rotated + rotated % 2)
    yield partial(mk.rotary_embedding, x, angles.cos(), angles.sin())


_CALLS = {
    **{name: prebuild.CALLS[name] for name in ("softmax", "dropout-add", head.NAME)},
    **dict.fromkeys(("bias-gelu", "swiglu", "glu"), _activation_calls),
    "norm": _norm_calls,
    "cross-entropy": _loss_calls,
    "rotary": _rotary_calls,
}
