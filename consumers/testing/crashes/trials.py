"""The course of a crash test: two undisturbed runs, then one trial for each boundary."""

import inspect
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, cast

from semel.api.dead_letter import DeadLetter
from semel.app import App
from semel.drivers.text import describe, one_line
from semel.errors import Duration, SemelError, UsageError, seconds
from semel.messages import codecs
from semel.processes.loading import DJANGO_APP, load
from semel.testing.crashes.boundaries import Boundary
from semel.testing.crashes.comparison import Baseline
from semel.testing.crashes.fork_server import MARK, ForkServer
from semel.testing.crashes.inputs import Imported, Script, raw_messages_in, source_of
from semel.testing.crashes.report import (
    NO_EFFECT,
    NOT_REACHED,
    CrashReport,
    CrashTestFailed,
    Trial,
    remedy_for,
)
from semel.testing.crashes.run import Ending, Job
from semel.testing.crashes.scratch import Project, Scratch, wait_for
from semel.testing.scratch_worker import in_environment

_MOST_RUNS = 100
"""Of one message. More are a wait for something that never comes, with no end of boundaries."""

Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[int], None]]]
"""Given the number of boundaries, yields a function to call with each amount done."""


@dataclass(frozen=True)
class Plan:
    source: Imported | str
    raw_messages: Script
    observe: Callable[[], Any] | str | None
    ignore: Sequence[str]
    scratch: str | None
    timeout: float
    fixtures: Sequence[str]


def _no_progress(total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda done: None)


def carry_out(plan: Plan, progress: Progress = _no_progress) -> CrashReport:
    project = _project_of(plan)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="semel-crashtest-")))
        scratch = Scratch(plan.scratch, folder, project)
        stack.enter_context(scratch.in_use())
        # Two, since forks share a hash seed, and a worker and its successor do not.
        first, second = (stack.enter_context(ForkServer(folder, scratch.modules)) for _ in range(2))
        job = Job(plan.source, project, scratch.urls, plan.raw_messages, plan.timeout)
        return _Trials(plan, job, scratch, first, second).report(progress)


def _project_of(plan: Plan) -> Project | None:
    if plan.source == DJANGO_APP:
        django = import_module("semel.django.testing.crashes")
        return cast(Project, django.create(plan.scratch, plan.fixtures))
    if plan.fixtures:
        raise UsageError("fixtures are for a Django project. Name a database to copy as scratch.")
    return None


