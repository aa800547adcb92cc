"""The command line's frame: help, version, exit statuses, and what it prints."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import megatron_kernels
from megatron_kernels.cli import info, output
from megatron_kernels.cli.main import COMMANDS, main
from megatron_kernels.errors import BuildError, SettingError


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"megatron-kernels {megatron_kernels.__version__}\n"


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), ([], 2)])
def test_help_lists_every_command(capsys, words, status):
    assert main(words) == status
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    for command in COMMANDS:
        summary = importlib.import_module(f"megatron_kernels.cli.{command}").__doc__
        assert [command, summary.splitlines()[0]] in lines


@pytest.mark.parametrize(
    ("words", "message"),
    [(["inof"], "invalid choice: 'inof'"), (["cache", "--cl"], "unrecognized arguments: --cl")],
)
def test_a_typo_does_nothing(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (BuildError("it broke"), 1, "megatron-kernels: error: it broke\n"),
        (SettingError("a typo"), 2, "megatron-kernels: error: a typo\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_our_errors_have_no_traceback(monkeypatch, capsys, error, status, said):
    def fail(args):
        raise error

    monkeypatch.setattr(info, "run", fail)
    assert main(["info"]) == status
    assert capsys.readouterr().err == said


def test_deepspeeds_launcher_may_put_a_local_rank_first(monkeypatch):
    monkeypatch.setattr(info, "run", lambda args: args.local_rank)
    assert main(["--local_rank=3", "info"]) == 3


def test_the_module_is_the_command_and_is_quiet_when_its_reader_leaves(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as stdout:
        result = subprocess.run(
            [sys.executable, "-m", "megatron_kernels", "cache"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "MEGATRON_KERNELS_CACHE": str(tmp_path)},
            stdout=stdout,
            stderr=subprocess.PIPE,
            timeout=300,
        )
    assert result.returncode == 141
    assert b"BrokenPipe" not in result.stderr


def test_a_table_aligns_numbers_right():
    rows = [("softmax", "1.50", "9%"), ("  causal", "-", "100%"), ("norm", "1e-03", "")]
    assert output.table(("op", "time", "limit"), rows).splitlines() == [
        "op          time    limit",
        "--------  ------  -------",
        "softmax     1.50       9%",
        "  causal       -     100%",
        "norm       1e-03",
    ]
    assert output.table(("op", "time"), []).split() == ["op", "time", "----", "------"]


def test_json_has_no_nan(capsys):
    output.print_json({"errors": (float("nan"), float("inf"), 0.5)})
    assert json.loads(capsys.readouterr().out) == {"errors": [None, None, 0.5]}


def test_progress_does_not_flood_a_log(capsys, monkeypatch):
    monkeypatch.setattr(output, "_LOG_INTERVAL", float("inf"))
    progress = output.Progress("compiling")
    for done in range(1, 101):
        progress(done, 100)
    out, err = capsys.readouterr()
    assert not out and re.fullmatch(r"compiling: 100/100 \|#+\| [\d:]+\n", err)


@pytest.mark.parametrize("words", [["cache"], ["--help"], ["--version"], ["cache", "--help"]])
def test_a_full_or_closed_stdout_is_one_line(words, capsys, monkeypatch):
    with open("/dev/full", "w") as full:
        for stdout, reason in ((full, "No space left on device"), (None, "it is closed")):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stdout", stdout)
                assert main(words) == 1
            said = capsys.readouterr().err
            assert said == f"megatron-kernels: error: cannot write to stdout: {reason}\n"


def test_progress_needs_no_stderr(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        output.Progress("compiling")(1, 1)
    assert capsys.readouterr() == ("", "")
