"""Many requests in one round trip."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from semel.runtime.tasks import Spawn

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
        send: Callable[[list[Item]], Awaitable[Sequence[Answer] | None]],
        spawn: Spawn,
        linger: Callable[[int], float] = lambda gathered: 0,
    ) -> None:
        self._send = send
        self._spawn = spawn
        self._linger = linger
        self._waiting: deque[tuple[Item, int, asyncio.Future[Answer] | None]] = deque()
        self._sending = False

    def put(self, item: Item, size: int = 0, answer: asyncio.Future[Answer] | None = None) -> None:
        """`size` is the item's weight in bytes, if it can be large.

        If a batch fails and nobody awaits an answer, its task fails, and no later batch is sent.
        """
        self._waiting.append((item, size, answer))
        if not self._sending:
            self._sending = True
            self._spawn(self._send_all())

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        """As `put`, for a caller that awaits the answer."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.put(item, size, answer)
        return answer

    async def _send_all(self) -> None:
        while self._waiting:
            if pause := self._linger(len(self._waiting)):
                await asyncio.sleep(pause)
            await self._send_batch(*self._next_batch())
        self._sending = False

    async def _send_batch(self, items: list[Item], futures: list[asyncio.Future[Answer]]) -> None:
        try:
            answers = await self._send(items)
        except Exception as error:
            if not futures:
                raise
            for future in futures:
                if not future.done():
                    future.set_exception(error)
            return
        for future, answer in zip(futures, answers or (), strict=True):
            if not future.done():
                future.set_result(answer)

    def _next_batch(self) -> tuple[list[Item], list[asyncio.Future[Answer]]]:
        items: list[Item] = []
        futures, weight = [], 0
        while self._waiting and len(items) < _MOST_ITEMS and weight < _MOST_BYTES:
            item, size, future = self._waiting.popleft()
            items.append(item)
            weight += size
            if future:
                futures.append(future)
        return items, futures
