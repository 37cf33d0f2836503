"""Storing each schedule's ticks as they come, to be run like any message that is due.

Every worker does this, by the store's clock. A tick is stored in the transaction that moves its
schedule's bookmark, so whichever worker is first stores it, and the others find that done.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from semel.api.events import MessageRef
from semel.api.handler import Handler
from semel.api.schedules import Schedule
from semel.dedupe.model import Bookmark, ClaimRequest
from semel.messages.envelope import encode_envelope
from semel.messages.limits import Limits
from semel.messages.outgoing import envelope_for
from semel.runtime.decoding import DecodedMessage
from semel.runtime.deploys import Deploy
from semel.runtime.heartbeat import Heartbeat
from semel.runtime.job import Runtime
from semel.runtime.tasks import Sleeper

log = logging.getLogger("semel")

_POLL = 1.0
_AFTER_A_RACE = 0.05
_DOWNTIME = timedelta(seconds=15)
"""A worker that has not seen the store for this long has been down."""
_ON_TIME = timedelta(seconds=1)
"""A tick this young is not missed: a worker that was up all along may be about to store it."""


class Position(Struct, frozen=True):
    """A bookmark's data. A field may be added, with a default; none may be renamed or removed."""

    schedule: str
    processes: set[str]
    """Those that have the schedule. While any lives, workers that have another stand by."""
    through: datetime
    """Every tick up to this time has been stored or skipped."""
    last_tick: datetime | None = None


def position_in(bookmark: Bookmark | None) -> Position | None:
    with suppress(msgspec.DecodeError):  # other handlers' bookmarks belong to their rewinds
        return msgspec.msgpack.decode(bookmark.data if bookmark else b"", type=Position)
    return None


def tick_request(handler: Handler, tick: datetime) -> ClaimRequest:
    time, limits = tick.isoformat().replace("+00:00", "Z"), Limits()
    envelope = envelope_for(handler.topics[0], time, time, None, None, "keep", limits)
    request = DecodedMessage(handler, envelope, limits).identify()
    return replace(request, envelope=encode_envelope(envelope))


class Scheduler:
    def __init__(
        self, runtime: Runtime, handlers: Iterable[Handler], process: str, sleeper: Sleeper
    ) -> None:
        self._runtime = runtime
        self._call = runtime.reconnector.call
        self._schedules = [(one, one.schedule) for one in handlers if one.schedule]
        self._process = process
        self._sleeper = sleeper
        self._announced: set[str] = set()
        self._standing_by: set[str] = set()
        self._watched: tuple[datetime, datetime] | None = None
        """The first and the last time of an unbroken run of looks."""
        self.is_idle = not self._schedules

    async def run(self, heartbeat: Heartbeat, *, once: bool) -> None:
        """`once` is for a drain, which ticks that keep coming would never let end."""
        until = None
        while self._schedules:
            self.is_idle = False
            await heartbeat.identity()  # until it has joined, others would take it for gone
            bookmarks, now = await self._call(self._runtime.store.schedules.read)
            missed_before = self._note_look(now) - _ON_TIME
            until = (until or now) if once else now
            waits = [
                await self._step(*each, bookmarks.get(each[0].name), until, missed_before)
                for each in self._schedules
            ]
            if wait := min(*waits, _POLL):
                self.is_idle = True
                if once:
                    return
                await self._sleeper.sleep(wait)

    def _note_look(self, now: datetime) -> datetime:
        """Returns since when this worker has been watching."""
        since, last = self._watched or (now, now)
        self._watched = (since if now - last < _DOWNTIME else now), now
        return self._watched[0]

    async def _step(
        self,
        handler: Handler,
        schedule: Schedule,
        bookmark: Bookmark | None,
        now: datetime,
        missed_before: datetime,
    ) -> float:
        """Make the schedule's next move if one is due, and return the seconds until the next."""
        name, old = handler.name, position_in(bookmark)
        swap = partial(self._swap, handler, bookmark or Bookmark())
        if not old or old.schedule != str(schedule):
            if old and name in self._announced and await self._stands_by(name, old):
                return _POLL
            if not old:
                await self._register(handler)
            last_tick = old.last_tick if old else None
            if await swap(Position(str(schedule), {self._process}, now, last_tick)):
                log.info("schedule %s starts from now: %s", name, schedule)
        elif name not in self._announced or self._process not in old.processes:
            await swap(replace(old, processes=await self._living(old) | {self._process}))
        elif (first := schedule.next_after(old.through)) > now:
            return (first - now).total_seconds()
        else:
            tick = schedule.owed(first, now, missed_before)
            new = replace(old, through=tick or now, last_tick=tick or old.last_tick)
            if await swap(new, tick) and tick != first:
                text = "schedule %s skips ticks that it has missed since %s, as catch_up is %r"
                log.warning(text, name, first.isoformat(), schedule.catch_up)
        return 0

    async def _stands_by(self, name: str, position: Position) -> bool:
        """During a deploy two versions of a schedule run, and the one that started last counts."""
        if not await self._living(position):
            self._standing_by.discard(name)
            return False
        if name not in self._standing_by:
            self._standing_by.add(name)
            log.warning("schedule %s is now %s, as a newer worker has it", name, position.schedule)
        return True

    async def _living(self, position: Position) -> set[str]:
        members = await self._call(self._runtime.store.workers.members)
        return position.processes & {member.process for member in members}

    async def _register(self, handler: Handler) -> None:
        """A bookmark needs its handler's registration, which may have gone since the start."""
        handlers = self._runtime.store.handlers
        if all(one.name != handler.name for one in await self._call(handlers.known)):
            deploy = Deploy({handler.name: handler}, known=())
            await self._call(partial(handlers.remember, list(deploy.registrations())))

    async def _swap(
        self, handler: Handler, old: Bookmark, position: Position, tick: datetime | None = None
    ) -> bool:
        runtime, request = self._runtime, tick_request(handler, tick) if tick else None
        new = Bookmark(old.version + 1, msgspec.msgpack.encode(position))
        if not await self._call(partial(runtime.store.schedules.swap, handler.name, new, request)):
            await asyncio.sleep(_AFTER_A_RACE)
            return False
        self._announced.add(handler.name)
        if request:
            ref = MessageRef(handler.name, handler.topics[0], request.message_id)
            runtime.events.emit("enqueued", ref, tick)
            runtime.wake_poller()
        return True
