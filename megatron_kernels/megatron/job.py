"""What is known of a training job: its arguments, its device and the kind of its model."""

import dataclasses
import functools
import json
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_kernels import backends
from megatron_kernels.errors import SettingError


def read_deepspeed_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8")))  # as the forks read it
    except (OSError, ValueError) as error:
        raise SettingError(f"the DeepSpeed config {path} cannot be read: {error}") from error


@dataclasses.dataclass(frozen=True)
class Kind:
    """The kind of a model, as its modules tell it."""

    is_gpt: bool = True
    is_pipeline: bool = False
    masks: frozenset[str] = frozenset({"causal"})  # the mask types of its attention layers

    @classmethod
    def of(cls, chunks: Iterable[torch.nn.Module]) -> "Kind":
        modules = [module for chunk in chunks for module in chunk.modules()]
        classes = {base.__name__ for module in modules for base in type(module).__mro__}
        types = filter(None, (vars(module).get("attn_mask_type") for module in modules))
        return cls(
            is_gpt=not classes.isdisjoint({"GPTModel", "GPTModelPipe"}),
            is_pipeline=not classes.isdisjoint({"PipelineModule", "GPTModelPipe"}),
            masks=frozenset(each.name for each in types) or cls.masks,
        )


@dataclasses.dataclass(frozen=True)
class Job:
    args: Namespace
    model: Kind = dataclasses.field(default_factory=Kind)
    device: torch.device = dataclasses.field(default_factory=backends.default_device)
    # For `build`, which has neither the model nor the job's device, and so builds for any.
    ahead: bool = False

    @property
    def own_fusions(self) -> Mapping[str, Any] | None:
        """The table of fusions that replaces `choices.FUSIONS` for this job, or None."""
        return None

    @property
    def own_calls(self) -> Mapping[str, Any] | None:
        """The table of calls that replaces `prebuild.CALLS` for this job, or None."""
        return None

    def notes(self) -> Iterable[str]:
        """Returns what the summary should say beside the fusions."""
        return ()

    def option(self, name: str, default: Any = False) -> Any:
        """Returns an argument that only some forks have."""
        return getattr(self.args, name, default)

    def given(self, *names: str) -> str | None:
        """Returns the flag of the first of these options that is set."""
        return next((f"--{name.replace('_', '-')}" for name in names if self.option(name)), None)

    def switched_off(self, name: str) -> str | None:
        return None if self.option(name, True) else f"--no-{name.replace('_', '-')}"

    @property
    def dtype(self) -> torch.dtype:
        return self.args.params_dtype

    @property
    def is_causal(self) -> bool:
        return self.model.masks == {"causal"}

    @property
    def has_documents(self) -> bool:
        """Whether a causal layer's mask hides other documents. The pipeline model's never does."""
        return self.option("reset_attention_mask") and not self.model.is_pipeline

    @property
    def changes_length(self) -> bool:
        """Whether sequences vary in length, as in curriculum learning and in generating text."""
        return "out_seq_length" in self.args or "curriculum_learning" in str(self.deepspeed_config)

    @functools.cached_property
    def deepspeed_config(self) -> dict[str, Any]:
        """DeepSpeed's settings; empty if the job names no file of them."""
        path = self.option("deepspeed") and self.option("deepspeed_config", None)
        if not isinstance(path, str) or not Path(path).is_file():
            return {}
        return read_deepspeed_config(Path(path))

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that a rank takes in one step."""
        args = self.args
        return int(args.global_batch_size // (args.micro_batch_size * args.data_parallel_size))

    @property
    def positions(self) -> str:
        """The position embedding: "rotary", "alibi" or "absolute"."""
        if self.option("use_rotary_position_embeddings"):
            return "rotary"
        return getattr(self.option("position_embedding_type"), "name", "absolute")

    @property
    def glu(self) -> str | None:
        """The fork's name for the gated activation, if the model has one."""
        return "swiglu" if self.option("swiglu") else self.option("glu_activation", None)

    @property
    def key_value_heads(self) -> int:
        return int(self.option("num_key_value_heads", None) or self.args.num_attention_heads)

    @property
    def ulysses(self) -> str | None:
        """The flag that turns DeepSpeed's sequence parallelism on, if one does."""
        if self.option("ds_sequence_parallel_size", 1) > 1:
            return "--ds-sequence-parallel-size"
        return self.given("force_ds_sequence_parallel")

    @property
    def recomputes_layers(self) -> bool:
        full = self.option("recompute_granularity") == "full"
        return full or self.option("checkpoint_activations")
