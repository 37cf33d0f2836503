"""Messages share a task only while none of them could tell."""

import asyncio
import time
from contextvars import ContextVar

from semel import Reject
from tests.waiting import eventually

mark = ContextVar("mark", default="the app's")


async def send(trial, count):
    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", n, id=n + 1) for n in range(count)))


async def test_handlers_that_never_wait_share_tasks_but_no_context(make_trial):
    trial, tasks, found = make_trial(), set(), set()

    @trial.app.handler("t")
    async def book(n: int):
        found.add(mark.get())
        mark.set(n)
        tasks.add(asyncio.current_task())

    await send(trial, 500)
    await trial.drain()
    assert (trial.tally(), found) == ({"done": 500}, {"the app's"})
    assert len(tasks) < 250


async def test_handler_that_waits_keeps_its_context_and_its_task_to_itself(make_trial):
    trial, tasks = make_trial(), []

    @trial.app.handler("t", concurrency=4)
    async def book(n: int):
        assert asyncio.current_task() not in tasks
        mark.set(n)
        if n % 3:
            tasks.append(asyncio.current_task())
            await asyncio.sleep(0.001)
        assert mark.get() == n

    await send(trial, 100)
    await trial.drain()
    assert trial.tally() == {"done": 100}


async def test_concurrency_is_reached_and_never_passed(make_trial):
    trial, running, most = make_trial(), set(), []

    @trial.app.handler("t", concurrency=50)
    async def book(n: int):
        running.add(n)
        most.append(len(running))
        await eventually(lambda: max(most) == 50)
        running.remove(n)

    await send(trial, 200)
    await trial.drain()
    assert (trial.tally(), max(most)) == ({"done": 200}, 50)


async def test_handlers_that_block_do_not_hold_up_the_commits_before_them(make_trial):
    trial, done_before = make_trial(), []

    @trial.app.handler("t")
    async def book(n: int):
        done_before.append(len(trial.outcomes))
        time.sleep(0.02)

    await send(trial, 60)
    await trial.drain()
    assert len(set(done_before)) > 6


async def test_dead_letter_has_the_headers_that_came_whatever_its_handler_did(make_trial):
    trial = make_trial()

    @trial.app.handler("t")
    async def book(n: int, ctx):
        ctx.message.headers["route"].append(object())
        raise Reject

    await trial.app.publish("t", 1, id="m-1", headers={"route": ["a"]})
    await trial.drain()
    assert (await trial.app.dead_letters.show("m-1")).headers == {"route": ["a"]}


async def test_what_a_failed_handler_tied_to_its_task_reaches_no_other_message(make_trial):
    """As with SQLAlchemy's async_scoped_session(scopefunc=current_task)."""
    trial, scoped = make_trial(), {}

    @trial.app.handler("t")
    async def book(n: int, ctx):
        pending = scoped.setdefault(asyncio.current_task(), [])
        pending.append(str(n))
        if n == 0:
            raise Reject("no")
        while pending:
            trial.book(ctx, pending.pop())

    await send(trial, 3)
    await trial.drain()
    assert await trial.ledger() == ["1", "2"]


async def test_on_dead_sees_the_context_of_its_message(make_trial):
    trial, seen = make_trial(), []

    @trial.app.handler("t")
    async def book(n: int):
        mark.set("the message's")
        raise Reject("no")

    @trial.app.on_dead
    async def tell(dead_letter):
        seen.append(mark.get())

    await send(trial, 1)
    await trial.drain()
    assert seen == ["the message's"]
