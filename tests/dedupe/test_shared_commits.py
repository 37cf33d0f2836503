"""Many messages' statements in one round trip, with the result of running them one by one."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal

import asyncpg
import pytest

from semel.dedupe.model import Commit
from semel.dedupe.postgres import database
from semel.dedupe.postgres.pipeline import Pipeline
from semel.errors import Unavailable
from tests.dedupe.cast import HOUR, fetch
from tests.servers.server import PASSWORD


@pytest.fixture(params=["postgres", "pgbouncer"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def round_trips(monkeypatch):
    """Those that carry statements. Behind a pooler, each new text is also described first."""
    sent, flush = [], Pipeline._flush

    async def counted(pipeline):
        sent.extend([len(pipeline._requests)] if pipeline._requests else [])
        await flush(pipeline)

    monkeypatch.setattr(Pipeline, "_flush", counted)
    return sent


async def commit_all(store, claims, writes_of):
    commits = [Commit(claim, HOUR, writes_of(n)) for n, claim in enumerate(claims)]
    return await store.effects.commit(commits)


def failures(answers):
    return {n: type(answer) for n, answer in enumerate(answers) if answer}


async def test_round_trips_do_not_grow_with_the_messages(
    store, store_url, worker, ledger, round_trips
):
    def writes(n):
        double = "update ledger set cents = cents * 2 % 1000003", ()
        return [ledger.add("a", n), double][:: 1 if n % 3 else -1]

    expected = None
    for n in range(400):
        for _, args in writes(n):
            expected = (expected or 0) + n if args else expected and expected * 2 % 1000003
    assert not any(await commit_all(store, await worker.claim_many(400), writes))
    assert await ledger.balances() == {"a": expected}
    assert len(round_trips) <= 6
    if not store._db.behind_pooler:
        claims = await worker.claim_many(400, "again")
        round_trips.clear()
        assert not any(await commit_all(store, claims, writes))
        assert len(round_trips) <= 2  # a statement is prepared anew every few seconds


async def test_arguments_mean_what_they_mean_to_the_driver(store, worker):
    values = (
        *(Decimal("1.234567890123456789"), uuid.uuid4(), datetime(2026, 1, 2, 3, 4, 5, 6, UTC)),
        *(b"\0\xff", [1, None], '{"a": "$1"}', "it's; commit", None, 2**63 - 1, 0.1),
    )
    kinds = "numeric uuid timestamptz bytea integer[] jsonb text text bigint float8"
    columns = ", ".join(f"c{n} {kind}" for n, kind in enumerate(kinds.split()))
    await store.effects.execute(f"create table kinds ({columns})", ())
    insert = "insert into kinds values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
    answers = await commit_all(store, await worker.claim_many(2), lambda _: [(insert, values)])
    assert answers == [None, None]
    assert [tuple(row) for row in await fetch(store, "table kinds")] == [values] * 2


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_role_that_may_only_change_rows_can_commit(store, store_url, connect, worker, ledger):
    role, database = f"rows_{uuid.uuid4().hex}", store_url.rpartition("/")[2]
    for sql in (
        f"create role {role} login password '{PASSWORD}'",
        f'revoke temporary on database "{database}" from public',
        f"alter role {role} set search_path = semel, public",
        f"grant usage on schema semel to {role}",
        f"grant select, insert, update, delete on all tables in schema semel, public to {role}",
    ):
        await store.effects.execute(sql, ())
    limited, claims = connect(f"{store_url}?user={role}"), await worker.claim_many(3)
    assert not any(
        await commit_all(limited, claims, lambda n: [ledger.put("b", 7), ledger.add("a")])
    )
    assert await ledger.balances() == {"a": 3, "b": 7}


async def test_locked_rows_defer_only_their_own_messages(store, store_url, worker, ledger):
    await store.effects.execute("insert into ledger select generate_series(0, 299), 0", ())
    holder = await asyncpg.connect(store_url, statement_cache_size=0)
    await holder.execute("begin; select from ledger where account in ('70', '200') for update")
    answers = await commit_all(store, await worker.claim_many(300), lambda n: [ledger.add(str(n))])
    await holder.close()
    assert failures(answers) == {70: Unavailable, 200: Unavailable}
    assert sum((await ledger.balances()).values()) == 298


async def test_deferred_key_fails_only_its_message_though_a_later_one_would_hide_it(
    store, worker, ledger, round_trips
):
    # The first group runs before the constraint exists, so what it has learned goes stale.
    assert not any(await commit_all(store, await worker.claim_many(2, "early"), lambda _: []))
    await store.effects.execute(
        "create table lines (account text references ledger deferrable initially deferred)", ()
    )

    def writes(n):
        account = str(151 if n == 150 else n)
        return [("insert into lines values ($1)", (account,)), ledger.add(str(n))]

    answers = await commit_all(store, await worker.claim_many(300), writes)
    assert failures(answers) == {150: asyncpg.ForeignKeyViolationError}
    assert len(await ledger.balances()) == 299
    assert len(round_trips) < 40


async def test_statements_whose_times_add_up_past_the_deadline_go_in_parts(
    connect, worker, ledger, monkeypatch
):
    monkeypatch.setitem(database._DEADLINES, "commits", 1)
    slow, claims = ("select pg_sleep(0.15)", ()), await worker.claim_many(8)
    assert not any(await commit_all(connect(), claims, lambda n: [slow, ledger.add("a")]))
    assert await ledger.balances() == {"a": 8}
