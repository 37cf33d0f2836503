"""The likely cause of a difference, and what to do about it. No I/O."""

from collections.abc import Sequence

from semel.api.dead_letter import DeadLetter
from semel.testing.crashes.boundaries import AFTER_DEAD_LETTER, Boundary
from semel.testing.crashes.comparison import Difference

_BY_REASON = {
    "step-unknown": (
        "Nothing could tell whether a step had acted. Give it idempotent= if its receiver honours "
        'the key, reconcile= if it can be asked, or on_unknown="repeat" if a repeat does no harm.'
    ),
    "step-changed": (
        "A step got another input on the second run. Keep random values, times and serial ids out "
        "of input=, or get them from an earlier step."
    ),
}
_BY_PART = {
    "observed": (
        "An outside call was repeated or lost. Make it in ctx.step, or give its receiver "
        "ctx.key(...) as the idempotency key: a key that is random is new on every run."
    ),
    "tables": (
        "A write was made outside the message's transaction. Use ctx.stage or ctx.db, never a "
        "connection of your own. If a column may rightly differ, ignore it."
    ),
    "published": (
        "The second run published something else. Derive ids and payloads from the message and "
        "from step results. If a field may rightly differ, ignore it."
    ),
}
_KEY_NOT_HONOURED = (
    "Step {step!r} acted again, and its receiver took that for a new request. Pass it the key "
    "that the step is given, never a random one. If it honours no key, use reconcile=."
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


def remedy_for(
    boundary: Boundary, differences: Sequence[Difference], new_letters: Sequence[DeadLetter]
) -> str:
    """A difference further out tends to cause those further in, so it is the one to explain."""
    if new_letters:
        letter = new_letters[0]
        return _BY_REASON.get(letter.reason) or (
            f"The second run failed, perhaps on what the first left behind: {letter.error}"
        )
    parts = {difference.place.partition(".")[0] for difference in differences}
    if "observed" in parts and boundary.kind == "step-acted":
        return _KEY_NOT_HONOURED.format(step=boundary.step)
    if boundary.place == AFTER_DEAD_LETTER:
        return _HOOK_SKIPPED
    return next(
        (remedy for part, remedy in _BY_PART.items() if part in parts),
        "A message fails in an undisturbed run, but not when it runs again. Look for state that "
        "the first run leaves outside its transaction.",
    )
