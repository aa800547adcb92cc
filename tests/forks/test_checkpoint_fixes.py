"""The fixes of loading a checkpoint, on mocks."""

import argparse
import collections
import os
import pickle

import numpy as np
import pytest
import torch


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
