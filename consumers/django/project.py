"""The project's app, whose store is a Django database and whose outbox follows `atomic()`."""

import asyncio
import os
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections

from semel.api.context import Context
from semel.api.definition import Definition
from semel.api.handler import Handler
from semel.api.signature import watch_decorators
from semel.app import App, definition_of
from semel.dedupe import store_for
from semel.dedupe.contract import Store
from semel.dedupe.guests import Guest
from semel.dedupe.model import Cancel, Outgoing, StoreOptions
from semel.django.guards import running
from semel.django.provider import DjangoProvider
from semel.errors import Duration, NonRetryable, UsageError
from semel.integrations.transactions import OutboxChange
from semel.messages.outgoing import MessageId, OrderKey


@dataclass
class DjangoDefinition(Definition):
    """Its URLs are worked out at each use, since a test run renames the database."""

    alias: str = "default"
    refusal: str | None = None
    """Why the settings are wrong, if they are."""

    def add(self, handler: Handler) -> None:
        if handler.signature.session and not handler.signature.is_async:
            raise UsageError(
                "it takes a SQLAlchemy session, and runs on Django's connection. "
                "Use Django's ORM, or make it async."
            )
        # Here a handler writes without taking ctx, so any decorator could hide a retry.
        is_wrapped = watch_decorators(handler.function, handler.signature.is_async)
        super().add(replace(handler, signature=replace(handler.signature, is_wrapped=is_wrapped)))

    def url(self, role: str) -> str:
        connection = self.connection()
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        if role == "broker":
            if url := self.broker or os.environ.get("SEMEL_BROKER"):
                return url
            folder = Path.cwd() if is_in_memory else _file_of(connection).parent
            return f"sqlite:///{folder}/.semel/broker.db"
        if is_in_memory and not self.store:
            raise UsageError(
                f"DATABASES[{self.alias!r}] is in memory, where no worker can reach it. "
                "Name a file, or use semel's test harness."
            )
        return self.store or url_of(connection)

    def connection(self) -> Any:
        """This thread's connection to the store's database."""
        if not apps.apps_ready:  # so no handlers have been found, and none would run
            raise UsageError(
                "Django is not set up. Use `manage.py semel`, name the app as "
                "semel.django.worker:app, or call django.setup() first."
            )
        if self.refusal:
            raise UsageError(self.refusal)
        return connections[self.alias]

    def on_own_database(self) -> Definition:
        """For statements on Django's connection, wherever a test has moved the store."""
        return replace(self, store=url_of(self.connection()))

    def unconnected_guest(self) -> Guest:
        """For a transaction on Django's connection outside a worker."""
        return self.unconnected_store().effects.guest()

    def unconnected_store(self) -> Store:
        return _unconnected(url_of(self.connection()), StoreOptions(self.name, schema=self.schema))


