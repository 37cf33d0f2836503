"""A message's life. `Pipeline.advance` tells it from start to end.

Each step works on whatever jobs have gathered, so a batch shares one claim, one commit and one
acknowledgement. Only a job that leaves the usual way gets a task of its own.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from semel.api.events import MessageRef
from semel.api.handler import Queue
from semel.dedupe.model import ABORTED, Claim, ClaimRefusal, ClaimRequest
from semel.drivers.reconnect import BatchRequest
from semel.drivers.text import describe
from semel.errors import NonRetryable, UnknownError
from semel.messages.envelope import Envelope, decode_envelope
from semel.messages.outcomes import CRASHED, DUPLICATE, SKIPPED, Dead, Skipped
from semel.messages.producers import producer_id
from semel.messages.propagation import propagated_by
from semel.runtime.batcher import Batcher
from semel.runtime.committer import Committer
from semel.runtime.dead_letters import DeadLetterWriter
from semel.runtime.flow_control import FlowController
from semel.runtime.job import Attempt, ClaimLost, Job, Progress, Runtime, Settled
from semel.runtime.quarantine import CRASHES_WHEN_READ, Quarantine
from semel.runtime.routing import route, wanted_elsewhere
from semel.runtime.runner import Runners

_DUPLICATE, _SKIPPED = Settled(DUPLICATE), Settled(SKIPPED)
_POLL = 0.25
_KEPT_INFLATED = 2**16
"""A larger inflated body is let go after its hash, and inflated again for its handler."""
_CONFLICT = Dead(
    "conflict",
    "another message with this id has other content. If this one is a message in its own right, "
    "replay it with --as-id; if some fields may differ, pass content=.",
)
_STILL_UNWANTED = Dead(
    "no-handler", "it was replayed, and still no handler wants it. Add one, or discard it."
)


class Pipeline:
    """Takes one queue's messages, from the broker or the store, to a durable outcome."""

    def __init__(
        self, runtime: Runtime, queue: Queue, controllers: Mapping[str, FlowController]
    ) -> None:
        self.queue = queue
        self.quarantine = Quarantine(runtime, queue)
        self._runtime = runtime
        self._unidentified = MessageRef(queue.name, "", None)
        names = runtime.app.propagate
        self._propagated = partial(propagated_by, names, runtime.limits) if names else None
        self._under_way: dict[bytes, Job] = {}
        """By the key of its record, the one job that may ask for that record."""
        self._claim_all = BatchRequest(runtime.reconnector, runtime.claims.claim)
        self._enqueue_all = BatchRequest(runtime.reconnector, runtime.store.ordering.enqueue)
        self._to_claim: Batcher[Job, None] = Batcher(self._claim, runtime.spawn)
        self._to_enqueue: Batcher[Job, None] = Batcher(self._enqueue, runtime.spawn)
        self._to_skip: Batcher[Job, None] = Batcher(self._skip, runtime.spawn)
        self._dead_letters = DeadLetterWriter(runtime)
        self._committers: dict[str, Committer] = {}
        self._runners: dict[str, Runners] = {}
        for name in (handler.name for handler in queue.handlers):
            committer = self._committers[name] = Committer(runtime, controllers[name], self.advance)
            self._runners[name] = Runners(runtime, controllers[name], committer, self.advance)

    def handle(self, jobs: list[Job]) -> None:
        """Take deliveries. An ordered one gets its place here, so none may wait."""
        for job in jobs:
            self.advance(job, job.request or job.envelope)

    def delivery_of(self, claim: Claim) -> Job | None:
        """The job that has this claim, if its message came from the broker and not the record."""
        job = self._under_way.get(claim.key)
        return job if job and job.claim is claim and not claim.envelope else None

    def advance(self, job: Job, progress: Progress) -> None:
        """Every step hands back here what it has produced, and that decides the next step."""
        match progress:
            case Envelope():  # received: decode it, and find its id
                self.advance(job, job.context.run(self._identify, job))
            case ClaimRequest():  # identified: ask the store for its record
                self._request_record(job, progress)
            case Claim():  # claimed: run its handler
                self._note_claim(job, progress)
                self._runners[progress.handler].put(job)
            case Attempt():  # handled: commit its effects, or store its failure
                self._committers[job.ref.handler].put(job, progress)
            case Settled(outcome):  # durable: acknowledge it
                job.emit("settled", outcome)
                if type(outcome) is Dead and self._runtime.app.on_dead:
                    self._runtime.spawn(self._announce_and_finish(job, outcome, progress.key))
                else:
                    self._finish(job)
            case Skipped():  # unwanted: see that no other worker's handler could want it
                self._to_skip.put(job)
            case Dead():  # it can have no record: store it under a key of its own
                self._runtime.spawn(self._store_unkeyed(job, progress))
            case ClaimLost(error):  # taken over: ask again
                self._claim_again(job, error)

    # The usual way, in order

    def _identify(self, job: Job) -> ClaimRequest | Skipped | Dead:
        raw, decoded, emit = job.envelope.raw, None, self._runtime.events.emit
        emit("opened", self._unidentified, raw)
        headers = self._propagated(raw) if self._propagated else None
        try:
            decoded = route(self.queue, job.envelope, self._runtime.limits)
            request = decoded.identify() if decoded.is_wanted() else None
        except Exception as error:
            message_id = decoded.message.id if decoded else producer_id(raw)
            name = decoded.handler.name if decoded else self.queue.name_for(raw)
            job.ref = MessageRef(name, raw.topic, message_id or None, 0, headers)
            return _unreadable(error)
        job.ref = MessageRef(decoded.handler.name, raw.topic, decoded.message.id, 0, headers)
        if not request:
            return SKIPPED
        inflated = len(decoded.message.body)
        job.decoded = decoded if inflated <= job.size or inflated <= _KEPT_INFLATED else None
        job.size = max(job.size, inflated)
        emit("received", job.ref)
        return request

    def _request_record(self, job: Job, request: ClaimRequest) -> None:
        job.request = request
        if (first := self._under_way.setdefault(request.key, job)) is not job:
            first.copies = first.copies or []  # copies of one id take turns in this worker
            first.copies.append(job)
        elif request.ordering_key or job.has_come_back or request.content is None:
            self._to_enqueue.put(job, job.size)
        else:
            self._to_claim.put(job)

    async def _claim(self, jobs: list[Job]) -> None:
        answers = await self._claim_all([job.request for job in jobs if job.request])
        for job, answer in zip(jobs, answers, strict=True):
            if isinstance(answer, Claim):
                self.advance(job, answer)
            elif answer is ClaimRefusal.RUNNING:
                self._to_enqueue.put(job, job.size)  # its owner may yet die, so leave it this copy
            elif answer is ClaimRefusal.CONFLICT and job.has_come_back:
                self._runtime.spawn(self._await_rival(job))
            else:
                self.advance(job, _refused(answer))

    def _note_claim(self, job: Job, claim: Claim) -> None:
        if claim.envelope and job.request:  # the record's envelope runs: it may have been edited
            job.envelope, job.decoded = decode_envelope(claim.envelope), None
        raw = job.envelope.raw
        job.claim = claim
        headers = self._propagated(raw) if self._propagated else None
        job.ref = MessageRef(
            claim.handler, raw.topic, claim.message_id, claim.attempts + 1, headers
        )
        job.emit("claimed", raw)

    def _finish(self, job: Job) -> None:
        """Let the job's copies share its outcome, and its source acknowledge it."""
        job.end_turn()
        if request := job.request:
            del self._under_way[request.key]
            for copy in job.copies or ():
                own, copy.request = copy.request, None
                assert own
                is_same = request.content and own.content == request.content
                self.advance(copy, _DUPLICATE if is_same else own)
        if job.holder:
            self._runtime.spawn(self._remove_holder(job, job.holder))
        else:
            job.source.finish(job)

    # By way of the store

    async def _enqueue(self, jobs: list[Job]) -> None:
        """Store whole messages, to be run from there: ordered ones, and those that came back.

        Order rests on one fact: the store only ever gains the next message of the broker's
        sequence. A reader gets that sequence without gaps, and stores it front to back. So even one
        that has lost its place to another can only offer what is next, or what the store has.
        """
        by_handler: dict[str, list[tuple[Job, ClaimRequest]]] = {}
        for job in jobs:
            assert job.request
            whole = replace(job.request, envelope=job.encoded())
            by_handler.setdefault(whole.handler, []).append((job, whole))
        for pairs in by_handler.values():
            answers = await self._enqueue_all([request for _, request in pairs])
            self._runtime.wake_poller()
            for (job, request), answer in zip(pairs, answers, strict=True):
                self._after_enqueue(job, request, answer)

    def _after_enqueue(
        self, job: Job, request: ClaimRequest, answer: ClaimRefusal | UnknownError | None
    ) -> None:
        is_unread = request.content is None and isinstance(answer, ClaimRefusal)
        if not answer or is_unread or (answer is ClaimRefusal.RUNNING and job.has_come_back):
            job.emit("enqueued")
            self._finish(job)
        elif answer is ClaimRefusal.CONFLICT:  # only a claim can tell one from an abandoned record
            self._to_claim.put(job)
        else:
            self.advance(job, _refused(answer))

    def resume(self, job: Job, claim: Claim, behind: Sequence[tuple[Job, Claim]] = ()) -> None:
        """Take up what the store held: a retry, a replay, a takeover or an ordered message."""
        for follower, covered in behind:
            self._note_claim(follower, covered)
        job.behind = [follower for follower, _ in behind]
        if claim.content is None or claim.crashes:
            self._runtime.spawn(self._resume_in_quarantine(job, claim))
        else:
            self.advance(job, claim)

    async def _resume_in_quarantine(self, job: Job, claim: Claim) -> None:
        await self.quarantine.wait_for_redeliveries()
        if claim.content is not None:
            self.advance(job, claim)
            return
        job.holder, raw = claim, job.envelope.raw  # it has never been identified
        if claim.crashes >= CRASHED:
            name = self.queue.name_for(raw)
            headers = self._propagated(raw) if self._propagated else None
            job.ref = MessageRef(name, raw.topic, claim.message_id or None, 0, headers)
            self.advance(job, CRASHES_WHEN_READ)
            return
        async with self.quarantine.reading(claim) as may_read:
            if not may_read:
                return
            progress = job.context.run(self._identify, job)
        self.advance(job, progress)

    async def _remove_holder(self, job: Job, holder: Claim) -> None:
        await self._dead_letters.remove(holder)
        job.source.finish(job)

    # The other ways

    async def _skip(self, jobs: list[Job]) -> None:
        """The store is asked after they have arrived, so it knows every handler started before."""
        known = await self._runtime.reconnector.call(self._runtime.store.handlers.known)
        rivals = [one for one in known if one.queue == self.queue.name]
        for job in jobs:
            dead = wanted_elsewhere(job.ref.handler, job.ref.topic, rivals)
            if job.holder and job.holder.handler == self.queue.name != job.ref.handler:
                dead = dead or _STILL_UNWANTED
            if dead and self.queue.subscription.foreign:
                job.ref = replace(job.ref, handler=self.queue.name)
            self.advance(job, dead or _SKIPPED)

    async def _store_unkeyed(self, job: Job, dead: Dead) -> None:
        key = await self._dead_letters.add(job, dead)
        if job.request:  # its copies are not duplicates, as no record stands for them
            job.request = replace(job.request, content=None)
        self.advance(job, Settled(dead, key) if key else _DUPLICATE)

    async def _await_rival(self, job: Job) -> None:
        """A conflicting record may be this message's own, from before a deploy changed content=.

        It is if it has no envelope and its worker turns out to be dead, so wait for that.
        """
        assert job.request
        find = partial(self._runtime.store.records.find, [job.request.key])
        records = await self._runtime.reconnector.call(find)
        if not any(one.owner not in (None, ABORTED) and not one.envelope for one in records):
            self.advance(job, _CONFLICT)
        elif not self._runtime.limiter.stopping:
            await asyncio.sleep(_POLL)
            self._to_claim.put(job)

    def _claim_again(self, job: Job, error: Exception) -> None:
        """The job was fenced out. Its new owner may yet die, so a delivery must ask again."""
        job.emit("dropped", error)
        job.end_turn()
        if job.request:
            job.claim, job.ref = None, replace(job.ref, attempt=0)
            self._to_claim.put(job)
        else:
            job.source.finish(job)

    async def _announce_and_finish(self, job: Job, dead: Dead, key: bytes) -> None:
        job.end_turn()
        await asyncio.create_task(
            self._dead_letters.announce(key, job, dead), context=job.context.copy()
        )
        self._finish(job)


def _refused(answer: ClaimRefusal | UnknownError) -> Settled | Dead:
    if isinstance(answer, UnknownError):
        text = f"the store keeps failing for this message alone: {describe(answer)}"
        return Dead("failed", text, answer.__cause__)
    return _CONFLICT if answer is ClaimRefusal.CONFLICT else _DUPLICATE


def _unreadable(error: Exception) -> Dead:
    if isinstance(error, NonRetryable):
        return Dead(error.reason, describe(error), error.__cause__)
    return Dead(
        "undecodable", f"reading it raised {describe(error)}. Fix that, then replay.", error
    )
