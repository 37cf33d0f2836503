"""Applying the pause, rate limit and circuit breaker that all workers share through the store."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from semel.api.handler import Handler
from semel.api.policies import BOOKING_AHEAD, Flow, count_runs, flow_of, take_trial, take_turns
from semel.dedupe.contract import FlowControls
from semel.dedupe.model import FlowControl
from semel.runtime.batcher import Batcher
from semel.runtime.job import Runtime

T = TypeVar("T")
Decide = Callable[[FlowControl, datetime], tuple[FlowControl, T]]

log = logging.getLogger("semel")

_POLL = 0.5


async def change_flow_control(
    controls: FlowControls, handler: str, decide: Decide[T]
) -> tuple[FlowControl, datetime, T]:
    """Decide afresh until nobody else has changed it meanwhile."""
    while True:
        stored, now = await controls.read()
        old = stored.get(handler, FlowControl())
        new, answer = decide(old, now)
        if new == old or await controls.swap(handler, new := replace(new, version=old.version + 1)):
            return new, now, answer


class FlowController:
    """This worker's view of one handler's flow control."""

    def __init__(self, handler: Handler, runtime: Runtime) -> None:
        self.handler = handler
        self.control = FlowControl()
        self.flow = Flow.FULL
        self.flow_since = 0.0
        self.watchers: list[Callable[[], None]] = []
        """Called when the flow changes."""
        self._runtime = runtime
        self._turns = Batcher(self._take_turns, runtime.spawn)

    def learn(self, control: FlowControl, now: datetime) -> None:
        if 0 < control.version < self.control.version:  # overtaken by this worker's own change
            return
        before, self.control = self._state(), control
        if self._state() != before:
            level = logging.INFO if self._state() == "running again" else logging.WARNING
            log.log(level, "handler %r is %s", self.handler.name, self._state())
        if (flow := flow_of(control, self.handler.breaker, now)) is not self.flow:
            self.flow, self.flow_since = flow, time.monotonic()
            for watcher in self.watchers:
                watcher()

    async def wait_for_turn(self) -> None:
        """Under a rate limit. It also returns once the message will not be admitted anyway."""
        while self.handler.interval and self.flow and not self._runtime.limiter.stopping:
            wait = await self._turns.submit(None)
            await asyncio.sleep(wait if wait <= BOOKING_AHEAD else min(wait - BOOKING_AHEAD, _POLL))
            if wait <= BOOKING_AHEAD:
                return

    async def admit(self) -> bool:
        if self.flow is Flow.TRICKLE and self.handler.breaker:
            return await self._change(partial(take_trial, self.handler.breaker))
        return self.flow is Flow.FULL

    async def count(self, failed: list[bool]) -> list[bool]:
        """Count runs for the breaker, and say for each whether the breaker is open after it."""
        if not (self.handler.breaker and failed and (any(failed) or self.control.failures)):
            return [False] * len(failed)
        return await self._change(partial(count_runs, self.handler.breaker, failed))

    def _state(self) -> str:
        if self.control.paused:
            return "paused"
        if self.control.open_until and (breaker := self.handler.breaker):
            return f"stopped by its breaker; one message will try every {breaker.cooldown:g} s"
        return "running again"

    async def _take_turns(self, waiting: list[None]) -> list[float]:
        return await self._change(partial(take_turns, self.handler.interval, len(waiting)))

    async def _change(self, decide: Decide[T]) -> T:
        change = partial(
            change_flow_control, self._runtime.store.flow_control, self.handler.name, decide
        )
        control, now, answer = await self._runtime.reconnector.call(change)
        self.learn(control, now)
        return answer


async def read_flow_controls(runtime: Runtime, controllers: Iterable[FlowController]) -> None:
    await runtime.reconnector.call(partial(_read_once, runtime, controllers))


async def _read_once(runtime: Runtime, controllers: Iterable[FlowController]) -> None:
    stored, now = await runtime.store.flow_control.read()
    for controller in controllers:
        controller.learn(stored.get(controller.handler.name, FlowControl()), now)


async def follow_flow_controls(runtime: Runtime, controllers: Iterable[FlowController]) -> None:
    # A rewind does not wait for a dead worker, so one that returns must first learn of the pause.
    runtime.claims.on_rejoin.append(partial(_read_once, runtime, controllers))
    while True:
        await asyncio.sleep(_POLL)
        await read_flow_controls(runtime, controllers)
