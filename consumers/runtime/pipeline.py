"""A message's life: receive, decode, identify, claim, run, commit, acknowledge."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from semel.brokers.contract import Delivery
from semel.dedupe.model import Arrival, Claim, Fenced, Seen
from semel.definition import Definition
from semel.envelope import Envelope, unseal
from semel.errors import Reason, Unfit, UnknownError
from semel.events import Subject
from semel.handler import Queue
from semel.outcomes import CRASHED, DUPLICATE, SKIPPED, Dead, Outcome
from semel.producers import producer_id
from semel.reading import Reading
from semel.runtime.claimed import Claimed
from semel.runtime.claims import Claims
from semel.runtime.floor import Floor
from semel.runtime.letterbox import Letterbox
from semel.runtime.lineup import Lineup
from semel.runtime.quarantine import Quarantine
from semel.runtime.settlement import Settlement
from semel.runtime.work import Workplace
from semel.text import describe

_POLL = 0.25
_CONFLICT = (
    "another message with this id has other content. If this one is a message in its own right, "
    "replay it with --as-id; if some fields may differ, pass content=."
)
_CRASHES_WHEN_READ = (
    "its process kept dying while decode=, when= or a selector read this message. "
    "Look there for os._exit, a segfault or too much memory; then replay."
)


class _Unclaimable(Exception):
    """The message can have no record, so it is kept as a loose letter."""

    def __init__(
        self, subject: Subject, reason: Reason, error: str, cause: BaseException | None = None
    ) -> None:
        self.subject = subject
        self.outcome = Dead(reason, error, cause)


class Pipeline:
    """Takes one queue's messages from both sources: the broker, and the store."""

    def __init__(
        self,
        app: Definition,
        queue: Queue,
        place: Workplace,
        claims: Claims,
        settlement: Settlement,
        letters: Letterbox,
        lineup: Lineup,
        floor: Floor,
    ) -> None:
        self.quarantine = Quarantine(queue, place, claims, lineup, floor)
        self._app = app
        self._queue = queue
        self._unread = Subject(queue.name, "", None)
        self._place = place
        self._emit = place.events.emit
        self._claims = claims
        self._settlement = settlement
        self._letters = letters
        self._lineup = lineup
        self._under_way: dict[bytes, tuple[bytes | None, list[asyncio.Future[bool]]]] = {}
        """By key: the content of the copy being handled, and the copies that wait for it."""

    async def from_broker(
        self, delivery: Delivery, acknowledge: Callable[[Delivery], Awaitable[None]]
    ) -> None:
        envelope = Envelope(delivery.parcel)
        try:
            subject = await self._handle(*self._read(envelope), store_first=delivery.redelivered)
        except _Unclaimable as loose:
            subject = await self._keep_loose(envelope, loose)
        await acknowledge(delivery)  # every way here is durable
        self._emit("acknowledged", subject, delivery.parcel)

    async def from_store(self, claim: Claim) -> None:
        """A retry, a replay or a takeover. If its claim is lost, the store still holds it."""
        if claim.deaths or claim.content is None:
            await self.quarantine.lull()
        with suppress(Fenced):
            if claim.content is None:  # it has never been identified
                await self._identify_afresh(claim)
            else:
                await self._run(Claimed(self._app.handlers[claim.handler], claim))

    def _read(self, envelope: Envelope) -> tuple[Subject, Reading, Arrival | None]:
        """Decode and identify it, or raise `_Unclaimable`. If unwanted, it has no arrival."""
        topic, reading = envelope.parcel.topic, None
        self._emit("opened", self._unread, envelope.parcel)
        try:
            handler = self._queue.handler_for(topic)
            reading = Reading(handler, envelope, self._place.limits)
            arrival = reading.identify() if reading.is_wanted() else None
            return Subject(handler.name, topic, reading.message.id), reading, arrival
        except Exception as error:
            message_id = reading.message.id if reading else producer_id(envelope.parcel)
            subject = Subject(self._queue.name_for(topic), topic, message_id or None)
            if isinstance(error, Unfit):
                raise _Unclaimable(
                    subject, error.reason, describe(error), error.__cause__
                ) from None
            text = f"reading it raised {describe(error)}. Fix that, then replay."
            raise _Unclaimable(subject, "undecodable", text, error) from None

    async def _handle(
        self, subject: Subject, reading: Reading, arrival: Arrival | None, *, store_first: bool
    ) -> Subject:
        """Bring a message to a durable outcome, or raise `_Unclaimable`.

        Copies of one id take turns in this worker, and equal ones share the first's outcome.
        """
        if not arrival:
            return await self._settled(subject, SKIPPED)
        self._emit("received", subject)
        while first := self._under_way.get(arrival.key):
            content, copies = first
            copies.append(ended := asyncio.get_running_loop().create_future())
            if await ended and content == arrival.content:
                return await self._settled(subject, DUPLICATE)
        self._under_way[arrival.key] = arrival.content, []
        durable = False
        try:
            await self._offer(reading, arrival, subject, store_first)
            durable = True
        finally:
            for copy in self._under_way.pop(arrival.key)[1]:
                if not copy.done():
                    copy.set_result(durable)
        return subject

    async def _offer(
        self, reading: Reading, arrival: Arrival, subject: Subject, store_first: bool
    ) -> None:
        """The store either has seen this id, or takes the message: to run later, or now."""
        seen: Seen | UnknownError | None = Seen.CONFLICT
        if arrival.lane or store_first:
            seen = await self._lineup.enqueue(arrival)
            if not seen or (store_first and seen is Seen.RUNNING):
                self._emit("enqueued", subject)
                return
        if seen is Seen.CONFLICT:  # only a claim can tell a conflict from an abandoned record
            seen = await self._claim_and_run(reading, arrival)
        while seen is Seen.CONFLICT and store_first and await self._may_be_its_own(arrival):
            await asyncio.sleep(_POLL)
            seen = await self._claim_and_run(reading, arrival)
        if isinstance(seen, UnknownError):
            text = f"the store keeps failing for this message alone: {describe(seen)}"
            raise _Unclaimable(subject, "failed", text, seen.__cause__)
        if seen is Seen.CONFLICT:
            raise _Unclaimable(subject, "conflict", _CONFLICT)
        if seen:
            await self._settled(subject, DUPLICATE)

    async def _may_be_its_own(self, redelivered: Arrival) -> bool:
        """Whether the record in its way has no envelope, and a worker that may turn out dead."""
        find = partial(self._place.store.records.find, [redelivered.key])
        records = await self._place.link.call(find)
        return any(one.state == "running" and not one.envelope for one in records)

    async def _claim_and_run(
        self, reading: Reading, arrival: Arrival
    ) -> Seen | UnknownError | None:
        untouched: Reading | None = reading
        while isinstance(answer := await self._claims.claim(arrival), Claim):
            try:
                await self._run(Claimed(reading.handler, answer, arrival.envelope, untouched))
                return None
            except Fenced:
                # Its new owner may yet die. Only claiming again shows that the store has it.
                untouched = None  # the handler may have changed the payload
        return answer

    async def _run(self, claimed: Claimed) -> None:
        self._emit("claimed", claimed.subject, claimed.envelope.parcel)
        try:
            outcome = await self._settlement.run_and_settle(claimed)
        except BaseException as error:
            self._emit("dropped", claimed.subject, error)
            raise
        finally:
            self._claims.let_go(claimed.claim)
        await self._settled(claimed.subject, outcome, claimed.claim.key)

    async def _identify_afresh(self, claim: Claim) -> None:
        """A replayed loose letter, or an unread message. Its acknowledgement is its removal."""
        envelope = unseal(claim.envelope or b"")
        try:
            if claim.deaths >= CRASHED:
                topic = envelope.parcel.topic
                subject = Subject(self._queue.name_for(topic), topic, claim.message_id or None)
                raise _Unclaimable(subject, "crashed", _CRASHES_WHEN_READ)
            async with self.quarantine.reading(claim):
                read = self._read(envelope)
            await self._handle(*read, store_first=True)
            await self._settlement.forget(claim)
        except _Unclaimable as loose:
            if claim.history:  # it has been a dead letter before
                await self._settlement.keep(claim, loose.subject, loose.outcome)
                await self._settled(loose.subject, loose.outcome, claim.key)
            else:
                await self._keep_loose(envelope, loose)
                await self._settlement.forget(claim)
        finally:
            self._claims.let_go(claim)

    async def _keep_loose(self, envelope: Envelope, loose: _Unclaimable) -> Subject:
        key = await self._letters.add(envelope, loose.subject, loose.outcome)
        return await self._settled(loose.subject, loose.outcome if key else DUPLICATE, key)

    async def _settled(self, subject: Subject, outcome: Outcome, key: bytes = b"") -> Subject:
        self._emit("settled", subject, outcome)
        if isinstance(outcome, Dead):
            await self._letters.announce(key, subject, outcome)
        return subject
