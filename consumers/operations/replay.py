"""Giving dead letters back to the workers."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from semel.brakes import interval_of
from semel.dedupe.decisions import refusal
from semel.dedupe.model import Arrival, Record, Seen
from semel.envelope import Envelope, seal, unseal
from semel.errors import Unfit, UsageError
from semel.letter import Tally
from semel.operations.letters import save_edit
from semel.operations.salvage import handlers_of, refiled
from semel.operations.selection import (
    PAGE,
    Progress,
    Selection,
    check_ids,
    count,
    pages,
    still_dead,
    unwatched,
    whole,
)
from semel.producers import id_text
from semel.reading import Reading
from semel.runtime.services import Services

CONFLICT = "it would conflict again. Replay it with --as-id, edit it, or discard it."
PARTIAL = "some of its writes were applied, and would be again. Undo those, then pass --force."
UNROUTED = "no handler takes its topic. Add one, or discard it."


async def replay(
    services: Services,
    selection: Selection,
    *,
    force: bool = False,
    as_id: str | None = None,
    rate: float | str | None = None,
    dry_run: bool = False,
    progress: Progress = unwatched,
) -> Tally:
    """Each letter changes state in one step, so a replay may be repeated, raced or killed."""
    pace = _Pace(rate)
    store = await services.migrated_store()
    await check_ids(store, selection)
    runnable = {name for queue in services.definition.queues() for name in queue.names_in_store}
    runnable |= {name for member in await store.workers.members() for name in member.handlers}
    run = _Replay(services, runnable, force, dry_run)
    if as_id is not None:
        await run.under_id(await _only_loose(services, selection), as_id)
    else:
        async for page in pages(store, selection):
            for start in range(0, len(page), pace.batch):
                letters = page[start : start + pace.batch]
                await pace.keep(0 if dry_run else run.count)
                await run.batch(letters)
                progress(len(letters))
    return Tally(run.count, dict(run.skipped))


class _Replay:
    """Sorts letters into those to release and those to skip, and counts both."""

    def __init__(self, services: Services, runnable: set[str], force: bool, dry_run: bool) -> None:
        self._app = services.definition
        self._services = services
        self._store = services.store
        self._runnable = runnable
        self._force = force
        self._dry_run = dry_run
        self.count = 0
        self.skipped = Counter[str]()

    async def batch(self, letters: Sequence[Record]) -> None:
        ready, conflicts, strays = [], [], []
        for letter in letters:
            obstacle = self._obstacle(letter)
            if letter.reason == "conflict" and letter.handler in self._app.handlers:
                conflicts.append(letter)
            elif not obstacle:
                ready.append(letter)
            elif letter.reason == "no-handler" and letter.content is None:
                strays.append(letter)
            else:
                self.skipped[obstacle] += 1
        await self._release(ready)
        async for chunk in whole(self._store, conflicts):
            await self._release(await self._mended(chunk))
        async for chunk in whole(self._store, strays):
            await self._rehome(chunk)

    async def under_id(self, letter: Record, id: str) -> None:
        if not id_text(id):
            raise UsageError("--as-id is empty. Give the id that the message should have had.")
        if obstacle := self._obstacle(letter):
            self.skipped[obstacle] += 1
            return
        envelope = replace(unseal(letter.envelope or b""), assigned_id=id_text(id))
        if await self._mended([replace(letter, envelope=seal(envelope))]):
            if not self._dry_run:
                await save_edit(self._services, letter, envelope)
            await self._release([letter])

    def _obstacle(self, letter: Record) -> str | None:
        if letter.handler not in self._runnable:  # it would wait for ever, and out of sight
            return f"the app has no handler {letter.handler!r}. Bring it back, or discard it."
        return PARTIAL if letter.reason == "partial" and not self._force else None

    async def _mended(self, letters: Sequence[Record]) -> list[Record]:
        """Those that today's handlers would not find in conflict. The rest count as skipped."""
        arrivals = [self._arrival(one.handler, unseal(one.envelope or b"")) for one in letters]
        found = await self._store.records.find([arrival.key for arrival in arrivals if arrival])
        records = {record.key: record for record in found}
        mended = []
        for letter, arrival in zip(letters, arrivals, strict=True):
            if arrival and _conflicts(arrival, records.get(arrival.key)):
                self.skipped[CONFLICT] += 1
            else:
                mended.append(letter)
        return mended

    def _arrival(self, name: str, envelope: Envelope) -> Arrival | None:
        """How a worker would identify the message, if a conflict could come of it."""
        handler = self._app.handlers.get(name)
        if not handler or handler.on_conflict == "ignore":
            return None
        try:
            reading = Reading(handler, envelope, self._app.limits)
            return reading.identify() if reading.is_wanted() else None
        except Unfit:
            return None

    async def _rehome(self, strays: Sequence[Record]) -> None:
        """No worker reads the queue that these are filed under, so they go by their topic."""
        for stray in strays:
            handlers = handlers_of(self._app, unseal(stray.envelope or b"").parcel.topic)
            if not handlers:
                self.skipped[UNROUTED] += 1
            elif self._dry_run:
                self.count += 1
            else:
                copies = [refiled(self._app, stray, handler) for handler in handlers]
                await self._store.letters.add(copies)
                self.count += await self._store.letters.discard([stray], 0)
                await self._store.letters.replay(copies)

    async def _release(self, letters: Sequence[Record]) -> None:
        if letters:
            replayed = len(letters) if self._dry_run else await self._store.letters.replay(letters)
            self.count += replayed


def _conflicts(arrival: Arrival, record: Record | None) -> bool:
    if not (record and record.content):
        return False
    return refusal(arrival, record.state, record.content, abandoned=False) is Seen.CONFLICT


async def _only_loose(services: Services, selection: Selection) -> Record:
    """A message id may also name the letter that owns the record. Filters must match just one."""
    store = services.store
    if selection.ids or await count(store, selection) == 1:
        loose = [one async for page in pages(store, selection) for one in page if not one.content]
        if len(loose) == 1 and (letter := await still_dead(store, loose[0])):
            return letter
    raise UsageError(
        "--as-id is for one dead letter that owns no record, such as a conflict or a no-id. "
        "Name one by its id in `semel dlq list`."
    )


class _Pace:
    """Spreads letters over time, in batches of a tenth of a second."""

    def __init__(self, rate: float | str | None) -> None:
        self._per_second = float("inf") if rate is None else 1 / interval_of(rate)
        self._start = time.monotonic()
        self.batch = max(1, int(min(PAGE, self._per_second / 10)))

    async def keep(self, done: int) -> None:
        ahead = self._start + done / self._per_second - time.monotonic()
        if ahead > 0:
            await asyncio.sleep(ahead)
        else:  # time that was lost is not made up for with a burst
            self._start -= ahead
