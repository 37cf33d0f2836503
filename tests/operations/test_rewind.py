"""A rewind lets each message from its time on take effect exactly once more."""

import asyncio
import itertools
import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import redis

from semel import Batch, Context, Message, Reject, Retry, RetryLater, SemelError, UsageError
from semel.dedupe.model import Member
from semel.messages.identity import record_key
from semel.operations import handlers
from semel.operations.rewind import rewind
from semel.operations.rewind_survey import DISCARDED, EARLIER, UNFINISHED, UNUSABLE
from semel.operations.status import status
from semel.runtime.heartbeat import Heartbeat
from tests.waiting import eventually

DAY = 86400


class Projection:
    """A handler that books each message's id, on a stream whose entries have the ages given."""

    def __init__(self, trial, client, topics=("events",), **options):
        self.trial, self.app, self.client = trial, trial.app, client
        self.errors, self.ran, self.calls = {}, [], []
        self.gate = asyncio.Event()
        self.gate.set()
        self._serial = itertools.count()
        self._now = client.time()[0]

        async def project(message: Message, ctx: Context):
            self.ran.append(message.id)
            await self.gate.wait()
            if message.payload.get("call"):
                await ctx.step("mail", self.calls.append)
            if error := self.errors.get(message.id):
                raise error
            trial.book(ctx, message.id)

        async def project_many(messages: list[Message], ctx):
            for message in messages:
                self.ran.append(message.id)
                trial.book(ctx, message.id)

        function = project_many if options.get("batch") else project
        self.app.handler(*topics, name="project", **options)(function)

    def add(self, *ids, age=0, body='{"key": "k"}', topic="events"):
        for id in ids:
            entry_id = f"{(self._now - age) * 1000}-{next(self._serial)}"
            self.client.xadd(topic, {"message_id": id, "body": body}, id=entry_id)

    async def handled(self, *ids, **entry):
        self.add(*ids, **entry)
        await self.trial.drain()

    async def rewind(self, to="beginning", **options):
        return await self.app.rewind("project", to=to, **options)

    async def rebuilt(self):
        """The ids that have been booked, once all has been handled."""
        self.ran.clear()
        await self.trial.drain()
        return "".join(await self.trial.ledger())

    async def status(self):
        return (await status(self.trial.services)).handlers[0]


@pytest.fixture
def make(make_trial, _redis_broker_url, sqlite_url):
    with redis.Redis.from_url(_redis_broker_url) as client:
        yield lambda store=sqlite_url, **options: Projection(
            make_trial(_redis_broker_url, store), client, **options
        )


async def test_only_done_messages_run_again_and_each_once(make, store_url):
    one = make(store_url)
    one.errors = {"d": Reject("no"), "x": Reject("no"), "w": RetryLater(3600)}
    one.add("a", "b", "a", "d", "x", "w")
    one.add("c", body='{"call": true}')
    one.add("a", body='{"other": "content"}')
    one.add("u", body="{")
    await one.trial.drain(due_only=True)
    await one.app.dead_letters.discard("x")

    plan = await one.rewind(dry_run=True)
    assert (plan.messages, plan.steps, len(plan.warnings)) == (3, {"mail": 1}, 1)
    assert plan.skipped == {UNFINISHED: 2, DISCARDED: 1, UNUSABLE: 2}
    assert not (await one.status()).backlog
    assert await one.rewind() == plan

    one.errors.clear()
    await one.trial.store.advance(3600)
    assert await one.rebuilt() == "aabbccw"
    assert one.calls == [one.calls[0]] * 2
    assert {each.message_id for each in await one.app.dead_letters.list()} == {"a", "d", "u"}
    assert (await status(one.trial.services)).schedules == []


