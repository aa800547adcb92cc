"""A training job's arguments, which differ from fork to fork, and the modules of its model."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_kernels.errors import SettingError


def read_deepspeed_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8")))  # as the forks read it
    except (OSError, ValueError) as error:
        raise SettingError(f"the DeepSpeed config {path} cannot be read: {error}") from error


@dataclasses.dataclass(frozen=True)
class Job:
    args: Namespace = dataclasses.field(default_factory=Namespace)
    chunks: Sequence[torch.nn.Module] = ()  # this rank's parts of the model

    def option(self, name: str, default: Any = False) -> Any:
        """Returns the value of an argument, or `default` in a fork that does not have it."""
        return getattr(self.args, name, default)

    def given(self, *names: str) -> str | None:
        """Returns the flag of the first of these options that is set."""
        return next((f"--{name.replace('_', '-')}" for name in names if self.option(name)), None)

    def switched_off(self, name: str) -> str | None:
        """Returns the `--no-…` flag of an option that is on by default, if it was given."""
        return None if self.option(name, True) else f"--no-{name.replace('_', '-')}"

    @property
    def modules(self) -> list[Any]:
        return [module for chunk in self.chunks for module in chunk.modules()]


def is_a(module: object, *classes: str) -> bool:
    """Like `isinstance`, but takes the names of classes, so that none has to be imported."""
    return any(base.__name__ in classes for base in type(module).__mro__)
