"""Storing the dead letters that own no record, and telling the app of every dead letter."""

import asyncio
import logging
from datetime import UTC, datetime
from functools import partial

from semel.api import threads
from semel.api.dead_letter import DeadLetter, add_cause
from semel.api.definition import Definition
from semel.api.events import MessageRef
from semel.api.handler import DEFAULT_TTL
from semel.api.hooks import around
from semel.brokers.contract import RawMessage
from semel.dedupe.model import Claim, Commit, Record
from semel.drivers.reconnect import BatchRequest
from semel.drivers.text import one_line
from semel.errors import UnknownError
from semel.messages.causes import cause_of
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope, with_failure
from semel.messages.identity import unkeyed_key, unrouted_key
from semel.messages.outcomes import Dead
from semel.monitoring.logs import announcing
from semel.runtime.aliases import delivered_content, new_id_of, note_key
from semel.runtime.batcher import Batcher
from semel.runtime.committer import reschedule_of
from semel.runtime.decoding import best_effort_message
from semel.runtime.job import Job, Runtime

log = logging.getLogger("semel")

_HOOK_TIMEOUT = 30.0


class DeadLetterWriter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._additions = Batcher(
            BatchRequest(runtime.reconnector, runtime.store.dead_letters.add), runtime.spawn
        )
        self._removals = Batcher(self._remove_all, runtime.spawn)

    async def add(self, job: Job, dead: Dead) -> bytes:
        """Store an unkeyed dead letter. Returns its key, or nothing if the store already had it."""
        if job.holder and job.holder.history:  # it was replayed, and dies again in its place
            is_stored = await self._runtime.claims.reschedule(reschedule_of(job, job.holder, dead))
            return job.holder.key if is_stored else b""
        if dead.reason in ("conflict", "no-id") and await self._has_new_id(job):
            return b""
        record = unkeyed_dead_letter(self._runtime.app, job.envelope, job.ref, dead)
        while isinstance(is_new := await self._additions.submit(record, job.size), UnknownError):
            pass  # it has been tried for a while, and now waits behind the others
        return record.key if is_new else b""

    async def remove(self, holder: Claim) -> None:
        """Delete the record that held an unidentified message, unless that is dead again.

        If an operator changed the message, copies of the original will not find its record. They
        would come to the holder's key, so that key stays taken.
        """
        envelope = decode_envelope(holder.envelope or b"")
        ttl: float | None = 0
        if envelope.assigned_id or envelope.original is not None:
            handler = self._runtime.app.handlers.get(holder.handler)
            ttl = handler.ttl if handler else DEFAULT_TTL
        await self._removals.submit(Commit(holder, ttl))
        self._runtime.claims.let_go(holder)

    async def announce(self, key: bytes, job: Job, dead: Dead) -> None:
        app, ref = self._runtime.app, job.ref
        dead_letter = DeadLetter(
            id=key.hex(),
            message_id=ref.message_id,
            handler=ref.handler,
            topic=ref.topic,
            reason=dead.reason,
            error=dead.error,
            attempts=ref.attempt,
            died_at=datetime.now(UTC),
        )
        handler = app.handlers.get(ref.handler)
        message = best_effort_message(handler, job.envelope, app.limits)
        message.id = ref.message_id or ""
        add_cause(dead_letter, message, dead.cause)
        announcing.set(ref)  # the caller has given this task a context of its own
        for hook in around(handler.routers if handler else (), app.on_dead):
            call = asyncio.wait_for(threads.call(hook.function, dead_letter), _HOOK_TIMEOUT)
            # Gathered, so that even a cancellation within the hook is only its own failure.
            [result] = await asyncio.gather(call, return_exceptions=True)
            if isinstance(result, BaseException):
                log.error("an on_dead hook failed", exc_info=result)

    async def _has_new_id(self, job: Job) -> bool:
        """Whether an operator has replayed a copy of this message under another id."""
        app, ref = self._runtime.app, job.ref
        if not ref.message_id:
            return False
        key = note_key(app.name, ref.handler, ref.message_id)
        notes = await self._runtime.reconnector.call(
            partial(self._runtime.store.records.find, [key])
        )
        content = delivered_content(app, ref.handler, job.envelope) if notes else b""
        return new_id_of(content, notes) is not None

    async def _remove_all(self, commits: list[Commit]) -> list[Exception | None]:
        return await self._runtime.reconnector.call(
            partial(self._runtime.store.effects.commit, commits)
        )


def key_under(app: Definition, name: str, copy_id: str | None, raw: RawMessage) -> bytes:
    """The key of an unkeyed dead letter, under the name of a handler or else of a queue."""
    if name in app.handlers and all(one.queue != name for one in app.handlers.values()):
        return unkeyed_key(app.name, name, copy_id, raw.topic, raw.body)
    return unrouted_key(app.name, name, copy_id, raw)


def unkeyed_dead_letter(app: Definition, envelope: Envelope, ref: MessageRef, dead: Dead) -> Record:
    raw, history = envelope.raw, with_failure(None, 0, dead.error, dead.cause)
    return Record(
        key=key_under(app, ref.handler, ref.message_id, raw),
        handler=ref.handler,
        message_id=ref.message_id,
        content=None,
        life=0,
        state="dead",
        changed_at=None,
        topic=one_line(raw.topic),
        reason=dead.reason,
        error=dead.error,
        envelope=encode_envelope(envelope),
        history=history,
        cause=cause_of(ref.handler, dead.reason, dead.error, history),
    )
