"""Writes that collide, fail or try to commit by themselves."""

from tests.faults.app import Order
from tests.faults.shop import on

on_sql_stores = on(("redis", "postgres"), ("embedded", "sqlite"))


@on(("rabbitmq", "postgres"))
async def test_deadlocks_between_processes_cost_no_attempt_and_no_message(shop):
    await shop.ledger.query("create table tills as select generate_series(0, 3) as id, 0 as cents")
    shop.settings["prefetch"] = 50
    add = "update tills set cents = cents + 1 where id = {}".format
    orders = [Order(f"o-{n}", sql=(add(n % 4), add(n * 7 // 3 % 4))) for n in range(1000)]
    workers = [await shop.started(), await shop.started()]
    await shop.send(*orders)
    await shop.until_booked(len(orders))

    await shop.assert_booked_once(*orders)
    assert {row.pid for row in await shop.ledger.rows()} == {worker.pid for worker in workers}
    assert (await shop.ledger.query("select sum(cents) from tills"))[0][0] == 2 * len(orders)


@on_sql_stores
async def test_write_that_breaks_a_constraint_fails_only_its_own_message(shop):
    await shop.ledger.query("create table accounts (id integer primary key check (id > 0))")
    await shop.ledger.query(
        "create table cards (account integer references accounts deferrable initially deferred)"
    )
    good = [Order(f"o-{n}", sql=(f"insert into accounts values ({n})",)) for n in range(1, 499)]
    at_once = Order("at once", sql=("insert into accounts values (0)",))
    deferred = Order("deferred", sql=("insert into cards values (999)",))
    await shop.send(*good[:200], at_once, *good[200:400], deferred, *good[400:])
    await shop.drain()

    rows = sorted((row.id, row.attempt) for row in await shop.ledger.rows())
    assert rows == sorted((order.id, 1) for order in good)
    dead_letters = sorted(
        (dead_letter.message_id, dead_letter.reason) for dead_letter in await shop.dead_letters()
    )
    assert dead_letters == [("at once", "failed"), ("deferred", "failed")]


@on_sql_stores
async def test_handler_that_ends_its_own_transaction_is_told_so_and_has_no_effect(shop):
    orders = [
        Order(f"{way} {ending}", way, sql=(ending,))
        for way in ("staged", "direct")
        for ending in ("commit", "rollback")
    ]
    await shop.send(*orders, Order("next"))
    await shop.drain()

    assert await shop.booked() == ["next"]
    dead_letters = await shop.dead_letters()
    assert sorted(dead_letter.message_id for dead_letter in dead_letters) == sorted(
        one.id for one in orders
    )
    assert all("only semel may" in dead_letter.error for dead_letter in dead_letters)