@pytest.mark.parametrize("have_expired", [pytest.param(False, marks=pytest.mark.slow), True])
async def test_a_copy_of_a_message_from_before_the_time_stays_a_duplicate(
    make, store_url, have_expired
):
    one = make(store_url, topics=("events", "more"))
    one.add("a", "b", age=7200)
    one.add("c", "a", "c", age=1800)
    await one.handled("b", "d", topic="more")
    await one.trial.store.advance(8 * DAY * have_expired)
    done = await one.rewind("1h")
    assert (done.messages, done.unrecorded) == ((0, 2) if have_expired else (2, 0))
    assert done.skipped == {EARLIER: 2}
    assert any("calls cannot be counted" in each for each in done.consequences) == have_expired
    assert await one.rebuilt() == "abccdd"


async def test_a_copy_stays_a_duplicate_when_its_first_entry_has_been_trimmed(make):
    one = make()
    await one.handled("a", "b", age=7200)
    await one.trial.store.advance(7000)
    await one.handled("a", "c")
    one.client.xtrim("events", maxlen=3, approximate=False)
    done = await one.rewind(timedelta(hours=1))
    assert (done.skipped, done.warnings) == ({EARLIER: 1}, [])
    assert await one.rebuilt() == "abcc"


async def test_trimmed_messages_are_named_and_keep_their_records(make):
    one = make()
    await one.handled(*"abc")
    one.client.xtrim("events", maxlen=1, approximate=False)
    [warning] = (await one.rewind()).warnings
    assert "has lost 2 messages" in warning
    assert (await one.status()).backlog == 1
    assert await one.trial.services.broker.warnings(_subscription(one)) == []
    one.add("a")
    assert await one.rebuilt() == "abcc"


def _subscription(one):
    return one.trial.services.definition.queues()[0].subscription


async def test_a_time_beyond_the_group_skips_nothing(make):
    one = make()
    await one.handled("a", age=7200)
    one.add("b", age=7000)
    one.add("c")
    assert (await one.rewind("1h")).messages == 0
    assert await one.rebuilt() == "abc"


async def test_a_run_under_way_is_waited_for_and_then_repeated(make):
    one = make()
    await one.handled("a")
    one.gate.clear()
    one.add("b")
    async with one.trial.running(lease=1):
        await eventually(lambda: "b" in one.ran)
        await handlers.pause(one.trial.services, "project")
        rewinding = asyncio.create_task(one.rewind())
        await _heartbeats(one, 4)
        assert not rewinding.done()
        one.gate.set()
        done = await rewinding
        assert (done.messages, done.paused, (await one.status()).paused) == (2, True, True)
        assert await one.trial.ledger() == ["a", "b"]
        await handlers.resume(one.trial.services, "project")
    assert await one.rebuilt() == "aabb"


@pytest.mark.parametrize("order_by", [None, pytest.param("key", marks=pytest.mark.slow)])
async def test_a_frozen_worker_that_wakes_commits_nothing_until_the_handler_resumes(
    make, store_url, order_by, monkeypatch
):
    is_frozen, beat = threading.Event(), Heartbeat._beat

    async def beat_unless_frozen(*args):
        if not is_frozen.is_set():
            await beat(*args)

    monkeypatch.setattr(Heartbeat, "_beat", beat_unless_frozen)
    monkeypatch.setattr("semel.runtime.flow_control._POLL", 600)  # it must not learn by luck
    monkeypatch.setattr("semel.runtime.aborts._POLL", 600)
    one = make(store_url, order_by=order_by)
    await one.handled("a")
    one.gate.clear()
    one.add("b")
    async with one.trial.running(lease=0.6) as worker:
        await eventually(lambda: "b" in one.ran)
        is_frozen.set()
        await handlers.pause(one.trial.services, "project")
        await one.rewind()
        is_frozen.clear()
        one.gate.set()
        await eventually(lambda: not worker.is_busy)
    assert await one.trial.ledger() == ["a"]  # the operator may clear it now
    await handlers.resume(one.trial.services, "project")
    assert await one.rebuilt() == "aab"


