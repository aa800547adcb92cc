"""`install()` and `run`, each in a new process, on megatron-core or on a mock of a fork."""

import importlib.metadata
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch
from distributed import launching
from forks.miniature import Miniature

from megatron_kernels.cli.main import main
from megatron_kernels.megatron import NAMES, patching
from megatron_kernels.megatron.patching import Options, Session, patches
from megatron_kernels.megatron.startup import mends

RUN = [sys.executable, "-m", "megatron_kernels", "run"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def mock_fork(tmp_path):
    """The least that is taken for a fork."""
    files = {
        "megatron/__init__.py": "from . import global_vars",
        "megatron/global_vars.py": "_GLOBAL_ARGS = None",
        "megatron/fused_kernels/__init__.py": "def load(args): raise SystemExit('nvcc')",
    }
    write(tmp_path, files)
    return tmp_path


def test_megatron_core_runs_on_the_kernels_and_keeps_its_own_paths():
    try:
        importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs megatron-core")
    script = Path(__file__).with_name("with_megatron_core.py")
    done = launching.run([sys.executable, script], MEGATRON_KERNELS_BACKEND="cuda-emulated")
    fused = "bias-gelu, cross-entropy, dropout-add, glu, norm, rotary, softmax, swiglu"
    assert f"fused {fused} fixes" in " ".join(done.stdout.split())
    assert "is not applied" not in done.stderr


def test_run_gives_the_script_its_arguments_job_and_exit_status(tmp_path):
    script = """
        import os, sys, neighbour
        print(__name__, sys.argv[1:], [os.environ[name] for name in ("RANK", "WORLD_SIZE")])
        sys.exit(7)
    """
    write(tmp_path, {"a b$/script.py": script, "a b$/neighbour.py": ""})
    arguments = ["--", "--help", "--attention", "$HOME; x", "run", ""]
    command = [*RUN, tmp_path / "a b$/script.py", *arguments]
    done = launching.finish(launching.start(command, launching.environment()))
    assert (done.stdout, done.returncode) == (f"__main__ {arguments} ['0', '1']\n", 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "no script 'absent.py'"),
        (["--disable", "sofmax", __file__], "valid values are .*softmax"),
        (["--enable", "norm", __file__], "valid values are linear-cross-entropy, given-"),
        (
            ["--enable=rope-angles", "--disable=rope-angles", __file__],
            "both asked for and disabled",
        ),
    ],
)
def test_run_refuses_bad_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["run", *arguments]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_fork_gets_stand_ins_in_workers_too_and_a_changed_one_a_warning(mock_fork):
    changed = """
        class FusedScaleMaskSoftmax:
            def forward(self, x, mask):
                return self.is_kernel_available(mask) and self.forward_fused_softmax(x, mask)
            def is_kernel_available(self, mask, b, np, sq, sk): return "its own"
            def forward_fused_softmax(self, input, mask, window): pass
    """
    script = """
        import argparse, torch, amp_C, apex, megatron_kernels as mk, scaled_softmax_cuda
        from megatron import fused_kernels, global_vars

        class Lengths(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return global_vars._GLOBAL_ARGS.seq_length, apex.optimizers.FusedAdam.__name__

        if __name__ == "__main__":
            mk.install()
            from megatron.model.fused_softmax import FusedScaleMaskSoftmax
            print(FusedScaleMaskSoftmax().is_kernel_available(*range(5)))
            print(hasattr(fused_kernels.load, "__wrapped__"))
            global_vars._GLOBAL_ARGS = argparse.Namespace(seq_length=9, hook=lambda: None)
            for method in ("fork", "spawn"):
                print(*torch.utils.data.DataLoader(
                    Lengths(), None, sampler=[0], num_workers=1, multiprocessing_context=method
                ))
            try:
                mk.install(disable=["norm"])
            except mk.MegatronKernelsError as error:
                print(str(error).partition(";")[0])
    """
    write(mock_fork, {"megatron/model/fused_softmax.py": changed, "script.py": script})
    done = launching.run([*RUN, mock_fork / "script.py"], MEGATRON_KERNELS_DISABLE=" Build;")
    assert done.stdout.splitlines() == [
        "its own",
        "False",
        *["[9, 'FusedAdam']"] * 2,
        "megatron is already imported",
    ]
    assert "softmax is not applied: FusedScaleMaskSoftmax.forward in" in done.stderr


def test_a_patch_that_fails_half_way_changes_nothing():
    session, module = Session(Options()), types.SimpleNamespace(first=1)
    patch = patching.Patch(
        "pair", "", lambda plan, m: [plan.replace(m, name, 2) for name in ("first", "second")]
    )
    with pytest.warns(UserWarning, match="pair is not applied.*second"):
        patches.apply(session, patch, module)
    assert (vars(module), session.applied) == ({"first": 1}, set())


def test_closing_a_session_takes_its_patches_back():
    session, module = Session(Options()), types.SimpleNamespace(function=lambda: "theirs")
    before = dict(vars(module))
    for name in ("inner", "outer"):
        patches.apply(session, patching.Patch.wrapping(name, "", "function", list), module)
    patches.apply(session, patching.Patch("new", "", lambda plan, m: plan.set(m, "new", 1)), module)
    assert session.holds("outer") and vars(module) != before
    session.close()
    assert not session.holds("outer") and vars(module) == before


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch needs no such fix")
def test_a_fix_that_is_already_applied_cannot_be_disabled():
    script = "import megatron_kernels as mk; mk.install(); mk.install(disable=['checkpoint-types'])"
    with pytest.raises(AssertionError, match="checkpoint-types has already been applied"):
        launching.run([sys.executable, "-c", script])


def test_a_spawned_worker_has_all_of_its_parents_options(mock_fork):
    script = """
        import multiprocessing
        from megatron_kernels import megatron
        def options(): return megatron.installed().options
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(options) == options(), *options().trusted)
    """
    write(mock_fork, {"script.py": script})
    given = "--trust=norm", "--disable=rotary", "--attention=sdpa"
    assert launching.run([*RUN, *given, mock_fork / "script.py"]).stdout == "True norm\n"


@pytest.mark.parametrize(("command", "option"), [("run", "--attention"), ("verify", "--steps")])
def test_our_option_after_the_script_is_pointed_out(command, option, tmp_path):
    write(tmp_path, {"script.py": "import argparse; argparse.ArgumentParser().parse_args()"})
    words = [*RUN[:-1], command, "script.py", option, "2"]
    done = launching.finish(launching.start(words, launching.environment(), tmp_path))
    assert done.returncode == 2
    last_line = done.stderr.splitlines()[-1]
    assert f"{option} is an option of megatron-kernels, so put it before script.py" in last_line


def test_the_manual_lists_every_patch():
    manual = "".join(page.read_text() for page in (launching.ROOT / "docs").glob("*.md"))
    assert [name for name in NAMES if f"| `{name}` |" not in manual] == []


def test_a_job_that_needs_a_refused_repair_stops_before_its_first_step(tmp_path):
    mini = Miniature("bigscience", tmp_path)
    script = tmp_path / "pretrain_gpt.py"
    refusal = (
        "import megatron_kernels.megatron as m\nm.installed().refused['recomputation'] = 'no'\n"
    )
    script.write_text(refusal + script.read_text())
    assert "recomputation: no" in mini.train().summary("not used")
    with pytest.raises(AssertionError, match="may train wrongly unless recomputation is applied"):
        mini.train("--checkpoint-activations")
    assert mends._NEEDED_WITH.keys() <= {*NAMES}
