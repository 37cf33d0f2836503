"""A message's life: receive, decode, identify, claim, run, commit, acknowledge."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from semel.brokers.contract import Delivery
from semel.dedupe.model import Arrival, Claim, Fenced, Seen
from semel.definition import Definition
from semel.envelope import Envelope, unseal
from semel.errors import Unfit
from semel.events import Subject
from semel.handler import Queue
from semel.outcomes import DUPLICATE, SKIPPED, Dead, Outcome
from semel.producers import producer_id
from semel.reading import Reading
from semel.runtime.claimed import Claimed
from semel.runtime.claims import Claims
from semel.runtime.letterbox import Letterbox
from semel.runtime.lineup import Lineup
from semel.runtime.settlement import Settlement
from semel.runtime.work import Workplace
from semel.text import describe

_CONFLICT = (
    "another message with this id has other content. If this one is a message in its own right, "
    "replay it with --as-id; if some fields may differ, pass content=."
)


class _Unclaimable(Exception):
    """The message can have no record, so it is kept as a loose letter."""

    def __init__(self, subject: Subject, unfit: Unfit) -> None:
        self.subject = subject
        self.outcome = Dead(unfit.reason, describe(unfit), unfit.__cause__)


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
    ) -> None:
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
            subject = await self._handle(envelope)
        except _Unclaimable as loose:
            key = await self._letters.add(envelope, loose.subject, loose.outcome)
            subject = await self._settled(loose.subject, loose.outcome if key else DUPLICATE, key)
        await acknowledge(delivery)  # the only acknowledgement: every way here is durable
        self._emit("acknowledged", subject, delivery.parcel)

    async def from_store(self, claim: Claim) -> None:
        """A retry, a replay or a takeover. If its claim is lost, the store still holds it."""
        with suppress(Fenced):
            if claim.content is None:  # a loose letter, which has never been identified
                await self._identify_afresh(claim)
            else:
                await self._run(Claimed(self._app.handlers[claim.handler], claim))

    async def _handle(self, envelope: Envelope) -> Subject:
        """Bring a message to a durable outcome, or raise `_Unclaimable`."""
        name, topic, reading = self._queue.name, envelope.parcel.topic, None
        self._emit("opened", self._unread, envelope.parcel)
        try:
            handler = self._queue.handler_for(topic)
            name = handler.name
            reading = Reading(handler, envelope, self._place.limits)
            if not reading.is_wanted():
                return await self._settled(Subject(name, topic, reading.message.id), SKIPPED)
            return await self._offer_in_turn(reading, reading.identify())
        except Unfit as unfit:
            message_id = reading.message.id if reading else producer_id(envelope.parcel)
            raise _Unclaimable(Subject(name, topic, message_id or None), unfit) from None

    async def _offer_in_turn(self, reading: Reading, arrival: Arrival) -> Subject:
        """Copies of one id take turns in this worker, and equal ones share the first's outcome."""
        subject = Subject(arrival.handler, reading.message.topic, arrival.message_id)
        self._emit("received", subject)
        while first := self._under_way.get(arrival.key):
            content, copies = first
            copies.append(ended := asyncio.get_running_loop().create_future())
            if await ended and content == arrival.content:
                return await self._settled(subject, DUPLICATE)
        self._under_way[arrival.key] = arrival.content, []
        durable = False
        try:
            await self._offer(reading, arrival, subject)
            durable = True
        finally:
            for copy in self._under_way.pop(arrival.key)[1]:
                if not copy.done():
                    copy.set_result(durable)
        return subject

    async def _offer(self, reading: Reading, arrival: Arrival, subject: Subject) -> None:
        """The store either has seen this id, or takes the message: into a lane, or to run now."""
        if arrival.lane:
            seen = await self._line_up(arrival, subject)
        else:
            seen = await self._claim_and_run(reading, arrival)
        if seen is Seen.CONFLICT:
            raise Unfit("conflict", _CONFLICT)
        if seen:
            await self._settled(subject, DUPLICATE)

    async def _line_up(self, arrival: Arrival, subject: Subject) -> Seen | None:
        seen = await self._lineup.enqueue(arrival)
        if not seen:
            self._emit("enqueued", subject)
        return seen

    async def _claim_and_run(self, reading: Reading, arrival: Arrival) -> Seen | None:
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
        """A replayed loose letter is a delivery whose acknowledgement is its removal."""
        try:
            await self._handle(unseal(claim.envelope or b""))
            await self._settlement.forget(claim)
        except _Unclaimable as loose:
            await self._settlement.keep(claim, loose.subject, loose.outcome)
            await self._settled(loose.subject, loose.outcome, claim.key)
        finally:
            self._claims.let_go(claim)

    async def _settled(self, subject: Subject, outcome: Outcome, key: bytes = b"") -> Subject:
        self._emit("settled", subject, outcome)
        if isinstance(outcome, Dead):
            await self._letters.announce(key, subject, outcome)
        return subject
