"""`semel ui`."""

import asyncio
import os
from contextlib import suppress
from typing import Annotated

import typer

from semel.cli.options import connected
from semel.cli.output import note
from semel.dashboard.access import Access
from semel.dashboard.monitor import Monitor
from semel.processes.program import cancel_on_sigterm
from semel.processes.serving import address_of, listening, require_extra
from semel.runtime.services import Services

Http = Annotated[
    str,
    typer.Option(
        "--http", envvar="SEMEL_UI_HTTP", metavar="HOST:PORT", help="The address to listen on."
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="SEMEL_UI_TOKEN",
        metavar="TEXT",
        help="The access token for visitors. Required except on loopback.",
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        envvar="SEMEL_UI_ALLOW_HOST",
        metavar="NAME",
        help="A host name that browsers may use. Needs --token. Repeatable.",
    ),
]


@connected
async def ui(
    services: Services, http: Http = "127.0.0.1:7363", token: Token = None, names: Names = None
) -> None:
    """Serve the web dashboard."""
    address = address_of(http)
    # Typer takes an empty variable for an unset one, and a failed `$(...)` would open the door.
    token = os.environ.get("SEMEL_UI_TOKEN") if token is None else token
    access = Access(address.host, token, names or ())
    require_extra("the dashboard", "dashboard", "aiohttp")
    from semel.dashboard.server import application

    cancel_on_sigterm()
    monitor = Monitor(services)
    with suppress(asyncio.CancelledError):
        await monitor.start()
        async with listening(application(services, monitor, access), address) as bound:
            note(f"The dashboard of {services.definition.name} is at http://{bound}/")
            await monitor.run()
