"""Finding the primary among a URL's hosts."""

import asyncio
from collections import deque
from typing import Any

from semel.dedupe.postgres import driver
from semel.dedupe.postgres.driver import Backend, Driver
from semel.dedupe.postgres.faults import NoPrimary, PoolerBusy, ReadOnly
from semel.dedupe.postgres.url import Address

_INTRODUCTION = """
select pg_backend_pid(), now(), pg_postmaster_start_time(),
    current_setting('transaction_read_only') = 'off', current_setting('client_min_messages')
"""
_SHOW_WARNINGS = "set client_min_messages = warning"
"""Only a warning tells that a commit has not waited for its standby."""
_LOGIN_TIMEOUTS = 2, 10
"""The least and the most seconds for a login. Between them it is a lease."""


class Hosts:
    def __init__(self, address: Address, lease: float) -> None:
        self._address = address
        self.timeout = address.timeout or sorted((*_LOGIN_TIMEOUTS, lease))[1]
        self._head_start = min(lease / 8, 0.5)
        self.current = next(iter(address.dsns))
        """The host that was last connected to. It is asked first."""

    async def connect(self, **options: Any) -> Driver:
        """Connect to the first host that takes writes, or raise `NoPrimary` once all have failed.

        A silent host holds up no other. Those that have failed are asked again while it is being
        waited for, since one of them may be promoted meanwhile.
        """
        turns = deque(sorted(self._address.dsns, key=lambda host: host != self.current))
        asking: dict[asyncio.Task[Driver], str] = {}
        errors: dict[str, Exception] = {}
        try:
            while len(errors) < len(self._address.dsns):
                if turns:
                    host = turns.popleft()
                    pause = self._head_start if host in errors else 0
                    asking[asyncio.create_task(self._ask(host, pause, options))] = host
                done, _ = await asyncio.wait(
                    asking, timeout=self._head_start, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    turns.append(host := asking.pop(task))
                    try:
                        connection = task.result()
                    except Exception as error:
                        errors[host] = error
                    else:
                        self.current = host
                        return connection
        finally:
            for task in asking:
                task.cancel()
                task.add_done_callback(_discard)
        raise NoPrimary(errors)

    async def _ask(self, host: str, pause: float, options: dict[str, Any]) -> Driver:
        await asyncio.sleep(pause)
        connection = await driver.connect(self._address, host, timeout=self.timeout, **options)
        try:
            await self._introduce(connection)
            # A lone host is taken as it is, so that commands can read from a standby.
            if not connection.is_writable and len(self._address.dsns) > 1:
                raise ReadOnly("it is a standby, or read-only")
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _introduce(self, connection: Driver) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                # Unnamed, since a pooler may be in between.
                statement = await connection.prepare(_INTRODUCTION, name="")
                [row] = await statement.fetch()
                pid, now, connection.server, connection.is_writable, shown = row
                # A pooler such as PgBouncer makes up the process id that it greets a client with.
                is_direct = pid == connection.get_server_pid()
                if is_direct and shown == "error":
                    await connection.execute(_SHOW_WARNINGS)
        except TimeoutError:
            raise PoolerBusy("logged in, but no answer in time") from None
        except Exception as error:  # a pooler may log in to the server only now
            raise connection.session.last_words or error from None
        if is_direct:
            connection.session.backend = Backend(pid, now)


def _discard(task: asyncio.Task[Driver]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().terminate()
