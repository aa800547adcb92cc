"""The options that `test`, `bench`, `report` and `build` share."""

import argparse

import torch

from megatron_kernels import backends, settings
from megatron_kernels.backends import Backend
from megatron_kernels.checks.workloads import OPS, WORKLOADS, Workload
from megatron_kernels.errors import SettingError
from megatron_kernels.runtime.kernel import DTYPE_NAMES

_DTYPES = {
    **{name: dtype for dtype, name in DTYPE_NAMES.items()},
    **{str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_NAMES},
}


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help=argparse.SUPPRESS)
    add_list(parser, "--ops", "only these ops, such as layer_norm,swiglu (default: all)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_list(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="A,B", help=help)


def workloads(given: list[str]) -> list[Workload]:
    """Returns the workloads that --ops names, by op or by their own name; by default all."""
    names = [word.lower().replace("-", "_") for word in _words(given)]
    for name in names:
        if name not in OPS and name not in WORKLOADS:
            valid = ", ".join(dict.fromkeys([*OPS, *WORKLOADS]))
            raise SettingError(f"--ops has {name!r}; valid values are {valid}")
    return [w for w in WORKLOADS.values() if not names or w.op in names or w.name in names]


def dtypes(given: list[str], default: list[torch.dtype]) -> list[torch.dtype]:
    chosen = [_DTYPES[settings.choose("--dtype", word, list(_DTYPES))] for word in _words(given)]
    return list(dict.fromkeys(chosen)) or default


def widths(given: list[str]) -> list[int]:
    for word in _words(given):
        if not word.isdecimal() or not 0 < int(word) <= 2**24:
            raise SettingError(f"--width has {word!r}; each must be a whole number, 1 to {2**24}")
    return list(dict.fromkeys(map(int, _words(given))))


def seconds(minutes: float) -> float:
    if not 0 < minutes < 1e6:
        raise SettingError(f"--minutes is {minutes}; it must be a positive number, such as 10")
    return 60 * minutes


def backend(given: str | None) -> Backend | None:
    """Returns the backend that --backend, or else the setting, names; None for auto."""
    choices = ("auto", *backends.BACKEND_NAMES)
    name = backends.selected() if given is None else settings.choose("--backend", given, choices)
    return None if name == "auto" else backends.get_backend(name)


def _words(given: list[str]) -> list[str]:
    return settings.words(" ".join(given))
