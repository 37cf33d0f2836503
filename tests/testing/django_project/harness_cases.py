"""A project's own tests. test_django.py runs them under pytest-django, in another process."""

import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from books.models import Entry
from django.core import mail
from django.db import connection, transaction
from django.test import TestCase

import semel.testing
from semel import UsageError
from semel.django import allow_repeated_writes, app
from semel.django.testing import Harness

pytestmark = pytest.mark.django_db


def texts(alias="default"):
    return sorted(Entry.objects.using(alias).values_list("text", flat=True))


def write(text, **more):
    return Entry.objects.create(text=text, **more)


class TestInTestCase(TestCase):
    def setUp(self):
        self.t = self.enterContext(Harness())

    def test_message_takes_effect_once_and_no_other_test_sees_it(self):
        outcomes = [self.t.deliver("note", {"text": "a"}, id="m-1").outcome for _ in range(2)]
        assert (outcomes, texts()) == (["done", "duplicate"], ["a"])

    test_the_same_again = test_message_takes_effect_once_and_no_other_test_sees_it

    def test_batch_is_one_run(self):
        results = self.t.deliver_batch("notes", [{"text": "a"}, {"text": "b"}])
        assert ([one.outcome for one in results], texts()) == (["done", "done"], ["ab"])

    def test_queries_of_handlers_are_counted(self):
        with self.assertNumQueries(1):
            self.t.deliver("note", {"text": "a"})


@pytest.mark.parametrize(
    "kind", [pytest.param(one, marks=pytest.mark.django_db(transaction=one)) for one in (0, 1)]
)
def test_failed_attempt_undoes_its_own_effects_and_none_of_the_tests(kind):
    def act(ctx):
        write(f"attempt {ctx.attempt}", parent=Entry.objects.get(text="scene"))
        ctx.stage("insert into books_entry (text) values ($1)", f"staged {ctx.attempt}")
        app.publish_sync("news", {"attempt": ctx.attempt})
        transaction.on_commit(lambda: write(f"after {ctx.attempt}"))
        calls.append(ctx.step("call", lambda key: f"call {len(calls)}"))
        if ctx.attempt == 1:
            raise OSError("not yet")

    calls = []
    write("scene")
    with Harness(state=act) as t:
        assert t.deliver("do", {}).error == "OSError: not yet"
        assert (texts(), t.published(), t.drain()) == (["scene"], [], [])

        t.advance(1)
        assert [result.outcome for result in t.drain()] == ["done"]
        assert texts() == ["after 2", "attempt 2", "scene", "staged 2"]
        assert [message.payload for message in t.published("news")] == [{"attempt": 2}]
    assert calls == ["call 0", "call 0"]


def test_own_on_commit_callbacks_are_left_to_the_test(django_capture_on_commit_callbacks):
    with Harness() as t, django_capture_on_commit_callbacks() as callbacks:
        transaction.on_commit(lambda: write("own"))
        t.deliver("note", {"text": "a"})
    assert (len(callbacks), texts()) == (1, ["a"])


def test_what_a_view_publishes_waits_for_drain_unless_it_was_rolled_back():
    app.publish_sync("note", {"text": "before the harness"})
    with Harness() as t:
        with suppress(LookupError), transaction.atomic():
            app.publish_sync("note", {"text": "undone"})
            raise LookupError
        app.publish_sync("note", {"text": "kept"}, order_key="key")
        t.advance(1)
        sent = ["before the harness", "kept"]
        assert ([one.payload["text"] for one in t.published()], texts()) == (sent, [])

        assert [result.outcome for result in t.drain()] == ["done", "done"]
        assert (len(t.published()), texts()) == (2, sent)


@pytest.mark.django_db(transaction=True)
def test_message_sent_outside_a_transaction_also_waits_for_drain():
    with Harness() as t:
        app.publish_sync("note", {"text": "a"})
        t.advance(1)
        assert (len(t.published("note")), texts()) == (1, [])
        assert ([result.outcome for result in t.drain()], texts()) == (["done"], ["a"])