async def test_a_silent_worker_that_could_break_the_order_is_named(make):
    one = make(order_by="key")
    await one.handled("a")
    await one.trial.store.workers.join(Member("w", "w", "host", 7, ("project",), 0.001))
    await asyncio.sleep(0.01)
    for dry_run in True, False:
        [warning] = (await one.rewind(dry_run=dry_run)).warnings
        assert "pid 7 on host has gone silent" in warning


async def test_replays_that_are_not_repeated_as_they_ran_are_named(make):
    one = make(retry=Retry(first=600))
    one.errors = {"e": Reject("no"), "r": LookupError("once"), "w": RetryLater(600)}
    one.add("a", "e", "r", "w")
    one.add("a", body='{"other": "content"}')
    await one.trial.drain(due_only=True)
    one.errors.clear()
    await one.app.dead_letters.edit("e", {"fixed": True})
    await one.app.dead_letters.replay("e")
    await one.app.dead_letters.replay(reason="conflict", as_id="n")
    await one.app.messages.retry(handler="project")
    assert await one.rebuilt() == "aenrw"

    new_id, edited = (await one.rewind()).warnings
    assert new_id.endswith(f": events/{one.client.xrevrange('events')[0][0].decode()}.")
    assert edited.endswith(": 'e'.")
    assert await one.rebuilt() == "aaeenrrww"


async def test_each_phase_shows_its_progress_and_none_is_open_at_the_question(make):
    one, shown = make(), []
    await one.handled("a", age=7200)
    await one.handled("b", "c")

    @contextmanager
    def phase(name):
        amounts = []
        yield amounts.append
        shown.append(sum(amounts))

    await rewind(
        one.trial.services, "project", "1h", confirm=lambda _: shown.append("?"), phases=phase
    )
    assert shown == [3, "?", 0, 3, 3]


async def _heartbeats(one, count):
    seen = set()

    async def has_had_them():
        seen.update(member.seen_at for member in await one.trial.store.workers.members())
        return len(seen) > count

    await eventually(has_had_them)


@pytest.mark.parametrize(
    "batch", [None, pytest.param(Batch(size=3, wait=0), marks=pytest.mark.slow)]
)
async def test_ordered_messages_that_wait_do_not_overtake_earlier_ones(make, store_url, batch):
    one = make(store_url, order_by="key", batch=batch)
    await one.handled(*"abc")
    one.add(*"def")
    async with one.trial.running() as worker, worker.holding_back():
        await eventually(lambda: _has_stored(one, 3))
        worker.stop()
    one.add("g")
    # An entry that is pending would be delivered first.
    one.client.xreadgroup("shop.project", "gone", {"events": ">"})
    await one.rewind()
    assert await one.rebuilt() == "aabbccdefg"
    assert "".join(one.ran) == "abcdefg"


async def _has_stored(one, count):
    row = await one.status()
    return row.waiting + row.running == count and not row.unacknowledged


async def test_a_dead_letter_that_blocks_its_key_must_be_replayed_first(make):
    one = make(order_by="key")
    one.errors = {"b": Reject("no")}
    with pytest.raises(SemelError, match="blocked by dead letters"):
        await one.handled(*"abc")
    with pytest.raises(SemelError, match="'b' of key 'k' is a dead letter"):
        await one.rewind()
    row = await one.status()
    assert (row.paused, row.backlog, row.rewinding) == (False, 0, None)

    one.errors.clear()
    await one.app.dead_letters.replay("b")
    await one.rewind()
    await one.rebuilt()
    assert one.ran == [*"abc"]


