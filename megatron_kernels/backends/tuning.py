"""The schedules that `bench --tune` found best on a device, kept in the cache.

A file is JSON: {"format": 1, "backend": …, "arch": …, "lanes": …, "schedules": {problem: name}}.
"""

import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from megatron_kernels import jit
from megatron_kernels.backends.base import Backend, Target
from megatron_kernels.backends.schedules import Schedule, alternatives

FORMAT = 1
_MAX_BYTES = 2**22

# The migration of the first files, by table and by today's reach.
_ODD_CAUSAL_ROWS = {
    "1280": Schedule(threads=64, vectors=3),
    "2560": Schedule(threads=128, vectors=3),
    "5120": Schedule(threads=256, vectors=3),
    "10240": Schedule(threads=512, vectors=3),
}
_FORMER_ENTRIES = {
    "softmax": _ODD_CAUSAL_ROWS,
    "causal_softmax_backward": _ODD_CAUSAL_ROWS,
    "softmax_dropout_backward": {"512": Schedule(threads=32, vectors=2, registers=64)},
}

_loaded: dict[Path, dict[str, str]] = {}
_trials: dict[str, Schedule] = {}


def path_for(backend: Backend, target: Target) -> Path:
    return jit.cache_root() / "tuning" / f"{backend.name}-{target.arch}-{target.lanes}.json"


def choose(backend: Backend, target: Target, problem: str, valid: Sequence[Schedule]) -> Schedule:
    """Returns the schedule on trial, else the stored winner, else the first of `valid`."""
    if problem in _trials:
        return _trials[problem]
    path = path_for(backend, target)
    if path not in _loaded:
        _loaded[path] = stored(backend, target)
    name, candidates = _loaded[path].get(problem), list(valid)
    if former := _former_entry(problem):
        kernel_and_table = problem.rpartition("/")[0]
        name = name or _loaded[path].get(f"{kernel_and_table}/{former.reach}")
        candidates += alternatives(target, former, sums=0)
    # The file only picks from our own list, so nothing in it reaches a compiler.
    chosen = next((schedule for schedule in candidates if str(schedule) == name), None)
    if name is not None and chosen is None:
        _warn(path, f"its schedule {name!r} for {problem}, which is not a valid one")
    return chosen or valid[0]


def stored(backend: Backend, target: Target) -> dict[str, str]:
    """Returns the name of each problem's winning schedule, from the target's tuning file."""
    return _read_or_warn(path_for(backend, target), _identity(backend, target))


def damaged(paths: Iterable[Path]) -> dict[str, str]:
    """Returns why each of these tuning files is ignored, by its name, leaving out the sound."""
    reasons = {}
    for path in paths:
        backend, arch, lanes = path.stem.rsplit("-", 2)
        try:
            _read(path, {"format": FORMAT, "backend": backend, "arch": arch, "lanes": int(lanes)})
        except ValueError as reason:
            reasons[path.name] = f"{reason}. Run `megatron-kernels bench --tune` to tune again"
    return reasons


@contextlib.contextmanager
def trial(problem: str, schedule: Schedule) -> Iterator[None]:
    _trials[problem] = schedule
    try:
        yield
    finally:
        del _trials[problem]


def store(backend: Backend, target: Target, winners: Mapping[str, Schedule]) -> Path:
    """Adds winners to the tuning file, and returns its path.

    A damaged or foreign file is first moved aside, with .ignored in its name.
    """
    jit.cache_root(create=True)
    path, identity = path_for(backend, target), _identity(backend, target)
    try:
        schedules = _read(path, identity)
    except ValueError:
        schedules = {}
        spare = (path.with_name(f"{path.name}.ignored{n or ''}") for n in range(1000))
        path.rename(next(name for name in spare if not name.exists()))
    schedules |= {problem: str(schedule) for problem, schedule in winners.items()}
    text = json.dumps({**identity, "schedules": dict(sorted(schedules.items()))}, indent=2)
    jit.write_atomically(path, f"{text}\n".encode())
    _loaded.pop(path, None)
    return path


def _former_entry(problem: str) -> Schedule | None:
    """Returns the table entry that took a problem's rows in the first files, if it was another.

    Its winner serves those rows until they are tuned again.
    """
    _, table, reach = problem.split("/")
    return _FORMER_ENTRIES.get(table, {}).get(reach)


def _identity(backend: Backend, target: Target) -> dict[str, object]:
    return {"format": FORMAT, "backend": backend.name, "arch": target.arch, "lanes": target.lanes}


def _read(path: Path, identity: Mapping[str, object]) -> dict[str, str]:
    """Returns a tuning file's schedules. Raises ValueError for a damaged or foreign file."""
    try:
        if not path.exists():
            return {}
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is not a tuning file")
        content = json.loads(path.read_bytes())
    except (OSError, RecursionError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(f"it cannot be read ({error})") from None
    if not isinstance(content, dict):
        raise ValueError("it is not a tuning file")
    for key, expected in identity.items():
        if content.get(key) != expected:
            raise ValueError(f"its {key} is {content.get(key)!r}, not {expected!r}")
    schedules = content.get("schedules")
    if not isinstance(schedules, dict) or not all(isinstance(s, str) for s in schedules.values()):
        raise ValueError("its schedules are not names")
    return schedules


def _read_or_warn(path: Path, identity: Mapping[str, object]) -> dict[str, str]:
    try:
        return _read(path, identity)
    except ValueError as reason:
        _warn(path, f"this file, because {reason}")
        return {}


def _warn(path: Path, what: str) -> None:
    warnings.warn(
        f"{path}: ignoring {what}. Run `megatron-kernels bench --tune` to tune again",
        RuntimeWarning,
        stacklevel=2,
    )