class _Trials:
    def __init__(
        self, plan: Plan, job: Job, scratch: Scratch, first: ForkServer, second: ForkServer
    ) -> None:
        self._plan = plan
        self._scratch = scratch
        self._first, self._second = first, second
        self._job = job
        self._began = time.time()

    def report(self, progress: Progress) -> CrashReport:
        ready = self._first.run(replace(self._job, urls=self._scratch.templates, prepare=True))
        if ready.is_wrong_use:
            raise UsageError(ready.fault)
        if ready.fault:
            return CrashReport(fault=f"The app could not be loaded: {ready.fault}", log=ready.log)
        references: list[Ending] = []
        for fork_server in (self._first, self._second):
            self._scratch.renew()
            if not references:
                self._observed()  # clears what happened before the test
                idle = self._observed()
            job = replace(self._job, survey=not references)
            references.append(ending := self._to_end(fork_server, job))
            if fault := _why_no_reference(ending):
                return CrashReport(fault=fault, log=ending.log, notes=list(self._hints()))
        reference, repeat = references
        untouched = replace(
            reference, tables=reference.tables_at_start, published={}, observed=idle
        )
        return self._against(reference, repeat, untouched, progress)

    def _against(
        self, reference: Ending, repeat: Ending, untouched: Ending, progress: Progress
    ) -> CrashReport:
        """`untouched` is how a run would end if its handlers had no effect."""
        baseline = Baseline(reference, repeat, self._plan.ignore, self._began)
        trials = []
        if baseline.is_usable:
            with progress(len(reference.crossed)) as advance:
                for boundary in reference.crossed:
                    trials.append(self._trial(boundary, reference, baseline))
                    advance(1)
        fault = None
        if baseline.disagreement:
            places = one_line(", ".join(baseline.varying), 400) or "how their values are paired"
            fault = (
                f"Two undisturbed runs differ in {places}. Ignore what is meant to differ, or "
                "derive it from the message. An observer must clear all that outlives a run."
            )
        elif not baseline.differences(untouched):
            fault = NO_EFFECT
        notes = list(self._notes(reference))
        return CrashReport(trials, fault, baseline.disagreement, (), notes, reference.connections)

    def _trial(self, boundary: Boundary, reference: Ending, baseline: Baseline) -> Trial:
        self._scratch.renew()
        ending = self._first.run(replace(self._job, kill_at=boundary))
        if (sent := ending.killed_after) is None:
            self._observed()  # clears it for the next trial
        else:
            ending = self._to_end(self._second, replace(self._job, resume_after=sent))
        if ending.fault:
            stage = "Before the kill" if sent is None else "After the kill"
            return Trial(boundary, "failed", (), f"{stage}, {ending.fault}", tuple(ending.log))
        if sent is None:
            return Trial(boundary, "not reached", remedy=NOT_REACHED)
        if not (differences := baseline.differences(ending)):
            return Trial(boundary, "same")
        remedy = remedy_for(boundary, differences, _new_dead_letters(reference, ending))
        return Trial(boundary, "differs", tuple(differences), remedy)

    def _to_end(self, fork_server: ForkServer, job: Job) -> Ending:
        ending = fork_server.run(job)
        ending.observed = self._observed()
        return ending

    def _observed(self) -> Any:
        if not (observe := self._plan.observe):
            return None
        # Also while it is imported: its module may be the app's, and read the URLs.
        with in_environment(self._job.urls.broker, self._job.urls.store):
            function = load(observe, "--observe") if isinstance(observe, str) else observe
            try:
                value = function()
                value = wait_for(value) if inspect.iscoroutine(value) else value
                return codecs.from_json(codecs.as_written(value))
            except Exception as error:
                raise SemelError(
                    f"the observer failed: {describe(error)}. It takes no arguments, and returns "
                    "what JSON can hold."
                ) from error

    def _hints(self) -> Iterator[str]:
        if self._job.project and not (self._plan.scratch or self._plan.fixtures):
            yield "The database held only what migrations put in it. Name fixtures to add rows."
        elif not (self._plan.scratch or self._job.project):
            yield (
                "The store was a new SQLite file. If the app needs PostgreSQL, or tables that its "
                "lifespan does not create, name a database to copy as scratch."
            )

    def _notes(self, reference: Ending) -> Iterator[str]:
        if dead_letters := reference.dead_letters:
            yield (
                f"Dead letters in the undisturbed run: {len(dead_letters)}. The first is "
                f"{dead_letters[0].message_id!r}, {dead_letters[0].reason}: {dead_letters[0].error}"
            )
        if not self._plan.observe:
            yield "Effects outside the store were not compared, since there is no observer."
        elif not reference.observed:
            yield "The observer saw nothing. It cannot see the memory of the app's processes."


def _new_dead_letters(reference: Ending, ending: Ending) -> list[DeadLetter]:
    about = attrgetter("handler", "message_id", "reason")
    known = set(map(about, reference.dead_letters))
    return [dead_letter for dead_letter in ending.dead_letters if about(dead_letter) not in known]


def _why_no_reference(ending: Ending) -> str | None:
    if ending.fault:
        return f"An undisturbed run failed: {ending.fault}"
    if not ending.commits:
        why = "every message was skipped. Give one that a handler wants."
        if ending.dead_letters:
            dead = ending.dead_letters[0]
            why = f"{dead.message_id!r} became a dead letter, {dead.reason}: {dead.error}"
        return f"No message took effect in an undisturbed run: {why}"
    for one in ending.crossed:
        if one.kind == "claimed" and one.ordinal > _MOST_RUNS:
            return (
                f"In an undisturbed run, {one.handler} ran message {one.message_id!r} over "
                f"{_MOST_RUNS} times. Each message runs to its end before the next is sent, so put "
                "what it waits for first."
            )
    return None


def crashtest(
    app: App | str,
    messages: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    observe: Callable[[], Any] | str | None = None,
    ignore: Iterable[str] | str = (),
    scratch: str | None = None,
    fixtures: Iterable[str] | str = (),
    timeout: Duration = 60.0,
) -> CrashReport:
    """Raise `CrashTestFailed` unless the app ends the same wherever it is killed.

    `messages` are dicts of `topic`, `id` and `payload`, or the path of a JSON Lines file of them.
    `observe` returns, and clears, what has happened outside the store. Steps make their real
    calls. This blocks; if the caller's event loop has to serve them, use `asyncio.to_thread`.
    """
    __tracebackhide__ = True
    if MARK in os.environ:
        raise UsageError(
            "importing the app calls crashtest() again. "
            'Call it in a test, or under `if __name__ == "__main__":`.'
        )
    ignored, loaded = ((one,) if isinstance(one, str) else tuple(one) for one in (ignore, fixtures))
    limit = seconds(timeout, "timeout")
    report = carry_out(
        Plan(source_of(app), raw_messages_in(messages), observe, ignored, scratch, limit, loaded)
    )
    if not report.ok:
        raise CrashTestFailed(report)
    return report
