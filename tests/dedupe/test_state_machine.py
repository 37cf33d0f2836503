"""Random runs of workers and operators, on each store and on a model, must agree at every step."""

import asyncio
import hashlib
import itertools
from collections import Counter, defaultdict
from operator import attrgetter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from semel import App
from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.dedupe import store_for
from semel.dedupe.model import (
    Claim,
    Claimant,
    ClaimRequest,
    Commit,
    Fenced,
    Filter,
    Member,
    Outgoing,
    Reschedule,
    StoreOptions,
)
from semel.messages.envelope import Envelope, encode_envelope
from semel.runtime.aborts import finish_aborts
from tests.dedupe.store_model import StoreModel

HOUR = 3600  # so long that the time a run really takes decides nothing
MESSAGES = [("book", "m-1"), ("book", "m-2"), ("book", "m-3"), ("mail", "m-1")]
SAME, OTHER, OTHER_VERSION = b"\x01same", b"\x01other", b"\x02same"

workers = st.sampled_from([0, 1, 0, 1, "zombie"])
ttls = st.sampled_from([HOUR, 2 * HOUR, 0, None])
seldom = st.sampled_from([False, False, False, True])
deliveries = st.dictionaries(
    st.sampled_from(MESSAGES), st.sampled_from([SAME] * 4 + [OTHER, OTHER_VERSION]), min_size=1
)
# Each pick is of something that still counts, or of something out of date.
picks = st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=2, max_size=4)

compared = attrgetter(
    *("state", "handler", "message_id", "content", "life", "owner", "attempts", "crashes"),
    *("reason", "envelope", "history", "ordering_key"),
)


class SqlLedger:
    create = "create table if not exists ledger (app text, entry text not null)"

    def __init__(self, app):
        self.read = "select entry from ledger where app = $1", (app,)
        self.write = lambda entry: ("insert into ledger values ($1, $2)", (app, entry))
        self.bad_write = self.write(None)

    def entries(self, rows):
        return [row[0] for row in rows]


