"""Who may use the dashboard. No I/O."""

import hmac
import re
from collections.abc import Sequence
from ipaddress import ip_address

from semel.errors import UsageError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_TOKEN = re.compile(r"[!-~]+")


class Access:
    """Refuses to exist without a token if anything but this machine could reach the dashboard."""

    def __init__(self, host: str, token: str | None = None, names: Sequence[str] = ()) -> None:
        if token is None and (names or not _is_loopback(host)):
            raise UsageError(
                f"{names[0] if names else host!r} is not a loopback address, so the dashboard "
                "needs a token. Set SEMEL_UI_TOKEN or pass --token."
            )
        if token is not None and not token.strip():
            raise UsageError(
                "the token is empty. Give SEMEL_UI_TOKEN or --token a secret, or leave both out."
            )
        if token is not None and not _TOKEN.fullmatch(token.strip()):
            raise UsageError("the token must be printable ASCII with no spaces. Choose another.")
        for name in names:
            if not _name_in(name):
                raise UsageError(f"--allow-host {name!r} is not a host. Give only the name.")
        self._credentials = token and f"Bearer {token.strip()}".encode()
        self._host = host.lower()
        self._names = set(map(_name_in, names))

    def knows_host(self, authority: str) -> bool:
        """An unknown name may be another site's, which its owner has pointed at this address."""
        name = _name_in(authority)
        is_named = name == self._host or name in self._names
        return is_named or _is_loopback(name) or bool(self._credentials and _is_address(name))

    def knows_origin(self, origin: str, authority: str) -> bool:
        """The page's own, or a name from --allow-host: a proxy may have rewritten the Host."""
        page = origin.lower().partition("://")[2]
        return page == authority.lower() or _name_in(page) in self._names

    def admits(self, authorization: str) -> bool:
        given = authorization.encode(errors="backslashreplace")
        return not self._credentials or hmac.compare_digest(given, self._credentials)


def _name_in(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority.lower())
    return match[1] or match[2] if match else ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback if _is_address(host) else host.lower() == "localhost"
