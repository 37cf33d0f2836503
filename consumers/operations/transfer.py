"""Dead letters to a file and back, one on each line of JSON.

A line stands alone, so files may be cut, filtered and joined. Reading one checks all that a store
or a worker will later rely on.

The structs repeat fields of `RawMessage`, `Step` and `Record` on purpose. Users keep the files, so
the format must not change when those do, and it bounds values that they take on trust.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import IO, Annotated, Any, Self, TypeAlias, cast

import msgspec
import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace

from semel.api.dead_letter import Tally
from semel.brokers.contract import RawMessage
from semel.dedupe.model import UNSTORABLE, Record, Step
from semel.drivers.text import one_line
from semel.errors import Reason, SemelError
from semel.messages.causes import cause_of
from semel.messages.codecs import text_of
from semel.messages.envelope import Envelope, Failure, decode_envelope, encode_envelope, failures_in
from semel.messages.identity import record_key
from semel.operations.jsonable import jsonable, readable, restored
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

VERSION = 1
_LATER = {"original": None, "changed_step": None, "batch_size": 1, "returns": None}
"""Fields that the format gained after its release. Each is left out while it has this value."""

_Time: TypeAlias = Annotated[datetime, Meta(tz=True)]
_Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**30)]
_Token: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]
_Name: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]+\Z", max_length=1024)]
_Hash: TypeAlias = Annotated[str, Meta(pattern=r"^([0-9a-f]{2}){1,64}\Z")]
_EARLIEST, _LATEST = datetime(1970, 1, 2, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)


async def export(
    services: Services, selection: Selection, file: IO[bytes], progress: Progress = unwatched
) -> int:
    store = await services.migrated_store()
    await check_ids(store, selection)
    written = 0
    async for page in pages(store, selection):
        async for dead_letters in whole(store, page):
            file.writelines(
                line_of(services.definition.name, dead_letter) for dead_letter in dead_letters
            )
            written += len(dead_letters)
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
        found = await store.records.find(
            [dead_letter.key for dead_letter in batch if dead_letter.content]
        )
        records = {record.key: record for record in found}
        dead_letters = [
            _with_logged_steps(dead_letter, records.get(dead_letter.key)) for dead_letter in batch
        ]
        added += sum(await store.dead_letters.add(dead_letters))
        read, size = read + len(batch), 0
        progress(len(batch))
        batch.clear()

    for number, line in enumerate(lines, 1):
        try:
            dead_letter = dead_letter_in(services.definition.name, line, now)
        except ValueError as fault:
            await store_batch()
            raise SemelError(
                f"line {number}: {fault} Before it, {added} were added and {read - added} skipped."
            ) from None
        if dead_letter:
            batch.append(dead_letter)
        size += len(line)
        if len(batch) == PAGE or size >= CHUNK_BYTES:
            await store_batch()
    await store_batch()
    return Tally(added, {HELD: read - added} if read > added else {})


def _with_logged_steps(dead_letter: Record, record: Record | None) -> Record:
    """A discarded message may have run since its export, and those calls must not be made again."""
    if not record or record.content != dead_letter.content:
        return dead_letter
    steps = {step.name: step for step in dead_letter.steps}
    for logged in record.steps:
        exported = steps.get(logged.name)
        if logged.result is not None or not exported or exported.result is None:
            steps[logged.name] = logged
    return replace(dead_letter, steps=tuple(steps.values()))


class _ArchivedRawMessage(Struct, forbid_unknown_fields=True):
    topic: str
    body: str | dict[str, str]
    message_id: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] = {}
    position: str | None = None
    flat: bool = False

    @classmethod
    def of(cls, raw: RawMessage) -> Self:
        return cls(
            topic=raw.topic,
            body=jsonable(readable(raw.body)),
            message_id=raw.message_id,
            content_type=raw.content_type,
            content_encoding=raw.content_encoding,
            headers=jsonable(raw.headers),
            position=raw.position,
            flat=raw.flat,
        )

    def raw(self) -> RawMessage:
        body = self.body.encode() if isinstance(self.body, str) else restored(self.body)
        headers = restored(self.headers)
        if not (isinstance(body, bytes) and isinstance(headers, dict)):
            raise ValueError('body must be text or {"$base64": ...}, and headers an object')
        fields: dict[str, Any] = {"body": body, "headers": headers}
        return RawMessage(**msgspec.structs.asdict(self) | fields)


class _ArchivedStep(Struct, forbid_unknown_fields=True):
    name: _Name
    input: _Hash | None
    key: _Name
    token: _Token
    began_at: _Time
    ended_at: _Time | None = None
    result: str | None = None

    @classmethod
    def of(cls, step: Step) -> Self:
        result = None if step.result is None else step.result.decode()
        input = _hex(step.input)
        return cls(step.name, input, step.key, step.token, step.began_at, step.ended_at, result)

    def step(self) -> Step:
        result = None if self.result is None else self.result.encode()
        if result is not None and not result.startswith(UNSTORABLE):
            msgspec.json.decode(result)  # raises for what a worker could not read
        began_at = _checked(self.began_at)
        ended_at = self.ended_at and _checked(self.ended_at)
        return Step(self.name, _bytes(self.input), self.key, self.token, began_at, ended_at, result)


class _Heading(Struct):
    semel: int
    """The version of the format."""
    app: str


class _Line(_Heading, forbid_unknown_fields=True):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    handler: _Name
    message_id: str | None
    reason: Reason
    error: str
    attempts: _Count
    died_at: _Time
    message: _ArchivedRawMessage
    content: _Hash | None
    life: _Token
    deaths: _Count = 0
    assigned_id: str | None = None
    original: Annotated[str, Meta(pattern=r"^([0-9a-f]{2}){0,64}\Z")] | None = None
    history: list[Failure] = []
    steps: list[_ArchivedStep] = []


def line_of(app: str, dead_letter: Record) -> bytes:
    envelope = decode_envelope(dead_letter.envelope or b"")
    line = _Line(
        semel=VERSION,
        app=app,
        id=dead_letter.key.hex(),
        handler=dead_letter.handler,
        message_id=dead_letter.message_id,
        reason=cast(Reason, dead_letter.reason),
        error=dead_letter.error or "",
        attempts=dead_letter.attempts,
        died_at=cast(datetime, dead_letter.changed_at),
        message=_ArchivedRawMessage.of(envelope.raw),
        content=_hex(dead_letter.content),
        life=dead_letter.life,
        deaths=dead_letter.crashes,
        assigned_id=envelope.assigned_id,
        original=_hex(envelope.original),
        history=failures_in(dead_letter.history),
        steps=[_ArchivedStep.of(step) for step in dead_letter.steps],
    )
    return orjson.dumps(line, default=_members, option=orjson.OPT_APPEND_NEWLINE)


def _members(struct: Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(struct).items()
    return {name: value for name, value in fields if name not in _LATER or value != _LATER[name]}


def dead_letter_in(app: str, data: bytes, now: datetime) -> Record | None:
    """The line's dead letter, or None if it is blank. Raises ValueError with fault and remedy."""
    try:
        if not (text := text_of(data).strip()):
            return None
        heading = msgspec.json.decode(text, type=_Heading)
        if heading.semel == VERSION and heading.app == app:
            return _record(msgspec.json.decode(text, type=_Line), now)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(
            f"it is not a line of `semel dlq export` ({one_line(str(error), 200)}). "
            "Correct or remove it; the file must be JSON Lines in UTF-8."
        ) from None
    if heading.semel != VERSION:
        raise ValueError(f"it is in format {heading.semel}, not {VERSION}. Upgrade semel.")
    raise ValueError(
        f"it is of app {one_line(heading.app, 200)!r}, not {app!r}, and its keys hold for that "
        "name only. Import it with that app."
    )


