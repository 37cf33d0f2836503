"""A handler's SQLAlchemy session is its message's transaction, whatever the handler does to it."""

import asyncio
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from sqlalchemy import JSON, DateTime, Numeric, event, select, text, update
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from semel import App, Context, Reject, Retry, SyncContext
from semel.errors import UsageError

on_postgres = pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)

ADD = "insert into entries (name) values ($1)"


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)


class Invoice(Base):
    __tablename__ = "invoices"

    id: Mapped[uuid.UUID] = mapped_column(primary_key=True)
    plain = mapped_column(JSON)
    binary = mapped_column(JSON().with_variant(JSONB(), "postgresql"))
    several = mapped_column(JSON().with_variant(ARRAY(JSONB()), "postgresql"))
    total = mapped_column(Numeric(12, 2))
    due = mapped_column(DateTime(timezone=True))
    scan: Mapped[bytes]


async def prepared(trial):
    @trial.app.handler("tables")
    async def create(payload, session: AsyncSession):
        await session.run_sync(lambda sync: Base.metadata.create_all(sync.connection()))

    await deliver(trial, topic="tables")
    assert trial.tally() == {"done": 1}
    trial.outcomes.clear()
    return trial


@pytest.fixture
async def trial(store_url, make_trial):
    return await prepared(make_trial(store=store_url, pool_size=2))


async def deliver(trial, *payloads, topic="t"):
    async with trial.app:
        for payload in payloads or ["m"]:
            await trial.app.publish(topic, payload, id=payload)
    async with trial.running():
        while sum(n for kind, n in trial.tally().items() if kind != "waiting") < len(
            payloads or "m"
        ):
            await trial.settled(len(trial.outcomes) + 1)


async def names(trial):
    transaction = await trial.store.effects.begin()
    rows = await transaction.fetch("select name from entries order by id", [])
    await transaction.rollback()
    return [name for (name,) in rows]


async def test_session_is_flushed_and_committed_once_with_its_message(trial):
    @trial.app.handler("t")
    async def book(name: str, session: AsyncSession, ctx: Context):
        session.add(Entry(name=f"{name}, attempt {ctx.attempt}"))
        await session.commit()
        async with session.begin():
            session.add(Entry(name="in a block"))
        await session.close()
        session.add(Entry(name="never flushed"))
        if ctx.attempt == 1:
            raise ValueError

    await deliver(trial, "m", "m")
    assert await names(trial) == ["m, attempt 2", "in a block", "never flushed"]


async def test_session_staged_writes_and_db_keep_program_order(trial):
    @trial.app.handler("t")
    async def book(payload, ctx: Context, session: AsyncSession):
        ctx.stage(ADD, "1")
        session.add(Entry(name="2"))
        ctx.stage(ADD, "3")
        with session.no_autoflush:
            await session.execute(text("insert into entries (name) values ('4')"))
        session.add(Entry(name="5"))
        await ctx.db.execute(ADD, "6")
        ctx.stage(ADD, "wrong")
        entry = await session.scalar(select(Entry).filter_by(name="wrong"))
        entry.name = "still wrong"
        ctx.stage("update entries set name = '7' where name = 'still wrong'")

    await deliver(trial)
    assert await names(trial) == list("1234567")


@on_sqlite
async def test_order_that_one_flush_cannot_keep_is_refused(trial):
    @trial.app.handler("t")
    async def book(payload, ctx: Context, session: AsyncSession):
        session.add(Entry(name="before"))
        ctx.stage("delete from entries")
        session.add(Entry(name="after"))

    await deliver(trial)
    [dead_letter] = await trial.dead_letters()
    assert "Call session.flush() before that ctx.stage" in dead_letter.error


async def test_savepoint_undoes_its_part_with_what_ctx_did_in_it(trial):
    @trial.app.handler("t")
    async def book(payload, ctx: Context, session: AsyncSession):
        ctx.stage(ADD, "taken")
        for name in ("taken", "free"):
            with suppress(IntegrityError):
                async with session.begin_nested():
                    ctx.stage(ADD, f"before {name}")
                    session.add(Entry(name=name))
                    ctx.stage(ADD, f"after {name}")
                    ctx.publish("nowhere", {}, id=name)

    await deliver(trial)
    assert await names(trial) == ["taken", "before free", "free", "after free"]
    assert [one.message_id for one in await trial.store.outbox.page(0, 9)] == ["free"]


