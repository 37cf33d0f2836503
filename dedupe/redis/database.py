"""One app's keys on a server, and the calls to the scripts that work on them."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgpack
from redis.exceptions import NoScriptError, RedisError

from semel.dedupe.model import StoreOptions
from semel.drivers.redis import RedisServer
from semel.drivers.scripts import named_scripts
from semel.errors import UsageError

# The server does nothing else while a script runs, so one call takes on no more than this.
MOST_ITEMS = 500
_MOST_BYTES = 1 << 20

_FLAGS = re.compile(r"^-- flags: (\S+)$", re.MULTILINE)
_USES = re.compile(r"^-- uses: (\w+)$", re.MULTILINE)
# A worker that waits for replicas is not dead, and one that a failover forgets joins again.
_HEARTBEATS = "join", "beat", "reap", "deregister"
# WAIT covers only what its own connection wrote. A request that is sent again may find its work
# done and write nothing, yet its answer must wait for the replicas to have that work.
_MARK = "redis.call('SET', KEYS[1] .. 'written', 1, 'PX', 60000)"


class Database:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self.url = url
        self.server = RedisServer("store", url, options.lease)
        self.name = self.server.name
        if len(self.server.url.hosts) > 1 and not self.server.url.service:
            raise UsageError(
                f"{self.name}: Redis Cluster cannot be a store, and only a cluster has several "
                "hosts. Use a Redis with one primary, or redis+sentinel://."
            )
        self.reserved = f"{quote(options.schema, safe='')}:"
        # ".#." is a wildcard, so no topic that a Redis broker takes can name one of these keys.
        self.prefix = f"{self.reserved}{quote(options.app, safe='')}.#."
        self.migrations_key = f"{self.reserved}.#.migrations"

    def scripts(self, module_file: str) -> "Scripts":
        """The Lua that stands beside a module."""
        path, waits = Path(module_file).with_suffix(".lua"), self.server.url.wait_replicas > 0
        return Scripts(self.server, self.prefix, _assemble(path, waits))


class Script(NamedTuple):
    source: str
    sha: str
    must_last: bool
    """Whether its writes have to outlast a failover."""


class Scripts:
    """Requests and replies travel as msgpack, which keeps integers exact and bytes whole."""

    def __init__(self, server: RedisServer, prefix: str, scripts: dict[str, Script]) -> None:
        self._server = server
        self._prefix = prefix
        self._scripts = scripts
        # Lua cannot read `bin`, so bytes go as text. An id may hold a surrogate that has no pair.
        self._pack = msgpack.Packer(use_bin_type=False, unicode_errors="surrogatepass").pack

    async def run(self, name: str, /, **request: Any) -> Any:
        return await self._call(name, self._pack(request))

    async def each(self, name: str, items: Iterable[Any], /, **request: Any) -> list[Any]:
        """The script's answer for each item, in as few calls as keep every one of them short."""
        packed = list(map(self._pack, items))
        answers: list[Any] = []
        while rest := packed[len(answers) : len(answers) + MOST_ITEMS]:
            answers += await self._call(name, self._pack(request), _first_megabyte(rest))
        return answers

    async def _call(self, name: str, *arguments: bytes) -> Any:
        source, sha, must_last = self._scripts[name]
        send = self._server.write if must_last else self._server.send
        with self._server.faults():
            try:
                [reply] = await send([("EVALSHA", sha, 1, self._prefix, *arguments)])
            except NoScriptError:
                [reply] = await send([("EVAL", source, 1, self._prefix, *arguments)])
            if isinstance(reply, RedisError):
                raise reply
            return msgpack.unpackb(reply, raw=True)


def _first_megabyte(items: list[bytes]) -> bytes:
    """As many items as fit one call, and at least one."""
    chosen = bytearray()
    for item in items:
        if chosen and len(chosen) + len(item) > _MOST_BYTES:
            break
        chosen += item
    return bytes(chosen)


@cache
def _assemble(path: Path, waits: bool) -> dict[str, Script]:
    """Each script after the prelude and the `shared` parts of its file and of any that it uses."""
    prelude = path.with_name("prelude.lua").read_text(encoding="utf-8")
    bodies = named_scripts(path)
    shared = bodies.pop("shared", "")
    scripts = {}
    for name, body in bodies.items():
        # With this first line, a full or read-only server refuses a script before it starts.
        shebang = " flags=".join(["#!lua", *_FLAGS.findall(body)])
        must_last = "no-writes" not in shebang and name not in _HEARTBEATS
        main = f"local function main()\n{body}\nend\nreturn cmsgpack.pack(main() or false)"
        used = [named_scripts(path.with_stem(stem))["shared"] for stem in _USES.findall(body)]
        parts = [shebang, *[_MARK] * (must_last and waits), prelude, shared, *used, main]
        source = "\n".join(parts)
        scripts[name] = Script(source, hashlib.sha1(source.encode()).hexdigest(), must_last)
    return scripts
