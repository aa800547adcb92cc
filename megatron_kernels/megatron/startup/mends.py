"""Stops a job that needs a repair which could not be applied, since it might train wrongly."""

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.patching import Job, Session

# For each such repair, the options with which a job can meet its fault.
_NEEDED_WITH = {
    "bf16-resume": ("load",),
    "conventions": ("load", "save"),
    "document-masks": ("reset_attention_mask",),
    "fp32-residual": ("fp32_residual_connection",),
    "fp32-sums": ("bf16",),
    "loss-scale": ("fp16",),
    "model-options": ("load", "use_rope_scaling", "activation_func_clamp_value"),
    "mtp-embedding": ("mtp_num_layers",),
    "no-restart": ("load",),
    "recomputation": ("checkpoint_activations", "recompute_granularity"),
    "sequence-parallel": ("sequence_parallel",),
    "softmax-masks": ("reset_attention_mask", "window_size"),
}


def expect_applied(session: Session, job: Job) -> None:
    for name, why in session.refused.items():
        if flag := job.given(*_NEEDED_WITH.get(name, ())):
            raise SettingError(
                f"with {flag}, this job may train wrongly unless {name} is applied, and it cannot "
                f"be: {why}. Use a version that docs/train.md lists. Or, if your code does not "
                f"have the fault that docs/reference.md names, add `--disable {name}`"
            )
