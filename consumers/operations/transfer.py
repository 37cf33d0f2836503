"""Dead letters to a file and back."""

from collections.abc import Iterable
from typing import IO

from msgspec.structs import replace

from semel.api.dead_letter import Tally
from semel.dedupe.model import Record
from semel.errors import SemelError
from semel.operations.archive import letter_in, line_of
from semel.operations.queue_import import HELD
from semel.operations.selection import (
    CHUNK_BYTES,
    PAGE,
    Progress,
    Selection,
    check_ids,
    pages,
    unwatched,
    whole,
)
from semel.runtime.services import Services


async def export(
    services: Services, selection: Selection, file: IO[bytes], progress: Progress = unwatched
) -> int:
    store = await services.migrated_store()
    await check_ids(store, selection)
    written = 0
    async for page in pages(store, selection):
        async for letters in whole(store, page):
            file.writelines(line_of(services.definition.name, letter) for letter in letters)
            written += len(letters)
        progress(len(page))
    file.flush()
    return written


async def import_lines(
    services: Services, lines: Iterable[bytes], progress: Progress = unwatched
) -> Tally:
    """Stops at a bad line, with all before it stored. Importing again adds only what is missing."""
    store = await services.migrated_store()
    now = await store.now()
    batch: list[Record] = []
    size = read = added = 0

    async def store_batch() -> None:
        nonlocal size, read, added
        found = await store.records.find([letter.key for letter in batch if letter.content])
        records = {record.key: record for record in found}
        letters = [_with_logged_steps(letter, records.get(letter.key)) for letter in batch]
        added += sum(await store.dead_letters.add(letters))
        read, size = read + len(batch), 0
        progress(len(batch))
        batch.clear()

    for number, line in enumerate(lines, 1):
        try:
            letter = letter_in(services.definition.name, line, now)
        except ValueError as fault:
            await store_batch()
            raise SemelError(
                f"line {number}: {fault} Before it, {added} were added and {read - added} skipped."
            ) from None
        if letter:
            batch.append(letter)
        size += len(line)
        if len(batch) == PAGE or size >= CHUNK_BYTES:
            await store_batch()
    await store_batch()
    return Tally(added, {HELD: read - added} if read > added else {})


def _with_logged_steps(letter: Record, record: Record | None) -> Record:
    """A discarded message may have run since its export, and those calls must not be made again."""
    if not record or record.content != letter.content:
        return letter
    steps = {step.name: step for step in letter.steps}
    for logged in record.steps:
        exported = steps.get(logged.name)
        if logged.result is not None or not exported or exported.result is None:
            steps[logged.name] = logged
    return replace(letter, steps=tuple(steps.values()))
