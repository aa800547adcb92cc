"""Finding a checkpoint, and loading it on a current DeepSpeed."""

import zipfile
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.megatron.legacy.layer import current_job
from megatron_kernels.megatron.patching import Function, Job, Patch, Plan, contains, expect
from megatron_kernels.megatron.patching.conventions import Saved

# The files that name the latest checkpoint of each kind, and where rank 0's part of one may be.
_PLAIN, _DEEPSPEED, _UNIVERSAL = "latest_checkpointed_iteration.txt", "latest", "latest_universal"
_FIRST_FILES = (
    "mp_rank_00/model_optim_rng.pt",
    "mp_rank_00_000/model_optim_rng.pt",
    "mp_rank_00_model_states.pt",
    "zero_pp_rank_0_mp_rank_00_model_states.pt",
)


def _first_file(step: Path) -> Path | None:
    return next(filter(Path.is_file, (step / name for name in _FIRST_FILES)), None)


def _latest(folder: Path, pointer: str) -> Path | None:
    if not (folder / pointer).is_file():
        return None
    step = (folder / pointer).read_text().strip()
    is_number = pointer == _PLAIN and step.isdigit()
    return _first_file(folder / (f"iter_{int(step):07d}" if is_number else step))


def saved_in(job: Job, folder: Path) -> Saved | None:
    """Returns the arguments in the checkpoint that this job would load from a folder."""
    options: dict[str, Any] = {}
    if not job.option("deepspeed"):
        file = _latest(folder, _PLAIN)
    else:
        options["weights_only"] = False  # as DeepSpeed is about to load it
        first = _UNIVERSAL if job.option("universal_checkpoint") else _DEEPSPEED
        file = _latest(folder, first) or _latest(folder, _UNIVERSAL)
        if job.option("load_tag"):
            file = _first_file(folder / job.args.load_tag)
    if not (file := file or _first_file(folder)):  # the forks' eval harness takes a step's folder
        return None
    try:
        state = torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), **options)
    except Exception as error:
        raise MegatronKernelsError(f"no checkpoint was loaded: {file}: {error!r}") from error
    return Saved(str(file.parent), state.get("args", Namespace()))


def folder_to_load(job: Job, *args: Any, **kwargs: Any) -> str:
    """Returns the folder that `load_checkpoint` reads when it is given these arguments."""
    return job.option(args[3] if len(args) > 3 else kwargs.get("load_arg", "load"))


def _overlook_nothing(theirs: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stops where the fork would find no checkpoint and start anew, though there is one."""
    job, pointer = current_job(), _PLAIN
    folder = Path(folder_to_load(job, model, *args, **kwargs))
    if job.option("deepspeed"):
        pointer = _UNIVERSAL if model[0].load_universal_checkpoint() else _DEEPSPEED
    remedies = {
        _DEEPSPEED: "give --deepspeed and no --universal-checkpoint, as in the run that saved it",
        _UNIVERSAL: "give --deepspeed and --universal-checkpoint",
        _PLAIN: "drop --deepspeed, as in the run that saved it",
    }
    found = [remedy for name, remedy in remedies.items() if _latest(folder, name)]
    found += ["give --load the folder above it"] * bool(_first_file(folder))
    if found and not (_latest(folder, pointer) or job.option("load_tag")):
        raise SettingError(f"the fork would overlook the checkpoint in {folder}; {found[0]}")
    return theirs(model, *args, **kwargs)


def _plan_bf16(plan: Plan, engine: ModuleType) -> None:
    """Makes DeepSpeed load its bf16 optimizer's shards, which without ZeRO it only writes."""
    load = engine.DeepSpeedEngine._load_checkpoint
    if contains(load, "self.zero_optimization() or self.bfloat16_enabled()"):
        return  # an older DeepSpeed, which reads them
    expect(load, "has_zero_optimizer_state = self.zero_optimization() if")
    expect(load, "load_optimizer_states=True", "load_module_only=False")
    bf16_optimizer = engine.BF16_Optimizer

    def load_with_shards(theirs: Function, self: Any, folder: str, tag: str, **options: Any) -> Any:
        if self.zero_optimization() or not isinstance(self.optimizer, bf16_optimizer):
            return theirs(self, folder, tag, **options)
        path, state = theirs(self, folder, tag, **{**options, "load_optimizer_states": False})
        if path is None:
            return path, state
        resumes = options.get("load_optimizer_states", True) and not options.get("load_module_only")
        if resumes or self.load_universal_checkpoint():
            self._load_zero_checkpoint(folder, tag, load_optimizer_states=resumes)
        else:
            self.optimizer.refresh_fp32_params()  # or the first step would undo the load
        if self.load_universal_checkpoint():
            self.optimizer.update_lp_params()
        return path, state

    def state_with_shapes(theirs: Function, self: Any, *args: Any) -> Any:
        state = theirs(self, *args)
        if isinstance(self.optimizer, bf16_optimizer) and state["param_shapes"] is None:
            state["param_shapes"] = self._get_zero_param_shapes()  # the converters need them
        return state

    plan.wrap(engine.DeepSpeedEngine, "_load_checkpoint", load_with_shards)
    if hasattr(engine.DeepSpeedEngine, "_common_checkpoint_state"):
        plan.wrap(engine.DeepSpeedEngine, "_common_checkpoint_state", state_with_shapes)


PATCHES = (
    Patch.wrapping("no-restart", "megatron.checkpointing", "load_checkpoint", _overlook_nothing),
    Patch("bf16-resume", "deepspeed.runtime.engine", _plan_bf16),
)
