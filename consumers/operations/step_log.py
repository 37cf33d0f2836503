"""What a record's step log says. No I/O."""

import msgspec

from semel.api.dead_letter import LoggedStep
from semel.dedupe.model import UNSTORABLE, Record, Step
from semel.errors import Mismatch
from semel.messages.envelope import ChangedStep, failures_in
from semel.operations.jsonable import decode_exactly

_SENTENCES_OF_0_1: dict[Mismatch, str] = {
    "input": "step {!r} was logged with another input",
    "result": "step {!r} has a logged result that does not fit",
}
"""Version 0.1.0 stored a changed step only as an error that starts with one of these."""


def logged_steps(record: Record, *, exact: bool = True) -> list[LoggedStep]:
    """`exact` is for printing: a result's decimals are then `msgspec.Raw`, not floats."""
    return [logged_step(record, step, exact=exact) for step in record.steps]


def logged_step(record: Record, step: Step, *, exact: bool = True) -> LoggedStep:
    name, key, began_at = step.name, step.key, step.began_at
    if step.result is not None and step.result.startswith(UNSTORABLE):
        return LoggedStep(name, "unstorable", key, began_at, None)
    decode = decode_exactly if exact else msgspec.json.decode
    result = None if step.result is None else decode(step.result)
    if mismatch_of(record, step):
        return LoggedStep(name, "changed", key, began_at, result)
    if step.result is not None:
        return LoggedStep(name, "done", key, began_at, result)
    is_live = record.state in ("running", "waiting")
    return LoggedStep(name, "begun" if is_live else "unknown", key, began_at, None)


def mismatch_of(letter: Record, step: Step) -> Mismatch | None:
    """What of this step made the message a dead letter, unless an operator has settled it since."""
    changed = _changed_step(letter) if letter.reason == "step-changed" else None
    if not changed or changed.name != step.name:
        return None
    if changed.mismatch == "input":
        return None if step.input is None else "input"
    ended, died = step.ended_at, letter.changed_at
    return None if step.input is None and ended and died and ended > died else "result"


def _changed_step(letter: Record) -> ChangedStep | None:
    failures = failures_in(letter.history)
    if failures and failures[-1].changed_step:
        return failures[-1].changed_step
    for step in letter.steps:
        for mismatch, sentence in _SENTENCES_OF_0_1.items():
            if (letter.error or "").startswith(sentence.format(step.name)):
                return ChangedStep(step.name, mismatch)
    return None
