"""What a handler can do: stage, query, publish and call external services, in one attempt."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, Unpack, cast, overload

from semel.api.events import handling
from semel.api.hooks import Routers
from semel.api.steps import CallOptions, StepCall, StepOptions, hash_of_input
from semel.api.threads import Bridge
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Cancel
from semel.dedupe.statements import verb
from semel.errors import Duration, Reject, UsageError
from semel.messages.identity import idempotency_key, outgoing_id
from semel.messages.message import Message
from semel.messages.outgoing import (
    IfUnrouted,
    MessageId,
    OrderKey,
    check_topic,
    checked_id,
    envelope_for,
    for_outbox,
)
from semel.messages.snapshots import snapshot

if TYPE_CHECKING:  # the default keeps a bare `Context` valid, and `typing` has none before 3.13
    import typing_extensions

    State = typing_extensions.TypeVar("State", covariant=True, default=Any)
else:
    State = TypeVar("State", covariant=True)

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


def _must_be_awaited(owner: str) -> Callable[[Method], Method]:
    """`stage` and `publish` take no await, so it is easy to forget where one is needed."""

    def decorate(method: Method) -> Method:
        name = f"{owner}.{method.__name__}"

        @wraps(method)
        def call(self: Any, *args: Any, **keywords: Any) -> Any:
            return self._work.guards.expect(name, method(self, *args, **keywords))

        return cast(Method, call)

    return decorate


class Database:
    """The handler's transaction, opened on first use. semel commits it with the dedupe record."""

    __slots__ = ("_work",)

    def __init__(self, work: UnitOfWork) -> None:
        self._work = work

    @_must_be_awaited("ctx.db")
    async def execute(self, sql: str, *args: Any) -> int:
        """Run a statement, and return how many rows it changed."""
        if verb(sql) == "select":  # whose rows are not wanted, so its functions are what counts
            await self._work.guards.pause_if_over()
            self._work.add_effect("ctx.db.execute")
        async with self._work.statement("ctx.db.execute", sql) as transaction:
            return self._ran(await transaction.execute(sql, args))

    @_must_be_awaited("ctx.db")
    async def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Run a statement once for each row of arguments."""
        async with self._work.statement("ctx.db.executemany", sql) as transaction:
            await transaction.executemany(sql, list(map(snapshot, rows)))
            self._ran(None)

    @_must_be_awaited("ctx.db")
    async def copy(
        self, table: str, rows: Iterable[Sequence[Any]], columns: Sequence[str] | None = None
    ) -> None:
        """Insert many rows at once: with COPY on PostgreSQL. Names are taken as written."""
        if rows := _rows_to_copy(rows, columns):
            async with self._work.statement("ctx.db.copy", "copy") as transaction:
                await transaction.copy(table, columns and list(columns), rows)
                self._ran(None)

    @_must_be_awaited("ctx.db")
    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Run a query, and return its rows. Read a column by position or by name."""
        async with self._work.statement("ctx.db.fetch", sql) as transaction:
            return self._ran(await transaction.fetch(sql, args))

    @_must_be_awaited("ctx.db")
    async def fetchrow(self, sql: str, *args: Any) -> Any:
        """Run a query, and return its first row, or None."""
        return next(iter(await self.fetch(sql, *args)), None)

    @_must_be_awaited("ctx.db")
    async def fetchval(self, sql: str, *args: Any) -> Any:
        """Run a query, and return the first value of its first row, or None."""
        async with self._work.statement("ctx.db.fetchval", sql) as transaction:
            return self._ran(await transaction.fetchval(sql, args))

    @_must_be_awaited("ctx.db")
    async def connection(self) -> Any:
        """The driver's connection, inside the transaction. Never commit it or keep it."""
        async with self._work.statement("", "") as transaction:
            return self._work.guards.lend_connection(transaction)

    def _ran(self, result: T) -> T:
        self._work.worker.events.emit("wrote", self._work.ref)
        return result


def _rows_to_copy(rows: Iterable[Sequence[Any]], columns: Sequence[str] | None) -> list[Any]:
    """A driver would take a dict's keys for values, or drop those of a row that is too long."""
    if isinstance(columns, str) or (columns is not None and not columns):
        raise UsageError(f"ctx.db.copy: columns={columns!r} is not valid. Give a list of names.")
    copied = list(map(snapshot, rows))
    for number, row in enumerate(copied):
        if isinstance(row, Mapping | str | bytes) or not hasattr(row, "__getitem__"):
            raise UsageError(f"ctx.db.copy: a row is a {type(row).__name__}. Give tuples.")
        if len(row) != (width := len(columns or copied[0])):
            raise UsageError(
                f"ctx.db.copy: row {number} has {len(row)} values, not {width}. "
                "Give each row one value for each column."
            )
    return copied


