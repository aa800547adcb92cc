import itertools
import re

import pytest

from megatron_kernels.backends import get_backend, schedules
from megatron_kernels.backends.sycl import intel_target

TARGETS = [
    *get_backend("cuda").build_targets(["7.5", "8.0", "8.6", "9.0"]),
    *get_backend("hip").build_targets(["gfx90a", "gfx1100"]),
    *(intel_target(arch, lanes) for arch in ("pvc", "spir64") for lanes in (16, 32)),
]
SUMS = {
    "norm_backward": 2,
    "norm_backward_from_output": 2,
    "add_norm_backward_from_output": 3,
    "add_norm_backward": 3,
    "one_input_with_sums": 1,
    "inputs_with_sums": 2,
    "qkv_backward": 2,
}
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda t: f"{t.arch}-{t.lanes}")


@every_target
def test_every_schedule_and_alternative_fits_the_device(target):
    for name, table in schedules.TABLES[target.vendor].items():
        sums = SUMS.get(name, 0)
        for default, width in itertools.product(itertools.chain(*table), (4, 8)):
            for schedule in schedules.alternatives(target, default, sums):
                instance = schedule.instance(target, width, False, sums)
                threads, vectors, _, _, groups, _, shared, _ = map(
                    int, re.findall(r"\d+", instance)
                )
                block = threads * groups
                shared = sums * vectors if groups > 1 else shared
                assert block % target.lanes == 0, instance
                assert block <= target.max_threads, instance
                assert shared * block * width * 4 + 1024 <= target.shared_bytes, instance
                assert schedule.tier != "resident" or schedule.cols >= default.cols
                assert schedule.tier != "streamed" or not sums or groups == 1


@every_target
def test_every_length_up_to_16384_is_read_once(target):
    for name, table in schedules.TABLES[target.vendor].items():
        if "softmax" in name or "norm" in name:
            for kind, entries in table._asdict().items():
                sizes = [schedule.cols for schedule in entries[:-1]]
                assert sizes == sorted(set(sizes))
                assert sizes[-1] >= 16384 + 7 * (kind == "ragged")


@every_target
def test_the_widths_for_building_reach_every_entry(target):
    widths = schedules.widths(target)
    for name, table in schedules.TABLES[target.vendor].items():
        for kind, entries in table._asdict().items():
            spans = [w + 7 * bool(w % 8) for w in widths if bool(w % 8) == (kind == "ragged")]
            reached = {schedules.default_schedule(target, name, kind, span) for span in spans}
            assert reached == set(entries)


def test_every_vendor_names_every_table():
    assert len({frozenset(tables) for tables in schedules.TABLES.values()}) == 1


@pytest.mark.parametrize("target", [t for t in TARGETS if t.vendor != "nvidia"])
@pytest.mark.parametrize("name", ["scale_backward", "group_norm_backward"])
def test_a_table_that_only_another_vendor_has_is_not_guessed(target, name, monkeypatch):
    nvidia = schedules.TABLES["nvidia"]
    monkeypatch.setitem(nvidia, name, nvidia["norm_backward"])
    with pytest.raises(LookupError, match=f"{name}.* add one to .*/{target.vendor}.py"):
        schedules.default_schedule(target, name, "aligned", 4096)
