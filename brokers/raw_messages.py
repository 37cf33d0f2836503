"""What a raw message may hold, whichever broker carries it."""

from semel.brokers.contract import RawMessage, Refusal

HEADER_DEPTH = 32


def text(raw: bytes) -> str:
    return raw.decode("utf-8", "backslashreplace")


def is_plain(value: object, depth: int = HEADER_DEPTH) -> bool:
    """Whether every broker and store can carry this header value."""
    match value:
        case str():
            return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)
        case int():
            return -(2**63) <= value < 2**63
        case list() | tuple():
            return depth > 0 and all(is_plain(item, depth - 1) for item in value)
        case dict():
            return depth > 0 and all(
                isinstance(name, str) and is_plain(name) and is_plain(item, depth - 1)
                for name, item in value.items()
            )
    return value is None or isinstance(value, float | bytes)


def flaw(raw: RawMessage) -> Refusal | None:
    """Why no broker can take this message, if that is so."""
    for field in ("topic", "message_id", "content_type", "content_encoding"):
        if not is_plain(getattr(raw, field)):
            return Refusal(f"the {field} is not valid Unicode. Remove its lone surrogates.")
    for name, value in raw.headers.items():
        if not is_plain({name: value}):
            return Refusal(
                f"header {name!r} cannot be sent. Give it text, bytes, a float, a 64-bit integer, "
                f"a bool, None, or lists and dicts of those, nested under {HEADER_DEPTH} levels."
            )
    return None


def unrouted(raw: RawMessage) -> Refusal:
    return Refusal(
        f"no queue is bound to topic {raw.topic!r}. "
        "Correct the topic, or run `semel setup` for the app that handles it.",
        unrouted=True,
    )
