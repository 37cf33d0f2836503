"""A Redis URL, with options as redis-py, Celery and hosted services write them. No I/O."""

import codecs
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import parse_url, to_bool

from semel.drivers.urls import for_each_host

Address = tuple[str, int]

_PLAIN = {
    *("host", "port", "db", "username", "password", "client_name"),
    *("max_connections", "timeout", "health_check_interval", "encoding", "encoding_errors"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size"),
}
_TLS = {
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_ca_certs", "ssl_ca_path", "ssl_ca_data"),
    *("ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_min_version", "ssl_ciphers"),
    *("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
}
_IGNORED = {
    # These would change the shape of replies, or resend commands.
    *("protocol", "legacy_responses", "decode_responses", "retry_on_timeout", "retry_on_error"),
    *("lib_name", "lib_version"),
    "heartbeat",  # kombu's, which does nothing on Redis
    "family",  # for Node's clients, which otherwise look for no IPv6 address
}
_SYNONYMS = {"connect_timeout": "socket_connect_timeout", "tls": "ssl"}
_LOGIN = "username", "password"
_POSITIVE = "socket_timeout", "socket_connect_timeout", "socket_read_size"


class RedisUrl(NamedTuple):
    hosts: list[Address]
    """The server, some nodes of a cluster, or the sentinels."""
    options: dict[str, Any]
    """The arguments of a connection pool, but for the address."""
    wait_replicas: int
    service: str | None
    """The name under which sentinels watch the primary."""
    sentinel_login: dict[str, str | None]
    """Empty if it is the same as the primary's."""


def parse(url: str) -> RedisUrl:
    """Raises `ValueError` with what is wrong."""
    parts = urlsplit(for_each_host(url)[0])
    scheme, _, is_sentinel = parts.scheme.partition("+")
    path, service, login = parts.path, None, {}
    given = dict(reversed(parse_qsl(parts.query, keep_blank_values=True)))
    if is_sentinel:
        service, _, path = map(unquote, path.removeprefix("/").partition("/"))
        if not service:
            raise ValueError("the path names no service, as /mymaster/0 does")
        if "sentinel_username" in given and "sentinel_password" not in given:
            raise ValueError("option 'sentinel_username' needs 'sentinel_password'")
        if "sentinel_password" in given:
            login = {one: given.pop(f"sentinel_{one}", "") or None for one in _LOGIN}
    if not (replicas := given.pop("wait_replicas", "0")).isdecimal():
        raise ValueError("option 'wait_replicas' must be a whole number, such as 1")
    hosts = []
    for one in for_each_host(url):
        single = urlsplit(one)._replace(scheme=scheme, path=path, query=urlencode(given))
        options = _options_of(single.geturl())
        port = options.pop("port", 26379 if is_sentinel else 6379)
        hosts.append((options.pop("host", "localhost"), int(port)))
    return RedisUrl(hosts, options, int(replicas), service, login)


def _options_of(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    if not (parts.path.strip("/") or "0").isdecimal():
        raise ValueError("the path is not a database number, such as /0")
    given = {_SYNONYMS.get(name, name): value for name, value in reversed(parse_qsl(parts.query))}
    is_tls = to_bool(given.pop("ssl", parts.scheme == "rediss"))
    if parts.scheme == "rediss" and not is_tls:
        raise ValueError("rediss:// turns TLS on, and option 'ssl' turns it off")
    for name in given:
        if name not in _PLAIN | _TLS | _IGNORED:
            raise ValueError(f"there is no option {name!r}")
        if name in _TLS and not is_tls:
            raise ValueError(f"option {name!r} needs rediss://")
    if is_tls:
        check = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        if check not in ("required", "optional", "none"):
            raise ValueError("option 'ssl_cert_reqs' must be required, optional or none")
        given["ssl_cert_reqs"] = check
    query = urlencode({name: value for name, value in given.items() if name not in _IGNORED})
    scheme = "rediss" if is_tls else "redis"
    options: dict[str, Any] = dict(parse_url(parts._replace(scheme=scheme, query=query).geturl()))
    for name in _POSITIVE:
        if not 0 < options.get(name, 1) < float("inf"):
            raise ValueError(f"option {name!r} must be a number above zero")
    try:
        codecs.lookup(options.get("encoding", "utf-8"))
    except LookupError:
        raise ValueError("option 'encoding' names no encoding") from None
    return options