def _record(line: _Line, now: datetime) -> Record:
    _check_identity(line)
    if len({step.name for step in line.steps}) < len(line.steps):
        raise ValueError("two steps have one name")
    for failure in line.history:
        _checked(failure.at)
    history = encode_envelope(line.history) if line.history else None
    return Record(
        key=bytes.fromhex(line.id),
        handler=line.handler,
        message_id=line.message_id,
        content=_bytes(line.content),
        life=line.life,
        state="dead",
        # Another store's clock may be ahead, and operations pass over what dies after they start.
        changed_at=min(_checked(line.died_at), now),
        attempts=line.attempts,
        crashes=line.deaths,
        topic=one_line(line.message.topic),
        reason=line.reason,
        error=line.error,
        envelope=encode_envelope(
            Envelope(line.message.raw(), line.assigned_id, original=_bytes(line.original))
        ),
        history=history,
        cause=cause_of(line.handler, line.reason, line.error, history),
        steps=tuple(step.step() for step in line.steps),
    )


def _check_identity(line: _Line) -> None:
    """Under any other key, a dead letter would not stop later copies of its message."""
    scopes = "", line.message.topic
    keys = (record_key(line.app, line.handler, line.message_id or "", one) for one in scopes)
    owns_record = line.content is not None
    if (bytes.fromhex(line.id) in keys) != owns_record:
        raise ValueError("its id does not belong to its app, handler, message_id and content")


def _checked(time: datetime) -> datetime:
    if time.tzinfo is None or not _EARLIEST <= time <= _LATEST:
        raise ValueError(f"{time.isoformat()} is not a time with a zone, from 1970 to 2200")
    return time


def _hex(data: bytes | None) -> str | None:
    return None if data is None else data.hex()


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else bytes.fromhex(text)
