"""How many messages a worker should hold: as many as it will finish soon. No I/O."""

import math
import time

_HORIZON = 1.0
"""Seconds of work to hold. More would only keep messages from other workers."""
BUDGET = 32 * 2**20
"""Bytes of bodies to hold for one queue. Decoded and staged, they take several times that."""
_FIRST = 8
"""How many to take before their size is known."""


class Window:
    """It starts at `least`, and grows by each message that ends, up to `most`."""

    def __init__(self, least: int, most: int) -> None:
        self._least = least
        self._most = most
        self._ended = 0.0
        """How many have ended lately: each counts less as it ages."""
        self._looked_at = time.monotonic()
        self._body: float | None = None

    def note_bodies(self, count: int, total: int) -> None:
        """Large bodies shrink the window at once, and small ones widen it by degrees."""
        self._body = max(total / count, (self._body or 0) / 2, 1)

    def note_ended(self, count: int) -> None:
        self._ended += count

    def size(self) -> int:
        now = time.monotonic()
        self._ended *= math.exp((self._looked_at - now) / _HORIZON)
        self._looked_at = now
        # A window with no room to grow starts whole: RabbitMQ could not widen it to the last place.
        first = _FIRST if self._least < self._most else self._most
        by_bytes = max(BUDGET / self._body, 2) if self._body else first
        return int(min(self._least + self._ended, by_bytes, self._most))
