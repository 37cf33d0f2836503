"""What SQLite adds to `sql_unfinished`.

The handler that is to be aborted may hold the main file's write lock. So an abort is first a
request in the side file, where the worker finds it and interrupts the handler. Whoever gets the
lock next carries the request over to its record, before that can be claimed again.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from semel.dedupe.model import Claim, Record
from semel.dedupe.sql_roles import Fields
from semel.dedupe.sql_unfinished import SqlUnfinished, not_held
from semel.dedupe.sqlite.roles import SqliteTables


class SqliteUnfinished(SqlUnfinished[SqliteTables]):
    def __init__(self, main: SqliteTables, side: SqliteTables) -> None:
        super().__init__(main)
        self._side = side
        self._db = main.db

    async def revoke(self, record: Record) -> None:
        def revoke(main: Connection) -> None:
            # By itself too: a transaction that carried the request over may have been rolled back.
            self._tables.run(main, "revoke", record.key, record.life)
            self.carry_over(main)

        await self._side.change("add_aborted_owner")
        await self._side.change("request_abort", record.key, record.life)
        await self._db.main.write(revoke)

    def carry_over(self, main: Connection) -> None:
        def drop(side: Connection) -> None:
            for request in requests:
                self._side.run(side, "drop_abort_request", *request)

        if requests := self._db.side.read_blocking(self._side.sql["abort_requests"]):
            for request in requests:
                self._tables.run(main, "revoke", *request)
            self._db.side.write_blocking(drop)

    async def aborted(self) -> list[Record]:
        if await self._side.read("abort_requests"):
            await self._db.main.write(self.carry_over)
        return await super().aborted()

    async def lost(self, claims: Sequence[Claim]) -> list[Claim]:
        requested = {
            (row["record"], row["life"]) for row in await self._side.read("abort_requests")
        }
        keys = [one.key for one in claims if (one.key, one.life) not in requested]

        def holders(main: Connection) -> list[Fields]:
            return [row for key in keys for row in self._tables.run(main, "holders", key)]

        return not_held(claims, await self._db.main.reader.run(holders))
