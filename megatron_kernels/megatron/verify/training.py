"""Runs the user's script for a few steps, and leaves the process fit to run it again."""

import dataclasses
import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels import backends, ops
from megatron_kernels.attention import choice
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron.environment import apex
from megatron_kernels.megatron.patching import Function, Job, Session, forks, importing, wrap
from megatron_kernels.megatron.startup import arguments
from megatron_kernels.megatron.verify import dropout, gradients, measure, replicas
from megatron_kernels.megatron.verify.arguments import Sandbox
from megatron_kernels.megatron.verify.routing import Routing

_SPEC = "megatron_kernels.megatron.spec"  # whose classes are built on core's
_PROGRESS = ("iteration", "consumed_train_samples", "consumed_train_tokens")


@dataclasses.dataclass
class Training:
    """What one rank saw. The weights and gradients are those of the first step."""

    dtype: torch.dtype = torch.float32
    losses: list[float | None] = dataclasses.field(default_factory=list)
    weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # of the unfused run
    progress: dict[str, int] = dataclasses.field(default_factory=dict)  # it decides the batch
    drops: list[dropout.Drop] = dataclasses.field(default_factory=list)
    has_dropout: bool = False
    drifted: list[str] = dataclasses.field(default_factory=list)  # parameters, on the first rank
    memory_gib: float = 0.0  # the device's total
    weight_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    gradient_norm: float | None = None
    launches: int = 0
    step_ms: float = 0.0
    peak_gib: float = 0.0
    device: str = ""
    backend: str = ""


class _Enough(BaseException):
    """Ends the script. Not an Exception, which the script might catch."""


def _release(model: Any) -> None:
    """Frees a model and its optimizer, which DeepSpeed would keep through the second run."""
    parameters = list(model.parameters())
    if hasattr(model, "destroy"):
        model.destroy()
    zero3 = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
    getattr(zero3, "FWD_MODULE_STACK", []).clear()  # destroy() leaves submodules on it
    # Both are cycles through C++, which gc cannot see: the last step's graph has hooks that hold
    # the engine, and a parameter has views of itself as attributes.
    for name in ("fwd_outputs", "loss", "total_loss", "pipe_buffers"):
        vars(model).pop(name, None)
    for parameter in parameters:
        vars(parameter).clear()
        parameter.grad = None


def forget_fork(script: Path) -> None:
    """Unloads the fork, so that the next `import megatron` gets only the patches on by then."""
    checkouts = (f.parent for f in forks.folders() if not f.parent.name.endswith("-packages"))
    roots = {script.resolve().parent, *checkouts}
    if not forks.fork_on_path() and (state := sys.modules.get("megatron.core.parallel_state")):
        _release_core(state)
    if _SPEC in sys.modules:
        del vars(sys.modules["megatron_kernels.megatron"])["spec"]
    for name, module in list(sys.modules.items()):
        if name == _SPEC or importing.is_supplied(name) or _is_python_under(roots, name, module):
            del sys.modules[name]
    apex.forget_stand_ins()
    gc.collect()


def _release_core(state: ModuleType) -> None:
    """Frees core's scratch memory and its process groups, each of which holds memory on a GPU."""
    state.destroy_global_memory_buffer()
    for group in filter(None, vars(state).get("_global_process_group_list") or ()):
        if isinstance(group, dist.ProcessGroup) and group is not dist.group.WORLD:
            dist.destroy_process_group(group)


def _is_python_under(roots: set[Path], name: str, module: ModuleType | None) -> bool:
    """Returns whether a module is Python code of the fork, or lies beside the script.

    A virtual environment that lies beside them does not count.
    """
    package = name.partition(".")[0]
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if package in ("megatron_kernels", "__main__") or spec is None:
        return False
    if spec.origin is None:  # a folder with no __init__.py
        return package == "megatron"
    file = Path(spec.origin)
    places = (root / each for root in roots for each in (package, f"{package}.py"))
    return file.suffix == ".py" and (package == "megatron" or any(map(file.is_relative_to, places)))


