"""A URL as libpq reads it, in the terms of a driver that knows only some of libpq's options."""

import configparser
import logging
import os
import re
import socket
import ssl
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote, unquote_plus, urlencode

from semel.errors import UsageError

log = logging.getLogger("semel")

_URL = re.compile(
    r"\w+://(?:(?P<user>[^:/]*?)(?::(?P<password>[^/]*))?@)?"
    r"(?P<hosts>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]*)]|(?P<name>[^:]*))(?::(?P<port>\d*))?")
_IPV6 = re.compile(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[^,]*")
_ENVIRONMENT = {
    "host": "PGHOST",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrldir": "PGSSLCRLDIR",
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
}
_LITERAL = ("user", "password", "passfile", "host", "dbname", "ssl")
"""In options that start so, a + stands for itself. In a server's setting it is a space."""
_WITHOUT_EFFECT = (
    *("application_name", "fallback_application_name"),  # semel finds its sessions by their name
    *("client_encoding", "sslcompression", "max_protocol_version", "load_balance_hosts"),
    "statement_cache_size",  # the usual advice for PgBouncer, which semel detects
)
_ONLY = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "requiressl": ("0",),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "sslkeylogfile"), ()),
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ()),
}
"""Options that the driver lacks, and the values that ask for what it does anyway."""
_TCP = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


@dataclass(frozen=True, slots=True)
class Address:
    dsns: dict[str, str]
    """For each host. The driver sends the options that it does not know as server settings."""
    timeout: int
    """Zero if the URL gives none."""
    socket_options: list[tuple[int, int, int]]
    is_unix_socket: bool
    tls_remedy: str


def address_of(name: str, url: str) -> Address:
    """Raises `UsageError`, with `name` as its subject, for an option that cannot be honoured."""
    try:
        return _address(name, _options(url))
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _options(url: str) -> dict[str, str]:
    parts = _URL.fullmatch(url)
    found = [_HOST.fullmatch(one) for one in parts["hosts"].split(",")] if parts else []
    if not (parts and all(found)):
        raise ValueError("its host or port is not valid. Correct the URL.")
    hosts = list(filter(None, found))
    listed = {
        "host": ",".join(one["ipv6"] or one["name"] or "" for one in hosts),
        "port": ",".join(one["port"] or "" for one in hosts),
        **{key: parts[key] or "" for key in ("user", "password", "dbname")},
    }
    given = {key: unquote(value) for key, value in listed.items() if value}
    for pair in filter(None, (parts["query"] or "").split("&")):
        key, equals, value = pair.partition("=")
        if not equals:  # not quoted, since it may be the rest of a password
            raise ValueError("an option has no value. Write name=value, and & in a value as %26.")
        key = "dbname" if key == "database" else unquote(key)
        # The path wins, so that changing it always names another database.
        if value and not (key == "dbname" and parts["dbname"]):
            given[key] = unquote(value) if key.startswith(_LITERAL) else unquote_plus(value)
    for key, value in ("ssl", "true"), ("requiressl", "1"):
        if given.get(key) == value:
            del given[key]
            given.setdefault("sslmode", "require")
    defaults = {key: os.environ[name] for key, name in _ENVIRONMENT.items() if os.environ.get(name)}
    service = _service(given.pop("service")) if "service" in given else {}
    return defaults | service | given


def _service(name: str) -> dict[str, str]:
    """Read here, since the driver passes over a service's options that it does not know."""
    path = os.environ.get("PGSERVICEFILE") or Path.home() / ".pg_service.conf"
    services = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        services.read(path, encoding="utf-8")
        return dict(services[name])
    except (KeyError, configparser.Error):
        raise ValueError(f"service {name!r} cannot be read from {path}. Define it there.") from None


def _address(name: str, options: dict[str, str]) -> Address:
    host = options.pop("host", "")
    is_unix_socket = "hostaddr" not in options and all(one[:1] == "/" for one in host.split(","))
    tls_remedy = "Check the URL's host, sslmode, sslrootcert, sslcert and sslkey."
    if is_unix_socket:
        options["sslmode"] = "disable"
    else:
        if options.get("channel_binding") == "require" and options.get("sslmode") != "disable":
            _verify_instead_of_binding(name, options)
            tls_remedy = (
                "In place of channel_binding=require, semel checks the server's certificate. "
                "Name its authority with sslrootcert, or remove channel_binding."
            )
        if options.get("sslrootcert") == "system":
            _trust_system(options)
    if host and "hostaddr" in options and options.get("sslmode") == "verify-full":
        raise ValueError("the driver cannot verify a host's name at a hostaddr. Remove hostaddr.")
    hosts = _hosts(options.pop("hostaddr", host), options.pop("port", ""))
    for key, values in _ONLY.items():
        if key in options and options.pop(key) not in values:
            remedy = f"Remove it, or set it to {values[0]}." if values else "Remove it."
            raise ValueError(f"semel's driver, asyncpg, cannot honour the option {key}. {remedy}")
    for key in _WITHOUT_EFFECT:
        options.pop(key, None)
    timeout = _number(options, "connect_timeout")
    socket_options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, _number(options, "keepalives", 1))]
    for key, constant in _TCP.items():
        if (value := _number(options, key)) and hasattr(socket, constant):
            socket_options.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
    dsns = {":".join(one.values()): f"postgresql://?{urlencode(options | one)}" for one in hosts}
    return Address(dsns, timeout, socket_options, is_unix_socket, tls_remedy)


def _hosts(host: str, port: str) -> list[dict[str, str]]:
    """The options that name each host of the list. A lone port is that of all."""
    names = [f"[{one}]" if _IPV6.fullmatch(one) else one for one in host.split(",")]
    ports = port.split(",") if "," in port else [port] * len(names)
    if len(ports) != len(names):
        raise ValueError(f"it lists {len(ports)} ports for {len(names)} hosts. Give each one.")
    return [
        {key: value for key, value in (("host", name), ("port", number)) if value}
        for name, number in zip(names, ports, strict=True)
    ]


def _verify_instead_of_binding(name: str, options: dict[str, str]) -> None:
    """Channel binding keeps out a man in the middle. So does a verified certificate."""
    del options["channel_binding"]
    options["sslmode"] = "verify-full"
    options.setdefault("sslrootcert", "system")
    _warn_of_binding(name)


@cache
def _warn_of_binding(name: str) -> None:
    log.warning(
        "%s: the driver has no channel_binding, so semel verifies the server's certificate and "
        "name instead. To say so yourself, replace it with sslmode=verify-full and sslrootcert.",
        name,
    )


def _trust_system(options: dict[str, str]) -> None:
    if options.setdefault("sslmode", "verify-full") != "verify-full":
        raise ValueError("sslrootcert=system needs sslmode=verify-full. Set that.")
    # The driver takes a file only. Debian and Ubuntu keep theirs in OpenSSL's folder.
    paths = ssl.get_default_verify_paths()
    options["sslrootcert"] = paths.cafile or str(Path(paths.capath or "", "ca-certificates.crt"))


def _number(options: dict[str, str], key: str, default: int = 0) -> int:
    try:
        return max(0, int(options.pop(key, default)))
    except ValueError:
        raise ValueError(f"the option {key} is not a whole number. Correct it.") from None
