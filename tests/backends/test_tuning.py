import json
import shutil
from pathlib import Path

import pytest
import torch

import megatron_kernels as mk
from megatron_kernels.backends import get_backend, tuning
from megatron_kernels.backends.schedules import Schedule
from megatron_kernels.runtime import prebuild

BACKEND = get_backend("hip")
(TARGET,) = BACKEND.build_targets(["gfx90a"])
PROBLEM = "norm_forward-bf16-bf16-bf16/norm/2048"
DEFAULT, TUNED = "resident64x4", "resident128x2"
# Files of this format are in users' caches, and must keep working.
FORMAT_1 = {
    "format": 1,
    "backend": "hip",
    "arch": "gfx90a",
    "lanes": 64,
    "schedules": {PROBLEM: TUNED},
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    return tmp_path / "tuning" / "hip-gfx90a-64.json"


def chosen(cols=2048):
    with prebuild.recording(BACKEND, TARGET) as recorded:
        mk.layer_norm(torch.empty(1, cols, dtype=torch.bfloat16), cols)
    (request,) = recorded.requests
    return request.spec.label.rpartition("-")[2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_winner_serves_its_widths_only(path, encoding):
    path.write_text(json.dumps(FORMAT_1), encoding=encoding)
    assert (chosen(2048), chosen(1536), chosen(4096)) == (TUNED, TUNED, "resident128x4")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00\xfe",
        b"[" * 100_000,
        b"[]",
        json.dumps(FORMAT_1).encode()[:-9],
        {"format": 2},
        {"arch": "gfx942"},
        {"backend": "cuda"},
        {"schedules": None},
        {"schedules": {PROBLEM: [128, 2]}},
        {"schedules": {PROBLEM: "resident64x1"}},  # too small for the row
        {"schedules": {PROBLEM: "resident128x2>; #error"}},
    ],
    ids=lambda content: str(content)[:40],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_warning(path, content):
    is_raw = isinstance(content, bytes)
    path.write_bytes(content if is_raw else json.dumps(FORMAT_1 | content).encode())
    with pytest.warns(RuntimeWarning, match="hip-gfx90a-64.json: ignoring .* bench --tune"):
        assert chosen() == DEFAULT


def test_storing_keeps_earlier_winners(path):
    path.write_text(json.dumps(FORMAT_1))
    tuning.store(BACKEND, TARGET, {"another": Schedule(64, 1)})
    assert json.loads(path.read_text())["schedules"] == {PROBLEM: TUNED, "another": "resident64x1"}


def test_storing_sets_an_unreadable_file_aside(path):
    for text in ("first", "second"):
        path.write_text(text)
        tuning.store(BACKEND, TARGET, {PROBLEM: Schedule(128, 2)})
    assert json.loads(path.read_text()) == FORMAT_1
    assert {aside.read_text() for aside in path.parent.glob("*.ignored*")} == {"first", "second"}


def test_an_entry_that_was_cut_from_another_prefers_its_own_winner(path):
    def causal(cols):
        with prebuild.recording(BACKEND, TARGET) as recorded:
            mk.scaled_masked_softmax(torch.empty(1, cols, dtype=torch.bfloat16), causal=True)
        (request,) = recorded.requests
        return request.problem, request.spec.label.rpartition("-")[2]

    (narrow, default), (wide, _) = causal(2047), causal(3001)
    assert default == "resident64x5"
    tuning.store(BACKEND, TARGET, {wide: Schedule(192, 2)})
    assert causal(2047)[1] == "resident192x2"
    tuning.store(BACKEND, TARGET, {narrow: Schedule(64, 5)})
    assert (causal(2047)[1], causal(3001)[1]) == ("resident64x5", "resident192x2")
    assert tuning.stored(BACKEND, TARGET) == {narrow: "resident64x5", wide: "resident192x2"}


@pytest.mark.filterwarnings("error")
def test_every_winner_in_a_file_of_the_first_release_is_applied(path):
    """That release's `tuning.store` wrote the file, for these calls."""
    released = Path(shutil.copy(Path(__file__).with_name("cuda-sm_90-32.json"), path.parent))
    backend, applied = get_backend("cuda"), []
    for cols, p in [(1023, 0), (2047, 0), (4095, 0), (8191, 0), (2048, 0), (512, 0.1)]:
        x = torch.empty(1, cols, dtype=torch.bfloat16, requires_grad=True)
        with prebuild.recording(backend, *backend.build_targets(["9.0"])) as recorded:
            mk.scaled_masked_softmax(x, causal=True, dropout_p=p).sum().backward()
        applied += [request.spec.label for request in recorded.requests]
    winners = json.loads(released.read_text())["schedules"].items()
    assert sorted(applied) == sorted(f"{key.split('/')[0]}-{name}" for key, name in winners)
