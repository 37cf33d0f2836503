"""What an arrival gets, given its record. No I/O. On Redis, `refusal` is in prelude.lua."""

from semel.dedupe.model import Arrival, Claim, Seen, State, Ticket


def refusal(arrival: Arrival, state: State, content: bytes, abandoned: bool) -> Seen | None:
    """Why an unexpired record keeps the arrival from claiming it, if it does."""
    is_same_version = content[0] == arrival.content[0]
    if is_same_version and content != arrival.content:
        return Seen.CONFLICT
    if state != "running":
        return Seen.DUPLICATE
    return None if abandoned else Seen.RUNNING


def new_life(ticket: Ticket, arrival: Arrival) -> Claim:
    """The claim to a record that this ticket has just created."""
    life = token = ticket.token
    return Claim(arrival.key, token, arrival.handler, arrival.message_id, arrival.content, life)
