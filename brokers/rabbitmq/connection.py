"""An aio-pika connection with one channel. Whoever finds it broken opens another.

A robust connection would reconnect by itself, and with that hide that its delivery tags are void.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar, cast

import aio_pika
import aiormq
from aiormq.connection import TCPTransportFactory, TLSTransportFactory
from yarl import URL

from semel.brokers.rabbitmq import tolerance
from semel.brokers.rabbitmq.faults import Closed, Kind, closed_by
from semel.brokers.rabbitmq.frames import CHUNK, FrameFilter, Receiver

T = TypeVar("T")

CLOSE_TIMEOUT = 3.0
_SILENT_CHECKS = 5
"""Two are made in each heartbeat period, and a live server sends something in every period."""

tolerance.install()

# semel reports an outage once, in its own words. The app's own connections still log.
_ours = ContextVar("semel_amqp_connection", default=False)
for _logger in ("aiormq.connection", "aiormq.channel"):
    logging.getLogger(_logger).addFilter(lambda record: not _ours.get())
logging.getLogger("asyncio").addFilter(
    lambda record: not (_ours.get() and record.msg == "socket.send() raised exception.")
)


class AmqpConnection:
    channel: aiormq.Channel
    """Of aiormq, the layer under aio-pika, which spares each message a wrapper and a task."""

    def __init__(
        self,
        url: URL,
        heartbeat: int,
        reply_timeout: float,
        on_outage: Callable[[], None],
        confirms: bool,
        receiver: Receiver | None,
    ) -> None:
        self.reply_timeout = reply_timeout
        self._check_interval = heartbeat / 2
        self._next_check: asyncio.TimerHandle | None = None
        self._trusted_until = math.inf
        self._on_outage = on_outage
        self._confirms = confirms
        self._socket = _Socket(receiver)
        self._client = aio_pika.Connection(url.update_query(heartbeat=heartbeat))
        self._client.kwargs["transport_factory"] = self._socket
        self._tasks: set[asyncio.Task[Any]] = set()
        self.ended: asyncio.Future[Closed] = asyncio.get_running_loop().create_future()

    async def open(self, timeout: float) -> None:
        try:
            await self.call(self._connect(), timeout)
        except BaseException:
            await self.close()
            raise
        self._check_silence(0)

    @property
    def fault(self) -> Closed | None:
        return self.ended.result() if self.ended.done() else None

    @property
    def is_reusable(self) -> bool:
        """Not after the event loop stood still: the server may have missed too many heartbeats."""
        return not self.fault and time.monotonic() < self._trusted_until

    @property
    def frame_max(self) -> int:
        return self.channel.connection.connection_tune.frame_max

    @property
    def server_version(self) -> str:
        return str(self.channel.connection.server_properties.get("version", ""))

    def fail(self, fault: Closed) -> Closed:
        """End the channel, and return the first reason that was given for that."""
        _end(self.ended, fault)
        return self.ended.result()

    def abandon(self, reason: str) -> Closed:
        """As `fail`, and drop the socket: a silent server would not answer a goodbye either."""
        self._socket.abort()
        return self.fail(Closed(reason))

    def spawn(self, request: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a request that only `close` cancels: aiormq closes a cancelled one's channel."""
        context = copy_context()
        context.run(_ours.set, True)
        task = asyncio.create_task(request, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def call(self, request: Coroutine[Any, Any, T], timeout: float = 0) -> T:
        """Await a request. However it fails, that ends the channel and raises `Closed`."""
        task, timeout = self.spawn(request), timeout or self.reply_timeout
        await self.watch(task, timeout)
        if not task.done():
            raise self.fault or self.abandon(f"no answer in {timeout:g} s")
        if task.cancelled() or task.exception():
            raise self.fail(_outcome(task))
        return task.result()

    async def watch(self, request: asyncio.Future[Any], timeout: float) -> None:
        """Wait for the request, the end of the channel or the timeout."""
        await asyncio.wait([request, self.ended], timeout=timeout, return_when="FIRST_COMPLETED")

    async def reopen(self) -> None:
        """Replace the channel, as after RabbitMQ has closed it to refuse a request."""
        if not self.fault:
            await self.watch(self.spawn(self.channel.close()), CLOSE_TIMEOUT)
        self.ended = asyncio.get_running_loop().create_future()
        await self.call(self._open_channel())

    async def is_blocked(self) -> bool:
        """Whether the server has stopped reading from this connection, in an alarm."""
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await self.channel.connection.ready()
                return False
        return True

    async def close(self) -> None:
        """Never raises. Unacknowledged deliveries go back to their queue."""
        if self._next_check:
            self._next_check.cancel()
        if self.fault and self.fault.kind in (Kind.OUTAGE, Kind.UNKNOWN):
            self._on_outage()
        try:
            if hasattr(self, "channel") and not self.fault:
                # Its reply shows that the acknowledgements before it were read.
                await self.watch(self.spawn(self.channel.close()), CLOSE_TIMEOUT)
        finally:
            self.fail(Closed("the connection was closed"))
            for task in self._tasks:
                task.cancel()
            self.spawn(self._client.close())
            await asyncio.wait(self._tasks, timeout=CLOSE_TIMEOUT)
            self._socket.abort()

    def _check_silence(self, silent_checks: int) -> None:
        """aiormq's own check takes up to twice as long, and blames the server for a busy loop."""
        if self.is_reusable:
            self._trusted_until = time.monotonic() + 3 * self._check_interval
        silent_checks = 0 if self._socket.was_heard else silent_checks + 1
        self._socket.was_heard = False
        if silent_checks == _SILENT_CHECKS:
            silence = silent_checks * self._check_interval
            self.abandon(f"the server has been silent for {silence:g} s")
        else:
            self._next_check = asyncio.get_running_loop().call_later(
                self._check_interval, self._check_silence, silent_checks
            )

    async def _connect(self) -> None:
        try:
            await self._client.connect()
        except Exception as error:
            raise closed_by(error, connecting=True) from error
        await self._open_channel()

    async def _open_channel(self) -> None:
        assert self._client.transport
        # The usual buffer of ten frames would cut a burst of confirms into small batches.
        channel = await self._client.transport.connection.channel(
            publisher_confirms=self._confirms, on_return_raises=True, frame_buffer_size=0
        )
        self.channel = cast(aiormq.Channel, channel)
        self.channel.closing.add_done_callback(partial(_on_closing, self.ended))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have left, and asyncio would then log it.


class _Socket(aiormq.TransportFactory):
    """Opens the socket for aiormq, and stands in for its reader to see when the server speaks."""

    _reader: asyncio.StreamReader | FrameFilter

    def __init__(self, receiver: Receiver | None) -> None:
        self.was_heard = False
        self._receiver = receiver
        self._writer: asyncio.StreamWriter | None = None

    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        usual = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, self._writer = await usual.create(url, limit=CHUNK, **options)
        self._reader = FrameFilter(reader, self._receiver) if self._receiver else reader
        return cast(asyncio.StreamReader, self), self._writer

    def at_eof(self) -> bool:
        return self._reader.at_eof()

    async def readexactly(self, size: int) -> bytes:
        data = await self._reader.readexactly(size)
        self.was_heard = True
        return data

    def abort(self) -> None:
        if self._writer:
            self._writer.transport.abort()


async def ignore(message: object) -> None:
    """aiormq wants a consumer's callback, but semel takes deliveries before aiormq sees them."""


def _outcome(future: asyncio.Future[Any]) -> Closed:
    return closed_by(None if future.cancelled() else future.exception())


def _on_closing(ended: asyncio.Future[Closed], closing: asyncio.Future[Any]) -> None:
    _end(ended, _outcome(closing))


def _end(ended: asyncio.Future[Closed], fault: Closed) -> None:
    if not ended.done():
        ended.set_result(fault)
