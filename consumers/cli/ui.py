"""`semel ui`."""

import asyncio
from contextlib import suppress
from typing import Annotated

import typer

from semel.cli.output import note
from semel.cli.target import connected
from semel.dashboard.access import Access
from semel.dashboard.monitor import Monitor
from semel.processes.program import cancel_on_sigterm
from semel.processes.serving import address_of, listening, require_extra
from semel.runtime.services import Services

Http = Annotated[
    str,
    typer.Option("--http", envvar="SEMEL_UI_HTTP", metavar="HOST:PORT", help="Where to listen."),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="SEMEL_UI_TOKEN",
        metavar="TEXT",
        help="What a visitor must give. Needed on any address but loopback.",
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        envvar="SEMEL_UI_ALLOW_HOST",
        metavar="NAME",
        help="A host name by which browsers reach it. Repeatable; needs a token.",
    ),
]


@connected
async def ui(
    services: Services, http: Http = "127.0.0.1:7363", token: Token = None, names: Names = None
) -> None:
    """Serve the dashboard."""
    address = address_of(http)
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
