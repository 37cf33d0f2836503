"""The first source of messages: a broker's queue."""

import asyncio
from collections.abc import Sequence
from functools import partial

from semel.brakes import Flow
from semel.brokers.contract import Broker, Delivery
from semel.handler import Queue
from semel.runtime.batcher import Batcher
from semel.runtime.braking import Braking
from semel.runtime.pipeline import Pipeline
from semel.runtime.reconnect import Link
from semel.runtime.tasks import Spawn

_TO_SETTLE = 2.0
"""Seconds that deliveries get before their consumer closes. Later ones return as duplicates."""
_LINGER = 30e-6
"""Seconds for each message of the prefetch: too short for any handler to run out of work."""
_LONGEST_LINGER = 0.03


class Intake:
    def __init__(
        self, broker: Broker, link: Link, queue: Queue, name: str, brakings: Sequence[Braking]
    ) -> None:
        self._new_consumer = partial(broker.consumer, queue.subscription, name)
        self._consumer = self._new_consumer(queue.prefetch)  # it connects only if read from
        self._prefetch = queue.prefetch
        self._probe = partial(broker.backlog, queue.subscription)
        self._link = link
        self._brakings = brakings
        self._acks = Batcher(self._ack_all, self._linger)
        self._unacknowledged = 0
        self._flow_changed = asyncio.Event()
        for braking in brakings:
            braking.watchers.append(self._flow_changed.set)

    async def feed(self, pipeline: Pipeline, spawn: Spawn) -> None:
        """Read as the brakes allow. Under one the consumer closes, and the broker keeps all."""
        while True:
            flow = self._flow()
            tasks = [asyncio.create_task(self._until_flow_leaves(flow))]
            if flow:
                self._consumer = self._new_consumer(self._prefetch if flow is Flow.FULL else 1)
                tasks.append(asyncio.create_task(self._read(pipeline, spawn)))
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
            await self._let_settle()
            await self._consumer.close()

    async def close(self) -> None:
        await self._acks.close()
        await self._consumer.close()

    async def _read(self, pipeline: Pipeline, spawn: Spawn) -> None:
        while True:
            deliveries = await self._link.wait(self._consumer.receive, self._probe)
            deliveries = await pipeline.quarantine.screen(deliveries, self._ack_now)
            self._unacknowledged += len(deliveries)
            for delivery in deliveries:
                spawn(pipeline.from_broker(delivery, self._acks.submit))

    async def _ack_now(self, deliveries: list[Delivery]) -> None:
        await self._link.call(lambda: self._consumer.ack(deliveries))

    async def _ack_all(self, deliveries: list[Delivery]) -> list[None]:
        await self._ack_now(deliveries)
        self._unacknowledged -= len(deliveries)
        return [None] * len(deliveries)

    def _linger(self, gathered: int) -> float:
        """How long acknowledgements wait for company: only while plenty of work is at hand.

        The broker refills the prefetch by as many as are acknowledged. So small batches here would
        make small batches of claims and commits too.
        """
        is_plenty = self._unacknowledged - gathered > 0.75 * self._prefetch
        return min(self._prefetch * _LINGER, _LONGEST_LINGER) if is_plenty else 0

    def _flow(self) -> Flow:
        return min(braking.flow for braking in self._brakings)

    async def _until_flow_leaves(self, flow: Flow) -> None:
        while self._flow() is flow:
            self._flow_changed.clear()
            await self._flow_changed.wait()

    async def _let_settle(self) -> None:
        give_up = asyncio.get_running_loop().time() + _TO_SETTLE
        while self._unacknowledged and asyncio.get_running_loop().time() < give_up:
            await asyncio.sleep(0.02)
