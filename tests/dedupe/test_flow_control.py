import asyncio
from datetime import UTC, datetime, timedelta

from semel.dedupe.model import FlowControl
from tests.dedupe.cast import HOUR

NOON = datetime(2030, 1, 1, 12, 0, 0, 123457, tzinfo=UTC)


async def flow_controls(store):
    return (await store.flow_control.read())[0]


async def test_flow_controls_come_with_the_time_of_the_store(store):
    before = await store.now()
    stored, now = await store.flow_control.read()
    assert stored == {}
    assert before <= now <= await store.now()


async def test_flow_controls_come_back_exactly(store, rival):
    full = FlowControl(1, True, 20, NOON, NOON + timedelta(microseconds=1))
    assert await store.flow_control.swap("bücher:'1'", full)
    assert await store.flow_control.swap("mail", FlowControl(1))
    stored = await flow_controls(rival.store)
    assert stored == {"bücher:'1'": full, "mail": FlowControl(1)}
    assert stored["mail"].paused is False


async def test_swap_takes_only_the_next_version(store):
    versions = [0, 2, 1, 1, 3, 2, 2, 1]
    taken = [
        await store.flow_control.swap("book", FlowControl(v, failures=n))
        for n, v in enumerate(versions)
    ]
    assert taken == [False, False, True, False, False, True, False, False]
    assert await flow_controls(store) == {"book": FlowControl(2, failures=5)}


async def test_swap_replaces_the_whole_flow_control(store):
    await store.flow_control.swap("book", FlowControl(1, True, 20, NOON, NOON))
    await store.flow_control.swap("book", FlowControl(2))
    assert await flow_controls(store) == {"book": FlowControl(2)}


async def test_one_of_many_racing_swaps_wins(store, connect):
    racers = list(enumerate(connect() for _ in range(4)))
    for version in range(1, 11):
        swaps = (
            one.flow_control.swap("book", FlowControl(version, failures=n)) for n, one in racers
        )
        won = await asyncio.gather(*swaps)
        assert sum(won) == 1
        assert await flow_controls(store) == {
            "book": FlowControl(version, failures=won.index(True))
        }


async def test_flow_controls_work_while_a_handlers_transaction_is_open(store, ledger):
    transaction = await store.effects.begin()
    try:
        await transaction.apply([ledger.add("ann")])
        assert await store.flow_control.swap("book", FlowControl(1, paused=True))
        assert await flow_controls(store) == {"book": FlowControl(1, paused=True)}
    finally:
        await transaction.rollback()


async def test_advance_moves_the_times_of_flow_controls(store):
    await store.flow_control.swap("book", FlowControl(1, open_until=NOON, next_run=NOON))
    await store.flow_control.swap("mail", FlowControl(1, paused=True))
    await store.advance(HOUR)
    eleven = NOON - timedelta(hours=1)
    assert await flow_controls(store) == {
        "book": FlowControl(1, open_until=eleven, next_run=eleven),
        "mail": FlowControl(1, paused=True),
    }


async def test_forgotten_handler_loses_its_flow_control(store):
    for handler in ("book", "mail"):
        await store.flow_control.swap(handler, FlowControl(1, paused=True))
    await store.handlers.forget("book")
    assert not await store.flow_control.swap("book", FlowControl(2))
    assert list(await flow_controls(store)) == ["mail"]


async def test_each_app_has_its_own_flow_controls(store, stranger):
    ours = FlowControl(1, next_run=NOON)
    await store.flow_control.swap("book", ours)
    assert await flow_controls(stranger.store) == {}
    assert await stranger.store.flow_control.swap("book", FlowControl(1, paused=True))
    await stranger.store.advance(HOUR)
    await stranger.store.handlers.forget("book")
    assert await flow_controls(store) == {"book": ours}
