"""The folder that a report is kept in. A kill at any moment leaves whole files."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from megatron_kernels.bench import plot
from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.report import results, text
from megatron_kernels.report.results import Report

DATA, PAGE, PLOT = "report.json", "report.md", "report.svg"


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Report]:
    """Yields the folder's report, or a new one, and locks the folder against other runs."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise SettingError(f"cannot use {folder}: {error.strerror}. Choose another --out") from None
    try:
        _lock(folder, descriptor)
        if (folder / DATA).exists():
            yield results.load(folder / DATA)
        elif others := [name for name in (PAGE, PLOT) if (folder / name).exists()]:
            raise SettingError(f"{folder / others[0]} would be overwritten. Choose another --out")
        else:
            yield Report()
    finally:
        os.close(descriptor)


def _lock(folder: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SettingError(
            f"another report is being written to {folder}. Start one process for a report, as "
            "with `srun -n1`, or give each its own --out"
        ) from None
    except OSError:
        pass  # some cluster file systems have no locks


def save_data(folder: Path, report: Report) -> None:
    _replace(folder / DATA, json.dumps(report.to_json(), indent=1) + "\n")


def save_data_and_page(folder: Path, report: Report) -> None:
    save_data(folder, report)
    _replace(folder / PAGE, text.markdown(report, PLOT))


def save_all(folder: Path, report: Report) -> None:
    """Also draws the plot, which takes seconds and so would disturb a timing."""
    save_data_and_page(folder, report)
    _replace(folder / PLOT, plot.svg(plot.draw(report.measurements(), text.title(report))))


def _replace(path: Path, content: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(content, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise MegatronKernelsError(
            f"cannot write to {path}: {error.strerror}. Make room and run this again, or choose "
            "another --out"
        ) from None
