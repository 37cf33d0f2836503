"""Who may run now: each handler up to its concurrency, or one suspect alone; and stopping."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from semel.handler import Handler
from semel.runtime.deadlines import Deadlines


class Gate:
    """A semaphore, first come first served, of which one caller can take several places."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free: float = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def enter(self, places: int = 1) -> None:
        if not self._waiting and places <= self._free:
            self._free -= places
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((places, turn))
        await turn  # cancelled only when the whole worker is, so no place needs giving back

    def leave(self, places: float = 1) -> None:
        self._free += places
        while self._waiting and self._waiting[0][0] <= self._free:
            taken, turn = self._waiting.popleft()
            self._free -= taken
            if not turn.done():
                turn.set_result(None)


class Floor:
    def __init__(self, handlers: Iterable[Handler]) -> None:
        self.gates = {handler.name: Gate(handler.concurrency) for handler in handlers}
        self.deadlines = Deadlines()
        """Those of the handlers that are running."""
        self.stopping = False
        self.out_of_grace = False
        self.abandoned = False
        """Whether a cancellation is the worker's own. `Task.cancelling` also counts a handler's."""

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Take every place of every handler. All take the gates in one order, so none deadlock."""
        for gate in self.gates.values():
            await gate.enter(gate.size)
        try:
            yield
        finally:
            for gate in self.gates.values():
                gate.leave(gate.size)

    def stop(self) -> None:
        """Let all who wait go through, to see that they should give their claims back."""
        self.stopping = True
        for gate in self.gates.values():
            gate.leave(float("inf"))

    def abandon(self) -> None:
        self.abandoned = True

    def end_grace(self) -> None:
        """Cancel the handlers that are still running."""
        self.out_of_grace = True
        self.deadlines.expire_all()