@pytest.mark.parametrize("fault", ["been aborted", "made an external call", "been edited"])
async def test_a_waiting_message_that_its_entry_cannot_replace_is_named(make, fault):
    one = make(order_by="key")
    one.errors = {"b": Reject("no")}
    one.add("a")
    await one.handled("b", body=json.dumps({"key": "k", "call": "call" in fault}))
    if fault == "been edited":
        await one.app.dead_letters.edit("b", {"key": "k", "mended": True})
    await one.app.dead_letters.replay("b")
    if fault == "been aborted":
        [waiting] = await one.trial.store.records.find([record_key("shop", "project", "b")])
        await one.trial.store.unfinished.revoke(waiting)
    with pytest.raises(SemelError, match=f"'b' of key 'k' has {fault}"):
        await one.rewind(dry_run=True)


class Killed(BaseException):
    pass


def kill_after_writes(monkeypatch, services, count):
    """As SIGKILL: after that many changes to the store or the broker, no other gets through."""
    left = [count]

    def counted(change):
        async def call(*args, **named):
            if left[0] <= 0:
                raise Killed
            left[0] -= 1
            return await change(*args, **named)

        return call

    store, history = services.store, type(services.broker.history("events", ""))
    changes = [(store.schedules, "swap"), (store.flow_control, "swap"), (history, "rewind")]
    for owner, name in changes + [(store.contents, one) for one in ("keep", "forget", "withdraw")]:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))


async def test_a_rewind_that_is_killed_anywhere_is_finished_by_the_next(make, monkeypatch):
    monkeypatch.setattr("semel.brokers.redis_streams.history._PAGE", 2)
    one = make()
    await one.handled("o", age=7200)
    await one.handled(*"abco")
    for writes in itertools.count(1):
        with monkeypatch.context() as patch:
            kill_after_writes(patch, one.trial.services, writes)
            try:
                await rewind(one.trial.services, "project", "1h")
                break
            except Killed:
                pass
        assert (row := await one.status()).rewinding or row.paused
        await one.rewind("1h")
        await handlers.resume(one.trial.services, "project")
        assert await one.rebuilt() == "".join(sorted("abc" * (writes + 1) + "o"))
    assert writes > 10


async def test_a_rewind_that_has_begun_to_forget_must_be_finished(make, store_url, monkeypatch):
    monkeypatch.setattr("semel.brokers.redis_streams.history._PAGE", 2)
    one = make(store_url)
    await one.handled(*"abcd")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after_writes(patch, one.trial.services, 8)
        await rewind(one.trial.services, "project", "beginning")
    for attempt in handlers.resume(one.trial.services, "project"), one.rewind("1h"):
        with pytest.raises(SemelError, match="semel rewind project --to beginning"):
            await attempt

    # As `semel resume` of 0.1.0 does, which knows nothing of rewinds.
    with monkeypatch.context() as patch:
        patch.setattr(handlers, "progress_in", lambda bookmark: None)
        await handlers.resume(one.trial.services, "project")
    assert await one.rebuilt() == "aabbcd"
    done = await one.rewind()
    assert (done.continued, done.messages, done.paused) == (True, 2, False)
    assert await one.rebuilt() == "aabbccdd"


async def test_what_cannot_be_rewound_is_refused_by_name(make, make_trial):
    embedded = make_trial()
    embedded.app.handler("events", name="project")(lambda message: None)
    with pytest.raises(UsageError, match="RabbitMQ and the embedded queue"):
        await embedded.app.rewind("project", to="beginning")
    with pytest.raises(UsageError, match="shared group 'theirs'"):
        await make(queue="theirs").rewind()

    one = make()
    with pytest.raises(UsageError, match="has never run"):
        await one.rewind()
    await one.handled("a")
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    for to, fault in {"start": "is not a time", "": "is not a time", tomorrow: "future"}.items():
        with pytest.raises(UsageError, match=fault):
            await one.rewind(to)
    with pytest.raises(UsageError, match="now takes its ids from"):
        await make(id="key").rewind()
    await one.trial.store.workers.join(Member("old", "old", "host", 7, ("project",), 3600))
    with pytest.raises(SemelError, match=r"semel 0\.1\.0 in pid 7 on host"):
        await one.rewind()
    assert not (await one.status()).paused
