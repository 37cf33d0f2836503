"""`semel demo`."""

from typing import Annotated

import typer

from semel.cli.options import Target
from semel.processes.program import run_loop

Broker = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this broker. Default: a temporary one.")
]
Store = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this store. Default: a temporary one.")
]


def demo(context: typer.Context, broker: Broker = None, store: Store = None) -> None:
    """Run a demo: send duplicates, kill a worker, check the totals.

    It needs no server and no app. It removes whatever it creates on a server.
    """
    from semel.cli.demo.story import tell

    outer: Target = context.obj
    run_loop(tell(broker or outer.broker, store or outer.store))
