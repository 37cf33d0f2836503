"""A claim, with the message that runs under it."""

from semel.dedupe.model import Claim
from semel.envelope import unseal
from semel.events import Subject
from semel.handler import Handler
from semel.limits import Limits
from semel.outcomes import SUSPECT
from semel.reading import Reading


class Claimed:
    """For a delivery, `sealed` is its envelope as bytes, and `reading` the same as already read."""

    __slots__ = ("_reading", "claim", "envelope", "handler", "sealed", "subject")

    def __init__(
        self, handler: Handler, claim: Claim, sealed: bytes = b"", reading: Reading | None = None
    ) -> None:
        self.handler = handler
        self.claim = claim
        # If the record holds an envelope, that is the one that runs: it may have been edited.
        self.sealed = claim.envelope or sealed
        self._reading = None if claim.envelope else reading
        self.envelope = self._reading.envelope if self._reading else unseal(self.sealed)
        topic = self.envelope.parcel.topic
        self.subject = Subject(handler.name, topic, claim.message_id, claim.attempts + 1)

    @property
    def is_suspect(self) -> bool:
        return self.claim.deaths >= SUSPECT

    @property
    def leaves_lane(self) -> bool:
        """Whether, as a dead letter, it lets the messages behind it run."""
        return self.claim.lane is not None and self.handler.on_dead == "skip"

    def read(self, limits: Limits) -> Reading:
        """Raises `Unfit`, as the limits may have changed since a stored message came."""
        reading = self._reading or Reading(self.handler, self.envelope, limits)
        reading.message.id = self.claim.message_id or ""
        return reading
