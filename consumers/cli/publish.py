"""`semel publish`, which sends a file in batches and knows how far it has come."""

import asyncio
import io
import os
import re
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, Any
from uuid import uuid4

import msgspec
import typer

from semel.app import App, definition_of
from semel.brokers.contract import RawMessage
from semel.cli.options import Target, opened, targeted
from semel.cli.output import note, progress, say
from semel.drivers.text import counted, one_line
from semel.errors import PublishError, SemelError, UsageError
from semel.messages import codecs
from semel.messages.json_file import JsonFile, Layout
from semel.messages.limits import Limits
from semel.messages.outgoing import check_topic
from semel.messages.producers import id_text
from semel.messages.selectors import Missing, follow
from semel.processes.program import cancel_on_sigterm, run_loop
from semel.runtime.services import Services

_BATCH = 1000
_BATCH_BYTES = 4 * 2**20

_FILE_NAME = re.compile(r"-|.*\.(json|jsonl|ndjson)", re.IGNORECASE)

Topic = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic, such as orders.paid.")]
Json = Annotated[
    str | None, typer.Argument(metavar="JSON", help="The payload of a single message.")
]
Id = Annotated[
    str | None,
    typer.Option("--id", metavar="ID", help="The id of a single message. Default: random."),
]
IdField = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Take each id from this payload field, such as order.id."),
]
File = Annotated[
    str | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        help="A file of JSON Lines or one JSON array, or - for stdin.",
    ),
]
Format = Annotated[
    Layout | None,
    typer.Option("--format", help="How to read the file. Default: detected from its content."),
]
Start = Annotated[
    int,
    typer.Option(
        metavar="N", min=1, help="Begin at this line of the file, or this item of its array."
    ),
]
Headers = Annotated[
    list[str] | None,
    typer.Option("--header", "-H", metavar="NAME=VALUE", help="Add a header. Repeatable."),
]


class Upload:
    """Reads on a thread of its own, so that a slow pipe stalls neither heartbeats nor Ctrl-C."""

    def __init__(
        self,
        services: Services,
        raw_message_for: Callable[[bytes], RawMessage],
        name: str,
        layout: Layout | None,
        start: int,
    ) -> None:
        self._services = services
        self._raw_message_for = raw_message_for
        self._name = name
        self._layout = layout
        self._loop = asyncio.get_running_loop()
        self._batch: dict[int, RawMessage] = {}
        self._batch_bytes = 0
        self._start = self._next = start
        self._gaps = ""
        """What is amiss with the last batch."""
        self.sent = 0

    async def run(self, descriptor: int, advance: Callable[[int], None]) -> None:
        """`advance` is told roughly how many of the file's bytes each message stands for."""

        def work() -> None:
            try:
                self._send_all(advance)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        longest = self._services.definition.limits.max_body
        stream = _NotifyingFile(descriptor, self._flush)
        self._file = JsonFile(stream, self._name, self._layout, longest)
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        threading.Thread(target=work, name="semel-upload", daemon=True).start()
        await asyncio.wrap_future(done)

    def summary(self) -> str:
        return f"Sent {counted(self.sent, 'message')}"

    def standing(self) -> str:
        """For an upload that was cut short: what has been sent, and how to send the rest."""
        resume = f"; --start {self._next} sends the rest" if self._next > 1 else ""
        return f"{self.summary()}{self._gaps}{resume}."

    def _send_all(self, advance: Callable[[int], None]) -> None:
        for number, body in self._file:
            advance(len(body) + 1)
            if number < self._start:
                continue
            try:
                self._batch[number] = self._raw_message_for(body)
            except SemelError as error:
                self._flush()
                self._next = number
                raise self._fault(number, str(error)) from None
            self._batch_bytes += len(body)
            if len(self._batch) >= _BATCH or self._batch_bytes >= _BATCH_BYTES:
                self._flush()
        self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        if batch:
            asyncio.run_coroutine_threadsafe(self._send(batch), self._loop).result()

    async def _send(self, batch: dict[int, RawMessage]) -> None:
        unit, first, last = self._file.unit, min(batch), max(batch)
        self._gaps = f", and perhaps some of {unit}s {first} to {last}"
        answers = dict(zip(batch, await self._services.publish(list(batch.values())), strict=True))
        refused = {number: answer.error for number, answer in answers.items() if answer}
        self.sent += len(batch) - len(refused)
        self._gaps, self._next = "", last + 1
        if not refused:
            return
        earliest = min(refused)
        if all(number in refused for number in batch if number > earliest):
            self._next = earliest
        else:
            numbers = ", ".join(map(str, refused))
            self._gaps = f", which is all up to {unit} {last} but {numbers}"
        raise self._fault(earliest, refused[earliest])

    def _fault(self, number: int, error: str) -> PublishError:
        return PublishError(f"{self._name}, {self._file.unit} {number}: {one_line(error)}")


