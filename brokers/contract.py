"""What the runtime may expect of any broker.

Every method connects when it has to, and tries once. It raises `Unavailable` for a fault that can
pass, and may then be called again; it raises `UsageError` for one that only the user can fix.
"""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any, Literal, Protocol

from msgspec import Struct

MOST_BYTES_HELD = 64 * 2**20
"""A consumer reads no more while its unacknowledged bodies exceed this."""


class BrokerOptions(Struct, frozen=True):
    exchange: str = "semel"
    lease: float = 15.0
    """How long a silent consumer keeps its deliveries."""
    trim: float | None = None
    """The age in seconds at which to delete a stream entry that every group has acknowledged."""


class Subscription(Struct, frozen=True):
    """A queue (on Redis, a group) and the topics that feed it."""

    queue: str
    topics: tuple[str, ...]
    """Each only once."""
    foreign: bool = False
    """Someone else declared it: it must exist, and is used as it is."""
    start: Literal["beginning", "new"] = "beginning"
    ordered: bool = False
    """One consumer at a time gets messages, in the broker's order, and never with a gap: before a
    message, it has been given every earlier one that is not acknowledged. Another takes over when
    it closes, or a lease after it falls silent. `declare` refuses a queue that cannot do this."""
    celery: bool = False
    """Celery's producers feed it. A broker that they cannot reach refuses it, or, if it stands in
    for another in tests and examples, declares it although it is foreign."""


class RawMessage(Struct, frozen=True, omit_defaults=True, gc=False):
    """A message as a broker carries it. Stores keep it as msgpack under these field names.

    All text is valid Unicode: a name or an id that is not UTF-8 arrives with `\\xNN` escapes.
    Header values are None, bool, int, float, str, bytes, or lists and dicts of those.
    """

    topic: str
    body: bytes
    message_id: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] = {}
    position: str | None = None
    """The broker's own name for this copy, if redelivery keeps it: `<stream>/<entry id>`."""
    flat: bool = False
    """A stream entry in no known layout: `body` is its fields, as a msgpack map of bytes."""


class Delivery(Struct, frozen=True, gc=False):
    raw: RawMessage
    receipt: Any
    """What the consumer that made this delivery needs to acknowledge it."""
    redelivered: bool = False
    """Whether some consumer may have had it before, and did not acknowledge it."""


class Refusal(Struct, frozen=True):
    """Why the broker did not take a message, with the remedy."""

    error: str
    unrouted: bool = False


class Backlog(Struct, frozen=True):
    ready: int | None
    """Not yet delivered. Exact when zero; a large figure may be an estimate. None for a foreign
    queue that the user may read but not count."""
    unacknowledged: int | None
    """Delivered and not acknowledged; None where the broker does not tell."""

    @property
    def total(self) -> int:
        """Of those that the broker tells of."""
        return (self.ready or 0) + (self.unacknowledged or 0)


class Entry(Struct, frozen=True, gc=False):
    raw: RawMessage
    is_acknowledged: bool


class Extent(Struct, frozen=True):
    """How far back a history goes. Times are by the broker's clock."""

    lost: int
    """How many of its messages have been trimmed or deleted."""
    begins: datetime
    now: datetime


class History(Protocol):
    """The messages that the broker keeps of one topic, as one queue sees them."""

    async def extent(self) -> Extent: ...

    def entries(
        self, since: datetime | None = None, before: datetime | None = None
    ) -> AsyncIterator[list[Entry]]:
        """Those that are there at the start, oldest first, in pages. It takes nothing."""

    async def rewind(self, since: datetime | None) -> None:
        """Have the queue deliver all from this time on, in order. It never skips a message."""


class Consumer(Protocol):
    """One reader of one subscription. What it does not acknowledge is delivered again."""

    async def receive(self) -> list[Delivery]:
        """Wait for at least one delivery, and return all that are at hand, oldest first.

        At most `prefetch` deliveries are unacknowledged at a time. They stay with this consumer
        for as long as its event loop runs; a lease after it falls silent, others get them.
        Cancelling the wait loses nothing.
        """

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Settle these, in any order. One from a connection since lost is passed over."""

    def resize(self, prefetch: int) -> None:
        """Change `prefetch`, and leave the rest to other consumers. What this one holds stays."""

    async def close(self) -> None:
        """Stop, and hand unacknowledged deliveries to other consumers at once. Never raises."""


class Broker(Protocol):
    def forbid_creation(self) -> None:
        """From now on, refuse a broker that was never set up, and leave nothing behind. No I/O."""

    async def declare(self, subscription: Subscription) -> None:
        """Make the subscription exist, durably, so that it keeps all that is published next."""

    def consumer(self, subscription: Subscription, name: str, prefetch: int) -> Consumer:
        """A reader. It first gets what an earlier reader of this `name` left unacknowledged."""

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        """Send in order, and answer for each: None once the broker has durably taken it.

        A message that is refused affects no other.
        """

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        """How much is left; None if the subscription does not exist."""

    async def remove(self, subscription: Subscription) -> None:
        """Delete the subscription, with the messages that only it holds. A foreign one stays."""

    async def unbind(self, subscription: Subscription) -> None:
        """Stop these topics from feeding the queue. A foreign one stays as it is.

        Where the queue holds no copies of its own, their backlog goes too.
        """

    async def warnings(self, subscription: Subscription) -> list[str]:
        """What would keep messages meant for this queue from reaching it, each with its remedy."""

    def history(self, topic: str, queue: str) -> History | None:
        """None from a broker that deletes a message once it is acknowledged. No I/O."""

    def importer(self, queue: str) -> Consumer:
        """A reader of a dead-letter queue or stream that something else filled.

        Messages carry the topic they were first sent to, where the broker recorded it. `receive`
        returns an empty list once nothing is left, and `ack` deletes the messages for good.
        """

    async def diagnose(self) -> list[str]:
        """Server settings that break a promise, each with its remedy."""

    async def close(self) -> None:
        """Close every connection and consumer. Never raises, and a later call connects again."""
