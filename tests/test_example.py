import re
import sys

from distributed import launching

EXAMPLE = launching.ROOT / "examples" / "train_gpt.py"


def run_example(*words, **variables):
    command = [sys.executable, EXAMPLE, "--backend", "cuda-emulated", *map(str, words)]
    environment = launching.environment(DS_ACCELERATOR="cpu", **variables)
    return launching.finish(launching.start(command, environment))


def test_it_learns_through_the_kernels_and_follows_the_unfused_model(tmp_path):
    done = run_example("--compare", "--steps", 20, "--batch", 4, TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.iterdir())  # DeepSpeed compiled nothing of its own
    assert "backend cuda-emulated" in done.stdout
    assert "kernel launches: 560" in done.stdout  # 14 ops, both ways, 20 times
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    fused, unfused = losses[:3], losses[3:]
    assert fused[-1] < fused[0] - 1.5
    assert max(abs(a - b) for a, b in zip(fused, unfused, strict=True)) < 1e-3


def test_too_short_a_text_is_explained(tmp_path):
    (tmp_path / "short.txt").write_text("To be.")
    done = run_example("--text", tmp_path / "short.txt")
    assert done.returncode == 2
    assert "--text has 6 bytes" in done.stderr