class RedisLedger:
    create = "PING"

    def __init__(self, app):
        self.read = "LRANGE", (app, 0, -1)
        self.write = lambda entry: ("RPUSH", (app, entry))
        self.bad_write = "INCR", (app,)

    def entries(self, rows):
        return [row.decode() for row in rows]


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, url, app, run):
        super().__init__()
        self.app, self.run = app, run
        self.store, self.model = store_for(url, StoreOptions(app)), StoreModel()
        self.ledger = (RedisLedger if url.startswith("redis") else SqlLedger)(app)
        self.keys = {one: hashlib.md5(f"{app}{one}".encode()).digest() for one in MESSAGES}
        self.serial = itertools.count(2**53 - 10_000)
        self.workers = {"zombie": f"{app}-never-joined"}
        self.held = defaultdict(list)
        self.claims, self.dead_letters, self.booked = [], {}, []
        self.unfinished = {}
        self.selection, self.ignores_conflict = b"", False
        self.reads = {}

    @initialize(copies=deliveries, ordered=st.booleans())
    def start(self, copies, ordered):
        self.run(self.store.migrate())
        self.run(self.store.effects.execute(self.ledger.create, ()))
        self._join(0)
        self._join(1)
        if ordered:
            self.enqueue(dict.fromkeys(MESSAGES, SAME), ordering_keys="aaa")
            self.take(0, book=3, mail=1, lost=False)
        self.claim(0, copies, lost=False)
        self.run(self._list_unfinished())

    def teardown(self):
        self.run(self.store.close())

    def _join(self, slot):
        worker = self.workers[slot] = f"{self.app}-{next(self.serial)}"
        self.run(self.store.workers.join(Member(worker, worker, "host", 1, ("book",), HOUR)))
        self.model.workers.add(worker)

    def _claimant(self, slot):
        worker = self.workers[slot]
        return Claimant(worker, next(self.serial), tuple(self.held[worker]))

    def _granted(self, claimant, answers, lost):
        self.claims += [answer for answer in answers if isinstance(answer, Claim)]
        if not lost:
            self.held[claimant.worker].append(claimant.token)

    def _claims(self, picks):
        """The stale claims that can do most harm are those whose record is running again."""
        running = {key for key, entry in self.model.records.items() if entry.state == "running"}
        claims = sorted(self.claims, key=lambda claim: claim.key in running)
        return _pick(picks, claims, self.model.fenced)

    def _as_read(self, picks, read):
        """Pairs of a record and its version in the model, at most one for a key."""
        current = {entry.version for entry in self.model.records.values()}
        versions = _pick(picks, list(read), current.__contains__)
        return list({read[one].key: (read[one], one) for one in versions}.values())

    def _request(self, message, content, envelope, ordering_key=None):
        """As the options of the last deploy identify it."""
        content += self.selection
        return ClaimRequest(
            self.keys[message], *message, content, envelope, ordering_key, self.ignores_conflict
        )

    @rule(selection=st.sampled_from([b"", b" and amount"]), ignore=seldom, slot=st.integers(0, 1))
    def deploy(self, selection, ignore, slot):
        """A worker is killed, and its successor has another content= or on_conflict=."""
        self.selection, self.ignores_conflict = selection, ignore
        self.run(self.store.workers.deregister(self.workers[slot]))
        self.model.workers.discard(self.workers[slot])
        self._join(slot)

    @rule(slot=workers, copies=deliveries, lost=seldom)
    def claim(self, slot, copies, lost):
        claimant = self._claimant(slot)
        requests = [
            self._request(message, content, _envelope(claimant.token))
            for message, content in copies.items()
        ]
        answers = self.run(self.store.records.claim(claimant, requests))
        assert answers == [self.model.claim(claimant, request) for request in requests]
        self._granted(claimant, answers, lost)

    @rule(
        copies=deliveries, ordering_keys=st.sampled_from(["aaa", "aab", "baa", (None, "a", None)])
    )
    def enqueue(self, copies, ordering_keys):
        for handler in ("book", "mail"):
            messages = [message for message in copies if message[0] == handler]
            requests = [
                self._request(one, copies[one], _envelope(next(self.serial)), ordering_key)
                for one, ordering_key in zip(messages, ordering_keys, strict=False)
            ]
            answers = self.run(self.store.ordering.enqueue(requests))
            records = self.run(self.store.records.find([one.key for one in requests]))
            lives = [record.life for record in records]
            assert answers == list(map(self.model.enqueue, requests, lives))

    @rule(slot=workers, book=st.integers(1, 3), mail=st.integers(0, 1), lost=seldom)
    def take(self, slot, book, mail, lost):
        claimant, room = self._claimant(slot), {"book": book, "mail": mail}
        claims = self.run(self.store.records.take(claimant, room))
        for handler, size in room.items():
            ranks = self.model.takeable(claimant, handler)
            taken = [claim.key for claim in claims if claim.handler == handler]
            assert set(taken) <= set(ranks)
            assert sorted(ranks[key] for key in taken) == sorted(ranks.values())[:size]
        assert claims == [self.model.own(claimant, claim.key) for claim in claims]
        self._granted(claimant, claims, lost)

    @rule(picks=picks, ttl=ttls, spoiled=st.integers(0, 8), live=seldom)
    def commit(self, picks, ttl, spoiled, live):
        commits = [
            self._commit_of(claim, ttl, bad=place == spoiled - 6)
            for place, claim in enumerate(self._claims(picks))
        ]
        if live:
            errors = [self.run(self._commit_live(commit)) for commit in commits]
        else:
            errors = self.run(self.store.effects.commit(commits))
        for commit, error in zip(commits, errors, strict=True):
            counts = self.model.fenced(commit.claim)
            if self.ledger.bad_write in commit.writes:
                assert error is not None
                assert not (counts and isinstance(error, Fenced))
            elif counts:
                assert error is None
                self.model.commit(commit.claim, ttl)
                self.booked.append(_effect(commit.claim))
            else:
                assert isinstance(error, Fenced)

    def _commit_of(self, claim, ttl, bad):
        writes = [self.ledger.write(_effect(claim)), *[self.ledger.bad_write] * bad]
        return Commit(claim, ttl, writes, [Outgoing("booked", _effect(claim), b"")], "t", b"body")

    async def _commit_live(self, commit):
        transaction = await self.store.effects.begin()
        try:
            await transaction.apply(commit.writes[:1])
            await transaction.commit(replace(commit, writes=commit.writes[1:]))
        except Exception as error:
            await transaction.rollback()
            return error

    @rule(
        picks=picks,
        delay=st.sampled_from([0, HOUR, 2 * HOUR]),
        dead=st.sampled_from([True, False]),
        crashes=st.sampled_from([1, 0]),
        skip=st.booleans(),
    )
    def reschedule(self, picks, delay, dead, crashes, skip=False):
        mark, reason = _envelope(next(self.serial)), "failed" if dead else None
        reschedules = [
            Reschedule(claim, "t", mark, claim.attempts + 1, crashes, mark, "boom", reason, delay)
            for claim in self._claims(picks)
        ]
        reschedules = [
            replace(reschedule, leaves_ordering_key=dead and skip) for reschedule in reschedules
        ]
        assert self.run(self.store.records.reschedule(reschedules)) == list(
            map(self.model.reschedule, reschedules)
        )

    @rule(picks=picks, crash_counts=st.booleans())
    def count_crashes(self, picks, crash_counts):
        claims = self._claims(picks)
        self.run(self.store.records.count_crashes(claims, crash_counts))
        for claim in claims:
            self.model.count_crashes(claim, crash_counts)

    @rule(picks=picks, in_doubt=st.booleans())
    def step(self, picks, in_doubt):
        claim, result = self._claims(picks)[0], b"result %d" % next(self.serial)
        entry = self.model.fenced(claim)
        try:
            step, _ = self.run(self.store.steps.open(claim, "charge", b"input", "key"))
        except Fenced:
            assert not entry
        else:
            assert entry
            if entry.steps.setdefault("charge", None) or not in_doubt:
                entry.steps["charge"] = entry.steps["charge"] or result
                standing = self.run(self.store.steps.finish(claim, step, result))
                assert standing == entry.steps["charge"]

    @rule(slot=st.integers(0, 1), redelivered=st.booleans())
    def worker_dies(self, slot, redelivered):
        worker = self.workers["zombie"] = self.workers[slot]
        self.run(self.store.workers.deregister(worker))
        self.model.workers.remove(worker)
        self._join(slot)
        if redelivered:
            self.claim(slot, dict.fromkeys(MESSAGES, SAME), lost=False)

    @rule(purge=st.integers(0, 2))
    def an_hour_passes(self, purge):
        self.run(self.store.advance(HOUR))
        self.model.advance(HOUR)
        if purge:
            assert self.run(self.store.records.purge(purge)) <= purge

    @precondition(attrgetter("dead_letters"))
    @rule(picks=picks)
    def replay(self, picks):
        read = self._as_read(picks, self.dead_letters)
        count = self.run(self.store.dead_letters.replay([dead_letter for dead_letter, _ in read]))
        assert count == sum(
            self.model.replay(dead_letter.key, version) for dead_letter, version in read
        )

    @precondition(attrgetter("dead_letters"))
    @rule(picks=picks, ttl=ttls)
    def discard(self, picks, ttl):
        read = self._as_read(picks, self.dead_letters)
        count = self.run(
            self.store.dead_letters.discard([dead_letter for dead_letter, _ in read], ttl)
        )
        assert count == sum(self.model.discard(one.key, version, ttl) for one, version in read)

    @rule(picks=picks, fail_first=st.booleans())
    def retry(self, picks, fail_first):
        if fail_first:
            self.reschedule(picks, delay=HOUR, dead=False, crashes=0)
        self.run(self._list_unfinished())
        read = [pair for pair in self._as_read(picks, self.unfinished) if not pair[0].owner]
        count = self.run(self.store.unfinished.hurry([one for one, _ in read]))
        assert count == sum(self.model.hurry(one.key, version) for one, version in read)

    @rule(picks=picks, killed=st.booleans())
    def abort(self, picks, killed):
        """If the operator is killed halfway, a later abort stands for the worker that finishes."""
        self.run(self._list_unfinished())
        [(record, _)] = self._as_read(picks[:1], self.unfinished)
        self.run(self.store.unfinished.revoke(record))
        self.model.revoke(record.key, record.life)
        if not killed:
            finished = self.run(finish_aborts(self.store, definition_of(App(self.app))))
            assert finished == self.model.finish_aborts()

    def _reads(self, picks):
        """As `_as_read`, for records in any state that an earlier rewind or erasure read."""
        for record in self.run(self.store.records.find(list(self.keys.values()))):
            self.reads[self.model.records[record.key].version] = record
        return self._as_read(picks, self.reads) if self.reads else []

    @rule(picks=picks, ttl=ttls, discard=seldom)
    def erase(self, picks, ttl, discard):
        for record, version in self._reads(picks):
            redacted = replace(record, message_id=None, history=None)
            count = self.run(self.store.contents.redact([redacted]))
            assert count == self.model.redact(record.key, version)
            if discard and record.state != "done":
                count = self.run(self.store.contents.discard([record], ttl))
                assert count == self.model.erase(record.key, record.life, ttl)

    @rule(picks=picks)
    def rewind(self, picks):
        read, name = self._reads(picks), ("book", "a")
        for record, version in read:
            count = self.run(self.store.contents.forget([record]))
            assert count == self.model.forget(record.key, version)
        line = {one.key: (one, v) for one, v in read if (one.handler, one.ordering_key) == name}
        if line:
            records, versions = zip(*line.values(), strict=True)
            is_whole = self.run(self.store.contents.withdraw(records))
            assert is_whole == self.model.withdraw(name, versions)

    @rule(copies=deliveries, ttl=ttls)
    def rewind_keeps_duplicates(self, copies, ttl):
        # An SQL store would revive an expired record that it still has, which serves as well.
        self.run(self.store.records.purge(len(MESSAGES)))
        requests = [self._request(message, content, b"") for message, content in copies.items()]
        self.run(self.store.contents.keep(requests, ttl))
        for request in requests:
            self.model.keep(request, ttl)

    @rule(picks=picks, edits=st.booleans())
    def edit_and_resolve(self, picks, edits):
        """Two operators have read one dead letter. The second may act only if the first has not."""
        letters, key = self.store.dead_letters, self._claims(picks)[0].key
        self.step(picks, in_doubt=True)
        self.reschedule(picks, delay=0, dead=True, crashes=0)
        self.store_and_model_agree()
        if not (entry := self.model.records.get(key)) or entry.state != "dead":
            return
        [seen] = self.run(self.store.records.find([key]))
        if edits:
            entry.envelope = b"edit %d" % next(self.serial)
            assert self.run(letters.edit(seen, entry.envelope))
            assert not self.run(letters.edit(seen, b"stale"))
            assert self.run(letters.replay([seen])) == self.run(letters.discard([seen], 0)) == 0
        for step in seen.steps:
            settled = replace(step, result=b"settled %d" % next(self.serial))
            assert self.run(self.store.steps.resolve(seen, step.name, settled)) is not edits
            assert not self.run(self.store.steps.resolve(seen, step.name, None))
            if not edits:
                entry.steps[step.name] = settled.result

    @rule(picks=picks, slot=workers)
    def messages_die_and_are_replayed_twice(self, picks, slot):
        """A chain too long for chance to find in so few steps."""
        for _ in range(2):
            self.reschedule(picks, delay=0, dead=True, crashes=1)
            self.store_and_model_agree()
            if self.dead_letters:
                self.replay(picks)
            self.take(slot, book=3, mail=1, lost=False)

    @invariant()
    def store_and_model_agree(self):
        self.run(self._check_records())
        self.run(self._check_ordering_keys())
        self.run(self._check_effects())

    async def _check_records(self):
        records = await self.store.records.find(list(self.keys.values()))
        assert {
            one.key: (compared(one), {step.name: step.result for step in one.steps})
            for one in records
        } == {key: (compared(entry), entry.steps) for key, entry in self.model.records.items()}
        assert await self.store.handlers.counts() == self.model.counts()
        dead_letters = await self.store.dead_letters.page(Filter(), None, len(MESSAGES))
        dead = sorted((one.changed_at, one.key) for one in records if one.state == "dead")
        assert [(one.changed_at, one.key) for one in dead_letters] == dead
        unresolved = await self.store.dead_letters.unresolved(None, None, len(MESSAGES))
        in_doubt = {key for _, key in dead if None in self.model.records[key].steps.values()}
        assert in_doubt <= {one.key for one in unresolved} <= {key for _, key in dead}
        self.dead_letters |= {self.model.records[one.key].version: one for one in dead_letters}

    async def _list_unfinished(self):
        unfinished, entries = self.store.unfinished, self.model.records
        listed = await unfinished.running(Filter())
        assert await unfinished.claims() == Counter((one.handler, one.owner) for one in listed)
        for handler in await unfinished.handlers():
            for scan in unfinished.waiting, unfinished.behind:
                listed += [one async for one in scan(Filter(handler), 10)]
        assert sorted((one.key, one.state) for one in listed) == sorted(
            (key, one.state) for key, one in entries.items() if one.state in ("running", "waiting")
        )
        self.unfinished |= {entries[one.key].version: one for one in listed}

    async def _check_ordering_keys(self):
        blocked = await self.store.ordering.blocked(len(MESSAGES))
        assert {
            (one.first.handler, one.first.ordering_key): one.behind for one in blocked
        } == self.model.blocked()
        for name, line in self.model.ordering.items():
            first = await self.store.ordering.first(*name)
            assert (first and first.message_id) == (line[0].message_id if line else None)

    async def _check_effects(self):
        transaction = await self.store.effects.begin()
        try:
            entries = self.ledger.entries(await transaction.fetch(*self.ledger.read))
        finally:
            await transaction.rollback()
        assert len(set(entries)) == len(entries), "a message took effect twice"
        assert sorted(entries) == sorted(self.booked)
        published = await self.store.outbox.page(0, 1000)
        assert sorted(one.message_id for one in published) == sorted(self.booked)


def _envelope(number):
    return encode_envelope(Envelope(RawMessage("t", b"%d" % number)))


def _effect(claim):
    return f"{claim.handler} {claim.message_id} in life {claim.life}"


def _pick(picks, things, counts):
    """Distinct things, counted from the last. Where a kind has none, the other stands in."""
    current = [thing for thing in things if counts(thing)]
    stale = [thing for thing in things if not counts(thing)]
    chosen = []
    for wants_stale, place in picks:
        kind = (stale or current) if wants_stale else (current or stale)
        chosen.append(kind[-1 - place % len(kind)])
    return list(dict.fromkeys(chosen))


@pytest.mark.parametrize("store_url", ["postgres", "redis", "sqlite"], indirect=True)
def test_store_agrees_with_the_model(store_url):
    apps = (f"app-{number}" for number in itertools.count())
    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: StoreMachine(store_url, next(apps), runner.get_loop().run_until_complete),
            settings=settings(
                max_examples=30,
                stateful_step_count=35,
                derandomize=True,
                deadline=None,
                phases=[Phase.generate],  # shrinking on a real server outlasts the test's timeout
                suppress_health_check=list(HealthCheck),
            ),
        )