async def test_handler_that_discards_changes_and_goes_on_commits_nothing(trial):
    @trial.app.handler("t", retry=Retry(1))
    async def book(how: str, ctx: Context, session: AsyncSession):
        await ctx.db.execute(ADD, how)
        session.add(Entry(name=how if how == "failed flush" else f"{how} too"))
        if "flush" in how:
            with suppress(IntegrityError):
                await session.flush()
        if "rollback" in how:
            await session.rollback()
        if "close" in how:
            await session.close()
        if how == "block":
            with suppress(KeyError):
                await session.commit()
                async with session.begin():
                    raise KeyError
        if how == "connection":
            await session.flush()
            await (await session.connection()).rollback()

    ways = ["rollback", "flush, rollback", "close", "flush, close", "failed flush", "block"]
    await deliver(trial, *ways, "connection")
    errors = [dead_letter.error for dead_letter in await trial.dead_letters()]
    assert len(errors) == 7 and all("begin_nested()" in error for error in errors)
    assert await names(trial) == []


@on_sqlite
async def test_error_that_leaves_a_block_is_the_cause_and_a_read_may_be_closed(trial):
    @trial.app.handler("t")
    async def book(name: str, ctx: Context, session: AsyncSession):
        async with session:
            assert await session.get(Entry, 0) is None
        async with session.begin():
            session.add(Entry(name=name))
            if name == "bad":
                raise Reject("no such customer")

    await deliver(trial, "good", "bad")
    assert [dead_letter.error for dead_letter in await trial.dead_letters()] == ["no such customer"]
    assert await names(trial) == ["good"]


async def test_commit_as_sql_is_refused(trial):
    @trial.app.handler("t")
    async def book(payload, session: AsyncSession):
        session.add(Entry(name="early"))
        await session.flush()
        await session.execute(text("commit"))

    await deliver(trial)
    assert (trial.tally(), await names(trial)) == ({"failed": 1}, [])


@pytest.mark.parametrize("store_url", ["postgres", "pgbouncer", "sqlite"], indirect=True)
async def test_columns_keep_their_types_and_ctx_db_keeps_its_own(trial, store_url):
    due = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
    values = {
        "plain": {"a": [1, None, "é"]},
        "binary": {"b": "12"},
        "several": [{"c": 1}, "d"],
        "total": Decimal("12.30"),
        "due": due.replace(tzinfo=None) if store_url.startswith("sqlite") else due,
        "scan": b"\0\xff",
    }
    seen = []

    @trial.app.handler("t")
    async def book(payload, ctx: Context, session: AsyncSession):
        id = uuid.uuid4()
        session.add(Invoice(id=id, **values))
        await session.flush()
        session.expunge_all()
        query = select(Invoice).where(Invoice.id == id, Invoice.binary["b"].as_string() == "12")
        [invoice] = [one async for one in await session.stream_scalars(query)]
        raw = await ctx.db.fetchval('select "binary" from invoices')
        seen.append(({name: getattr(invoice, name) for name in values}, raw))

    await deliver(trial, *"abcd")
    assert seen == [(values, '{"b": "12"}')] * 4


async def test_bulk_statements_work(trial):
    @trial.app.handler("t")
    async def book(payload, session: AsyncSession):
        session.add_all(entries := [Entry(name=name) for name in ("a", "b", "c%")])
        await session.flush()
        for entry in entries:
            entry.name *= 2
        escaped = Entry.name.like("c\\%%", escape="\\")
        result = await session.execute(update(Entry).where(escaped).values(name="c"))
        assert result.rowcount == 1

    await deliver(trial)
    assert await names(trial) == ["aa", "bb", "c"]


@on_sqlite
async def test_session_refuses_use_after_its_attempt(trial):
    kept = []

    @trial.app.handler("t")
    async def book(payload, session: AsyncSession):
        kept.append(session)

    await deliver(trial)
    with pytest.raises(UsageError, match="after its attempt"):
        kept[0].add(Entry(name="late"))
    with pytest.raises(UsageError, match="after its attempt"):
        await kept[0].scalars(select(Entry))


@on_postgres
async def test_timeout_within_a_statement_undoes_the_attempt(trial):
    @trial.app.handler("t", timeout=0.3, retry=Retry(1))
    async def book(payload, session: AsyncSession):
        session.add(Entry(name="slow"))
        await session.flush()
        await session.execute(text("select pg_sleep(60)"))

    await deliver(trial)
    [dead_letter] = await trial.dead_letters()
    assert "timeout" in dead_letter.error and await names(trial) == []


