"""What any store must do with records, in memory and on a clock that only `advance` moves."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from semel.dedupe.model import ABORTED, DISCARDED, ERASED, REVOKED, Claim, ClaimRefusal, Counts


@dataclass
class Entry:
    handler: str
    message_id: str
    content: bytes
    life: int
    state: str = "running"
    owner: str | None = None
    token: int | None = None
    crash_counts: bool = False
    attempts: int = 0
    crashes: int = 0
    reason: str | None = None
    envelope: bytes | None = None
    history: bytes | None = None
    due: float | None = None
    expires: float | None = None
    ordering_key: str | None = None
    failed: bool = False
    version: object = field(default_factory=object)
    """Stands for `changed_at`: a dead letter read under another version is out of date."""
    steps: dict = field(default_factory=dict)

    def enter(self, state):
        self.state, self.owner, self.token, self.version = state, None, None, object()

    def conflicts(self, request):
        differs = self.content != request.content and self.content[0] == request.content[0]
        return differs and not request.ignores_conflict

    def see(self, request):
        if self.conflicts(request):
            return ClaimRefusal.CONFLICT
        if self.state != "running":
            return ClaimRefusal.DUPLICATE
        self.envelope = self.envelope or request.envelope
        return ClaimRefusal.RUNNING


class StoreModel:
    def __init__(self):
        self.now = 0
        self.records = {}
        self.workers = set()
        self.ordering = defaultdict(list)

    def claim(self, claimant, request):
        entry = self.records.get(request.key)
        if not entry:
            new = Entry(request.handler, request.message_id, request.content, life=claimant.token)
            self.records[request.key] = new
            return self.own(claimant, request.key)
        if self._is_abandoned(claimant, entry) and not (
            entry.envelope and entry.conflicts(request)
        ):
            if entry.conflicts(request):
                entry.content = request.content
            return self.own(claimant, request.key)
        return entry.see(request)

    def enqueue(self, request, life):
        if entry := self.records.get(request.key):
            return entry.see(request)
        entry = Entry(request.handler, request.message_id, request.content, life, "waiting")
        line = self.ordering[request.handler, request.ordering_key] if request.ordering_key else []
        entry.envelope, entry.ordering_key = request.envelope, request.ordering_key
        entry.due = None if line else self.now
        self.records[request.key] = entry
        line.append(entry)
        return None

    def _leave_ordering_key(self, entry):
        if entry.ordering_key:
            line, entry.ordering_key = self.ordering[entry.handler, entry.ordering_key], None
            assert line.pop(0) is entry
            if line:
                line[0].due = self.now

    def blocked(self):
        """How many stand behind each first record that has failed."""
        return {
            name: len(line) - 1
            for name, line in self.ordering.items()
            if line and line[0].failed and line[0].state != "running"
        }

    def _is_abandoned(self, claimant, entry):
        if entry.state != "running" or entry.owner == ABORTED:
            return False
        lost = entry.owner == claimant.worker and entry.token not in claimant.held
        return lost or entry.owner not in self.workers

    def takeable(self, claimant, handler):
        """What `take` may claim, with the rank of each: the lowest go first."""
        ranks = {}
        for key, entry in self.records.items():
            if entry.handler == handler and entry.envelope:
                if self._is_abandoned(claimant, entry):
                    ranks[key] = -1
                elif entry.state == "waiting" and entry.due is not None and entry.due <= self.now:
                    ranks[key] = entry.due
        return ranks

    def own(self, claimant, key):
        entry = self.records[key]
        entry.crashes += entry.crash_counts and entry.owner not in (None, claimant.worker)
        entry.enter("running")
        entry.owner, entry.token, entry.crash_counts = (
            claimant.worker,
            claimant.token,
            not entry.crashes,
        )
        return Claim(
            *(key, entry.token, entry.handler, entry.message_id, entry.content, entry.life),
            *(
                entry.attempts,
                entry.crashes,
                0.0,
                entry.envelope,
                entry.history,
                entry.ordering_key,
            ),
        )

    def fenced(self, claim):
        """The claim's entry, if the claim still counts."""
        entry = self.records.get(claim.key)
        return entry if entry and entry.token == claim.token else None

    def count_crashes(self, claim, crash_counts):
        if entry := self.fenced(claim):
            entry.crash_counts = crash_counts

    def commit(self, claim, ttl):
        entry = self.fenced(claim)
        entry.attempts += 1
        self._finish(entry, ttl)

    def reschedule(self, reschedule):
        if entry := self.fenced(reschedule.claim):
            entry.enter("dead" if reschedule.reason else "waiting")
            entry.envelope = entry.envelope or reschedule.envelope
            entry.attempts, entry.crashes, entry.history = (
                reschedule.attempts,
                reschedule.crashes,
                reschedule.history,
            )
            entry.reason, entry.due = reschedule.reason, self.now + reschedule.delay
            entry.failed = reschedule.error is not None
            if reschedule.leaves_ordering_key:
                self._leave_ordering_key(entry)
        return bool(entry)

    def hurry(self, key, version):
        entry = self.records.get(key)
        if is_later := bool(entry and entry.version is version and (entry.due or 0) > self.now):
            entry.due = self.now
        return is_later

    def revoke(self, key, life):
        entry = self.records.get(key)
        is_unfinished = entry and entry.life == life and entry.state in ("running", "waiting")
        if is_unfinished and entry.owner != ABORTED:
            entry.enter("running")
            entry.owner, entry.token = ABORTED, REVOKED

    def finish_aborts(self):
        """As for handlers with `on_dead="hold"`."""
        finished = 0
        for entry in self.records.values():
            line = self.ordering[entry.handler, entry.ordering_key] if entry.ordering_key else []
            if entry.owner == ABORTED and entry.envelope and (not line or line[0] is entry):
                entry.enter("dead")
                entry.reason, entry.crashes, entry.failed = "aborted", 0, True
                finished += 1
        return finished

    def replay(self, key, version):
        if entry := self._still_dead(key, version):
            entry.enter("waiting")
            entry.attempts, entry.crashes, entry.reason, entry.due = 0, 0, None, self.now
        return bool(entry)

    def discard(self, key, version, ttl):
        if entry := self._still_dead(key, version):
            entry.reason = DISCARDED
            self._finish(entry, ttl)
        return bool(entry)

    def erase(self, key, life, ttl):
        entry = self.records.get(key)
        if not entry or entry.life != life or entry.state == "done":
            return False
        line = self.ordering[entry.handler, entry.ordering_key] if entry.ordering_key else [entry]
        if line[0] is not entry:
            line[:], entry.ordering_key = [one for one in line if one is not entry], None
        entry.reason = ERASED
        self._finish(entry, ttl)
        return True

    def redact(self, key, version):
        entry = self.records.get(key)
        if applies := bool(entry and entry.version is version and entry.state == "done"):
            entry.message_id, entry.history, entry.steps = None, None, {}
        return applies

    def forget(self, key, version):
        return self.redact(key, version) and bool(self.records.pop(key))

    def keep(self, request, ttl):
        if not (entry := self.records.get(request.key)):
            entry = Entry(request.handler, request.message_id, request.content, life=0)
            self.records[request.key] = entry
            self._finish(entry, ttl)
        elif entry.expires is not None:
            entry.expires = None if ttl is None else max(entry.expires, self.now + ttl)

    def withdraw(self, name, versions):
        line = self.ordering[name]
        if is_whole := {entry.version for entry in line} == set(versions):
            self.records = {
                key: entry for key, entry in self.records.items() if entry.version not in versions
            }
            line.clear()
        return is_whole

    def _still_dead(self, key, version):
        entry = self.records.get(key)
        return entry if entry and entry.version is version else None

    def _finish(self, entry, ttl):
        entry.enter("done")
        self._leave_ordering_key(entry)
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
            (entry.handler, self._counted_as(entry))
            for entry in self.records.values()
            if entry.state != "done"
        )
        for (handler, _), line in self.ordering.items():
            states.update((handler, "behind") for one in line[1:] if one.owner != ABORTED)
        return {
            handler: Counts(*(states[handler, state] for state in Counts.__struct_fields__))
            for handler, _ in states
        }

    def _counted_as(self, entry):
        if entry.owner == ABORTED:
            return "aborting"
        return entry.state if entry.envelope or entry.owner in self.workers else "orphaned"