class _BaseContext(Generic[State]):
    __slots__ = ("_routers", "_work")

    def __init__(self, work: UnitOfWork, routers: Routers = ()) -> None:
        self._work = work
        self._routers = routers

    @property
    def handler(self) -> str:
        """The handler's name."""
        return self._work.ref.handler

    @property
    def message(self) -> Message:
        """The message that is being handled."""
        return self._work.messages[0]

    @property
    def messages(self) -> Sequence[Message]:
        """The messages of this run: a batch in the order of its list, or else the one message."""
        return self._work.messages

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1. For a batch, the highest among its messages."""
        return self._work.ref.attempt

    @property
    def state(self) -> State:
        """What the lifespan yielded. Write its type as in `Context[Services]`."""
        return cast(State, self._work.worker.states.within(self._routers))

    def stage(self, sql: str, *args: Any) -> None:
        """Queue a SQL statement, to be committed with the message's dedupe record.

        On a Redis store, give a command and its arguments.
        """
        self._work.stage(sql, args)

    def publish(
        self,
        topic: str,
        payload: Any,
        id: MessageId | None = None,
        headers: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
        if_unrouted: IfUnrouted = "keep",
        *,
        content_type: str | None = None,
        at: datetime | None = None,
        order_key: OrderKey | None = None,
    ) -> str:
        """Send a message through the outbox, if and when the handler commits.

        Returns the new message's id, which is the same on every attempt.
        """
        work = self._work
        work.add_effect("ctx.publish")
        ordinal = next(work.ordinals)
        if id is None:
            check_topic(topic)
            id = outgoing_id(work.key, topic, ordinal)
        limits = work.worker.limits
        envelope = envelope_for(topic, payload, id, headers, content_type, if_unrouted, limits)
        work.worker.events.emit("publishing", work.ref, envelope.raw)
        # Only now, so that a tracer's newer headers win, as the caller's do.
        if work.ref.propagated:
            for name, value in work.ref.propagated.items():
                envelope.raw.headers.setdefault(name, value)
        outgoing = for_outbox(envelope, delay, at, order_key)
        work.outgoing.append(outgoing)
        return outgoing.message_id

    def cancel(self, id: MessageId) -> None:
        """Cancel the app's delayed messages with this id, if and when the handler commits."""
        self._work.add_effect("ctx.cancel")
        self._work.outgoing.append(Cancel(checked_id(id)))

    def key(self, step: str, input: Any = None) -> str:
        """An idempotency key for an external call. The same input gives it on every attempt."""
        self._work.check_open()
        return idempotency_key(self._work.claim.key, step, hash_of_input(self._work, step, input))


class Context(_BaseContext[State]):
    """The `ctx` of an async handler. It cannot be used after the attempt has ended."""

    __slots__ = ()

    @property
    def db(self) -> Database:
        """The handler's transaction, for reading and for writes whose results you need."""
        return Database(self._work)

    @overload
    async def step(
        self,
        name: str,
        act: Callable[[str], Any],
        *,
        returns: type[T],
        **options: Unpack[CallOptions],
    ) -> T: ...

    @overload
    async def step(
        self, name: str, act: Callable[[str], Any], **options: Unpack[StepOptions]
    ) -> Any: ...

    @_must_be_awaited("ctx")
    async def step(
        self, name: str, act: Callable[[str], Any], **options: Unpack[StepOptions]
    ) -> Any:
        """Make an external call once, and return its result on every attempt.

        `act` is called with an idempotency key, unless the step log shows that an earlier attempt
        has made the call. Its result is logged as JSON.
        """
        await self._work.guards.pause_if_over()
        call = StepCall(self._work, name, act, **options)
        return await _run(
            self._work, name, call, asyncio.current_task() is self._work.deadline.task
        )


async def _run(work: UnitOfWork, name: str, call: StepCall, by_handler: bool) -> Any:
    """`by_handler` says that the caller is not a task or a thread that the handler started."""
    if not by_handler or work.guards.awaited_step:
        return await call.run()
    work.guards.awaited_step = name
    try:
        return await call.run()
    finally:
        work.guards.awaited_step = None


