"""`app.dead_letters`: the operations of `semel dlq`, for Python."""

import builtins
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import IO, Any, Unpack

from semel.api.dead_letter import DeadLetter, DeadLetterDetail, DeadLetterGroup, Tally
from semel.errors import UsageError
from semel.operations import letters, queue_import, replay, transfer
from semel.operations.bodies import Body
from semel.operations.selection import Filters, Selection, count, only_letter
from semel.runtime.services import Services


class DeadLetters:
    """An id is that of a dead letter or of a message.

    The filters are `handler`, `topic`, `reason`, `error` (any part of it), `since` and `until` (a
    time or an age), and `limit`. A letter must match all that are given.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Services]]) -> None:
        self._connect = connect

    async def summary(self, **filters: Unpack[Filters]) -> builtins.list[DeadLetterGroup]:
        """Counts by handler, reason and error, the largest first."""
        async with self._connect() as services:
            return await letters.summary(services, Selection(**filters))

    async def list(self, *ids: str, **filters: Unpack[Filters]) -> builtins.list[DeadLetter]:
        """Every match, oldest first."""
        async with self._connect() as services:
            return [one async for one in letters.listing(services, Selection(ids, **filters))]

    async def show(self, id: str) -> DeadLetterDetail:
        """One letter with its message, its failures and its steps."""
        async with self._connect() as services:
            letter = await only_letter(await services.migrated_store(), id)
            return letters.detail(services.definition, letter)

    async def replay(
        self,
        *ids: str,
        all: bool = False,
        force: bool = False,
        as_id: str | None = None,
        rate: float | str | None = None,
        dry_run: bool = False,
        **filters: Unpack[Filters],
    ) -> Tally:
        """Have workers run them again, each for its own handler only, with fresh attempts."""
        selection = _deliberate("replay", Selection(ids, **filters), all)
        async with self._connect() as services:
            return await replay.replay(
                services, selection, force=force, as_id=as_id, rate=rate, dry_run=dry_run
            )

    async def edit(self, id: str, payload: Any) -> None:
        """Replace the payload, in the message's own encoding. Bytes are taken as the body."""
        async with self._connect() as services:
            letter = await only_letter(await services.migrated_store(), id)
            envelope = Body(services.definition, letter).with_payload(payload)
            await letters.save_edit(services, letter, envelope)

    async def discard(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> int:
        """Delete their messages for good, and say how many."""
        selection = _deliberate("discard", Selection(ids, **filters), all)
        async with self._connect() as services:
            if dry_run:
                return await count(await services.migrated_store(), selection)
            return await letters.discard(services, selection)

    async def export(self, file: IO[bytes], *ids: str, **filters: Unpack[Filters]) -> int:
        """Write them to a binary file as JSON Lines, and say how many."""
        async with self._connect() as services:
            return await transfer.export(services, Selection(ids, **filters), file)

    async def import_file(self, file: Iterable[bytes]) -> Tally:
        """Add the letters of an export, from a binary file. None replaces a record in use."""
        async with self._connect() as services:
            return await transfer.import_lines(services, file)

    async def import_queue(
        self, name: str, *, handler: str | None = None, topic: str | None = None
    ) -> Tally:
        """Move the messages of a broker's dead-letter queue or stream into the store."""
        async with self._connect() as services:
            return await queue_import.take_over(services, name, handler=handler, topic=topic)


def _deliberate(verb: str, selection: Selection, all: bool) -> Selection:
    if selection.is_everything and not all:
        raise UsageError(f"dead_letters.{verb}: nothing is chosen. Pass ids, a filter or all=True.")
    return selection
