"""A thin layer on torch.distributed and DeepSpeed that works under any launcher."""

import re
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_kernels.distributed import devices
from megatron_kernels.distributed.launchers import Job, current_job
from megatron_kernels.errors import SettingError
from megatron_kernels.jit import torch_lock

__all__ = ["Job", "current_job", "init", "reduce"]

_NO_REDUCE = re.compile(r"not support(ed)?\b.*\breduce|reduce\b.*\b(not |un)(supp|impl)", re.I)


def init(backend: str | None = None, *, timeout: float = 600) -> torch.device:
    """Joins the job that the launcher started, and returns this rank's device, now current.

    `backend` is nccl, xccl, ccl or gloo, and implies the device; by default the device at hand
    implies the backend. `timeout`, in seconds, bounds the wait for other ranks. A second call
    changes nothing.
    """
    if backend is None and dist.is_initialized() and dist.get_backend() == "gloo":
        backend = "gloo"
    name, kind = devices.choose_backend(backend)
    if backend is not None and dist.is_initialized() and name not in dist.get_backend_config():
        raise SettingError(
            f"torch.distributed already runs on {dist.get_backend()}, not {name}; "
            "call torch.distributed.destroy_process_group() first"
        )
    if dist.is_initialized() and kind == "cpu":  # the group may be the program's own
        device = torch.device("cpu")
    else:
        job = current_job() if dist.is_initialized() else devices.export_job(kind)
        device = devices.device_for(job, kind)
        devices.make_current(device)
    if not dist.is_initialized():
        dist.init_process_group(
            name, rank=job.rank, world_size=job.size, timeout=timedelta(seconds=timeout)
        )
    # If DeepSpeed is imported later, its own `initialize` adopts the group.
    if deepspeed := sys.modules.get("deepspeed"):
        with torch_lock.bounded():  # on a CPU, this compiles an all-reduce
            deepspeed.init_distributed(name, auto_mpi_discovery=False)
    return device


@torch.no_grad()
def reduce(
    tensor: torch.Tensor,
    dst: int,
    op: "dist.ReduceOp.RedOpType" = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Reduces into `tensor` on global rank `dst`. The other ranks' tensors stay as they are."""
    if dist.get_rank(group) < 0:  # not a member, so it takes no part
        return
    members = dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]
    if dst not in members:
        raise ValueError(f"dst is {dst!r}; it must be the global rank of a member of the group")
    is_root = dist.get_rank() == dst
    # gloo, for one, uses every rank's tensor as scratch space.
    in_place = is_root and tensor.is_contiguous()
    buffer = tensor if in_place else tensor.clone(memory_format=torch.contiguous_format)
    try:
        dist.reduce(buffer, dst, op, group)
    except RuntimeError as error:
        # A missing collective is refused on every rank before anything is sent.
        if not (isinstance(error, NotImplementedError) or _NO_REDUCE.search(str(error))):
            raise
        dist.all_reduce(buffer, op, group)
    if is_root and not in_place:
        tensor.copy_(buffer)