class DjangoApp(App):
    """What it publishes goes with the transaction that the caller is in, if there is one."""

    _definition: DjangoDefinition

    def __init__(self, name: str, alias: str, **options: Any) -> None:
        super().__init__(name, **options)
        told = {field.name: getattr(self._definition, field.name) for field in fields(Definition)}
        self._definition = DjangoDefinition(**told, alias=alias)
        self._definition.provider = DjangoProvider.open

    async def publish(self, *args: Any, tx: Any = None, **options: Any) -> str:
        """As `publish_sync`. The caller's transaction is on the thread that runs its queries."""
        if context := self._context(tx):
            return context.publish(*args, **options)
        if tx is None and (tx := await sync_to_async(self._outbox_tx)(*args, **options)):
            return await sync_to_async(super().publish_sync)(*args, tx=tx, **options)
        if tx is None and asyncio.get_running_loop() not in self._open:
            # Django has no place for `async with app`, and each call would make its own connection.
            return await asyncio.to_thread(super().publish_sync, *args, **options)
        return await super().publish(*args, tx=tx, **options)

    def publish_sync(self, *args: Any, tx: Any = None, **options: Any) -> str:
        """In a handler, `ctx.publish`. In `atomic()`, by way of the outbox. Else, at once."""
        if context := self._context(tx):
            return context.publish(*args, **options)
        tx = self._outbox_tx(*args, **options) if tx is None else tx
        return super().publish_sync(*args, tx=tx, **options)

    async def cancel(self, id: MessageId, *, tx: Any = None) -> None:
        if context := self._context(tx):
            context.cancel(id)
        elif tx is None:
            await sync_to_async(self.cancel_sync)(id)
        else:
            await super().cancel(id, tx=tx)

    def cancel_sync(self, id: MessageId, *, tx: Any = None) -> None:
        if context := self._context(tx):
            context.cancel(id)
            return
        if tx is None:
            self._is_in_transaction()
            tx = self._definition.connection()
        super().cancel_sync(id, tx=tx)

    def _outbox_change(self, change: Outgoing | Cancel) -> OutboxChange:
        return OutboxChange(self._definition.on_own_database(), change)

    def _context(self, tx: Any) -> Context | None:
        """That of the running handler, unless the caller has named another transaction."""
        run = running.get()
        is_ours = tx is None or getattr(tx, "alias", None) == self._definition.alias
        if not (run and is_ours):
            return None
        connection = connections[run.alias]
        if connection.in_atomic_block and not (
            run.transaction and run.transaction.django is connection
        ):
            text = (
                "the app was used to publish or cancel in an atomic() block whose rollback could "
                "not undo that, since it is outside the message's transaction. Make the call in a "
                "plain `def` handler's own thread, or after the block."
            )
            raise run.work.mark_failed(NonRetryable("failed", text))
        return Context(run.work)

    def _outbox_tx(
        self,
        topic: str,
        payload: Any,
        id: MessageId | None = None,
        headers: Any = None,
        delay: Duration | None = None,
        *more: Any,
        at: datetime | None = None,
        order_key: OrderKey | None = None,
        **options: Any,
    ) -> Any:
        """Django's connection, if a message with these arguments goes to the outbox."""
        waits = delay or at is not None or order_key is not None
        return self._definition.connection() if self._is_in_transaction() or waits else None

    def _is_in_transaction(self) -> bool:
        """Raises if only another database is, since nothing could be undone with that one."""
        own = self._definition.connection()
        # With AUTOCOMMIT off, the transaction that the caller will commit may be yet to begin.
        if _has_transaction(own) or not (own.connection or own.settings_dict["AUTOCOMMIT"]):
            return True
        for other in filter(_has_transaction, connections.all(initialized_only=True)):
            raise UsageError(
                f"this transaction is on database {other.alias!r}, and the outbox is in "
                f"{own.alias!r}, so a rollback would not undo the call. "
                "Make it in transaction.on_commit."
            )
        return False


def _has_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block or (connection.connection and not connection.autocommit))


def definition_in(app: App) -> DjangoDefinition:
    definition = definition_of(app)
    assert isinstance(definition, DjangoDefinition)
    return definition


def url_of(connection: Any) -> str:
    if connection.vendor == "sqlite":
        return f"sqlite:///{_file_of(connection)}"
    # The rest of Django's parameters are for psycopg, not for libpq.
    given = connection.get_connection_params() | {"prepare_threshold": None}
    given["role"] = connection.settings_dict["OPTIONS"].get("assume_role")
    options = {key: str(one) for key, one in given.items() if isinstance(one, str | int | Path)}
    del options["client_encoding"]
    user, name = (quote(options.pop(key, ""), safe="") for key in ("user", "dbname"))
    if user and "password" in options:
        user += ":" + quote(options.pop("password"), safe="")
    is_plain = "host" in options and not {*options["host"], *options.get("port", "")} & set("/,:@")
    host = ":".join(options.pop(key) for key in ("host", "port") if is_plain and key in options)
    query = urlencode(options, quote_via=quote)
    return f"postgresql://{user and f'{user}@'}{host}/{name}{query and f'?{query}'}"


def _file_of(connection: Any) -> Path:
    name = str(connection.settings_dict["NAME"])
    if name.startswith("file:"):
        name = name.removeprefix("file:").partition("?")[0]
    return Path(name).absolute()


@lru_cache(maxsize=4)
def _unconnected(url: str, options: StoreOptions) -> Store:
    return store_for(url, options)
