"""The options of a Redis URL, as redis-py, Celery and hosted services write them. No I/O."""

import codecs
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.asyncio.connection import parse_url, to_bool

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
_POSITIVE = "socket_timeout", "socket_connect_timeout", "socket_read_size"


def options_of(url: str) -> dict[str, Any]:
    """The arguments of a connection pool. Raises `ValueError` with what is wrong."""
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
