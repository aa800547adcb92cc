"""Runs the fork's script that OBSERVED_SCRIPT names, and records the kernels each rank launched.

It is copied beside that script. Without a GPU it also points the `torch.cuda` calls of the forks
that make them at the CPU.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import sys
from pathlib import Path

import torch

from megatron_kernels import backends, ops
from megatron_kernels.distributed.devices import accelerator_type


def name_tensor_types(device):
    """The forks' own optimizers insist on names such as torch.cuda.FloatTensor."""
    real = torch.Tensor.type

    def named(self, *args, **kwargs):
        result = real(self, *args, **kwargs)
        asked_by_fork = sys._getframe(1).f_globals["__name__"].startswith("megatron.optimizer")
        return result.replace("torch.", f"torch.{device}.") if asked_by_fork else result

    torch.Tensor.type = named


def redirect_cuda():
    import deepspeed  # noqa: F401 (it must see the real torch.cuda)

    class OnCpu:
        """`torch.cuda` for the fork's code, and the real one for everyone else's."""

        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("megatron.") and name in replacements:
                return replacements[name]
            return getattr(self.real, name)

    kinds = ("Byte", "Int", "Long", "Half", "BFloat16", "Float")
    replacements = {
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in kinds},
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda: 0),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), lambda: 0),
        **dict.fromkeys(("set_device", "synchronize"), lambda *_: None),
        "is_available": lambda: True,
        "device_count": lambda: int(os.environ["WORLD_SIZE"]),
        "current_device": lambda: "cpu",
        "manual_seed": torch.manual_seed,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
    }
    name_tensor_types("cuda")
    torch.cuda = OnCpu(torch.cuda)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self

    from megatron.mpu import random

    random._set_cuda_rng_state = lambda state, device=-1: torch.set_rng_state(state)


def pretend(kind):
    """Sends deepspeedai's code down its branches for a GPU, with the tensors still on the CPU."""
    from deepspeed.accelerator import get_accelerator

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            return other == kind

    def device_name(*_):
        caller = sys._getframe(1).f_globals["__name__"]
        return Name("cpu") if caller.startswith("megatron") else "cpu"

    get_accelerator().device_name = device_name
    get_accelerator().is_fp16_supported = lambda: True
    name_tensor_types("cpu")
    torch.cuda.IntTensor, torch.cuda.FloatTensor = torch.IntTensor, torch.FloatTensor
    rand = torch.rand
    torch.rand = lambda *args, device=None, **kwargs: rand(*args, **kwargs)


def record_logits(seen):
    import megatron_kernels as mk
    from megatron_kernels.runtime import prebuild

    original = mk.vocab_parallel_cross_entropy

    def recording(logits, *args, **kwargs):
        if prebuild.state.recording is None and logits.requires_grad:
            seen.add(str(logits.dtype))
        return original(logits, *args, **kwargs)

    mk.vocab_parallel_cross_entropy = recording


def missed_by_build():
    """The kernels that this job loaded, and that `build --run` would not have built."""
    from megatron_kernels.cli import build
    from megatron_kernels.megatron.patching import Job

    backend = backends.backend_for(backends.default_device())
    homes = (sys.modules.get(f"megatron.{each}global_vars") for each in ("", "training."))
    args = getattr(next(filter(None, homes), None), "_GLOBAL_ARGS", None)
    targets = {target for _, target in backend._libraries} if args else ()
    built = {spec for target in targets for spec in build.of_run(Job(args), backend, target)}
    return [spec.label for spec, _ in backend._libraries if spec not in built]


def record_start_up_check(libraries):
    """Fills the set with the kernels that the start-up check compares with their formulas."""
    from megatron_kernels.checks import calls
    from megatron_kernels.runtime import prebuild

    original = calls.disagreement

    def disagreement(call, device):
        with prebuild.recording() as recorded:
            calls._both_passes(call, device)
        libraries.update(request.spec.label for request in recorded.requests)
        return original(call, device)

    calls.disagreement = disagreement


def loaded_kernels(backend):
    return {spec.label for spec, _ in backend._libraries}


def leave_collectives_to_gloo():
    """On a CPU, DeepSpeed would first spend minutes on compiling an all-reduce of its own."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def do_without_gpu():
    if not Path("megatron/__init__.py").is_file():  # Megatron-LM
        return importlib.import_module("cuda_on_cpu").redirect()
    leave_collectives_to_gloo()
    if not Path("megatron/core").is_dir():
        redirect_cuda()


if __name__ == "__main__":
    if accelerator_type() == "cpu":  # torch.cuda may already be pretending, under `verify`
        do_without_gpu()
    if kind := os.environ["OBSERVED_PRETEND"]:
        pretend(kind)
    if error := os.environ.pop("OBSERVED_PLANT", ""):
        importlib.import_module("planting").plant(*error.split())
    # On a GPU, what `verify`'s first run leaves would crowd its second.
    print("parameters left:", sum(type(x) is torch.nn.Parameter for x in gc.get_objects()))
    logits, checked = set(), set()
    if "OBSERVED_RELEASED" not in os.environ:
        record_logits(logits)
        record_start_up_check(checked)
    socket.gethostname = lambda: "localhost"  # ezpz has the ranks meet at this name
    try:
        runpy.run_path(os.environ["OBSERVED_SCRIPT"], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    launches = [[*key, count] for key, count in ops.launch_counts.items()]
    record = Path(os.environ["OBSERVED_FOLDER"], f"rank{os.environ['RANK']}.json")
    released = "OBSERVED_RELEASED" in os.environ
    missed = [] if released else missed_by_build()
    seen = {"launches": launches, "logits": sorted(logits), "missed by build": missed}
    if checked:
        backend = backends.backend_for(backends.default_device())
        seen["unchecked"] = sorted(loaded_kernels(backend) - checked)
    record.write_text(json.dumps(seen))
