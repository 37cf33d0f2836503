"""A message as a handler sees it."""

from collections.abc import Callable, Mapping
from typing import Any


class Message:
    """One message. `body` is its bytes, decompressed, and `payload` is the decoded body.

    The options `decode`, `when` and `id` run before the message is identified. There, `id` is the
    id that the producer set, or empty.
    """

    __slots__ = ("_decode", "_payload", "body", "content_type", "headers", "id", "topic")

    def __init__(
        self,
        id: str,
        topic: str,
        body: bytes,
        headers: Mapping[str, Any],
        content_type: str | None,
        decode: Callable[[], Any],
    ) -> None:
        self.id = id
        self.topic = topic
        self.body = body
        self.headers = headers
        self.content_type = content_type
        self._decode: Callable[[], Any] | None = decode

    @property
    def payload(self) -> Any:
        # On demand, so that `when` and `decode` can deal with a body that semel could not parse.
        """The decoded body. Reading it raises if the body cannot be decoded."""
        if self._decode:
            self._payload = self._decode()
            self._decode = None
        return self._payload

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, topic={self.topic!r}, {len(self.body)} bytes)"
