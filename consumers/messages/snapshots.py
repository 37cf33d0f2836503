"""A write's arguments are sent later, by when the handler may have reused a list or a buffer."""

from collections import deque
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def snapshot(value: Any) -> Any:
    """Containers are copied, however deep. Not all else can be, such as a driver's own values."""
    match value:
        case tuple() if type(value) is tuple:
            return value if _SCALARS.issuperset(map(type, value)) else tuple(map(snapshot, value))
        case list() | deque() | KeysView() | ValuesView() | ItemsView():
            return list(map(snapshot, value))
        case dict():
            return {key: snapshot(each) for key, each in value.items()}
        case set():
            return set(value)
        case bytearray() | memoryview():
            return bytes(value)
    return value
