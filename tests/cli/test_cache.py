"""`megatron-kernels cache`, on a cache that shares its folder with other people's files."""

import json
import os
from pathlib import Path

import pytest

from megatron_kernels import jit
from megatron_kernels.backends import host
from megatron_kernels.cli.main import main

TUNING = "tuning/hip-gfx90a-64.json"
SOUND = {"format": 1, "backend": "hip", "arch": "gfx90a", "lanes": 64, "schedules": {}}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def built(root, tmp_path):
    compiler = jit.Compiler(tuple(host.cxx()), remedy="")
    recipe = jit.Recipe("host", jit.Headers(tmp_path), ".cpp", (), ("-shared",), lambda: compiler)
    libraries = jit.build(recipe, [jit.Source("one", "int a;"), jit.Source("two", "int b;")])
    jit.write_atomically(root / TUNING, json.dumps(SOUND).encode())
    return libraries


def files_in(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


def test_looking_at_or_clearing_no_cache_creates_none(root, capsys):
    assert main(["cache"]) == main(["cache", "--clear", "--tuning"]) == 0
    assert capsys.readouterr().out == f"The cache at {root} is empty\nRemoved 0 files from {root}\n"
    assert not root.exists()


def test_it_shows_libraries_damage_and_tuning(root, built, capsys):
    os.truncate(built[1], 100)
    assert main(["cache"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["host", "2", "1", "0.0"] in lines
    assert [Path(TUNING).name] in lines

    assert main(["cache", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(item["label"], item["bytes"], item["whole"]) for item in report["libraries"]] == [
        ("one", built[0].stat().st_size, True),
        ("two", 100, False),
    ]
    assert (report["folder"], report["tuning"]) == (str(root), [str(root / TUNING)])


@pytest.mark.parametrize("command", ["cache", "info"])
def test_a_damaged_tuning_file_is_named(root, command, capsys):
    jit.cache_root(create=True)
    for name, text in {
        "hip-emulated-gfx90a-64.json": json.dumps(SOUND | {"backend": "hip-emulated"}),
        "hip-gfx90a-64.json": json.dumps(SOUND)[:-9],
        "hip-gfx942-64.json": json.dumps(SOUND),
    }.items():
        jit.write_atomically(root / "tuning" / name, text.encode())
    assert main([command]) == 0
    said = capsys.readouterr().out
    assert said.count("is damaged") == 2
    assert "hip-gfx90a-64.json is damaged: it cannot be read" in said
    assert "hip-gfx942-64.json is damaged: its arch is 'gfx90a', not 'gfx942'" in said
    assert main([command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report.get("cache", report)["damaged_tuning"]) == [
        "hip-gfx90a-64.json",
        "hip-gfx942-64.json",
    ]


def test_clear_keeps_tuning_unless_asked(root, built, capsys):
    built[0].with_name(".0123456789abcdef.partial").touch()
    assert main(["cache", "--tuning"]) == 2
    assert built[0].exists()
    assert main(["cache", "--clear"]) == 0
    assert "Kept 1 tuning file" in capsys.readouterr().out
    assert set(root.rglob("*")) == {root / "tuning", root / TUNING}
    assert main(["cache", "--clear", "--tuning", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["removed"] == [str(root / TUNING)]
    assert not list(root.iterdir())


def test_clear_removes_only_our_files(root, built, tmp_path):
    entry = built[0].parent
    outside = tmp_path / "outside"
    theirs = {
        *(root / name for name in ("checkpoint.pt", "kernels/mine.so", "tuning/notes.json")),
        root / "kernels/host/experiment/0123456789abcdef.so",
        entry / "notes.so",
        outside / "0123456789abcdef.so",
        outside / entry.name / "0123456789abcdef.so",
    }
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (root / "kernels/linked").symlink_to(outside)
    entry.with_name(f"linked-{'0' * 24}").symlink_to(outside)
    assert main(["cache", "--clear", "--tuning"]) == 0
    assert files_in(tmp_path) == theirs


def test_clear_removes_what_it_can_and_names_what_it_cannot(root, built, monkeypatch, capsys):
    unlink = Path.unlink

    def refuse_one(path, **options):
        if path == built[0]:
            raise PermissionError(13, "Permission denied")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse_one)
    assert main(["cache", "--clear"]) == 1
    assert f"{built[0]}: Permission denied" in capsys.readouterr().err
    assert files_in(root) == {built[0], root / TUNING}
