"""Finding the external calls that are in doubt, and settling them."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from semel.api.dead_letter import MessageStep, Tally
from semel.api.definition import Definition
from semel.dedupe.model import Record, Step
from semel.drivers.text import describe, one_line
from semel.errors import NonRetryable, SemelError, StaleVersion, UsageError
from semel.messages import codecs
from semel.messages.envelope import failures_in
from semel.messages.limits import Limits
from semel.messages.type_names import type_named
from semel.messages.validation import validator_of
from semel.operations.inspection import logged_step, logged_steps, mismatch_of, records_of
from semel.operations.replay import CHANGED, replay
from semel.operations.selection import (
    PAGE,
    Selection,
    ambiguous,
    as_seen,
    check_version,
    still_dead,
    version_of,
    whole,
)
from semel.runtime.services import Services

_FIRST_PAGE, _LARGEST_PAGE = 100, 20_000
"""An SQL store sorts all unresolved dead letters for each page, so a long list has few pages."""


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
    is_checked: bool
    """False if the result could not be checked against `returns=`. Only the worker will do so."""


async def unresolved(
    services: Services, handler: str | None = None, *, exact: bool = True
) -> AsyncIterator[MessageStep]:
    """A dead letter of any reason can have one: its last attempt may have failed within a call."""
    store = await services.migrated_store()
    last, size = None, _FIRST_PAGE
    while page := await store.dead_letters.unresolved(handler and one_line(handler), last, size):
        for start in range(0, len(page), PAGE):
            async for dead_letters in whole(store, page[start : start + PAGE]):
                for step in _steps_in(dead_letters, exact):
                    if step.state != "done":
                        yield step
        last, size = page[-1], min(10 * size, _LARGEST_PAGE)


async def of_message(
    services: Services, id: str, handler: str | None = None, topics: Sequence[str] = ()
) -> AsyncIterator[MessageStep]:
    records = await records_of(services, id, topics)
    for step in _steps_in([one for one in records if handler in (None, one.handler)]):
        yield step


async def resolve(
    services: Services,
    id: str,
    name: str,
    verdict: Verdict,
    handler: str | None = None,
    version: str | None = None,
) -> Resolution:
    """Settle a step of a dead letter, and replay its message."""
    records = await records_of(services, id)
    if version is not None:
        check_version(version)
        records = [as_seen(id, records, version)]
    dead_letter, step = _find(records, id, name, handler)
    now = await services.store.now()
    settled = _settled(dead_letter, step, verdict, services.definition.limits, now)
    is_checked = not settled or _check_returns(services.definition, dead_letter, settled)
    if not await services.store.steps.resolve(dead_letter, name, settled):
        raise StaleVersion(id)
    tally = await _replay_settled(services, dead_letter)
    superseded = step.key if step.result is not None and not settled else None
    return Resolution(tally.count, tally.skipped, superseded, is_checked)


async def _replay_settled(services: Services, dead_letter: Record) -> Tally:
    """Only as the verdict left it: not if it has been edited since, or has run and died again."""
    now = await still_dead(services.store, dead_letter)
    if now and replace(now, steps=dead_letter.steps) == dead_letter:
        with suppress(StaleVersion):
            return await replay(services, Selection([now.key.hex()], version=version_of(now)))
    return Tally(0, {CHANGED: 1} if await still_dead(services.store, dead_letter) else {})


def _find(
    records: Sequence[Record], id: str, name: str, handler: str | None
) -> tuple[Record, Step]:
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
        msgspec.json.decode(codecs.text_of(result))  # as a worker will, which takes no NaN here
    except (NonRetryable, msgspec.DecodeError) as error:
        raise UsageError(
            f"the result is not usable JSON ({error.__context__ or error}). "
            """A string needs its quotes, as in '"ch_1"'."""
        ) from None
    return codecs.text_of(result).encode()


def _check_returns(app: Definition, dead_letter: Record, step: Step) -> bool:
    """Refuse a result that does not fit the step's `returns=`. False if that type is not known."""
    named = [one.returns or {} for one in failures_in(dead_letter.history)]
    name = next((one[step.name] for one in reversed(named) if step.name in one), None)
    handler = app.handlers.get(dead_letter.handler)
    returns = type_named(name, handler.function.__module__ if handler else "")
    if returns is None or returns is Any:
        return returns is Any
    result = step.result or b""
    try:
        validator_of(returns).convert(msgspec.json.decode(result), result, "json")
    except Exception as error:  # a model's own validator may raise anything
        raise UsageError(
            f"the result does not fit returns= of step {step.name!r} ({describe(error)}). "
            f"Give a valid {_described(returns)}. "
            "If a deploy has changed returns=, replay the message first."
        ) from None
    return True


def _described(returns: Any) -> str:
    validator = validator_of(returns)
    with suppress(Exception):  # not every type has fields, or even a schema
        own, named = validator.json_schema("{}")
        return f"{validator.name}, whose fields are: {', '.join(named[own['$ref']]['properties'])}"
    return validator.name


def _steps_in(records: Sequence[Record], exact: bool = True) -> Iterator[MessageStep]:
    for record in records:
        owner = record.key.hex(), record.message_id, record.handler, version_of(record)
        for step in logged_steps(record, exact=exact):
            facts = step.name, step.state, step.key, step.began_at, step.result
            yield MessageStep(*facts, *owner, mismatch=step.mismatch)
