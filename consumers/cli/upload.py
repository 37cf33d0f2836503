"""Sending a file in batches, and knowing at any moment how far that has come."""

import asyncio
import io
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from semel.brokers.contract import RawMessage
from semel.drivers.text import counted, one_line
from semel.errors import PublishError, SemelError
from semel.messages.json_file import JsonFile, Layout
from semel.runtime.services import Services

_BATCH = 1000
_BATCH_BYTES = 4 * 2**20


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
