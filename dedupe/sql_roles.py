"""What PostgreSQL and SQLite do alike: the operations that are one statement on either.

Each store's `roles` module completes these classes with what takes a transaction, since one store
awaits its statements and the other runs them on a thread.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import orjson
from msgspec.structs import astuple

from semel.dedupe.formats import id_bytes, span_of, storable
from semel.dedupe.model import (
    GONE_FOR,
    Bookmark,
    Claim,
    Filter,
    FlowControl,
    GoneWorker,
    Group,
    Member,
    Record,
    Registration,
    Step,
)

Fields = dict[str, Any]
"""A row by column name, with values of the types that the model has."""

BEGINNING = datetime.min.replace(tzinfo=UTC)


class Tables(Protocol):
    """Runs statements by name, each call as one transaction. Parameters are `$1`, `$2`, ..."""

    app: str
    sql: dict[str, str]

    async def read(self, name: str, *args: Any) -> list[Fields]: ...

    async def read_by_index(self, name: str, *args: Any) -> list[Fields]:
        """As `read`, for a statement that must not scan a table whatever the statistics say."""

    async def change(self, name: str, *args: Any) -> list[Fields]: ...

    async def change_in_turn(self, names: Sequence[str], *args: Any) -> list[Fields]:
        """Run statements while no other such call of the app does. Returns the last one's rows."""

    async def change_each(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        """Run a statement for each row of arguments, and say how many rows it returned in all."""


def step_rows(dead_letter: Record, steps: Iterable[Step]) -> list[tuple[Any, ...]]:
    """The arguments of `add_step`."""
    return [(dead_letter.key, dead_letter.life, *astuple(step)) for step in steps]


def as_read(dead_letter: Record) -> tuple[bytes, datetime | None]:
    """The arguments of `still_dead`, which a change must match, lest it has failed again since."""
    return dead_letter.key, dead_letter.changed_at


T = TypeVar("T", bound=Tables)


class Role(Generic[T]):
    def __init__(self, tables: T) -> None:
        self._tables = tables
        self._app = tables.app


class SqlDeadLetters(Role[T]):
    async def page(self, where: Filter, after: Record | None, limit: int) -> list[Record]:
        start = (after.changed_at, after.key) if after else (where.since or BEGINNING, b"")
        rows = await self._tables.read("dead_letter_page", *self._matching(where), *start, limit)
        return [Record(**row) for row in rows]

    async def summary(self, where: Filter) -> list[Group]:
        return [Group(**row) for row in await self._tables.read("summary", *self._matching(where))]

    async def set_causes(self, dead_letters: Sequence[Record]) -> None:
        await self._change_each("set_cause", dead_letters, "cause")

    async def unresolved(
        self, handler: str | None, after: Record | None, limit: int
    ) -> list[Record]:
        start = (after.changed_at, after.key) if after else (BEGINNING, b"")
        rows = await self._tables.read_by_index("unresolved", self._app, handler, *start, limit)
        return [Record(**row) for row in rows]

    async def replay(self, dead_letters: Sequence[Record]) -> int:
        return await self._change_each("replay", dead_letters, "envelope")

    async def _change_each(self, name: str, dead_letters: Sequence[Record], field: str) -> int:
        in_lock_order = sorted(dead_letters, key=attrgetter("key"))
        rows = [(*as_read(one), getattr(one, field)) for one in in_lock_order]
        return await self._tables.change_each(name, rows)

    async def edit(self, dead_letter: Record, envelope: bytes) -> bool:
        args = *as_read(dead_letter), dead_letter.envelope, envelope
        return bool(await self._tables.change("edit", *args))

    def _matching(self, where: Filter) -> tuple[Any, ...]:
        return (
            *(self._app, where.handler, storable(where.topic), where.reason),
            *(storable(where.error), id_bytes(where.message_id), where.since, where.until),
            *(where.cause, where.any_case),
        )


class SqlOrphans(Role[T]):
    async def dismiss(self, orphans: Sequence[Record]) -> int:
        in_lock_order = sorted((one.key, one.owner) for one in orphans)
        return await self._tables.change_each("dismiss", in_lock_order)


class SqlSteps(Role[T]):
    async def finish(self, claim: Claim, step: Step, result: bytes) -> bytes:
        intent = step.name, step.input, step.key, claim.token, step.began_at
        [row] = await self._tables.change("finish_step", claim.key, claim.life, *intent, result)
        return bytes(row["result"])

    async def abandon(self, claim: Claim, name: str, *, clear: bool) -> None:
        statement = "clear_step" if clear else "end_step"
        await self._tables.change(statement, claim.key, claim.life, name, claim.token)


class SqlSchedules(Role[T]):
    async def read(self) -> tuple[dict[str, Bookmark], datetime]:
        rows = await self._tables.read("bookmarks", self._app)
        stored = {row["name"]: Bookmark(row["version"], row["data"]) for row in rows if row["name"]}
        return stored, rows[0]["now"]


class SqlWorkers(Role[T]):
    """A dead worker's row gets another id and app, so that no release takes it for a live one."""

    async def beat(self, worker: str, stats: bytes = b"") -> bool:
        return bool(await self._tables.change("beat", worker, stats))

    async def deregister(self, process: str, *, died: bool = False) -> None:
        if died:
            await self._declare_dead("process_died", process)
        else:
            await self._tables.change("deregister", self._app, process)

    async def gone(self, limit: int) -> list[GoneWorker]:
        rows = await self._tables.read("gone", self._app, span_of(GONE_FOR), limit)
        for row in rows:
            row.update(id=_live_id(row), held=orjson.loads(row["held"] or "{}"))
        return [GoneWorker(**row) for row in rows]

    async def _declare_dead(self, statement: str, *args: Any) -> list[Member]:
        rows = await self._tables.change(statement, self._app, *args)
        if rows:
            await self._tables.change("forget_gone", self._app, span_of(GONE_FOR))
        _, *others = Member.__struct_fields__
        return [Member(_live_id(row), *(row[name] for name in others)) for row in rows]

    async def members(self) -> list[Member]:
        return [Member(**row) for row in await self._tables.read("members", self._app)]

    def _row(self, member: Member) -> tuple[Any, ...]:
        """The arguments of `join`."""
        place = member.process, member.host, member.pid
        return self._app, member.id, *place, member.handlers, member.lease, member.score


def _live_id(gone: Fields) -> str:
    return str(gone["id"]).rpartition(" (gone ")[0]


class SqlHandlers(Role[T]):
    async def remember(self, handlers: Sequence[Registration]) -> None:
        in_lock_order = sorted(handlers, key=attrgetter("name"))
        rows = [(self._app, *astuple(handler)) for handler in in_lock_order]
        await self._tables.change_each("remember", rows)

    async def known(self) -> list[Registration]:
        return [Registration(**row) for row in await self._tables.read("known", self._app)]

    async def has_due(self, name: str) -> bool:
        return bool(await self._tables.read("has_due", self._app, name))


class SqlFlowControls(Role[Tables]):
    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        controls = {}
        for row in await self._tables.read("flow_controls", self._app):
            now, handler = row.pop("now"), row.pop("handler")
            if handler is not None:
                controls[handler] = FlowControl(**row)
        return controls, now

    async def swap(self, handler: str, control: FlowControl) -> bool:
        statement = "create_flow_control" if control.version == 1 else "swap_flow_control"
        return bool(await self._tables.change(statement, self._app, handler, *astuple(control)))