@on_postgres
async def test_lost_connection_costs_no_attempt_even_if_swallowed(trial):
    attempts = []

    @trial.app.handler("t", retry=Retry(1))
    async def book(payload, ctx: Context, session: AsyncSession):
        attempts.append(ctx.attempt)
        session.add(Entry(name="once"))
        await session.flush()
        if len(attempts) == 1:
            with suppress(Exception):
                await session.execute(text("select pg_terminate_backend(pg_backend_pid())"))
            await session.rollback()

    await deliver(trial)
    assert (attempts, await names(trial)) == ([1, 1], ["once"])


@on_postgres
async def test_deadlock_costs_no_attempt(trial):
    both, runs = asyncio.Barrier(2), []

    @trial.app.handler("t", retry=Retry(1))
    async def book(locks: str, session: AsyncSession):
        runs.append(locks)
        await session.execute(text("set local deadlock_timeout = '20ms'"))
        await session.execute(text(f"select pg_advisory_xact_lock({locks[0]})"))
        if runs.count(locks) == 1:
            await both.wait()
        await session.execute(text(f"select pg_advisory_xact_lock({locks[1]})"))
        session.add(Entry(name=locks))

    await deliver(trial, "12", "21")
    assert (len(runs), sorted(await names(trial))) == (3, ["12", "21"])


async def test_plain_handler_gets_a_plain_session(trial):
    @trial.app.handler("t")
    def book(payload, session: Session, ctx: SyncContext):
        session.add(Entry(name=f"attempt {ctx.attempt}"))
        ctx.db.execute(ADD, "db")
        with suppress(IntegrityError), session.begin_nested():
            session.add(Entry(name="db"))
        session.commit()
        session.add(Entry(name="last"))
        if ctx.attempt == 1:
            raise ValueError

    await deliver(trial)
    assert await names(trial) == ["attempt 2", "db", "last"]


@on_sqlite
async def test_flush_listener_can_use_ctx_db_whatever_starts_the_flush(trial):
    @trial.app.handler("t", timeout=5, retry=Retry(1))
    def book(payload, session: Session, ctx: SyncContext):
        @event.listens_for(session, "after_flush")
        def audit(session, _):
            for entry in session.new:
                ctx.db.execute(ADD, f"audit {entry.name}")

        session.add(Entry(name="by hand"))
        session.flush()
        session.add(Entry(name="by ctx.db"))
        ctx.db.execute(ADD, "db")
        session.add(Entry(name="at the end"))

    await deliver(trial)
    assert await names(trial) == [
        *("by hand", "audit by hand"),
        *("by ctx.db", "audit by ctx.db", "db"),
        *("at the end", "audit at the end"),
    ]


@on_sqlite
async def test_plain_session_refuses_to_block_the_event_loop(trial):
    @trial.app.handler("t", retry=Retry(1))
    def book(payload, session: Session, ctx: SyncContext):
        async def act(key):
            return session.scalar(text("select 1"))

        ctx.step("look", act, idempotent=True)

    await deliver(trial)
    [dead_letter] = await trial.dead_letters()
    assert "would block the worker" in dead_letter.error


@on_sqlite
async def test_subclass_and_postponed_annotations_are_understood(trial):
    class Books(AsyncSession):
        def enter(self, name):
            self.add(Entry(name=name))

    @trial.app.handler("t")
    async def subclass(payload, books: "Annotated[Books, 'a note']"):
        books.enter("subclass")

    source = "async def unimported(payload, db: 'AsyncSession'): db.add(Entry(name='unimported'))"
    exec(source, module := {"Entry": Entry})
    trial.app.handler("t")(module["unimported"])

    await deliver(trial)
    await trial.drain()
    assert sorted(await names(trial)) == ["subclass", "unimported"]


def test_wrong_kind_of_session_is_refused():
    def plain(payload, session: AsyncSession): ...

    async def awaiting(payload, session: Session): ...

    for function, remedy in [(plain, "orm.Session"), (awaiting, "asyncio.AsyncSession")]:
        with pytest.raises(UsageError, match=remedy):
            App("shop").handler("t")(function)


async def test_redis_store_is_refused_at_start_up(make_trial, redis_url):
    trial = make_trial(store=redis_url)

    @trial.app.handler("t")
    async def book(payload, session: AsyncSession): ...

    with pytest.raises(UsageError, match=r"'book' takes a SQLAlchemy session.*PostgreSQL"):
        await trial.drain()


async def test_app_without_a_session_never_imports_sqlalchemy(processes):
    script = """
import sys, semel
app = semel.App("shop")
@app.handler("t")
def book(payload, ctx: semel.SyncContext, extra: int = 0): ...
app.publish_sync("t", {})
assert "sqlalchemy" not in sys.modules
"""
    assert await processes.python("-c", script).exited() == 0
