"""What an arrival gets, given its record. No I/O. On Redis, the same stands in prelude.lua."""

from semel.dedupe.model import Claim, Claimant, ClaimRefusal, ClaimRequest, State


def conflicts(request: ClaimRequest, content: bytes | None) -> bool:
    """Whether a record with this content is that of another message."""
    if request.ignores_conflict or not (content and request.content):
        return False
    return content[0] == request.content[0] and content != request.content


def refusal(
    request: ClaimRequest,
    state: State,
    content: bytes | None,
    abandoned: bool,
    has_envelope: bool = True,
) -> ClaimRefusal | None:
    """Why an unexpired record keeps the arrival from claiming it, if it does."""
    if state == "running" and abandoned and not has_envelope:
        # Only a delivery can finish this record, and a deploy may have changed how that is hashed.
        return None
    if conflicts(request, content):
        return ClaimRefusal.CONFLICT
    if state != "running":
        return ClaimRefusal.DUPLICATE
    return None if abandoned else ClaimRefusal.RUNNING


def new_life(claimant: Claimant, request: ClaimRequest) -> Claim:
    """The claim to a record that this ticket has just created."""
    life = token = claimant.token
    return Claim(request.key, token, request.handler, request.message_id, request.content, life)
