"""What Transformer Engine runs in a model. Its modules are always left alone."""

import torch

from megatron_kernels.megatron.patching import Job

NAME = "Transformer Engine"
_ROLES = {"attention": "Attention", "norms": "Norm", "linear layers": "Linear"}  # by class name


def is_its(module: torch.nn.Module) -> bool:
    return any("transformer_engine" in base.__module__ for base in type(module).__mro__)


def share_of_the_work(job: Job) -> str | None:
    classes = " ".join({type(module).__name__ for module in job.modules if is_its(module)})
    roles = [role for role, word in _ROLES.items() if word in classes]
    return f"{NAME} runs the {', '.join(roles)}" if roles else None
