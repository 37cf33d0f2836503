"""Where the sentinels say that the primary is, and whether they are replacing it.

redis-py asks the first sentinel that answers, and only when it connects. But after SENTINEL
FAILOVER the old primary keeps its connections and takes writes for seconds, which are then lost,
and at first only the sentinel that got the command knows. So all of them are asked, and often.
"""

import asyncio
import math
import time
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.exceptions import RedisError

from semel.drivers.redis_errors import kind_of, words_of
from semel.drivers.redis_options import Address
from semel.errors import UsageError

_RECENT = 0.5
"""How old, in seconds, the answers may be that a request is sent by."""
_FRESH = 0.05
"""And those that vouch for a write. A sentinel shows a failover at least 0.1 s before it acts."""
_BEFORE_PROMOTION = b"wait_start", b"select_slave", b"send_slaveof_noone", b"wait_promotion"


class View(NamedTuple):
    """Of two views, the greater is the later."""

    epoch: int
    is_failing_over: bool
    primary: Address


class Sentinels(Sentinel):
    def __init__(self, name: str, service: str, hosts: list[Address], options: dict[str, Any]):
        super().__init__(hosts, sentinel_kwargs=options)
        self._name = name
        self._watchers = [_Watcher(client, service) for client in self.sentinels]
        self._known: View | None = None

    async def discover_master(self, service_name: str) -> Address:
        return (await self._view(_RECENT)).primary

    async def before_write(self) -> View:
        if (view := await self._view(_RECENT)).is_failing_over:
            raise MasterNotFoundError("the sentinels are replacing the primary")
        return view

    async def after_write(self, before: View) -> None:
        """Raise if the write may have gone to a primary that is being replaced."""
        if await self._view(_FRESH) != before:
            raise MasterNotFoundError("the sentinels are replacing the primary")

    async def aclose(self) -> None:
        await asyncio.gather(*(watcher.stop() for watcher in self._watchers))
        await super().aclose()

    async def _view(self, age: float) -> View:
        since = time.monotonic() - age
        while True:
            asked = {one: one.ask() for one in self._watchers if one.asked_at < since}
            # One that failed last time holds nobody up, and counts again once it has answered.
            awaited = [task for one, task in asked.items() if not (one.error and self._known)]
            if not awaited:
                break
            await asyncio.wait(awaited)
        # With no sentinel in reach, the primary may well be at work still.
        self._known = max((one.view for one in self._watchers if one.view), default=self._known)
        if not self._known:
            raise self._failure([one.error for one in self._watchers if one.error])
        return self._known

    def _failure(self, errors: list[Exception]) -> Exception:
        words = "; ".join(dict.fromkeys(map(words_of, errors)))
        if all((kind := kind_of(error)) and kind.raised_as is UsageError for error in errors):
            return UsageError(
                f"{self._name}: the sentinels refused ({words}). Check the service's name and the "
                "TLS options. If their password differs, add sentinel_password=, empty for none."
            )
        return MasterNotFoundError(f"no sentinel named a primary: {words}")


class _Watcher:
    """One sentinel's latest answer, which all requests share."""

    def __init__(self, client: Redis, service: str) -> None:
        self._client = client
        self._service = service
        self._task: asyncio.Task[None] | None = None
        self.asked_at = -math.inf
        self.view: View | None = None
        self.error: Exception | None = None

    def ask(self) -> asyncio.Task[None]:
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._ask())
        return self._task

    async def stop(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    async def _ask(self) -> None:
        began = time.monotonic()
        try:
            self.view, self.error = await self._look(), None
        except Exception as error:
            self.view, self.error = None, error
        self.asked_at = began

    async def _look(self) -> View:
        pipeline = self._client.pipeline(transaction=False)
        pipeline.execute_command("SENTINEL", "MASTER", self._service)
        # Only this gives the new address while the other replicas are being told of it.
        pipeline.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        fields, address = replies = await pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, RedisError):
                raise reply
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        return View(
            int(state[b"config-epoch"]),
            state.get(b"failover-state") in _BEFORE_PROMOTION,
            (address[0].decode(), int(address[1])),
        )
