"""semel as a guest in a transaction on the user's own connection, such as Django's."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from semel.dedupe.model import Commit, Outgoing
from semel.errors import SemelError


class Guest(Protocol):
    """semel's part in one such transaction. The connection's owner begins and ends it.

    `connection` is that of psycopg, psycopg2 or sqlite3. Methods that are not async block, and
    raise the driver's errors.
    """

    async def take_turn(self) -> None:
        """Wait until the transaction may begin."""

    def end_turn(self) -> None:
        """It has ended. Safe to repeat."""

    def prepare(self, connection: Any) -> None:
        """Set up a connection that has just been opened."""

    def enter(self, connection: Any) -> None:
        """Run first in the transaction. Until `finish`, the database then refuses to commit it."""

    def is_inside(self, connection: Any) -> bool:
        """Whether the connection is still in a transaction. No I/O."""

    def execute(self, connection: Any, statement: str, args: Sequence[Any]) -> Any:
        """Run a statement whose parameters are `$1`, `$2`, ..., and return the cursor."""

    def finish(self, connection: Any, commit: Commit) -> None:
        """Run last: fill the outbox and make the records done, or raise `Fenced`.

        Its writes have been sent. This may commit too; the owner must do so next in any case.
        """

    def judge(self, connection: Any, error: BaseException) -> SemelError | None:
        """What a driver's error stands for, unless it is only that of the handler's statement."""

    async def cut(self, connection: Any) -> None:
        """Roll back and free the locks, although another thread may be using the connection."""

    async def is_same_database(self, ask: Callable[[str], Awaitable[Any]]) -> bool:
        """Whether `ask`, which returns a query's one value, reaches the store's database."""

    def migrate(self, connection: Any) -> None:
        """As `Store.migrate`, within the owner's transaction."""

    def clear(self, connection: Any) -> None:
        """Delete the app's records and outgoing messages, within the owner's transaction."""

    def take_outbox(self, connection: Any) -> list[Outgoing]:
        """For tests: delete the app's outgoing messages, and return them in order."""
