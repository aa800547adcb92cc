"""What Transformer Engine runs in a model. Its modules are always left alone."""

import os
import sys
from argparse import Namespace

import torch

from megatron_kernels.megatron.patching import Job

NAME = "Transformer Engine"
_ROLES = {"attention": "Attention", "norms": "Norm", "linear layers": "Linear"}  # by class name


def is_its(module: torch.nn.Module) -> bool:
    return any("transformer_engine" in base.__module__ for base in type(module).__mro__)


def share_of_the_work(job: Job) -> str | None:
    classes = " ".join({type(module).__name__ for module in job.modules if is_its(module)})
    roles = [role for role, word in _ROLES.items() if word in classes]
    adam = getattr(sys.modules.get("megatron.core.optimizer"), "Adam", object)
    if job.option("optimizer") == "adam" and adam.__module__.startswith("transformer_engine"):
        roles.append("optimizer")
    return f"{NAME} runs the {', '.join(roles)}" if roles else None


def prepare_run(args: Namespace, in_fp32: bool) -> None:
    """Resets Transformer Engine between `verify`'s runs. Only its unfused attention has fp32."""
    if not (engine := sys.modules.get("transformer_engine.pytorch")):
        return
    engine.destroy_ub()  # the buffers of --tp-comm-overlap, which it refuses to make twice
    engine.fp8.FP8GlobalStateManager.reset()
    if "attention_backend" in args:
        for kind in ("FLASH", "FUSED", "UNFUSED"):  # core sets them, and insists on its own values
            os.environ.pop(f"NVTE_{kind}_ATTN", None)
        if in_fp32:
            args.attention_backend = type(args.attention_backend).unfused
            args.tp_comm_overlap = False
