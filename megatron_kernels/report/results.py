"""What a report holds. report.json is this, and is all that a later run needs to go on."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_kernels.bench.measure import Measurement
from megatron_kernels.bench.peers import PEERS
from megatron_kernels.errors import SettingError

FORMAT = 1
_FRESH_START = "Choose another folder with --out, or remove this one"

OK, FAILED, CRASHED = "ok", "failed", "crashed"
NOT_BUILT, NO_MEMORY = "not built", "out of memory"  # a later run tries these again


@dataclass
class Result:
    section: str
    kind: str
    status: str
    detail: str = ""
    measurements: list[Measurement] = field(default_factory=list)
    host_microseconds: dict[str, float] = field(default_factory=dict)

    @property
    def is_our_fault(self) -> bool:
        return self.status in (FAILED, CRASHED, NOT_BUILT) and self.kind not in PEERS


@dataclass
class Report:
    # Results can be put together only if this is the same for all of them.
    environment: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)  # of the last run
    results: dict[str, Result] = field(default_factory=dict)  # by the name of the step
    planned: dict[str, str] = field(default_factory=dict)  # the section of each step, by name
    left_out: list[str] = field(default_factory=list)
    seconds: float = 0.0  # of all the runs

    @property
    def skipped(self) -> list[str]:
        return [name for name in self.planned if name not in self.results]

    @property
    def faults(self) -> dict[str, Result]:
        return {name: result for name, result in self.results.items() if result.is_our_fault}

    def measurements(self, section: str | None = None) -> list[Measurement]:
        chosen = (r for r in self.results.values() if section in (None, r.section))
        return [measurement for result in chosen for measurement in result.measurements]

    def set_environment(self, environment: dict[str, Any]) -> None:
        for key, now in environment.items() if self.results else ():
            if (before := self.environment.get(key)) != now:
                raise SettingError(
                    f"the folder has a report whose {key} is {before!r}, and here it is {now!r}. "
                    f"{_FRESH_START}"
                )
        self.environment = environment

    def to_json(self) -> dict[str, Any]:
        content = {"format": FORMAT, **vars(self), "skipped": self.skipped}
        content["results"] = {
            name: vars(result) | {"measurements": [m._asdict() for m in result.measurements]}
            for name, result in self.results.items()
        }
        return content


def load(path: Path) -> Report:
    """Reads report.json, and drops the results that are worth another try."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}, not {FORMAT}")
        report = Report(**{f.name: content[f.name] for f in dataclasses.fields(Report)})
        results = {name: Result(**stored) for name, stored in content["results"].items()}
        for result in results.values():
            stored: list[Any] = result.measurements
            result.measurements = [Measurement(**m | {"shape": tuple(m["shape"])}) for m in stored]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SettingError(
            f"{path} is not a report that can be continued ({type(error).__name__}: {error}). "
            f"{_FRESH_START}"
        ) from None
    report.results = {n: r for n, r in results.items() if r.status not in (NOT_BUILT, NO_MEMORY)}
    return report
