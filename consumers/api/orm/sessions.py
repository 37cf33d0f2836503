"""A SQLAlchemy session inside a message's transaction.

Its commit only flushes. Its rollback cannot be honoured, since the transaction also holds what
the handler did through `ctx`, so a handler that goes on after one fails.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from sqlalchemy import event, inspect
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction

from semel.api import threads
from semel.api.orm.dialects import Wait, engine_for
from semel.api.reruns import same
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Write
from semel.errors import UsageError

_within_flush = ContextVar("semel.within_flush", default=False)
"""Tells a call that a flush listener makes from one that another task makes meanwhile."""


class Joined:
    """One attempt's session, and the order between its changes and those made through `ctx`."""

    session: Any
    """What the handler gets."""
    wait: Wait
    """Runs a coroutine from within SQLAlchemy's blocking code."""
    _call: Callable[[Callable[[], None]], Awaitable[None]]
    """Runs that blocking code from a coroutine."""

    def __init__(self, work: UnitOfWork, kind: Any) -> None:
        self.work = work
        self.behind: list[Write] = []
        """Writes that were staged after changes which the session has yet to flush."""
        self._ahead: list[object] = []
        """Those changes."""
        self._noticed: list[object] | None = None
        """Its edits when it was last asked for them, if it ever was."""
        self.flushing = self._abandoned = False
        self._turn = asyncio.Lock()
        self._sync = self._open_sync(kind) if issubclass(kind, Session) else self._open_async(kind)
        self._sync.joined = self

    def _open_sync(self, kind: Any) -> "_JoinedSession":
        self.wait = threads.Bridge("a plain Session").wait
        self._call = threads.call
        self.session = session = _joined_class(kind)(bind=engine_for(self), expire_on_commit=False)
        return session

    def _open_async(self, kind: Any) -> "_JoinedSession":
        # Here, since these need greenlet, and a plain Session does not.
        from sqlalchemy.ext.asyncio import AsyncEngine
        from sqlalchemy.util import await_only, greenlet_spawn

        self.wait, self._call = await_only, greenlet_spawn
        self.session = kind(
            bind=AsyncEngine(engine_for(self)),
            sync_session_class=_joined_class(kind.sync_session_class),
            expire_on_commit=False,
        )
        session: _JoinedSession = self.session.sync_session
        return session

    def stage(self, write: Write) -> None:
        if not self.behind:
            self._ahead = self._sync.changes()
        if self._ahead:
            self.behind.append(write)
        else:
            self.work.writes.append(write)

    async def flush(self) -> None:
        if self.flushing and _within_flush.get():
            return  # The flush waits for its listener, and may be what holds the turn.
        async with self._turn:
            if not self.flushing and (self.behind or self._sync.autoflush):
                await self._call(self._sync.flush)

    async def finish(self) -> None:
        if not self._abandoned:
            await self._call(self._sync.flush)
            await self._call(self._sync.commit)
        if self._abandoned:
            raise UsageError(
                "the session was rolled back, or closed with changes, and the handler went on. "
                "Raise to undo the whole message, or use session.begin_nested() to undo a part."
            )

    def flush_in_order(self, flush: Callable[[], None]) -> None:
        if self.behind and not same(self._ahead, self._sync.changes()):
            raise UsageError(
                "the session was changed both before and after a ctx.stage, and one flush cannot "
                "keep that order. Call session.flush() before that ctx.stage."
            )
        if self._noticed is not None:
            self.notice_changes()
            self._noticed = []
        self.flushing = True
        outside = _within_flush.set(True)
        try:
            flush()
        finally:
            _within_flush.reset(outside)
            self.flushing = False
        self.work.writes += self.behind
        self.behind = []

    def catch_up(self) -> None:
        """Before a statement, which need not autoflush, and must not overtake a staged write."""
        if self.behind and not self.flushing:
            self._sync.flush()

    def abandon(self) -> None:
        self._abandoned = True

    def has_unflushed(self) -> bool:
        return not self.flushing and bool(self.behind or self._sync.changes())

    def notice_changes(self) -> None:
        before, self._noticed = self._noticed or [], self._sync.edits()
        if self._noticed and not same(before, self._noticed) and not self.work.is_over:
            self.work.add_effect("the session", traceable=False)


class _JoinedSession(Session):
    joined: Joined

    def changes(self) -> list[object]:
        """What a flush would write, as objects and their values."""
        changed = [*self.new, *self.dirty]
        values = [value for one in changed for value in inspect(one).dict.values()]
        return [*changed, *values, *self.deleted]

    def edits(self) -> list[object]:
        """As `changes`, but the same after an attribute has only been loaded."""
        changed = [*self.new, *self.dirty]
        histories = [field.history for one in changed for field in inspect(one).attrs]
        values = [value for one in histories for value in (*one.added, *one.deleted)]
        return [*self.new, *values, *self.deleted]

    def flush(self, *args: Any, **options: Any) -> None:
        flush = super().flush
        self.joined.flush_in_order(lambda: flush(*args, **options))

    def close(self) -> None:
        self._give_up()
        super().close()

    def reset(self) -> None:
        self._give_up()
        super().reset()

    def invalidate(self) -> None:
        self._give_up()
        super().invalidate()

    def _give_up(self) -> None:
        if self.changes():
            self.joined.abandon()


@cache
def _joined_class(kind: type[Session]) -> type[_JoinedSession]:
    """A subclass of the handler's own kind of session, so that no listener touches the app's."""
    subclass = type(kind.__name__, (_JoinedSession, kind), {})

    @event.listens_for(subclass, "before_attach")
    def check_change(session: _JoinedSession, instance: object) -> None:
        if not session.joined.flushing:
            session.joined.work.add_effect("the session")

    @event.listens_for(subclass, "do_orm_execute")
    def keep_order(state: ORMExecuteState) -> None:
        session: Any = state.session
        session.joined.catch_up()

    @event.listens_for(subclass, "after_transaction_create")
    def begin(session: _JoinedSession, transaction: SessionTransaction) -> None:
        if transaction.nested:
            session.connection()  # sets the savepoint now, ahead of all that `ctx` does within it

    @event.listens_for(subclass, "after_rollback")
    def notice_rollback(session: _JoinedSession) -> None:
        if not session.in_nested_transaction():
            session.joined.abandon()

    return subclass