class SyncDatabase:
    """`Database`, for a handler that runs in a thread."""

    def __init__(self, work: UnitOfWork, wait: Callable[..., Any]) -> None:
        self._db = Database(work)
        self._wait = wait

    def execute(self, sql: str, *args: Any) -> int:
        return int(self._wait(self._db.execute, sql, *args))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._wait(self._db.executemany, sql, list(map(snapshot, rows)))

    def copy(
        self, table: str, rows: Iterable[Sequence[Any]], columns: Sequence[str] | None = None
    ) -> None:
        self._wait(self._db.copy, table, list(map(snapshot, rows)), columns)

    def fetch(self, sql: str, *args: Any) -> list[Any]:
        return list(self._wait(self._db.fetch, sql, *args))

    def fetchrow(self, sql: str, *args: Any) -> Any:
        return self._wait(self._db.fetchrow, sql, *args)

    def fetchval(self, sql: str, *args: Any) -> Any:
        return self._wait(self._db.fetchval, sql, *args)

    def connection(self) -> Any:
        return self._wait(self._db.connection)


class SyncContext(_BaseContext[State]):
    """The `ctx` of a `def` handler: a `Context` whose methods block."""

    __slots__ = ("_bridge",)

    def __init__(self, work: UnitOfWork, routers: Routers = ()) -> None:
        super().__init__(work, routers)
        self._bridge = Bridge("a `def` handler's ctx")

    @property
    def db(self) -> SyncDatabase:
        """The handler's transaction, for reading and for writes whose results you need."""
        return SyncDatabase(self._work, self._wait)

    @overload
    def step(
        self,
        name: str,
        act: Callable[[str], Any],
        *,
        returns: type[T],
        **options: Unpack[CallOptions],
    ) -> T: ...

    @overload
    def step(self, name: str, act: Callable[[str], Any], **options: Unpack[StepOptions]) -> Any: ...

    def step(self, name: str, act: Callable[[str], Any], **options: Unpack[StepOptions]) -> Any:
        """The blocking form of `Context.step`."""
        call = StepCall(self._work, name, act, **options)
        work, by_handler = self._work, handling.get() is not None
        return self._wait(
            lambda: work.guards.expect("ctx.step", _run(work, name, call, by_handler))
        )

    def _wait(self, call: Callable[..., Awaitable[T]], *args: Any) -> T:
        # Even the call is made on the loop, as `Guards.expect` takes no lock.
        async def on_loop() -> T:
            return await call(*args)

        return self._bridge.wait(on_loop())


class _OfBatch(_BaseContext[State]):
    """Members differ from run to run, so whatever is tied to one message is refused."""

    __slots__ = ()

    @property
    def message(self) -> NoReturn:
        """Raises, since a batch has several messages. Use `messages`."""
        raise UsageError("a batch has several messages, so no ctx.message. Use ctx.messages.")

    def reject(self, message: Message, why: str) -> None:
        """Make one message a dead letter. This run is rolled back, and the others run again."""
        work = self._work
        work.check_open()
        if not isinstance(message, Message) or message not in work.messages:
            raise work.mark_failed(
                UsageError(
                    f"ctx.reject got a {type(message).__name__} that is not in this batch. "
                    "Pass one of ctx.messages."
                )
            )
        work.blamed.setdefault(work.messages.index(message), work.mark_failed(Reject(why)))

    def step(self, name: str, act: Callable[[str], Any], **options: Any) -> NoReturn:
        """Raises, since a batch holds different messages on each attempt."""
        self._refuse("ctx.step")

    def key(self, step: str, input: Any = None) -> NoReturn:
        """Raises, since a batch holds different messages on each attempt."""
        self._refuse("ctx.key")

    def _refuse(self, call: str) -> NoReturn:
        raise self._work.mark_failed(
            UsageError(
                f"{call} cannot be used in a batch, whose members differ from run to run. "
                "Publish the batch with ctx.publish, and call from a handler without batch=."
            )
        )


class BatchContext(_OfBatch[State], Context[State]):
    """The `ctx` of an async batch handler."""

    __slots__ = ()


class SyncBatchContext(_OfBatch[State], SyncContext[State]):
    """The `ctx` of a `def` batch handler: a `BatchContext` whose methods block."""

    __slots__ = ()
