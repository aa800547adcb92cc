"""A report in words: a line for each result, the verdict, and report.md."""

import collections
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from megatron_kernels.bench import targets
from megatron_kernels.bench.measure import OURS, Measurement
from megatron_kernels.bench.peers import PEERS
from megatron_kernels.checks.workloads import WORKLOADS
from megatron_kernels.report import plan, results
from megatron_kernels.report.results import Report, Result

_ON_CPU = "No GPU was used: the kernels ran on the CPU, and these times mean nothing."


class _Row(NamedTuple):
    """One kernel at one width: its forward and backward, by implementation."""

    op: str
    width: int
    timed: dict[str, list[Measurement]]

    @property
    def target(self) -> tuple[int, int] | None:
        workload = WORKLOADS.get(self.op)
        return targets.percent_of_limit(workload, self.width) if workload else None

    @property
    def meets_target(self) -> bool:
        pairs = zip(self.timed[OURS], self.target or (), strict=False)
        return all(round(ours.percent_of_limit or 0) >= least for ours, least in pairs)

    @property
    def over_best_peer(self) -> float | None:
        """Our time for both passes, over that of the fastest peer."""
        totals = {name: sum(m.microseconds or 0 for m in both) for name, both in self.timed.items()}
        ours = totals.pop(OURS)
        return ours / min(totals.values()) if totals else None


def line(name: str, result: Result) -> str:
    """Returns one line with a step's status, name and outcome."""
    said = result.detail.partition("\n")[0]
    if result.measurements:
        said = f"{_percents(result.measurements)} % of the limit, in {_times(result.measurements)}"
        said += " us"
    elif result.host_microseconds:
        said = _host_times(result)
    status = result.status.upper() if result.is_our_fault else result.status
    return f"{status:<7} {name}" + f": {said}" * bool(said)


def title(report: Report) -> str:
    said = "{device}, {backend} backend, torch {torch}".format(**report.environment)
    return said if report.environment["on_gpu"] else f"{said}: these times mean nothing"


def verdict(report: Report) -> list[str]:
    lines = [_correctness(report)]
    if not report.environment["on_gpu"]:
        return [*lines, _ON_CPU]
    for section in (plan.TRAINING, plan.OTHER_SIZES):
        if rows := _rows(report, section):
            lines.append(_speed(section, rows))
    for result in report.results.values():
        if host := result.host_microseconds:
            ratio = host["mk.layer_norm"] / host["F.layer_norm"]
            lines.append(
                f"A tiny call takes {ratio:.1f} times the host time of torch's; "
                f"the target is {targets.HOST_TIME}."
            )
    return lines


def skipped(report: Report) -> list[str]:
    lines = []
    for section in plan.SECTIONS:
        names = [name for name in report.skipped if report.planned[name] == section]
        if kinds := collections.Counter(map(plan.kind_of, names)):
            each = ", ".join(f"{count} of {kind}" for kind, count in kinds.items())
            steps = "1 step" if len(names) == 1 else f"{len(names)} steps"
            lines.append(f"{section}, for lack of time: {steps}" + f" ({each})" * (len(kinds) > 1))
    no_memory = [name for name, r in report.results.items() if r.status == results.NO_MEMORY]
    return [*lines, *(f"{name}: it needs more memory" for name in no_memory), *report.left_out]


def markdown(report: Report, plot: str) -> str:
    parts = [f"# megatron_kernels on {report.environment['device']}", *verdict(report)]
    if report.faults:
        parts += ["## Failures", *_details(report.faults)]
    for section in (plan.TRAINING, plan.OTHER_SIZES):
        if rows := _rows(report, section):
            parts += [f"## {section.capitalize()}", _method(report, rows), _speed_table(rows)]
    if report.measurements():
        parts.append(f"![Percent of the copy limit, by row width]({plot})")
    for result in report.results.values():
        if result.host_microseconds:
            parts += ["## Host time", f"Of a tiny LayerNorm with grad: {_host_times(result)}."]
    refusals = {
        name: result
        for name, result in report.results.items()
        if result.status not in (results.OK, results.NO_MEMORY) and not result.is_our_fault
    }
    if refusals:
        parts += ["## Peers with no figure", _bullets(line(*pair) for pair in refusals.items())]
    if notes := skipped(report):
        parts += ["## Skipped", _bullets(notes)]
    about = {**report.environment, **report.machine, "minutes": f"{report.seconds / 60:.1f}"}
    rows_about = [(key, str(value)) for key, value in about.items() if value != ""]
    parts += ["## Environment", _table(["What", "Value"], rows_about)]
    return "\n\n".join(parts) + "\n"


