"""A TCP proxy that fails on demand, as networks do."""

import asyncio
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

from tests.servers.ports import LOOPBACK, reserved_port

_CHUNK = 1 << 16
_LONGEST_MARKER = 1024


class Proxy:
    """Stands before the server at `url`, from `with` to its end. Clients connect to `.url`.

    It has its own thread, so it works while the caller's event loop is blocked.
    """

    def __init__(self, url):
        self._target = urlsplit(url)
        self._listener = None
        self._links = set()
        self._traps = []
        self._silent = set()

    def __enter__(self):
        self._resources = ExitStack()
        self.port = self._resources.enter_context(reserved_port())
        credentials, at, _ = self._target.netloc.rpartition("@")
        self.url = self._target._replace(netloc=f"{credentials}{at}{LOOPBACK}:{self.port}").geturl()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.up()
        return self

    def __exit__(self, *_):
        with self._resources:
            self.down()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def cut(self):
        """Break every open connection. New ones are accepted."""
        self._call(self._cut())

    def down(self):
        """Break every open connection, and refuse new ones until `up`."""
        self._call(self._down())

    def up(self):
        self._call(self._up())

    def silence(self):
        """Forward nothing more on the open connections, and never close them. New ones work."""
        self._call(self._silence())

    def point_at(self, url):
        """Send new connections to another server, as a name that has moved does."""
        self._target = urlsplit(url)

    def lose_reply(self, marker):
        """Forward the next request that contains `marker`, and cut its connection at the reply.

        The reply is whatever the server next sends on that connection. The event that this
        returns is set once it has been dropped.
        """
        lost = threading.Event()
        self._traps.append((marker, lost))
        return lost

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _up(self):
        if self._listener is None:
            self._listener = await asyncio.start_server(self._accept, LOOPBACK, self.port)

    async def _down(self):
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        await self._cut()

    async def _silence(self):
        self._silent |= self._links

    async def _cut(self):
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    def _accept(self, reader, writer):
        link = asyncio.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: writer.transport.abort())
        if self._listener is None:
            link.cancel()

    async def _link(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection(
                self._target.hostname, self._target.port
            )
        except OSError:
            return
        sprung, link = [], asyncio.current_task()
        from_client = _Silenceable(from_client, lambda: link in self._silent)
        from_server = _Silenceable(from_server, lambda: link in self._silent)
        pumps = [
            asyncio.create_task(self._requests(from_client, to_server, sprung)),
            asyncio.create_task(self._replies(from_server, to_client, sprung)),
        ]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            to_server.transport.abort()
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)

    async def _requests(self, reader, writer, sprung):
        before = b""
        while data := await reader.read(_CHUNK):
            for marker, lost in list(self._traps):
                # A marker may begin in the previous read, but must end in this one.
                if marker in before[max(0, len(before) - len(marker) + 1) :] + data:
                    self._traps.remove((marker, lost))
                    sprung.append(lost)
                    break
            before = (before + data)[-_LONGEST_MARKER:]
            await _send(writer, data)

    async def _replies(self, reader, writer, sprung):
        while data := await reader.read(_CHUNK):
            if sprung:
                for lost in sprung:
                    lost.set()
                return
            await _send(writer, data)


class _Silenceable:
    def __init__(self, reader, is_silent):
        self._reader, self._is_silent = reader, is_silent

    async def read(self, size):
        try:
            return await self._reader.read(size)
        finally:
            if self._is_silent() and not asyncio.current_task().cancelling():
                await asyncio.Event().wait()


async def _send(writer, data):
    # With no buffer, closing a link never discards what its other end sent before leaving.
    writer.transport.set_write_buffer_limits(0)
    writer.write(data)
    await writer.drain()
