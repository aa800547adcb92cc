"""The manual's first run in a fork, as typed, in a copy of deepspeedai's fork."""

import re
import shutil

import pytest
from distributed import launching
from forks.conftest import checkout
from forks.training import COMPILED

pytestmark = pytest.mark.fork


def test_the_walk_reaches_a_verified_and_fused_run(tmp_path):
    copy = shutil.copytree(checkout("deepspeedai"), tmp_path / "fork")
    manual = (launching.ROOT / "docs/train.md").read_text()
    (script,) = re.findall(
        r"```sh\npip install [^\n]*\ngit clone [^\n]*\n(.*?)```", manual, re.DOTALL
    )
    (promised,) = re.findall(r"\n  fork .*?(?=\n  …)", manual, re.DOTALL)

    done = launching.run(["bash", "-ec", script], copy, 1200, MEGATRON_KERNELS_BACKEND=COMPILED)

    assert "\nPASSED\n" in done.stdout
    assert f"  backend   {COMPILED}{promised}" in done.stdout
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", done.stdout)]
    assert (losses[0], losses[-1]) == pytest.approx((4.6, 3.5), abs=0.1)
