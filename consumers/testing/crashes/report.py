"""What a crash test found, and how to say it. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from semel.drivers.text import one_line, printable
from semel.testing.crashes.boundaries import Boundary
from semel.testing.crashes.comparison import Difference
from semel.testing.crashes.connections import Connection

_MOST_DIFFERENCES = 20


@dataclass(frozen=True)
class Trial:
    """What came of killing the app at one boundary."""

    boundary: Boundary
    verdict: Literal["same", "differs", "not reached", "failed"]
    differences: tuple[Difference, ...] = ()
    remedy: str | None = None
    log: tuple[str, ...] = ()
    """The end of what a process that failed had written."""


@dataclass(frozen=True)
class CrashReport:
    trials: Sequence[Trial] = ()
    fault: str | None = None
    """What is wrong with the undisturbed runs, if anything."""
    differences: Sequence[Difference] = ()
    """Between the two undisturbed runs."""
    log: Sequence[str] = ()
    notes: Sequence[str] = ()
    connections: Sequence[Connection] = ()
    """Those that handlers used outside steps, and that lead elsewhere than the scratch store."""

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.verdict != "same"]

    @property
    def ok(self) -> bool:
        return not (self.fault or self.failures)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        alike: dict[object, list[Trial]] = {}
        for trial in self.failures:
            alike.setdefault((trial.verdict, trial.differences, trial.remedy), []).append(trial)
        for trials in alike.values():
            verb = "Not reached:" if trials[0].verdict == "not reached" else "Killed"
            yield from (f"{verb} {trial.boundary}" for trial in trials)
            yield from _evidence(trials[0].differences, trials[0].log)
            yield from (f"  {trials[0].remedy}", "")
        if self.fault:
            yield from (self.fault, *_evidence(self.differences, self.log), "")
        if self.connections:
            yield "Used outside steps, where only an observer can see what a crash repeats:"
            for one in self.connections:
                yield f"  {one.handler}: {one.library} connection to {one.target}"
            yield from ("  If one of these writes, use ctx.stage, ctx.db or ctx.step.", "")
        yield from self.notes
        yield self._summary()

    def _summary(self) -> str:
        if not self.trials:
            return "Failed: no boundary was tested."
        if self.failures:
            return f"Failed at {len(self.failures)} of {len(self.trials)} boundaries."
        if self.differences:
            return "Failed: what varies between undisturbed runs could not be compared."
        if self.fault:
            return "Failed: there was no effect to compare."
        return f"Passed: killed at each of {len(self.trials)} boundaries, the app ended the same."


class CrashTestFailed(AssertionError):
    """Its text names each boundary that failed, with the difference and the likely remedy."""

    def __init__(self, report: CrashReport) -> None:
        super().__init__(report)
        self.report = report


def _evidence(differences: Sequence[Difference], log: Sequence[str]) -> Iterator[str]:
    for each in differences[:_MOST_DIFFERENCES]:
        sign = "+" if each.found > each.expected else "-"
        line = f"  {sign} {each.place}: {one_line(each.value, 500)}"
        if each.found + each.expected > 1:
            line += f" ({each.found} of these, not {each.expected})"
        yield line
    if len(differences) > _MOST_DIFFERENCES:
        yield f"  and {len(differences) - _MOST_DIFFERENCES} more"
    yield from (f"  | {line}" for line in log)
