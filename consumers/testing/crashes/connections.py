"""Which connections of their own the handlers use outside steps.

Python's audit hooks miss a driver that connects in C, and a connection that was opened earlier. A
profile function sees each use.
"""

import socket
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from semel.api.events import Events, Kind, MessageRef, handling
from semel.drivers.sqlite import path_of
from semel.monitoring.activity import outwards, package_of

_SENDS = frozenset({"send", "sendall", "sendto", "sendmsg", "write"})
_QUERIES = frozenset(
    {"execute", "executemany", "executescript", "callproc", "copy_from", "copy_expert"}
)
_PLUMBING = frozenset({"socket", "ssl", "asyncio"})

_in_step = ContextVar("semel.testing.in_step", default=False)


@dataclass(frozen=True, order=True)
class Connection:
    handler: str
    library: str
    target: str


class ConnectionWatch:
    """Make it before the app is imported, so that it also sees the threads which that starts."""

    def __init__(self, store: str) -> None:
        self.used: set[Connection] = set()
        self._scratch = str(path_of(store).resolve()) if store.startswith("sqlite:") else store
        self._running: set[MessageRef] = set()
        self._steps = 0
        threading.setprofile(self._profile)

    def follow(self, events: Events) -> None:
        events.listen(self._on_run, "began", "handled", "raised", "dropped")
        events.listen(self._on_step, "step-began", "step-ended")

    def _on_run(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        (self._running.add if kind == "began" else self._running.discard)(ref)
        sys.setprofile(self._profile if self._running else None)

    def _on_step(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        _in_step.set(began := kind == "step-began")
        self._steps += 1 if began else -1

    def _profile(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and (called.__name__ in _SENDS or called.__name__ in _QUERIES):
            owner = getattr(called, "__self__", None)
        elif event == "call" and frame.f_code.co_name == "wait" and package_of(frame) == "psycopg":
            owner = frame.f_locals.get("self")
        else:
            return
        for handler in self._handlers():
            with suppress(Exception):  # such as for a closed connection; the call itself will say
                if found := self._connection(owner, frame):
                    self.used.add(Connection(handler, *found))

    def _handlers(self) -> list[str]:
        """Those that this call may be made for, outside a step."""
        if ref := handling.get():
            return [] if _in_step.get() else [ref.handler]
        # An executor's thread, or a driver's, does not inherit the handler's context.
        on_loop = threading.current_thread() is threading.main_thread()
        return [] if on_loop or self._steps else [one.handler for one in self._running.copy()]

    def _connection(self, owner: Any, frame: FrameType) -> tuple[str, str] | None:
        """Its library and its target, unless it is semel's own or leads to the scratch store."""
        caller = next((one for one in outwards(frame) if package_of(one) not in _PLUMBING), frame)
        if (library := package_of(caller)) == "semel":
            return None
        if isinstance(owner, sqlite3.Connection | sqlite3.Cursor):
            connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
            file = sqlite3.Connection.execute(connection, "pragma database_list")
            file.row_factory = None
            path = file.fetchall()[0][2]
            is_outside = path and str(Path(path).resolve()) != self._scratch
            return ("sqlite3", path) if is_outside else None
        for driver in {kind.__module__.partition(".")[0] for kind in type(owner).__mro__}:
            if driver in ("psycopg", "psycopg2"):
                info = getattr(owner, "connection", owner).info
                return self._database(driver, (info.host, info.port), info.dbname)
        if type(owner).__module__ == "_ssl":
            owner = frame.f_locals.get("self")
        if not isinstance(owner, socket.socket) or not (peer := owner.getpeername()):
            return None
        if library == "asyncpg":  # which has no public way to ask a connection for its database
            owners: Iterator[Any] = (one.f_locals.get("self") for one in outwards(caller))
            settings = next(one._params for one in owners if hasattr(one, "_params"))
            return self._database(library, peer, settings.database)
        host = getattr(owner, "server_hostname", None)
        return library, _address((host, peer[1]) if host else peer)

    def _database(self, driver: str, address: Any, name: str) -> tuple[str, str] | None:
        is_scratch = name.startswith("semel_crashtest_") and name in self._scratch
        return None if is_scratch else (driver, f"{_address(address)}/{name}")


def _address(peer: Any) -> str:
    return f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer)
