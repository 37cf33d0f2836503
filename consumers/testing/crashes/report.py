"""What a crash test found, its likely cause, and what to do about it. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from semel.api.dead_letter import DeadLetter
from semel.drivers.text import one_line, printable
from semel.testing.crashes.boundaries import AFTER_DEAD_LETTER, Boundary
from semel.testing.crashes.comparison import Difference
from semel.testing.crashes.connections import Connection

_MOST_DIFFERENCES = 20

_BY_REASON = {
    "step-unknown": (
        "Nothing could tell whether a step had acted. Give it idempotent= if the service honours "
        'the key, reconcile= if it can be asked, or on_unknown="repeat" if a repeat does no harm.'
    ),
    "step-changed": (
        "A step got another input on the second run. Keep random values, times and serial ids out "
        "of input=, or get them from an earlier step."
    ),
}
_BY_PART = {
    "observed": (
        "An external call was repeated or lost. Make it in ctx.step, or give the service "
        "ctx.key(...) as the idempotency key: a key that is random is new on every run."
    ),
    "tables": (
        "A write was made outside the message's transaction. Use ctx.stage or ctx.db, never a "
        "connection of your own. If a column is meant to differ, ignore it."
    ),
    "published": (
        "The second run published something else. Derive ids and payloads from the message and "
        "from step results. If a field is meant to differ, ignore it."
    ),
}
_KEY_NOT_HONOURED = (
    "Step {step!r} acted again, and the service took that for a new request. Pass it the key "
    "that the step is given, never a random one. If it honours no key, use reconcile=."
)
MAIL = "mail.outbox"
"""The name under which the mail that Django has sent is compared."""
_MAIL_REPEATED = (
    "A mail was repeated or lost. Send it in ctx.step, never in on_commit. If that step has "
    f'on_unknown="repeat", and a repeat does no harm, ignore {MAIL}.'
)
_HOOK_SKIPPED = (
    "A crash just after a dead letter is stored skips the on_dead hooks. "
    "For what must not be missed, read the dead letters."
)
NO_EFFECT = (
    "No effect was seen: the messages changed no table of the scratch store, published nothing, "
    "and showed no observer anything. Write through ctx, or pass an observer that returns what "
    "the handlers do elsewhere."
)
NOT_REACHED = (
    "This run never came to the boundary, so nothing was tested there. The app takes another path "
    "from run to run: look for random message ids, or for state that outlives a run."
)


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


def remedy_for(
    boundary: Boundary, differences: Sequence[Difference], new_dead_letters: Sequence[DeadLetter]
) -> str:
    """A difference further out tends to cause those further in, so it is the one to explain."""
    if new_dead_letters:
        dead_letter = new_dead_letters[0]
        return _BY_REASON.get(dead_letter.reason) or (
            f"The second run failed, perhaps on what the first left behind: {dead_letter.error}"
        )
    parts = {difference.place.partition(".")[0] for difference in differences}
    if "observed" in parts and boundary.kind == "step-acted":
        return _KEY_NOT_HONOURED.format(step=boundary.step)
    if any(difference.place == f"tables.{MAIL}" for difference in differences):
        return _MAIL_REPEATED
    if boundary.place == AFTER_DEAD_LETTER:
        return _HOOK_SKIPPED
    return next(
        (remedy for part, remedy in _BY_PART.items() if part in parts),
        "A message fails in an undisturbed run, but not when it runs again. Look for state that "
        "the first run leaves outside its transaction.",
    )