@dataclasses.dataclass
class Run:
    """One run of the user's script, of which `steps` steps are watched."""

    session: Session
    steps: int
    sandbox: Sandbox
    routing: Routing
    fused: bool
    like: Training | None  # an earlier run, whose weights and batch this one takes, in fp32

    def train(self, start: Callable[[], object]) -> Training:
        """Runs the script through `start`, and returns what this rank saw."""
        self.seen, examine = Training(), choice.examine
        self.model: list[Any] = []
        # The fork is hooked when the script imports it, since the script may have to act first.
        finder = importing.Finder(is_last=True)
        change = partial(self.sandbox.change, fused=self.fused, in_fp32=bool(self.like))
        arguments.on_parsing(finder, change)
        for name in ("megatron.training", "megatron.training.training"):
            finder.after_import[name] = self._edit_steps

        def examine_with_dropout(problem: Any) -> Any:
            """Without dropout, torch could pick another kernel than training will use."""
            return examine(problem._replace(rate=self.sandbox.attention_dropout))

        try:
            with finder, mock.patch.object(choice, "examine", examine_with_dropout):
                start()
        except _Enough:
            pass
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            while self.model:
                _release(self.model.pop())
        if not self.seen.losses:
            raise MegatronKernelsError(
                "the script ended without a training step. It must train through "
                "megatron.training.pretrain, and with --load, have steps left to take"
            )
        return self.seen

    def _edit_steps(self, training: ModuleType) -> None:
        if hasattr(training, "__path__"):  # Megatron-LM has a package of this name
            return
        self._training = training

        def initialize(theirs: Function, *args: Any, **kwargs: Any) -> Any:
            result = theirs(*args, **kwargs)
            self.sandbox.move_index_cache(training.get_args())
            self.seen.dtype = training.get_args().params_dtype
            if self.like and forks.fork_on_path():  # their 16-bit checkpoints need not load here
                training.get_args().load = None
            return result

        def set_up(theirs: Function, *args: Any, **kwargs: Any) -> Any:
            result, given = theirs(*args, **kwargs), vars(training.get_args())
            given.update(self.like.progress if self.like else {})
            self.seen.progress = {name: given[name] for name in _PROGRESS if name in given}
            return result

        wrap(training, "initialize_megatron", initialize)
        wrap(training, "setup_model_and_optimizer", set_up)
        wrap(training, "train_step", self._step)
        vars(training)["evaluate_and_print_results"] = lambda *args, **kwargs: None

    def _step(self, train_step: Function, *args: Any, **kwargs: Any) -> Any:
        seen, launched = self.seen, ops.launch_counts.total()
        rates = self.sandbox.attention_dropout, self.sandbox.hidden_dropout
        step = partial(train_step, *args, **kwargs)
        if not seen.losses:
            self._meter, self.model = measure.Meter(warm_up=1), list(args[2])
            self._job = Job(self._training.get_args(), self.model)
            parameters = _parameters(self.model)
            self._share_weights(parameters)
            self.routing.attach(self._job.modules)
            self._start = replicas.digests(parameters)  # to see how far each has moved
            trained = {name: each for name, each in parameters.items() if each.requires_grad}
            collected = gradients.collected(trained)
            if not forks.fork_on_path():
                collected = gradients.given_to(args[3], trained)
            with collected as seen.gradients:
                outcome = self._meter.time(step)
            seen.gradient_norm = measure.gradient_norm_of(outcome, self.model[0])
        elif len(seen.losses) == self.steps:
            dropout.switch_on(self._job.modules, *rates, self.session.holds("dropout-add"))
            with dropout.watched(self._meter.device, seen.dtype) as seen.drops:
                step()
            raise _Enough
        else:
            outcome = self._meter.time(step)
        seen.losses.append(measure.loss_of(outcome))
        seen.launches += ops.launch_counts.total() - launched
        seen.step_ms, seen.peak_gib = self._meter.step_ms, self._meter.peak_gib
        seen.device = self._meter.device_name
        seen.backend = backends.backend_for(self._meter.device).name
        seen.memory_gib, seen.has_dropout = self._meter.memory_gib, any(rates) and not self.like
        if len(seen.losses) == self.steps:
            # Before any dropout: on a CPU, loading data gives one rank other masks than its peers.
            parameters = _parameters(self.model)
            seen.drifted = replicas.drifted(self._job, self._training.mpu, parameters, self._start)
            if not seen.has_dropout:
                raise _Enough
        return outcome

    def _share_weights(self, parameters: dict[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            own = getattr(parameter, "ds_tensor", parameter).detach()  # ZeRO-3 keeps a slice
            if self.like:
                own.copy_(self.like.weights[name])
            elif not self.fused:
                self.seen.weights[name] = own.to("cpu", copy=True)
            self.seen.weight_sums[name] = float(own.flatten()[:4096].cpu().double().sum())


def _parameters(model: Sequence[torch.nn.Module]) -> dict[str, Tensor]:
    return {
        f"{index}:" * (len(model) > 1) + name.replace("module.", ""): parameter
        for index, chunk in enumerate(model)
        for name, parameter in chunk.named_parameters()
    }
