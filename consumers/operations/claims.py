"""What is being done with each claim, by the store's records and the workers' heartbeats."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from semel.dedupe.contract import Store
from semel.dedupe.model import ABORTED, Member, Record
from semel.monitoring.activity import activity_in

ClaimState: TypeAlias = Literal["running", "claimed", "orphaned", "aborting"]


@dataclass(frozen=True)
class ClaimCounts:
    """A handler's claims, by what is being done with them."""

    running: int = 0
    """In the handler, as of each worker's last heartbeat."""
    claimed: int = 0
    """With a live worker, and waiting there for their turn or their commit."""
    orphaned: int = 0
    """Their worker is dead, or has been silent for its lease."""
    aborting: int = 0
    """Aborted, and not yet dead letters."""


@dataclass(frozen=True)
class RunStatus:
    """A call of a handler, as its worker's last heartbeat has told of it."""

    began_at: datetime
    deadline: datetime | None
    """When its timeout strikes. None while it waits for a connection, or is being undone."""
    seen_at: datetime
    size: int
    """How many messages it is for."""
    stack: Sequence[str] | None
    """Lines as in a traceback. None unless asked for, and beyond a worker's 100 oldest runs."""


def silence_of(member: Member, now: datetime) -> float:
    return max((now - (member.seen_at or now)).total_seconds(), 0)


class Heartbeats:
    """The last of each live worker. No I/O."""

    def __init__(self, members: Sequence[Member], now: datetime) -> None:
        live = [one for one in members if silence_of(one, now) <= one.lease]
        self._seen_at = {one.id: one.seen_at or now for one in live}
        self._activities = {one.id: activity_in(one.score) for one in live}
        self._complete = {worker for worker, one in self._activities.items() if one.is_complete}
        self._runs = {
            key: (worker, run)
            for worker, activity in self._activities.items()
            for run in activity.runs
            for key in run.keys
        }

    def counts(self, claims: Mapping[tuple[str, str], int]) -> dict[str, ClaimCounts]:
        """By handler. A worker that does not say which claims are running is taken to run all."""
        counts = defaultdict[str, Counter[str]](Counter)
        for (handler, owner), held in claims.items():
            if activity := self._activities.get(owner):
                said = held if activity.running is None else activity.running.get(handler, 0)
                counts[handler].update(running=min(said, held), claimed=max(held - said, 0))
            else:
                counts[handler]["aborting" if owner == ABORTED else "orphaned"] += held
        return {handler: ClaimCounts(**count) for handler, count in counts.items()}

    def state_of(self, record: Record) -> ClaimState | None:
        """None for a record that no claim covers."""
        if self.run_of(record):
            return "running"
        if record.state != "running":
            return None
        if record.owner not in self._activities:
            return "aborting" if record.owner == ABORTED else "orphaned"
        return "claimed" if record.owner in self._complete else "running"

    def run_of(self, record: Record, *, stack: bool = False) -> RunStatus | None:
        if record.key not in self._runs:
            return None
        worker, run = self._runs[record.key]
        is_behind = record.state == "waiting" and not record.due_at  # a batch has taken it along
        if not is_behind and (record.owner != worker or self.is_unheard_of(record)):
            return None
        seen_at, stacks = self._seen_at[worker], self._activities[worker].stacks
        return RunStatus(
            began_at=seen_at - timedelta(seconds=run.age),
            deadline=None if run.left is None else seen_at + timedelta(seconds=run.left),
            seen_at=seen_at,
            size=len(run.keys),
            stack=stacks[run.stack] if stack and run.stack is not None else None,
        )

    def is_unheard_of(self, record: Record) -> bool:
        """Whether its worker's next heartbeat is the first that can tell of its claim."""
        activity, owner = self._activities.get(record.owner or ""), record.owner or ""
        if not (activity and activity.running is not None and record.changed_at):
            return False
        return self._seen_at[owner] < record.changed_at


async def heartbeats(store: Store) -> Heartbeats:
    """Read them after the records, or the claims of a worker that has just joined look orphaned."""
    return Heartbeats(await store.workers.members(), await store.now())
