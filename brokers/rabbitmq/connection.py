"""An aio-pika connection with one channel. Whoever finds it broken opens another.

A robust connection would reconnect by itself, and with that hide that its delivery tags are void.
"""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Self, TypeVar, cast

import aio_pika
import aiormq
from aiormq import TransportFactory
from yarl import URL

from semel.brokers.rabbitmq import tolerance
from semel.brokers.rabbitmq.faults import Closed, closed_by

T = TypeVar("T")

REPLY_TIMEOUT = 30.0
CLOSE_TIMEOUT = 3.0
_CONNECT_TIMEOUT = 10.0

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

    def __init__(self, url: URL, confirms: bool, transport: TransportFactory | None) -> None:
        self._confirms = confirms
        self._client = aio_pika.Connection(url)
        self._client.kwargs["transport_factory"] = transport
        self._tasks: set[asyncio.Task[Any]] = set()
        self.ended: asyncio.Future[Closed] = asyncio.get_running_loop().create_future()

    @classmethod
    async def open(
        cls, url: URL, *, confirms: bool = False, transport: TransportFactory | None = None
    ) -> Self:
        connection = cls(url, confirms, transport)
        try:
            await connection.call(connection._connect(), _CONNECT_TIMEOUT)
        except BaseException:
            await connection.close()
            raise
        return connection

    @property
    def fault(self) -> Closed | None:
        return self.ended.result() if self.ended.done() else None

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

    def spawn(self, request: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a request that only `close` cancels: aiormq closes a cancelled one's channel."""
        context = copy_context()
        context.run(_ours.set, True)
        task = asyncio.create_task(request, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def call(self, request: Coroutine[Any, Any, T], timeout: float = REPLY_TIMEOUT) -> T:
        """Await a request. However it fails, that ends the channel and raises `Closed`."""
        task = self.spawn(request)
        await self.watch(task, timeout)
        if not task.done():
            raise self.fail(Closed(f"no answer in {timeout:g} s"))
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


def _outcome(future: asyncio.Future[Any]) -> Closed:
    return closed_by(None if future.cancelled() else future.exception())


def _on_closing(ended: asyncio.Future[Closed], closing: asyncio.Future[Any]) -> None:
    _end(ended, _outcome(closing))


def _end(ended: asyncio.Future[Closed], fault: Closed) -> None:
    if not ended.done():
        ended.set_result(fault)
