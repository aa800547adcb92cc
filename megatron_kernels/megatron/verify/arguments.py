"""The user's arguments, changed so that a run is repeatable and leaves no trace."""

import json
import shutil
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import torch.distributed as dist

from megatron_kernels.megatron.environment import transformer_engine
from megatron_kernels.megatron.patching import forks
from megatron_kernels.megatron.patching.job import read_deepspeed_config

# Each is set only in a fork that has it.
_QUIET = {
    **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0.0),
    **dict.fromkeys(("save", "log_path", "tensorboard_dir", "codecarbon_dir", "profile")),
    **dict.fromkeys(("wandb_project", "wandb_exp_name"), ""),
    # These would end the run early, save, or ask the scheduler for another job.
    **dict.fromkeys(("exit_interval", "exit_duration_in_mins")),
    **dict.fromkeys(("kill_switch_file", "kill_switch_path")),
    **dict.fromkeys(("adlr_autoresume", "exit_signal_handler", "lr_finder"), False),
    # Megatron-LM's
    **dict.fromkeys(
        ("non_persistent_save_interval", "save_wgrads_interval", "save_dgrads_interval")
    ),
    **dict.fromkeys(
        ("async_save", "log_progress", "enable_one_logger", "enable_ft_package"), False
    ),
    # Transformer Engine's router cannot be given its choices.
    **dict.fromkeys(("moe_router_fusion", "moe_router_aux_loss_fusion"), False),
}
_FP32 = {
    **dict.fromkeys(("bf16", "fp16", "fp32_residual_connection", "fp16_lm_cross_entropy"), False),
    **{f"use_flash_attn_{kind}": False for kind in ("v1", "v2", "triton", "builder")},
    **dict.fromkeys(("grad_reduce_in_bf16", "use_precision_aware_optimizer"), False),
}
_DEEPSPEED_16_BITS = ("bf16", "bfloat16", "fp16", "data_types", "communication_data_type")
# --no-bias-gelu-fusion is not among them: it also chooses another GELU.
_UNFUSED = dict.fromkeys(("masked_softmax_fusion", "bias_dropout_fusion"), False)
_DEEPSPEED_REPORTS = ("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler")
# fp16 starts at up to 2**32 and skips steps while it comes down, so their gradients are infinite.
_LOSS_SCALE_POWER = 12


class Sandbox:
    """Holds the scratch folders of all runs until `cleanup` closes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._protected: list[Path] = []
        self._index_cache: str | None = None
        self.attention_dropout = self.hidden_dropout = 0.0  # as the user gave them

    def change(self, args: Namespace, *, fused: bool, in_fp32: bool = False) -> None:
        """Edits the arguments for one run, so that it is repeatable and writes nothing.

        Call it right after they are parsed, since the fork acts on some while it checks them.
        """
        given = vars(args)
        folders = (given.get(name) for name in ("save", "load", "tensorboard_dir"))
        self._protected = [Path(folder).resolve() for folder in folders if folder]
        changes = {**_QUIET, **({} if fused else _UNFUSED), "trace_dir": str(self._folder)}
        changes.update(_FP32 if in_fp32 else {})
        if in_fp32 and not forks.fork_on_path():
            changes["no_load_optim"] = True  # whose state for 16-bit weights would not fit
        self.attention_dropout = given.get("attention_dropout") or self.attention_dropout
        self.hidden_dropout = given.get("hidden_dropout") or self.hidden_dropout
        if given.get("initial_loss_scale"):
            changes["initial_loss_scale"] = min(args.initial_loss_scale, 2**_LOSS_SCALE_POWER)
        if given.get("deepspeed") and given.get("deepspeed_config"):
            changes["deepspeed_config"] = self._quiet_config(Path(args.deepspeed_config), in_fp32)
        given.update({name: value for name, value in changes.items() if name in given})
        transformer_engine.prepare_run(args, in_fp32)

    def _quiet_config(self, path: Path, in_fp32: bool) -> str:
        config = read_deepspeed_config(path)
        dropped = _DEEPSPEED_REPORTS + _DEEPSPEED_16_BITS * in_fp32
        config = {key: value for key, value in config.items() if key not in dropped}
        if fp16 := config.get("fp16"):
            power = fp16.get("initial_scale_power", _LOSS_SCALE_POWER)
            fp16["initial_scale_power"] = min(power, _LOSS_SCALE_POWER)
        copy = self._folder / "deepspeed.json"
        copy.write_text(json.dumps(config))
        return str(copy)

    def move_index_cache(self, args: Namespace) -> None:
        """Moves --data-cache-path to a scratch folder if it lies among the user's outputs.

        argonne-lcf's scripts keep the data's index with the checkpoints. Every rank must call this.
        """
        cache = getattr(args, "data_cache_path", None)
        if not cache or not any(map(Path(cache).resolve().is_relative_to, self._protected)):
            return
        if self._index_cache is None:
            made = [self._link_index_cache(Path(cache).resolve()) if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(made)
            self._index_cache = made[0]
        args.data_cache_path = self._index_cache

    def _link_index_cache(self, cache: Path) -> str:
        # Not in /tmp: every node reads what rank 0 builds.
        folder = Path(tempfile.mkdtemp(prefix="verify-index-", dir=Path.cwd()))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        for file in filter(Path.is_file, cache.glob("*")):
            (folder / file.name).symlink_to(file)
        return str(folder)
