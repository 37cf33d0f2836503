"""What `run --http` and `ui --http` share: the address, the extra, and the HTTP server."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from semel.drivers.text import one_line
from semel.drivers.urls import redacted
from semel.errors import SemelError, UsageError

if TYPE_CHECKING:
    from aiohttp import web

_LABEL = r"[\w-]{1,63}"
_ADDRESS = re.compile(rf"(?:(\[[\da-fA-F:.]+\]|{_LABEL}(?:\.{_LABEL})*)?:)?(\d{{1,5}})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int
    """Zero asks for any that is free."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address_of(text: str) -> Address:
    """A port alone is on loopback."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or int(found[2]) > 65535:
        raise UsageError(
            f"--http {one_line(redacted(text), 80)!r} is not an address. "
            "Give HOST:PORT, such as 127.0.0.1:8000."
        )
    return Address((found[1] or "127.0.0.1").strip("[]"), int(found[2]))


def require_extra(feature: str, extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise UsageError(
            f"{feature} needs {' and '.join(missing)}. Install semel with its `{extra}` extra."
        )


@asynccontextmanager
async def listening(app: "web.Application", address: Address) -> AsyncIterator[Address]:
    """Serve while the body runs. Yields the address, with the port that it got."""
    from aiohttp import web

    # Its report of a malformed request quotes that request, which may hold a token.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            why = (error.strerror or str(error)).rpartition(": ")[2].lower()
            raise SemelError(f"cannot listen on {address}: {why}. Pass another --http.") from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        await runner.cleanup()
