"""One cache over time and across machines: what rebuilds, what is reused, what a start costs."""

import json
import os
import shutil

import pytest

BOTH = "print(answer('a'), answer('b'))"
MACHINES = {
    "GPU": "print(answer(target='other'))",
    "flags": "print(answer(flags=['-O2']))",
    "torch runtime": "print(answer(runtime='7.0'))",
    "CPU": "host = os.uname(); os.uname = lambda: os.uname_result((*host[:4], 'riscv64'))\n"
    "print(answer())",
}


def snapshot(folder):
    return {path: path.stat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def test_touching_or_moving_the_sources_rebuilds_nothing(cluster):
    cluster.start(BOTH).output()
    cluster.headers = cluster.headers.rename(cluster.folder / "elsewhere")
    for header in cluster.headers.iterdir():
        os.utime(header, (2**31, 2**31))
    assert cluster.start(BOTH).output() == "42 7"
    assert len(cluster.compilations()) == 2


def test_changing_a_header_rebuilds_only_what_includes_it(cluster):
    cluster.start(BOTH).output()
    header = cluster.headers / "shared.h"
    before = header.stat()
    header.write_text("#define BASE 50\n")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cluster.start(BOTH).output() == "52 7"
    assert len(cluster.compilations()) == 3


def test_an_edit_during_a_build_does_not_land_under_the_old_key(cluster):
    cluster.gate.touch()
    rank = cluster.start()
    cluster.wait_until(cluster.compilations)
    (cluster.headers / "shared.h").write_text("#define BASE 50\n")
    cluster.gate.unlink()
    assert rank.output() == "42"
    assert cluster.start().output() == "52"


@pytest.mark.parametrize("difference", MACHINES)
def test_another_machine_gets_a_library_of_its_own(cluster, difference):
    cluster.start().output()
    assert "a for " in cluster.start(MACHINES[difference], CXX="none").error()
    for code in (MACHINES[difference], "print(answer())", MACHINES[difference]):
        assert cluster.start(code).output() == "42"
    assert len(cluster.compilations()) == len(cluster.libraries()) == 2


def test_a_miss_tells_a_stale_cache_from_an_empty_one(cluster):
    assert "is not in the cache" in cluster.start(CXX="none").error()
    cluster.start().output()
    assert "another torch" in cluster.start(MACHINES["torch runtime"], CXX="none").error()


def test_each_compiler_has_its_own_library_and_the_newest_serves_the_rest(cluster):
    (cluster.headers / "a.h").write_text("#ifndef VALUE\n#define VALUE 1\n#endif\n")
    other = cluster.compiler("other", 'set -- -DVALUE=2 "$@"')
    copy = shutil.copy(other, cluster.folder / "copy")
    answers = [cluster.start(CXX=cxx).output() for cxx in (cluster.cxx, other, cluster.cxx, copy)]
    assert answers == ["1", "2", "1", "2"]
    assert len(cluster.compilations()) == 2
    assert cluster.start(CXX="none").output() == "2"


def test_no_jit_uses_what_is_built_and_compiles_nothing(cluster):
    error = cluster.start(MEGATRON_KERNELS_NO_JIT=" True ").error()
    assert "MEGATRON_KERNELS_NO_JIT forbids compiling" in error
    assert not cluster.cache.exists()
    cluster.start().output()
    other = cluster.compiler("other", "exit 1")
    assert cluster.start(MEGATRON_KERNELS_NO_JIT=1, CXX=other).output() == "42"
    assert len(cluster.compilations()) == 1


@pytest.mark.parametrize("compiler", ["none", "other"])
def test_a_moved_cache_serves_read_only(cluster, compiler):
    cluster.start().output()
    cluster.cache = shutil.copytree(cluster.cache, cluster.folder / "moved")
    shutil.rmtree(cluster.folder / "cache")
    cluster.compiler("other", "exit 1")
    launcher = cluster.mounted("mount --bind moved moved; mount -o remount,bind,ro moved")
    cxx = cluster.folder / compiler
    assert cluster.start(launcher=launcher, CXX=cxx).output() == "42"
    error = cluster.start("answer('b')", launcher, CXX=cxx).error()
    assert ("no compiler" if compiler == "none" else "MEGATRON_KERNELS_CACHE") in error


def test_read_only_sources_build_and_a_read_only_home_names_the_setting(cluster):
    home = cluster.folder / "home"
    home.mkdir()
    launcher = cluster.mounted(
        "for d in csrc home; do mount --bind $d $d; mount -o remount,bind,ro $d; done"
    )
    error = cluster.start(launcher=launcher, HOME=home, MEGATRON_KERNELS_CACHE=None).error()
    assert "Read-only file system" in error
    assert "set MEGATRON_KERNELS_CACHE" in error
    assert cluster.start(launcher=launcher, HOME=home).output() == "42"


def test_a_cache_that_forbids_execution_names_the_setting(cluster):
    cluster.start().output()
    launcher = cluster.mounted("mount --bind cache cache; mount -o remount,bind,noexec cache")
    error = cluster.start(launcher=launcher).error()
    assert "MEGATRON_KERNELS_CACHE" in error
    assert "allows execution" in error


@pytest.mark.parametrize("compiler", ["cxx", "none"])
def test_a_warm_start_runs_nothing_writes_nothing_and_opens_little(cluster, compiler):
    cluster.start().output()
    before = snapshot(cluster.cache)
    code = """
import json
events = []
sys.addaudithook(lambda event, args: events.append((event, args)))
assert answer() == 42
print(json.dumps([(event, args[2] if event == "open" else 0) for event, args in events[:]]))"""
    events = json.loads(cluster.start(code, CXX=cluster.folder / compiler).output())
    assert {event for event, _ in events} <= {"open", "os.listdir", "os.scandir"} | {
        "ctypes.dlopen",
        "ctypes.dlsym",
        "ctypes.call_function",
    }
    opened = [flags for event, flags in events if event in ("open", "os.listdir", "os.scandir")]
    assert len(opened) == 4  # two headers, the library, and the compiler or else the entry's folder
    assert not any(flags & (os.O_WRONLY | os.O_RDWR) for flags in opened)
    assert snapshot(cluster.cache) == before
