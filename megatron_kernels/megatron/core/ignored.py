"""Options of the model that Megatron-LM accepts and then ignores.

A new model obeys each, or is refused. Its checkpoint records the values, and a job that loads it
uses those. Megatron Bridge's description of a model counts as such a record. A checkpoint with no
record computes what Megatron-LM alone would.
"""

import contextlib
import importlib
import inspect
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.core import bridge
from megatron_kernels.megatron.patching import Function, Job, Patch, Plan, Session, conventions
from megatron_kernels.megatron.patching.conventions import Record, Saved

NAME, ANEW = "model-options", "given-options"
_USUAL_FACTOR = 8.0  # of Llama 3's rotary scaling, in both Megatron-LM and core
_SIZES = ("num_layers", "hidden_size")
# For each convention, its option and the value that changes nothing.
_OPTIONS = {
    "rope-factor": ("--rope-scaling-factor", 1),
    "interpolation": ("--rotary-seq-len-interpolation-factor", 1),
    "clamp": ("--activation-func-clamp-value", 0),
}


def _find(args: Namespace) -> Saved | None:
    """Reads the arguments of the checkpoint that the job will load. Every rank must call this."""
    from megatron.training import checkpointing

    pretrained = getattr(args, "pretrained_checkpoint", "")
    starts = pretrained and not checkpointing.checkpoint_exists(args.load)
    folder, load = pretrained if starts else args.load, torch.load
    scratch = Namespace(**vars(args) | {"load": folder, "exit_on_missing_checkpoint": False})
    no_local_one = {"local_checkpoint_manager": SimpleNamespace(find_latest=lambda: -1)}
    if args.ckpt_format == "torch" and not args.auto_detect_ckpt_format:
        load = partial(load, mmap=True)  # or every rank would read the first one's weights
    with mock.patch.object(torch, "load", load), contextlib.redirect_stdout(io.StringIO()):
        found = checkpointing.load_args_from_checkpoint(scratch, "load", no_local_one)
    if isinstance(found, tuple):
        return Saved(folder, found[1])
    if not checkpointing.checkpoint_exists(folder):
        return None
    state: dict[str, Any] = {"args": None}
    if args.ckpt_format == "fsdp_dtensor":  # whose arguments Megatron-LM 0.16 does not read
        step = checkpointing.get_load_checkpoint_path_by_args(scratch)
        importlib.import_module("torch.distributed.checkpoint").load(state, checkpoint_id=step)
    return Saved(folder, state["args"])


def _beyond_mending(job: Job) -> Iterator[str]:
    """Yields a sentence for each given option that core has no code for, so it is refused."""
    if given := job.given("apply_residual_connection_post_layernorm"):
        yield f"megatron-core ignores {given}"
    if job.option("openai_gelu") and not (job.option("bias_gelu_fusion") or job.option("swiglu")):
        yield "megatron-core ignores --openai-gelu without its fusion of bias and GELU"
    if given := job.given("activation_func_clamp_value", "glu_linear_offset"):
        others = ["use_te_activation_func", "moe_use_legacy_grouped_gemm"]
        if not job.given("swiglu", "quick_geglu"):
            yield f"megatron-core ignores {given} without --swiglu or --quick-geglu"
        elif other := job.given(*others, *["moe_shared_expert_overlap"] * (not _fusion_clamps())):
            yield f"megatron-core ignores {given} with {other}"


def _fusion_clamps() -> bool:
    fused = sys.modules["megatron.core.fusions.fused_bias_swiglu"].bias_swiglu_impl
    return "clamp_value" in inspect.signature(fused).parameters


