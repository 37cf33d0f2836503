"""Broker and store URLs: which adapter one names, and how to show it without its password."""

import re
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from urllib.parse import urlsplit

from semel.errors import UsageError

# Greedy up to the last "@", so that a password with an unescaped "@" or "/" is hidden whole.
_PASSWORD = re.compile(r"(?:[^/@]*://)?+[^:]*:(.*)@", re.DOTALL)
_SECRET = r"(?:password|passwd|pwd|secret|token|scram_\w+_key)"
# In a URL's query, or in libpq's other form: host=db password='two words'.
_SECRET_OPTION = re.compile(
    rf"[?&]\w*{_SECRET}=((?:[^&]|&(?![\w.]+=))*)|{_SECRET}\s*=\s*('(?:\\.|[^'])*'?|\S*)",
    re.IGNORECASE,
)
# libpq takes ? and # in a password as they are.
_LIBPQ_LOGIN = re.compile(r"^(postgres(?:ql)?://)[^/]*@")
_HOSTS = re.compile(r"(?:[^/]*//)?(?:[^/?#]*@)?([^/?#]*)")


def redacted(url: str) -> str:
    if url.startswith("sqlite:"):
        return url
    # All are found before any is hidden, since one may begin inside another.
    found = filter(None, [_PASSWORD.match(url), *_SECRET_OPTION.finditer(url)])
    shown, position = "", 0
    for start, end in sorted(match.span(match.lastindex or 0) for match in found):
        if start > position:
            shown += f"{url[position:start]}***"
        position = max(position, end)
    return shown + url[position:]


def for_each_host(url: str) -> list[str]:
    """A URL for each of the hosts that this one lists, as in `amqp://user@h1:5672,h2:5672/`."""
    match = _HOSTS.match(url)
    assert match  # every part is optional
    before, after = url[: match.start(1)], url[match.end(1) :]
    return [f"{before}{host}{after}" for host in match[1].split(",")]


def adapter(role: str, url: str, modules: Mapping[str, str]) -> ModuleType:
    """Import the module that serves the URL's scheme, so that no unused driver is ever loaded."""
    scheme, separator, _ = url.partition("://")
    if not separator or scheme not in modules:
        known = ", ".join(f"{name}://" for name in modules)
        raise UsageError(f"{redacted(url)!r} is not a {role} URL. Start it with one of {known}.")
    try:
        for one in for_each_host(_LIBPQ_LOGIN.sub(r"\1", url)):
            urlsplit(one).port  # noqa: B018 (reading it is the check)
    except ValueError:
        # Python's own text quotes the "port", which may be a piece of the password.
        raise UsageError(
            f"{role} URL {redacted(url)!r} has a bad host or port. "
            "Correct it, and percent-encode any of @ / ? # in the password."
        ) from None
    return import_module(modules[scheme])
