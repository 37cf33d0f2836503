"""Many requests in one round trip."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_ITEMS = 512
"""Half the usual prefetch, so that Python works on one batch while a server has another."""
_MOST_BYTES = 16 * 2**20


class Batcher(Generic[Item, Answer]):
    """Sends one batch at a time, of whatever has gathered meanwhile.

    It pauses for more only if `linger`, given how many have gathered, says for how long.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Answer]]],
        linger: Callable[[int], float] = lambda gathered: 0,
    ) -> None:
        self._send = send
        self._linger = linger
        self._waiting: deque[tuple[Item, int, asyncio.Future[Answer]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    def __bool__(self) -> bool:
        """Whether anything is under way."""
        return self._sender is not None

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        """The answer to come. `size` is the item's weight in bytes, if it can be large."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Answer] = loop.create_future()
        self._waiting.append((item, size, answer))
        # In a context of its own: the batch does not belong to whoever happened to come first.
        self._sender = self._sender or loop.create_task(self._send_all(), context=Context())
        return answer

    async def close(self) -> None:
        """Give up what is under way. For when nobody waits for an answer any more."""
        self._waiting.clear()
        # More than once, if need be: a driver may swallow a cancellation.
        while self._sender and self._sender.cancel():
            await asyncio.wait([self._sender], timeout=1)

    async def _send_all(self) -> None:
        try:
            while self._waiting:
                if pause := self._linger(len(self._waiting)):
                    await asyncio.sleep(pause)
                await self._send_batch(*self._next_batch())
        finally:
            self._sender = None

    async def _send_batch(self, items: list[Item], futures: list[asyncio.Future[Answer]]) -> None:
        try:
            for future, answer in zip(futures, await self._send(items), strict=True):
                if not future.done():
                    future.set_result(answer)
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)

    def _next_batch(self) -> tuple[list[Item], list[asyncio.Future[Answer]]]:
        items: list[Item] = []
        futures, weight = [], 0
        while self._waiting and len(items) < _MOST_ITEMS and weight < _MOST_BYTES:
            item, size, future = self._waiting.popleft()
            items.append(item)
            futures.append(future)
            weight += size
        return items, futures
