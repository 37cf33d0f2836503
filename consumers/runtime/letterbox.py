"""Keeping the dead letters that own no record, and telling the app of every dead letter."""

import asyncio
import logging
from datetime import UTC, datetime
from functools import partial

from semel.aliases import delivered_content, new_id_of, note_key
from semel.dedupe.model import Record
from semel.definition import Definition
from semel.envelope import Envelope, seal, with_failure
from semel.events import Subject
from semel.identity import loose_key
from semel.letter import DeadLetter
from semel.outcomes import Dead
from semel.runtime import threads
from semel.runtime.batcher import Batcher
from semel.runtime.work import Workplace
from semel.text import one_line

log = logging.getLogger("semel")

_HOOK_TIMEOUT = 30.0


class Letterbox:
    def __init__(self, app: Definition, place: Workplace) -> None:
        self._app = app
        self._place = place
        self._additions = Batcher(self._add_all)

    async def add(self, envelope: Envelope, subject: Subject, dead: Dead) -> bytes:
        """Store a loose letter. Returns its key, or nothing if the store already had it."""
        if dead.reason in ("conflict", "no-id") and await self._has_new_id(envelope, subject):
            return b""
        letter = loose_letter(self._app.name, envelope, subject, dead)
        is_new = await self._additions.submit(letter, len(envelope.parcel.body))
        return letter.key if is_new else b""

    async def announce(self, key: bytes, subject: Subject, dead: Dead) -> None:
        letter = DeadLetter(
            id=key.hex(),
            message_id=subject.message_id,
            handler=subject.handler,
            topic=subject.topic,
            reason=dead.reason,
            error=dead.error,
            attempts=subject.attempt,
            died_at=datetime.now(UTC),
        )
        for hook in self._app.on_dead:
            call = asyncio.wait_for(threads.call(hook, letter), _HOOK_TIMEOUT)
            # Gathered, so that even a cancellation within the hook is only its own failure.
            [result] = await asyncio.gather(call, return_exceptions=True)
            if isinstance(result, BaseException):
                log.error("an on_dead hook failed", exc_info=result)

    async def close(self) -> None:
        await self._additions.close()

    async def _has_new_id(self, envelope: Envelope, subject: Subject) -> bool:
        """Whether an operator has replayed a copy of this message under another id."""
        if not subject.message_id:
            return False
        key = note_key(self._app.name, subject.handler, subject.message_id)
        notes = await self._place.link.call(partial(self._place.store.records.find, [key]))
        content = delivered_content(self._app, subject.handler, envelope) if notes else b""
        return new_id_of(content, notes) is not None

    async def _add_all(self, letters: list[Record]) -> list[bool]:
        return await self._place.link.call(partial(self._place.store.letters.add, letters))


def loose_letter(app: str, envelope: Envelope, subject: Subject, dead: Dead) -> Record:
    parcel = envelope.parcel
    return Record(
        key=loose_key(app, subject.handler, subject.message_id, parcel.topic, parcel.body),
        handler=subject.handler,
        message_id=subject.message_id,
        content=None,
        life=0,
        state="dead",
        changed_at=None,
        topic=one_line(parcel.topic),
        reason=dead.reason,
        error=dead.error,
        envelope=seal(envelope),
        history=with_failure(None, 0, dead.error, dead.cause),
    )
