"""Finding the external calls that are in doubt, and settling them."""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

from msgspec.structs import replace

from semel.api.dead_letter import LoggedStep, Tally
from semel.dedupe.model import Record, Step
from semel.errors import NonRetryable, SemelError, UsageError
from semel.messages import codecs
from semel.messages.limits import Limits
from semel.operations.inspection import logged_step, logged_steps, mismatch_of, records_of
from semel.operations.replay import replay
from semel.operations.selection import Selection, ambiguous, scan, whole
from semel.runtime.services import Services


@dataclass(frozen=True)
class MessageStep(LoggedStep):
    id: str
    """Of the dead letter."""
    message_id: str | None
    handler: str


@dataclass(frozen=True)
class Applied:
    """The call took effect, and this JSON is its result."""

    result: bytes


class NeverApplied:
    """The call had no effect, so it may be made."""


class Keep:
    """The logged call stands, whatever its input now is."""


Verdict: TypeAlias = Applied | NeverApplied | Keep


@dataclass(frozen=True)
class Resolution(Tally):
    superseded: str | None
    """The key of a call with another input, which took effect and has now left the log."""


async def unresolved(services: Services, handler: str | None = None) -> AsyncIterator[MessageStep]:
    """A dead letter of any reason can have one: its last attempt may have failed within a call."""
    store = await services.migrated_store()
    where = replace(Selection(handler=handler).filter(await store.now()), unresolved=True)
    async for page in scan(store, where, limit=None):
        async for dead_letters in whole(store, page):
            for step in _steps_in(dead_letters):
                if step.state != "done":
                    yield step


async def of_message(
    services: Services, id: str, handler: str | None = None, topics: Sequence[str] = ()
) -> AsyncIterator[MessageStep]:
    records = await records_of(services, id, topics)
    for step in _steps_in([one for one in records if handler in (None, one.handler)]):
        yield step


async def resolve(
    services: Services, id: str, name: str, verdict: Verdict, handler: str | None = None
) -> Resolution:
    """Settle a step of a dead letter, and replay its message."""
    dead_letter, step = await _find(services, id, name, handler)
    now = await services.store.now()
    settled = _settled(dead_letter, step, verdict, services.definition.limits, now)
    if not await services.store.steps.resolve(dead_letter, name, settled):
        raise SemelError(
            f"step {name!r} was not settled: {id!r} was edited, resolved, replayed or discarded "
            "meanwhile. See `semel inspect`."
        )
    tally = await replay(services, Selection([dead_letter.key.hex()]))
    superseded = step.key if step.result is not None and not settled else None
    return Resolution(tally.count, tally.skipped, superseded)


async def _find(services: Services, id: str, name: str, handler: str | None) -> tuple[Record, Step]:
    records = await records_of(services, id)
    dead_letters = [
        one for one in records if one.state == "dead" and handler in (None, one.handler)
    ]
    found = [
        (dead_letter, step)
        for dead_letter in dead_letters
        for step in dead_letter.steps
        if step.name == name
    ]
    in_doubt = [pair for pair in found if logged_step(*pair).state != "done"]
    if len(in_doubt) == 1:
        return in_doubt[0]
    if in_doubt:
        candidates = [dead_letter for dead_letter, _ in in_doubt]
        raise ambiguous(id, candidates, "Pass --handler, or name one by its id")
    if found:
        raise UsageError(f"step {name!r} of {id!r} is not in doubt. Run `semel dlq replay`.")
    raise SemelError(f"{id!r} has no dead letter with a step {name!r}. See `semel steps list`.")


def _settled(
    dead_letter: Record, step: Step, verdict: Verdict, limits: Limits, now: datetime
) -> Step | None:
    """The step as the verdict leaves it in the log. None takes it out."""
    state, mismatch = logged_step(dead_letter, step).state, mismatch_of(dead_letter, step)
    match verdict:
        case Applied(result):
            input = None if mismatch else step.input
            return replace(step, input=input, result=_checked_result(result, limits), ended_at=now)
        case Keep() if state == "changed":
            return replace(step, input=None, ended_at=now)
        case Keep():
            remedy = "--result" if state == "unstorable" else "--result or --not-applied"
            raise UsageError(f"step {step.name!r} has no result to keep. Pass {remedy}.")
        # With another input it is another call, under another key, and that one was never made.
        case NeverApplied() if state == "unstorable" or mismatch == "result":
            raise UsageError(
                f"step {step.name!r} took effect, as its log shows, so it is not made again. "
                "Pass --result with what it should return."
            )
        case NeverApplied():
            return None


def _checked_result(result: bytes, limits: Limits) -> bytes:
    if len(result) > limits.max_step_result:
        raise UsageError(
            f"the result is over max_step_result, {limits.max_step_result} bytes. "
            "Give less, or raise App(max_step_result=)."
        )
    try:
        codecs.parse(result, "json", limits)
    except NonRetryable as non_retryable:
        raise UsageError(
            f"the result is not usable JSON ({non_retryable.__context__ or non_retryable}). "
            """A string needs its quotes, as in '"ch_1"'."""
        ) from None
    return codecs.text_of(result).encode()


def _steps_in(records: Sequence[Record]) -> Iterator[MessageStep]:
    for record in records:
        for step in logged_steps(record):
            facts = step.name, step.state, step.key, step.began_at, step.result
            yield MessageStep(*facts, record.key.hex(), record.message_id, record.handler)
