"""What a record's step log says. No I/O."""

import msgspec

from semel.dedupe.model import UNSTORABLE, Record, Step
from semel.letter import LoggedStep


def logged_steps(record: Record) -> list[LoggedStep]:
    return [logged_step(record, step) for step in record.steps]


def logged_step(record: Record, step: Step) -> LoggedStep:
    name, key, began_at = step.name, step.key, step.began_at
    if step.result is not None and step.result.startswith(UNSTORABLE):
        return LoggedStep(name, "unstorable", key, began_at, None)
    result = None if step.result is None else msgspec.json.decode(step.result)
    if record.reason == "step-changed" and (record.error or "").startswith(f"step {name!r} "):
        return LoggedStep(name, "changed", key, began_at, result)
    if step.result is not None:
        return LoggedStep(name, "done", key, began_at, result)
    is_live = record.state in ("running", "waiting")
    return LoggedStep(name, "begun" if is_live else "unknown", key, began_at, None)
