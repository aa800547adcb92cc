"""What a fusion is, and the training run that it is asked about."""

import dataclasses
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels import backends
from megatron_kernels.megatron import forks
from megatron_kernels.megatron.patching import Edit, Patch, record

Plan = Callable[[ModuleType], Sequence[Edit]]
Calls = Iterable[Tensor | tuple[Tensor, ...]]

ROWS = 8  # of a warm-up call: only a tensor's width and dtype choose its kernel


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The summary and the prebuild are loops over these."""

    name: str
    plans: Mapping[str, Plan]  # by the module of a fork that each one changes
    core_plans: Mapping[str, Plan] = dataclasses.field(default_factory=dict)  # megatron-core's
    wanted: Callable[["Run"], bool] = lambda run: True  # whether this model has a use for it
    obstacle: Callable[["Run"], str | None] = lambda run: None  # the argument that keeps it out
    warm_up: Callable[["Run"], Calls] = lambda run: ()  # calls each op as the model will
    advice: Callable[["Run"], str | None] = lambda run: None  # for the summary, if it will run
    opt_in: bool = False
    is_ours: bool = True  # and so one of `kernels`; torch's fused attention is not

    @property
    def patches(self) -> list[Patch]:
        return [
            *(Patch(self.name, module, plan) for module, plan in self.plans.items()),
            *(
                Patch(self.name, module, partial(_unless_fork, plan), forks_only=False)
                for module, plan in self.core_plans.items()
            ),
        ]


def _unless_fork(plan: Plan, module: ModuleType) -> Sequence[Edit]:
    """A fork has its own, older megatron.core."""
    return [] if forks.fork_on_path() else plan(module)


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, as far as it is known before the model is built."""

    args: Namespace
    device: torch.device = dataclasses.field(default_factory=backends.default_device)
    script: str = dataclasses.field(default_factory=lambda: Path(sys.argv[0]).name)
    training: bool = True  # or evaluating
    # For `build`, on another machine: what depends on the job's device is then built every way.
    ahead: bool = False
    other_lengths: tuple[int, ...] = ()  # of sequences, beside those in the arguments

    @classmethod
    def current(cls) -> "Run":
        return cls(sys.modules["megatron.global_vars"].get_args())

    # Which fusions run.

    def uses(self, fusion: Fusion) -> bool:
        return fusion.wanted(self) and self.why_not(fusion) is None

    def why_not(self, fusion: Fusion) -> str | None:
        if fusion.name in record.off:
            return "switched off"
        if fusion.name in record.refused:
            return record.refused[fusion.name]
        absent = None if fusion.name in record.applied else "code that it builds on is absent"
        return fusion.obstacle(self) or absent

    # The arguments, which differ from fork to fork.

    def option(self, name: str, default: Any = False) -> Any:
        return getattr(self.args, name, default)

    def given(self, *names: str) -> str | None:
        """The flag of the first of these options that is set."""
        return next((f"--{name.replace('_', '-')}" for name in names if self.option(name)), None)

    def switched_off(self, name: str) -> str | None:
        return None if self.option(name, True) else f"--no-{name.replace('_', '-')}"

    @property
    def dtype(self) -> torch.dtype:
        return self.args.params_dtype

    @property
    def residual_dtype(self) -> torch.dtype:
        return torch.float32 if self.args.fp32_residual_connection else self.dtype

    @property
    def ranks(self) -> int:
        """That share a layer."""
        return self.args.tensor_model_parallel_size

    def script_is(self, *kinds: str) -> bool:
        """The script, and no argument, chooses the model. Its name has the kind as a word."""
        return not set(kinds).isdisjoint(re.split(r"[^a-z0-9]", self.script.lower()))

    @property
    def is_gpt(self) -> bool:
        return self.script_is("gpt") or not self.script_is("bert", "t5", "ict", "vit", "vision")

    @property
    def is_causal(self) -> bool:
        return self.is_gpt and not self.script_is("prefix", "ul2", "t0")

    @property
    def is_pipeline_model(self) -> bool:
        return self.is_gpt and self.option("deepspeed") and not self.option("no_pipeline_parallel")

    @property
    def changes_length(self) -> bool:
        """As in curriculum learning, and in generating text."""
        config = Path(self.option("deepspeed_config", None) or "")
        return self.script_is("generate", "generation") or (
            config.is_file() and b"curriculum_learning" in config.read_bytes()
        )

    @property
    def positions(self) -> str:
        """ "rotary", "alibi" or "absolute"."""
        if self.option("use_rotary_position_embeddings"):
            return "rotary"
        return getattr(self.option("position_embedding_type"), "name", "absolute")

    @property
    def ulysses(self) -> str | None:
        """The flag that turns DeepSpeed's sequence parallelism on, if one does."""
        if self.option("ds_sequence_parallel_size", 1) > 1:
            return "--ds-sequence-parallel-size"
        return self.given("force_ds_sequence_parallel")

    @property
    def fpdt(self) -> str | None:
        """DeepSpeed then has an attention, an MLP and a loss of its own."""
        return self.given("ds_sequence_parallel_fpdt")

    @property
    def recomputes_layers(self) -> str | None:
        if self.option("recompute_granularity") == "full":
            return "--recompute-granularity full"
        return self.given("checkpoint_activations")

    # Tensors for warm-up calls.

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        trains = dtype.is_floating_point
        return torch.empty(shape, dtype=dtype, device=self.device, requires_grad=trains)

    def rows(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.empty(ROWS, 2, width, dtype=dtype)

    def bias(self, width: int) -> Tensor | None:
        """Of a linear layer."""
        return self.empty(width) if self.option("add_bias_linear", True) else None