class _Options:
    """Reads the record after `initialize_megatron`, and applies it when a model is built."""

    def __init__(self, session: Session, get_args: Callable[[], Namespace]) -> None:
        self._session, self._get_args = session, get_args
        self._record: Record | None = None
        self._unrecorded: dict[str, float] = {}  # what a checkpoint with no record would get
        self._imported: dict[str, Any] = {}  # the model's settings, if Megatron Bridge saved it

    def initialize(self, theirs: Function, *args: Any, **kwargs: Any) -> Any:
        result, job = theirs(*args, **kwargs), Job(self._get_args())
        saved = _find(job.args)
        if saved and saved.args is None and (model := bridge.read_model(saved.path)):
            self._imported, saved = model, Saved(saved.path, bridge.as_record(model))
        self._record = Record(self._session, job.args, lambda: saved)
        for fault in () if job.option("use_legacy_models") else _beyond_mending(job):
            if not saved or self._record.stored:
                raise SettingError(f"{fault}. Leave that option out")
            self._session.note(f"{fault}, so it has no effect on this checkpoint", "model")
        return result

    def _is_the_jobs(self, config: Any) -> bool:
        """Says whether this is the model that the arguments describe. A script may build others."""
        return all(getattr(config, size) == vars(self._get_args())[size] for size in _SIZES)

    def _expect_imported(self, built: dict[str, Any]) -> None:
        found = list(bridge.differences(self._imported, built))
        if found and ANEW in self._session.off:
            raise SettingError(
                "these arguments describe another model than the checkpoint's run_config.yaml: "
                f"{'; '.join(found)}. Correct those options. To change the model on purpose, "
                f"give `--enable {ANEW}`"
            )
        changes = f", but {'; '.join(found)}" if found else ""
        self._session.note(f"as in the checkpoint's run_config.yaml{changes}", "model")

    def _settle(self, name: str, config: Any, asked: float | None, today: float | None) -> float:
        """Returns a convention's value. `today` is what Megatron-LM alone would compute with."""
        (option, neutral), record, args = _OPTIONS[name], self._record, self._get_args
        today = today or neutral
        if not record or not self._is_the_jobs(config):
            return today
        self._unrecorded[name] = today
        remedy = f"`--enable {ANEW}` takes {option} as given, and records that"
        if ANEW not in self._session.off:
            record.stored.pop(name, None)
        elif record.path and name not in record.stored:
            if asked and asked != today:
                words = conventions.describe(name, today)
                self._session.note(
                    f"{words}, since the checkpoint has no record. {remedy}", "model"
                )
            return today
        if not asked and record.stored.get(name, neutral) == neutral:  # which the summary omits
            self._session.conventions[name] = neutral
            conventions.write(args(), self._session.conventions)
            return neutral
        try:
            return record.settle(name, new=neutral, unrecorded=today, asked=asked, option=option)
        except SettingError as error:
            raise SettingError(f"{error}. To change the model on purpose, {remedy}") from None

    def check_loaded(self, theirs: Function, saved: Any, *args: Any, **kwargs: Any) -> Any:
        """Stops the job if a node-local checkpoint needs other values than the model was given.

        Such a checkpoint is found only after the model has been built.
        """
        if self._record and self._record.path is None and ANEW in self._session.off:
            stored = conventions.read(Saved("the local checkpoint", saved))
            for name, unrecorded in self._unrecorded.items():
                if (needed := stored.get(name, unrecorded)) != self._session.conventions[name]:
                    raise SettingError(
                        f"the local checkpoint has {conventions.describe(name, needed)}, but its "
                        f"record could not be read in time. Give {_OPTIONS[name][0]} {needed:g}, "
                        f"or `--enable {ANEW}` to change the model on purpose"
                    )
        return theirs(saved, *args, **kwargs)

    def build_gpt(self, theirs: Function, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(theirs).bind(*args, **kwargs)
        given, job = call.arguments, Job(self._get_args() if self._record else Namespace())
        if self._imported and self._is_the_jobs(given["config"]):
            self._expect_imported(vars(given["config"]) | given)
        today = (
            given.get("rope_scaling_factor", _USUAL_FACTOR) if given.get("rope_scaling") else None
        )
        asked = job.option("rope_scaling_factor", today) if today == _USUAL_FACTOR else today
        is_typed = any(word.startswith(_OPTIONS["rope-factor"][0]) for word in sys.argv)
        is_recorded = self._record and self._record.stored.get("rope-factor", 1) != 1
        if asked == _USUAL_FACTOR and is_recorded and not is_typed and ANEW in self._session.off:
            asked = None
        if (factor := self._settle("rope-factor", given["config"], asked, today)) != (today or 1):
            given.update(rope_scaling=True, rope_scaling_factor=factor)

        today = given.get("seq_len_interpolation_factor")
        asked = today or job.option("rotary_seq_len_interpolation_factor", None)
        if (factor := self._settle("interpolation", given["config"], asked, today)) != 1:
            given.update(seq_len_interpolation_factor=factor)
        theirs(*call.args, **call.kwargs)

    def build_any(self, theirs: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.gated_linear_unit and hasattr(config, "activation_func_clamp_value"):
            asked = config.activation_func_clamp_value
            is_swiglu = config.activation_func is torch.nn.functional.silu
            is_lost = config.bias_activation_fusion and is_swiglu and not _fusion_clamps()
            if clamp := self._settle("clamp", config, asked, None if is_lost else asked):
                config.activation_func_clamp_value = clamp
                if is_lost:
                    config.bias_activation_fusion = False
                    self._session.decline("swiglu", "its input is clamped")
        theirs(model, config, *args, **kwargs)


def _plan(plan: Plan, initialize: ModuleType) -> None:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.models.gpt import GPTModel

    options = _Options(plan.session, initialize.get_args)
    plan.wrap(initialize, "initialize_megatron", options.initialize)
    plan.wrap(GPTModel, "__init__", options.build_gpt)
    plan.wrap(LanguageModule, "__init__", options.build_any)
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    plan.wrap(checkpointing, "check_checkpoint_args", options.check_loaded)


def _parse_args(theirs: Function, *args: Any, **kwargs: Any) -> Namespace:
    """Adds an empty record, since the converters copy only the arguments that they have."""
    conventions.write(parsed := theirs(*args, **kwargs), {})
    return parsed


PATCHES = (
    Patch(NAME, "megatron.training.initialize", _plan),
    Patch.wrapping(NAME, "megatron.training.arguments", "parse_args", _parse_args),
)
