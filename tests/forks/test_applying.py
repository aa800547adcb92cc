"""`install()`'s patches reach a module whenever it was imported, and the summary names them."""

import sys

import torch
from distributed import launching

from megatron_kernels.megatron.startup import summary

LATE_PATH = """
import sys, deepspeed.runtime.engine, megatron_kernels.megatron as ours
sys.path.append(sys.argv[1])
import megatron
print(deepspeed.runtime.engine.DeepSpeedEngine.clip_fp32_gradients.__wrapped__())
print("gradient-norm" in ours.installed().applied)
"""
ENGINE = """
class DeepSpeedEngine:
    def clip_fp32_gradients(): return "wrapped once"
    def _load_checkpoint(self): return self.zero_optimization() or self.bfloat16_enabled()
"""


def test_deepspeed_is_mended_if_it_is_imported_before_the_fork_is_on_the_path(tmp_path):
    files = {
        "tools/script.py": LATE_PATH,
        "tools/deepspeed/__init__.py": "",
        "tools/deepspeed/runtime/engine.py": ENGINE,
        "megatron/__init__.py": "",
        "megatron/fused_kernels/__init__.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    words = "-m", "megatron_kernels", "run", tmp_path / "tools/script.py", tmp_path
    assert launching.run([sys.executable, *words]).stdout == "wrapped once\nTrue\n"


def test_a_supplied_fusion_is_listed_once_it_is_called_and_never_as_a_fix(mock, monkeypatch):
    name = "fused_weight_gradient_mlp_cuda"
    monkeypatch.delitem(sys.modules, name, raising=False)
    extension = mock.load("accumulation", name)
    del sys.modules[name]
    assert "accumulation" in mock.session.applied
    assert "accumulation" not in summary.so_far(mock.session)
    extension.wgrad_gemm_accum_fp32(*torch.ones(3, 2, 2))
    assert summary.so_far(mock.session).split()[1:] == ["fused", "accumulation"]
