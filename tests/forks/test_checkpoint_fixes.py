"""The fixes of loading a checkpoint, on mocks."""

import argparse
import collections
import os
import pickle
import sys

import numpy as np
import pytest
import torch

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron.patching import conventions


class RunsCode:
    def __reduce__(self):
        return os.getcwd, ()


class ReadsAttribute:
    def __init__(self, owner, name):
        self.arguments = owner, name

    def __reduce__(self):
        return getattr, self.arguments


@pytest.mark.skipif(torch.__version__ < "2.6", reason="anything loads")
def test_checkpoint_types(mock):
    source = "import enum\nAttnMaskType = enum.Enum('AttnMaskType', 'causal', module=__name__)"
    kind, path = mock.load("", "megatron.enums", source).AttnMaskType, mock.folder / "saved.pt"
    mock.load("checkpoint-types", "torch")
    allowed = set(torch.serialization.get_safe_globals())

    def round_trip(value, **options):
        torch.save(value, path)
        return torch.load(path, map_location="cpu", **options)

    args = argparse.Namespace(mask=kind.causal)
    assert round_trip(collections.deque([(1, 2)])) == [(1, 2)]
    assert round_trip(args) == args
    assert round_trip(ReadsAttribute(kind, "causal")) is kind.causal
    assert (round_trip(np.random.get_state())[1] == np.random.get_state()[1]).all()
    for value, options in ((RunsCode(), {}), (args, {"weights_only": True})):
        with pytest.raises(pickle.UnpicklingError):
            round_trip(value, **options)
    with pytest.raises(TypeError, match="not an enum"):
        round_trip(ReadsAttribute(argparse.Namespace, "__init__"))
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_load_errors(mock):
    source = """
        def load_checkpoint(path):
            try: return open(path).close()
            except OSError: raise SystemExit
    """
    load = mock.load("load-errors", "megatron.checkpointing", source).load_checkpoint
    assert load(__file__) is None
    with pytest.raises(SystemExit, match="no checkpoint was loaded: FileNotFoundError"):
        load(mock.folder / "absent")


@pytest.mark.parametrize(
    ("options", "universal", "calls"),
    [
        ({}, False, ["shards"]),
        ({}, True, ["shards", "to 16 bits"]),
        ({"load_optimizer_states": False}, False, ["from 16 bits"]),
        ({"load_module_only": True}, False, ["from 16 bits"]),
    ],
)
def test_bf16_resume(mock, options, universal, calls):
    source = f"""
        calls = []
        class BF16_Optimizer:
            def refresh_fp32_params(self): calls.append("from 16 bits")
            def update_lp_params(self): calls.append("to 16 bits")
        class DeepSpeedEngine:
            optimizer = BF16_Optimizer()
            def zero_optimization(self): return False
            def load_universal_checkpoint(self): return {universal}
            def _load_zero_checkpoint(self, *_, load_optimizer_states): calls.append("shards")
            def _get_zero_param_shapes(self): return "shapes"
            def _common_checkpoint_state(self): return dict(param_shapes=None)
            def _load_checkpoint(self, at, tag, load_optimizer_states=True, load_module_only=False):
                has_zero_optimizer_state = self.zero_optimization()
                if load_optimizer_states: raise KeyError(0)
                return at, dict()
    """
    mock.write({"deepspeed/__init__.py": ""})
    module = mock.load("bf16-resume", "deepspeed.runtime.engine", source)
    assert module.DeepSpeedEngine()._load_checkpoint("at", "tag", **options) == ("at", {})
    assert module.calls == calls
    assert module.DeepSpeedEngine()._common_checkpoint_state() == {"param_shapes": "shapes"}


CONVERTER = """
    def _renest_sd(sd): raise ValueError("too many values to unpack")
    def _create_rank_checkpoint(ds_checkpoint, checkpoint_path, tp_index, pp_index, release=False):
        embedding = _renest_sd({"words.weight": 1, "words.norm.weight": 2})
        return {"model": embedding, "rank": (tp_index, pp_index)}
    def main(open, *args): return open.DeepSpeedCheckpoint(*args)
"""
READER = """
    SEQUENTIAL_LAYERS = []
    class DeepSpeedCheckpoint:
        dir, layer_files = "folder", ["layer_01"]
        def __init__(self, args, ranks): self.get_args, self.tp_degree = lambda: args, ranks
"""


def test_converters(mock, monkeypatch):
    mock.write({"deepspeed/__init__.py": ""})
    script = mock.load("", "megatron.script", CONVERTER)
    monkeypatch.setattr(sys, "argv", [script.__file__])
    monkeypatch.setitem(sys.modules, "__main__", script)
    reader = mock.load("converters", "deepspeed.checkpoint.deepspeed_checkpoint", READER)

    def convert(ranks, record=None, **given):
        args = argparse.Namespace(tensor_model_parallel_size=2, num_attention_heads=4, **given)
        if record:
            conventions.write(args, record)
        script.main(reader, args, ranks)
        return conventions.read(conventions.Saved("", args))

    recorded = convert(2, {"qkv": "thirds"}, use_rotary_position_embeddings=True)
    assert recorded == {"qkv": "thirds", "rotary": "angles", "positions": "fp32"}
    assert script._create_rank_checkpoint(None, 1, 0, False) == {
        "model": {"words": {"weight": 1, "norm.weight": 2}},
        "rank": (1, 0),
    }
    assert convert(1) == {}
    for given in ({"glu_activation": "swiglu"}, {"record": {"qkv": "thirds"}}):
        with pytest.raises(MegatronKernelsError, match=r"would scramble .* --target_tp 2"):
            convert(1, **given)
