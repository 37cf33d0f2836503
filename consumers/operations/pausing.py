"""Pausing a handler on all workers, and resuming it."""

from collections.abc import Callable

from msgspec.structs import replace

from semel.dedupe.model import FlowControl
from semel.operations.status import registrations
from semel.runtime.flow_control import change_flow_control
from semel.runtime.services import Services


async def pause(services: Services, handler: str) -> bool:
    """Returns False if it was paused already."""
    return await _change(services, handler, lambda brake: replace(brake, paused=True))


async def resume(services: Services, handler: str) -> bool:
    """End a pause, and close the breaker. Returns False if neither was holding the handler."""

    def released(brake: FlowControl) -> FlowControl:
        is_holding = brake.paused or brake.open_until
        return replace(brake, paused=False, failures=0, open_until=None) if is_holding else brake

    return await _change(services, handler, released)


async def _change(
    services: Services, handler: str, changed: Callable[[FlowControl], FlowControl]
) -> bool:
    store = await services.migrated_store()
    if handler not in await registrations(services):
        services.definition.handler(handler)  # raises, with the choices
    *_, differs = await change_flow_control(
        store.flow_control, handler, lambda brake, _: (changed(brake), changed(brake) != brake)
    )
    return differs