def test_views_and_handlers_start_and_cancel_each_others_timers():
    def act(ctx):
        for name in ("cancelled by the view", "spared"):
            ctx.publish("note", {"text": name}, id=name, delay=60)
        ctx.cancel("cancelled by the handler")

    with Harness(state=act) as t:
        for name in ("cancelled by the handler", "of the view"):
            app.publish_sync("note", {"text": name}, id=name, delay=120)
        t.deliver("do", {})
        app.cancel_sync("cancelled by the view")
        with suppress(LookupError), transaction.atomic():
            app.cancel_sync("spared")
            raise LookupError
        due = {one.id: (one.due_at - t.now).total_seconds() for one in t.scheduled()}
        assert due == {"spared": 60, "of the view": 120}

        for seconds, fired in (59, []), (1, ["spared"]), (60, ["of the view", "spared"]):
            t.advance(seconds)
            t.drain()
            assert texts() == fired


def test_second_harness_finds_no_timer_of_the_first():
    with Harness() as t:
        app.publish_sync("note", {"text": "a"}, delay=1)
        assert len(t.scheduled()) == 1
    with Harness() as t:
        assert t.scheduled() == []


def catch_an_error_without_a_savepoint(ctx):
    with suppress(Exception):
        write(None)


def durable(ctx):
    with transaction.atomic(durable=True):
        pass


@pytest.mark.django_db(databases=["default", "audit"])
@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda ctx: write("orphan", parent_id=404), "IntegrityError"),
        (catch_an_error_without_a_savepoint, "marked for rollback"),
        (lambda ctx: connection.cursor().execute("commit"), "transaction"),
        (lambda ctx: connection.close(), "closed Django's connection"),
        (lambda ctx: Entry.objects.using("audit").create(), "to database 'audit' was refused"),
        (durable, "durable"),
    ],
)
def test_what_fails_in_production_fails_here_and_leaves_the_test_usable(act, error):
    write("scene")
    with Harness(state=lambda ctx: (write("undone"), act(ctx))) as t:
        t.deliver("do", {}, id="m-1")
        t.advance(1)
        t.drain()
        [dead_letter] = t.dead_letters()
    assert error in dead_letter.error
    assert (texts(), texts("audit")) == (["m-1 is dead", "scene"], [])


def test_handler_that_times_out_is_undone_and_can_write_no_more():
    def act(ctx):
        try:
            with transaction.atomic():
                write("early")
                go_on.wait(60)
                write("late")
        finally:
            ended.set()

    go_on, ended = threading.Event(), threading.Event()
    with Harness(state=act) as t:
        assert "timeout" in t.deliver("hurry", {}, id="m-1").error
        write("the test's")
        go_on.set()
        assert ended.wait(60)
        t.deliver("note", {"text": "next"})
    assert texts() == ["m-1 is dead", "next", "the test's"]


def test_async_handler_reads_and_writes_the_tests_tables():
    async def act(ctx):
        scene = await Entry.objects.aget()
        await ctx.db.execute("insert into books_entry (text) values ($1)", f"{scene.text}, direct")
        ctx.stage("insert into books_entry (text) values ($1)", "staged")

    write("scene")
    with Harness(state=act) as t:
        assert t.deliver("do.async", {}).outcome == "done"
    assert texts() == ["scene", "scene, direct", "staged"]


@pytest.mark.django_db(databases=["default", "audit"])
def test_other_databases_are_the_tests_too():
    @allow_repeated_writes("audit")
    def act(ctx):
        Entry.objects.using("audit").update(text="seen")

    Entry.objects.using("audit").create(text="scene")
    with Harness(state=act) as t:
        t.deliver("do", {})
    assert texts("audit") == ["seen"]


def test_dead_letter_can_be_replayed():
    def act(ctx):
        if not Entry.objects.exists():  # until on_dead has written
            raise semel.Reject("too soon")

    with Harness(state=act) as t:
        assert t.deliver("do", {}, id="m-1").reason == "rejected"
        async_to_sync(app.dead_letters.replay)("m-1")
        assert [result.outcome for result in t.drain()] == ["done"]


def test_harness_is_refused_where_it_would_empty_a_real_outbox(monkeypatch):
    monkeypatch.delattr(mail, "outbox")
    with pytest.raises(UsageError, match="no test run"), Harness():
        pass


def test_wrong_harness_for_the_kind_of_test_names_the_right_one():
    async def blocking():
        with Harness():
            pass

    async def plain():
        async with semel.testing.Harness(app):
            pass

    with pytest.raises(UsageError, match="plain `def`"):
        async_to_sync(blocking)()
    with pytest.raises(UsageError, match=r"semel\.django\.testing"):
        async_to_sync(plain)()
