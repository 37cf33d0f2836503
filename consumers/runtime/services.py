"""An app's broker and store, each reached only when first needed."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Self

from semel.api.definition import Definition
from semel.brokers import broker_for
from semel.brokers.contract import Broker, BrokerOptions, RawMessage, Refusal
from semel.dedupe import store_for
from semel.dedupe.contract import Store
from semel.dedupe.model import StoreOptions
from semel.runtime.batcher import Batcher
from semel.runtime.tasks import Tasks

DEFAULT_LEASE = 15.0


class Services:
    """The connections of one event loop."""

    def __init__(
        self,
        definition: Definition,
        lease: float = DEFAULT_LEASE,
        process: str | None = None,
        *,
        create: bool = True,
    ) -> None:
        """Without `create`, a store or an embedded broker that was never set up is refused."""
        self._create = create
        self.definition = definition
        self.lease = lease
        self.process = process or secrets.token_hex(8)
        self._tasks = Tasks(on_failure=lambda: None)  # callers get their own errors
        self.publisher = Batcher(self.publish, self._tasks.spawn)
        """Sends concurrent publishes together."""
        self._broker: Broker | None = None
        self._store: Store | None = None
        self._declared = False
        self._migrated = False

    @property
    def broker(self) -> Broker:
        if not self._broker:
            options = BrokerOptions(self.definition.exchange, self.lease, self.definition.trim)
            self._broker = broker_for(self.definition.url("broker"), options)
            self._restrict(self._broker)
        return self._broker

    @property
    def store(self) -> Store:
        self._store = self._store or self.new_store()
        return self._store

    def now(self) -> datetime:
        """What the times in a message are compared with. The test kit has a clock of its own."""
        return datetime.now(UTC)

    def new_store(self) -> Store:
        """A store with connections of its own, which the caller closes."""
        app = self.definition
        options = StoreOptions(app.name, self.process, app.schema, app.pool_size, self.lease)
        store = store_for(app.url("store"), options)
        self._restrict(store)
        return store

    def _restrict(self, adapter: Broker | Store) -> None:
        if not self._create:
            adapter.forbid_creation()

    async def migrated_store(self) -> Store:
        if not self._migrated:
            await self.store.migrate()
            self._migrated = True
        return self.store

    async def declare(self) -> None:
        if not self._declared:
            for queue in self.definition.queues():
                await self.broker.declare(queue.subscription)
            self._declared = True

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        await self.declare()  # first, so that publishing before the first run loses nothing
        return await self.broker.publish(raw_messages)

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._broker:
            await self._broker.close()
        if self._store:
            await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