def _correctness(report: Report) -> str:
    checks = [n for n, s in report.planned.items() if s in (plan.SELF_TEST, plan.STREAMS)]
    done = [report.results[name].status for name in checks if name in report.results]
    count = f"{done.count(results.OK)} of {len(checks)} checks passed"
    if faults := report.faults:
        return f"FAILED: {len(faults)} of the steps, first {next(iter(faults))}. {count}."
    if done.count(results.OK) < len(checks):
        return f"Unfinished: {count}, and none failed."
    return f"Passed all {len(checks)} checks."


def _speed(section: str, rows: Sequence[_Row]) -> str:
    aimed = [row for row in rows if row.target]
    said = f"At {section}, {sum(row.meets_target for row in aimed)} of {len(aimed)} kernels meet"
    said += " the target for an H100 or H200"
    if ratios := [ratio for row in rows if (ratio := row.over_best_peer)]:
        level = sum(ratio <= targets.BEHIND_A_PEER for ratio in ratios)
        said += f", and {level} of {len(ratios)} are as fast as the best peer that was timed"
    return f"{said}."


def _rows(report: Report, section: str) -> list[_Row]:
    rows: dict[tuple[str, int], _Row] = {}
    for m in report.measurements(section):
        row = rows.setdefault((m.op, m.shape[-1]), _Row(m.op, m.shape[-1], {}))
        row.timed.setdefault(m.implementation, []).append(m)
    return [row for row in rows.values() if OURS in row.timed]


def _method(report: Report, rows: Sequence[_Row]) -> str:
    ours = [m for row in rows for m in row.timed[OURS] if m.gb_per_second and m.percent_of_limit]
    copy = statistics.median(100 * (m.gb_per_second or 0) / (m.percent_of_limit or 1) for m in ours)
    return (
        f"{title(report)}. `megatron-kernels report` gave these for bf16, as forward / backward in "
        f"percent of the limit, a copy at {copy:.0f} GB/s. A single figure is of both passes "
        "together. Speed-up is of both passes, over the fastest peer."
    )


def _speed_table(rows: Sequence[_Row]) -> str:
    peers = [peer for peer in PEERS if any(peer in row.timed for row in rows)]
    return _table(
        ["Kernel", "Width", "µs", "Ours", "Target", *peers, "Speed-up"],
        (
            [
                *(row.op, str(row.width), _times(row.timed[OURS])),
                ("{}" if row.meets_target else "**{}**").format(_percents(row.timed[OURS])),
                " / ".join(map(str, row.target or ())),
                *(_percents(row.timed.get(peer, [])) for peer in peers),
                f"{1 / row.over_best_peer:.2f}" if row.over_best_peer else "",
            ]
            for row in rows
        ),
    )


def _percents(both: Sequence[Measurement]) -> str:
    shown = both[:1] if both and both[0].joint else both
    return " / ".join(f"{m.percent_of_limit:.0f}" for m in shown)


def _times(both: Sequence[Measurement]) -> str:
    return " / ".join(f"{m.microseconds:.0f}" for m in both)


def _host_times(result: Result) -> str:
    return ", ".join(f"{name} {taken:.1f} us" for name, taken in result.host_microseconds.items())


def _details(faults: dict[str, Result]) -> Iterator[str]:
    for name, result in faults.items():
        yield f"{name}: {result.status}"
        yield "\n".join(f"    {each}" for each in result.detail.splitlines())


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escaped(each)}" for each in lines)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, cells))} |" for cells in lines)


def _escaped(cell: str) -> str:
    return cell.replace("<", r"\<").replace("|", r"\|")
