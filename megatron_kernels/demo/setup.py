"""Gets megatron-core ready to train: found or fetched, and on a CPU if there is no GPU for it."""

import importlib.util
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import torch

from megatron_kernels import messages, settings
from megatron_kernels.errors import MegatronKernelsError

_CORE = "megatron-core==0.16.1"  # the last release that runs on Python 3.10
_DOWNLOAD_TIMEOUT = 600  # seconds


def find_core() -> None:
    """Makes megatron-core importable. If it is missing, pip puts it beside our toolchains."""
    if torch.__version__ < "2.6":
        raise MegatronKernelsError("the demo needs torch 2.6 or later, as megatron-core does")
    if importlib.util.find_spec("megatron"):
        return
    folder = settings.toolchains_folder() / "demo" / sys.implementation.cache_tag
    if not folder.is_dir():
        messages.say(f"Fetching {_CORE} into {folder}. Your environment is not changed.\n")
        _install(folder)
    sys.path.append(str(folder))


def _install(folder: Path) -> None:
    # Without its dependencies, since pip might swap torch for another build.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", _CORE]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "packages")
            subprocess.run([*pip, f"--target={target}"], check=True, timeout=_DOWNLOAD_TIMEOUT)
            target.rename(folder)
    except (OSError, subprocess.SubprocessError) as error:
        raise MegatronKernelsError(
            f"the demo needs megatron-core, which could not be fetched ({error}). Install it with "
            f"`pip install --no-deps {_CORE}`"
        ) from error


def put_core_on_cpu() -> None:
    """Answers the few calls with which core's GPTModel asks for a GPU. It lasts for the process."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    cuda: Any = torch.cuda
    cuda.current_device, cuda.manual_seed = lambda: "cpu", torch.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    on_cpu = {"device": lambda *_: torch.device("cpu")}
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | on_cpu)
