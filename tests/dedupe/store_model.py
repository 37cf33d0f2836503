"""What any store must do with records, in memory and on a clock that only `advance` moves."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from semel.dedupe.model import DISCARDED, Claim, Counts, Seen


@dataclass
class Entry:
    handler: str
    message_id: str
    content: bytes
    life: int
    state: str = "running"
    owner: str | None = None
    token: int | None = None
    exposed: bool = False
    attempts: int = 0
    deaths: int = 0
    reason: str | None = None
    envelope: bytes | None = None
    history: bytes | None = None
    due: float | None = None
    expires: float | None = None
    lane: str | None = None
    failed: bool = False
    version: object = None
    """Stands for `changed_at`: a letter read under another version is out of date."""
    steps: dict = field(default_factory=dict)

    def enter(self, state):
        self.state, self.owner, self.token, self.version = state, None, None, object()

    def conflicts(self, arrival):
        differs = self.content != arrival.content and self.content[0] == arrival.content[0]
        return differs and not arrival.ignores_conflict

    def see(self, arrival):
        if self.conflicts(arrival):
            return Seen.CONFLICT
        if self.state != "running":
            return Seen.DUPLICATE
        self.envelope = self.envelope or arrival.envelope
        return Seen.RUNNING


class StoreModel:
    def __init__(self):
        self.now = 0
        self.records = {}
        self.workers = set()
        self.lanes = defaultdict(list)

    def claim(self, ticket, arrival):
        entry = self.records.get(arrival.key)
        if not entry:
            new = Entry(arrival.handler, arrival.message_id, arrival.content, life=ticket.token)
            self.records[arrival.key] = new
            return self.own(ticket, arrival.key)
        if self._is_abandoned(ticket, entry) and not (entry.envelope and entry.conflicts(arrival)):
            if entry.conflicts(arrival):
                entry.content = arrival.content
            return self.own(ticket, arrival.key)
        return entry.see(arrival)

    def enqueue(self, arrival, life):
        if entry := self.records.get(arrival.key):
            return entry.see(arrival)
        entry = Entry(arrival.handler, arrival.message_id, arrival.content, life, "waiting")
        line = self.lanes[arrival.handler, arrival.lane] if arrival.lane else []
        entry.envelope, entry.lane = arrival.envelope, arrival.lane
        entry.due = None if line else self.now
        self.records[arrival.key] = entry
        line.append(entry)
        return None

    def _leave_lane(self, entry):
        if entry.lane:
            line, entry.lane = self.lanes[entry.handler, entry.lane], None
            assert line.pop(0) is entry
            if line:
                line[0].due = self.now

    def holds(self):
        """How many stand behind each head that has failed."""
        return {
            name: len(line) - 1
            for name, line in self.lanes.items()
            if line and line[0].failed and line[0].state != "running"
        }

    def _is_abandoned(self, ticket, entry):
        if entry.state != "running":
            return False
        lost = entry.owner == ticket.worker and entry.token not in ticket.held
        return lost or entry.owner not in self.workers

    def takeable(self, ticket, handler):
        """What `take` may claim, with the rank of each: the lowest go first."""
        ranks = {}
        for key, entry in self.records.items():
            if entry.handler == handler and entry.envelope:
                if self._is_abandoned(ticket, entry):
                    ranks[key] = -1
                elif entry.state == "waiting" and entry.due is not None and entry.due <= self.now:
                    ranks[key] = entry.due
        return ranks

    def own(self, ticket, key):
        entry = self.records[key]
        entry.deaths += entry.exposed and entry.owner not in (None, ticket.worker)
        entry.enter("running")
        entry.owner, entry.token, entry.exposed = ticket.worker, ticket.token, not entry.deaths
        return Claim(
            *(key, entry.token, entry.handler, entry.message_id, entry.content, entry.life),
            *(entry.attempts, entry.deaths, 0.0, entry.envelope, entry.history, entry.lane),
        )

    def fenced(self, claim):
        """The claim's entry, if the claim still counts."""
        entry = self.records.get(claim.key)
        return entry if entry and entry.token == claim.token else None

    def expose(self, claim, exposed):
        if entry := self.fenced(claim):
            entry.exposed = exposed

    def commit(self, claim, ttl):
        entry = self.fenced(claim)
        entry.attempts += 1
        self._finish(entry, ttl)

    def park(self, park):
        if entry := self.fenced(park.claim):
            entry.enter("dead" if park.reason else "waiting")
            entry.envelope = entry.envelope or park.envelope
            entry.attempts, entry.deaths, entry.history = park.attempts, park.deaths, park.history
            entry.reason, entry.due = park.reason, self.now + park.delay
            entry.failed = park.error is not None
            if park.leaves_lane:
                self._leave_lane(entry)
        return bool(entry)

    def replay(self, key, version):
        if entry := self._still_dead(key, version):
            entry.enter("waiting")
            entry.attempts, entry.deaths, entry.reason, entry.due = 0, 0, None, self.now
        return bool(entry)

    def discard(self, key, version, ttl):
        if entry := self._still_dead(key, version):
            entry.reason = DISCARDED
            self._finish(entry, ttl)
        return bool(entry)

    def _still_dead(self, key, version):
        entry = self.records.get(key)
        return entry if entry and entry.version is version else None

    def _finish(self, entry, ttl):
        entry.enter("done")
        self._leave_lane(entry)
        entry.envelope, entry.expires = None, None if ttl is None else self.now + ttl
        self._expire()

    def advance(self, seconds):
        self.now += seconds
        for entry in self.records.values():
            entry.version = object()
        self._expire()

    def _expire(self):
        for key, entry in list(self.records.items()):
            if entry.expires is not None and entry.expires <= self.now:
                del self.records[key]

    def counts(self):
        states = Counter(
            (entry.handler, entry.state)
            for entry in self.records.values()
            if entry.state != "done" and (entry.envelope or entry.owner in self.workers)
        )
        for (handler, _), line in self.lanes.items():
            states.update((handler, "behind") for _ in line[1:])
        return {
            handler: Counts(*(states[handler, state] for state in Counts.__struct_fields__))
            for handler, _ in states
        }
