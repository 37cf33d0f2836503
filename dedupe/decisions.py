"""What an arrival gets, given its record. No I/O. On Redis, the same stands in prelude.lua."""

from semel.dedupe.model import Arrival, Claim, Seen, State, Ticket


def conflicts(arrival: Arrival, content: bytes | None) -> bool:
    """Whether a record with this content is that of another message."""
    if arrival.ignores_conflict or not (content and arrival.content):
        return False
    return content[0] == arrival.content[0] and content != arrival.content


def refusal(
    arrival: Arrival,
    state: State,
    content: bytes | None,
    abandoned: bool,
    has_envelope: bool = True,
) -> Seen | None:
    """Why an unexpired record keeps the arrival from claiming it, if it does."""
    if state == "running" and abandoned and not has_envelope:
        # Only a delivery can finish this record, and a deploy may have changed how that is hashed.
        return None
    if conflicts(arrival, content):
        return Seen.CONFLICT
    if state != "running":
        return Seen.DUPLICATE
    return None if abandoned else Seen.RUNNING


def new_life(ticket: Ticket, arrival: Arrival) -> Claim:
    """The claim to a record that this ticket has just created."""
    life = token = ticket.token
    return Claim(arrival.key, token, arrival.handler, arrival.message_id, arrival.content, life)