class _NotifyingFile(io.RawIOBase):
    """A file that tells when a read is about to wait, so that no message waits with it."""

    def __init__(self, descriptor: int, on_wait: Callable[[], None]) -> None:
        self._file = io.FileIO(descriptor, closefd=False)
        self._on_wait = on_wait

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not select.select([self._file], [], [], 0)[0]:
            self._on_wait()
            select.select([self._file], [], [])  # the pipe's owner may have made it non-blocking
        return self._file.readinto(buffer) or 0


@targeted
def publish(
    target: Target,
    topic: Topic,
    json: Json = None,
    id: Id = None,
    id_field: IdField = None,
    file: File = None,
    layout: Format = None,
    start: Start = 1,
    header: Headers = None,
) -> None:
    """Publish a message, or a file of messages.

    It needs only a broker. Given an app, it first declares the app's queues.
    """
    check_topic(topic)
    if (json is None) == (file is None):
        raise UsageError("publish sends either one JSON argument or a --file. Give one of the two.")
    if json and _FILE_NAME.fullmatch(json):
        raise UsageError(
            f"{one_line(json, 200)} is not JSON. To send a file, put --file before it."
        )
    if id is not None and (file is not None or id_field is not None):
        raise UsageError("--id names one message. With --file, give --id-field alone.")
    if id == "" or id_field == "":
        raise UsageError("an id cannot be empty. Give --id or --id-field a value.")
    if file is None and (layout or start > 1):
        raise UsageError("--format and --start apply to a file. Pass --file, or drop them.")
    app = definition_of(target.load() if target.names_app else target.redirect(App("publish")))
    template = _Template(topic, id, id_field, dict(map(_header, header or ())), app.limits)
    services = Services(app)
    services.broker  # noqa: B018 (a wrong URL is refused before any input is awaited)
    if file is None:
        run_loop(_send_one(services, template, os.fsencode(json or "")))
    else:
        run_loop(_send_file(services, template, file, layout, start))


@dataclass(frozen=True)
class _Template:
    """What all messages of one command have in common."""

    topic: str
    id: str | None
    id_field: str | None
    headers: dict[str, str]
    limits: Limits

    def raw_message_for(self, body: bytes) -> RawMessage:
        self.limits.check_body(body, "message")
        try:
            payload = codecs.from_json(body)
        except UnicodeDecodeError:
            raise UsageError("the text is not UTF-8. Save it as UTF-8.") from None
        except (ValueError, msgspec.DecodeError) as error:
            fault = str(error).removeprefix("JSON is malformed: ")
            raise UsageError(
                f"{one_line(body.decode(errors='replace'), 40)} is not JSON ({fault}). "
                """Write keys and strings in double quotes, as in '{"id": "o-1"}'."""
            ) from None
        except RecursionError:
            raise self.limits.too_deep() from None
        if codecs.may_be_too_deep(body, "json", self.limits):
            self.limits.check_nesting(payload)
        return RawMessage(self.topic, body, self._id_of(payload), codecs.JSON, headers=self.headers)

    def _id_of(self, payload: Any) -> str:
        if not self.id_field:
            return id_text(self.id) or str(uuid4())
        try:
            value = follow(payload, self.id_field)
        except Missing as error:
            raise UsageError(f"{error}. Add it, or correct --id-field.") from None
        if id := id_text(value):
            return id
        raise UsageError(
            f"{self.id_field!r} is {one_line(codecs.as_written(value).decode(), 40)}, "
            "which is not an id. Make it a non-empty string or an integer."
        )

    def warn_of_random_ids(self, remedy: str) -> None:
        if not (self.id or self.id_field):
            note(f"Ids are random, so a second send would not be deduplicated. {remedy}")


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--header {one_line(text, 40)}: not a header. Write NAME=VALUE.")
    return name, value


async def _send_one(services: Services, template: _Template, body: bytes) -> None:
    async with services:
        raw = template.raw_message_for(body)
        [refusal] = await services.publish([raw])
    if refusal:
        raise PublishError(refusal.error)
    say(f"Sent 1 message to {template.topic}, with id {raw.message_id}.")
    template.warn_of_random_ids("Pass --id or --id-field.")


async def _send_file(
    services: Services, template: _Template, file: str, layout: Layout | None, start: int
) -> None:
    cancel_on_sigterm()
    upload = Upload(
        services, template.raw_message_for, "stdin" if file == "-" else file, layout, start
    )
    async with services:
        with opened(file, "rb") as stream:
            descriptor = stream.fileno()
            try:
                with progress("Sending bytes", os.fstat(descriptor).st_size or None) as advance:
                    await services.declare()
                    await upload.run(descriptor, advance)
            except asyncio.CancelledError:
                raise SemelError(f"interrupted. {upload.standing()}") from None
            except OSError as error:
                raise SemelError(f"{file}: {error.strerror}. {upload.standing()}") from None
            except SemelError as error:
                kind = UsageError if isinstance(error, UsageError) else SemelError
                raise kind(f"{error} {upload.standing()}") from None
    say(f"{upload.summary()} to {template.topic}.")
    if upload.sent:
        template.warn_of_random_ids("Pass --id-field.")
