"""The messages that were committed and have yet to reach the broker."""

from collections.abc import AsyncIterator, Sequence

from semel.dedupe.model import Queued
from semel.errors import SemelError
from semel.operations.selection import PAGE
from semel.runtime.services import Services


async def listing(
    services: Services, *, topic: str | None = None, refused: bool = False
) -> AsyncIterator[Queued]:
    """Those that were there at the start, oldest first."""
    store = await services.migrated_store()
    now, after = await store.now(), 0
    while page := await store.outbox.page(after, PAGE, refused=refused):
        present = [one for one in page if one.created_at <= now]
        for one in present:
            if topic in (None, one.topic):
                yield one
        if not present:
            return
        after = page[-1].id


async def choose(
    services: Services, ids: Sequence[str], *, topic: str | None = None, refused: bool = False
) -> list[int]:
    """The matches' numbers. An id is such a number, or else a message id."""
    wanted = set(ids)
    matches = [
        (one.id, one.message_id)
        async for one in listing(services, topic=topic, refused=refused)
        if not ids or str(one.id) in wanted or one.message_id in wanted
    ]
    numbers = wanted.intersection(str(number) for number, _ in matches)
    names = wanted - numbers
    if missing := names.difference(name for _, name in matches):
        raise SemelError(
            f"the outbox has no such message: {min(missing)!r}. See `semel outbox list`."
        )
    for number, name in matches:
        if name in names and name.isdecimal() and await _may_be_a_number(services, name):
            raise SemelError(
                f"the outbox has no message number {name}, which may have been sent or discarded. "
                f"If you mean the message with that id, give its number, {number}."
            )
    return [
        number for number, name in matches if not ids or str(number) in numbers or name in names
    ]


async def _may_be_a_number(services: Services, digits: str) -> bool:
    """Whether the outbox has given this number out, so far as its present messages show."""
    return len(digits) < 16 and bool(await services.store.outbox.page(int(digits), 1))


async def discard(services: Services, numbers: Sequence[int]) -> int:
    """A relay that has just taken one may still send it."""
    store = await services.migrated_store()
    batches = (numbers[start : start + PAGE] for start in range(0, len(numbers), PAGE))
    return sum([await store.outbox.remove(batch) for batch in batches])
