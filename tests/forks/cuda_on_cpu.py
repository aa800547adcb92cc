"""Lets Megatron-LM, which asks for "cuda" everywhere, train on a CPU. Others see the real torch."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import multiprocessing
import os
import sys
import types
import typing
import warnings
from unittest.mock import MagicMock

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "rand", "randn", "arange")


def _asked_by_megatron():
    name = sys._getframe(2).f_globals.get("__name__", "")
    return (
        name.startswith(("megatron.", "transformer_engine.", "apex.optimizers"))
        or name == "__main__"
    )


def _on_cpu(function):
    def moved(value):
        return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        kwargs = {name: moved(value) for name, value in kwargs.items() if name != "pin_memory"}
        return function(*map(moved, args), **kwargs)

    return call


class _Cuda(types.ModuleType):
    def __getattribute__(self, name):
        if name in _ANSWERS and _asked_by_megatron():
            return _ANSWERS[name]
        return super().__getattribute__(name)


_ANSWERS = {
    **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *_, **__: None),
    **{
        f"{top}memory_{kind}": lambda *_: 0
        for top in ("", "max_")
        for kind in ("allocated", "reserved")
    },
    **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream", "nvtx"), MagicMock()),
    **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in ("Half", "BFloat16", "Float")},
    "IntTensor": torch.IntTensor,
    "mem_get_info": lambda *_: (2**36, 2**36),
    "is_available": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "device_count": lambda: int(os.environ.get("WORLD_SIZE", 1)),
    "current_device": lambda: "cpu",
    "get_device_properties": lambda *_: types.SimpleNamespace(major=9, minor=0, total_memory=2**36),
    "get_device_name": lambda *_: "CPU",
    "get_device_capability": lambda *_: (9, 0),
    **dict.fromkeys(("stream", "device"), lambda *_: contextlib.nullcontext()),
    "manual_seed": torch.manual_seed,
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "set_rng_state": lambda state, *_: torch.set_rng_state(state),
}


def _name_types():
    real = torch.Tensor.type

    def named(self, *args, **kwargs):
        result = real(self, *args, **kwargs)
        is_name = isinstance(result, str) and _asked_by_megatron()
        return result.replace("torch.", "torch.cuda.") if is_name else result

    torch.Tensor.type = named


def _list_split_sizes():
    """The experts' dispatcher makes arrays of them only if they are on a GPU."""
    exchange = torch.distributed.all_to_all_single

    def call(*args, **kwargs):
        sizes = {
            name: x.tolist() for name, x in kwargs.items() if "sizes" in name and torch.is_tensor(x)
        }
        return exchange(*args, **kwargs | sizes)

    torch.distributed.all_to_all_single = call


def _mock_triton():
    """Megatron-LM imports it unconditionally, and a torch for CPUs comes without it."""
    if not importlib.util.find_spec("triton"):
        for name in ("triton", "triton.language", "triton.language.standard"):
            spec = importlib.machinery.ModuleSpec(name, None)
            sys.modules[name] = MagicMock(__spec__=spec, __version__="3.5.0")


@functools.cache
def _redirect_torch():
    importlib.import_module("torch._dynamo")  # which must not find the mock of triton
    # Core compiles its fusions, which on a CPU builds C++ for minutes.
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    if sys.version_info < (3, 12):  # which core asks for from 0.17 on, for these two alone
        typing.override, warn = lambda method: method, warnings.warn
        warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)
    _mock_triton()
    torch.cuda.__class__ = _Cuda
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = torch.Tensor.pin_memory = lambda self, *_, **__: self
    _name_types()
    _list_split_sizes()
    torch.accelerator.memory.empty_host_cache = torch.accelerator.empty_host_cache = lambda: None
    # A spawned process, such as the one that writes checkpoints, would have none of this.
    forking = multiprocessing.get_context("fork")
    torch.multiprocessing.get_context = multiprocessing.get_context = lambda *_: forking
    fork_rng = torch.random.fork_rng
    torch.random.fork_rng = lambda *_, **__: fork_rng([])


@functools.cache
def _redirect_transformer_engine():
    """Imports its real Python code, over the extension in `compiled/`."""
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # with which it opens no CUDA library
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has no extension
        common = importlib.import_module("transformer_engine.common")
    common.load_framework_extension = lambda _: None
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = MagicMock()
    torch.Tensor.is_cuda = property(
        lambda _: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine.")
    )
    basic = importlib.import_module("transformer_engine.pytorch.ops.basic")
    for norm in (basic.layer_norm, basic.rmsnorm):
        norm.canonicalize_device = lambda _: torch.device("cpu")


def redirect():
    _redirect_torch()
    if importlib.util.find_spec("transformer_engine"):
        _redirect_transformer_engine()
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    on_cpu = {"device": lambda *_: torch.device("cpu")}
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | on_cpu)
    if "--use-megatron-fsdp" in sys.argv:
        adapter = importlib.import_module("megatron.core.distributed.fsdp.mcore_fsdp_adapter")
        adapter.torch = sys.modules[adapter.MegatronFSDP.__module__].torch = (
            rotary_pos_embedding.torch
        )
        adapter.DeviceMesh.from_group = _on_cpu(adapter.DeviceMesh.from_group)
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
