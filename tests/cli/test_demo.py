"""The README's first run."""

import importlib.metadata
import re
import subprocess
import sys

import pytest
import torch
from distributed import launching

import megatron_kernels as mk
from megatron_kernels.demo import setup

DEMO = [sys.executable, "-m", "megatron_kernels", "demo"]


def test_it_trains_core_on_the_kernels_and_prints_what_the_readme_shows():
    try:
        importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs megatron-core")
    printed = launching.run([*DEMO, "--steps=5"]).stdout
    (shown,) = re.findall(
        r"  fused .*\n", (launching.ROOT / "README.md").read_text().split("```text")[1]
    )[:1]
    assert shown in printed and printed.endswith("The two runs agree.\n")
    first, last = (re.search(rf"{row} loss +(\S+) +(\S+)", printed) for row in ("first", "last"))
    assert float(first[2]) == pytest.approx(
        float(first[1]), rel=2**-7 if torch.cuda.is_available() else 1e-4
    )
    assert float(last[2]) < float(first[2]) - 0.5
    assert re.search(r"launches of our kernels +0 +[1-9]", printed)


def test_a_failed_download_leaves_nothing_and_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_TOOLCHAINS", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(setup.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(
        mk.MegatronKernelsError, match="pip install --no-deps megatron-core"
    ) as error:
        setup.find_core()
    assert isinstance(error.value.__cause__, subprocess.CalledProcessError)
    assert not list((tmp_path / "demo").iterdir())
