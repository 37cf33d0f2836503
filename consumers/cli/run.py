"""`semel run`."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

from semel.api.definition import Definition
from semel.app import definition_of
from semel.cli.options import Target, targeted
from semel.errors import UsageError, seconds
from semel.monitoring.logs import LogFormat, configure_logging, report_end
from semel.processes.child import Assignment
from semel.processes.program import TO_CLOSE, Process, Program
from semel.processes.serving import Address, address_of, require_extra
from semel.processes.supervisor import TO_CLOSE_ALL, Supervisor
from semel.runtime.worker import RunOptions, Worker

_SHORTEST_LEASE = 0.1


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _option(name: str, help: str, **more: Any) -> Any:
    variable = "SEMEL_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=help, **more)


Reference = Annotated[
    str | None, typer.Argument(metavar="MODULE:ATTR", help="The app. The same as --app.")
]
Processes = Annotated[
    int | None,
    _option("processes", "Run N worker processes, and restart any that die.", metavar="N", min=1),
]
Concurrency = Annotated[
    int | None,
    _option(
        "concurrency",
        "How many messages each handler runs at once, per process.",
        metavar="N",
        min=1,
    ),
]
Only = Annotated[
    list[str] | None,
    _option("only", "Consume only this handler's queue. Repeatable.", metavar="HANDLER"),
]
Lease = Annotated[
    float,
    _option(
        "lease", "How long a worker may miss heartbeats before others take over.", metavar="SECONDS"
    ),
]
Grace = Annotated[
    float,
    _option("grace", "How long running handlers get to finish at shutdown.", metavar="SECONDS"),
]
Drain = Annotated[bool, _option("drain", "Exit once no message is left.")]
DueOnly = Annotated[
    bool, _option("due-only", "With --drain: do not wait for timers and retries not yet due.")
]
Reload = Annotated[bool, _option("reload", "Restart when a Python file changes.")]
Http = Annotated[
    str | None,
    _option("http", "Serve /healthz, /readyz and /metrics at this address.", metavar="HOST:PORT"),
]
Format = Annotated[LogFormat, _option("log-format", "The format of the log, which goes to stderr.")]
Verbosity = Annotated[Level, _option("log-level", "The lowest level to log.", case_sensitive=False)]


@targeted
def run(
    target: Target,
    reference: Reference = None,
    processes: Processes = None,
    concurrency: Concurrency = None,
    only: Only = None,
    lease: Lease = RunOptions.lease,
    grace: Grace = RunOptions.grace,
    drain: Drain = False,
    due_only: DueOnly = False,
    reload: Reload = False,
    http: Http = None,
    log_format: Format = "text",
    log_level: Verbosity = Level.INFO,
) -> None:
    """Start a worker that runs the app's handlers.

    SIGTERM or Ctrl-C lets running handlers finish first. A second signal interrupts them.
    """
    configure_logging(log_format, log_level)
    if drain and reload:
        raise UsageError("--drain exits when done, and --reload never does. Give one of the two.")
    if due_only and not drain:
        raise UsageError("--due-only applies to --drain. Give --drain too.")
    lease, grace = seconds(lease, "--lease"), seconds(grace, "--grace", zero=True)
    if lease < _SHORTEST_LEASE:
        raise UsageError(f"--lease {lease:g} is too short. Give {_SHORTEST_LEASE} or more.")
    handlers = tuple(name for names in only or () for name in names.split(",") if name)
    options = RunOptions(lease, grace, drain, handlers, concurrency, due_only=due_only)
    supervised = bool(processes or reload)
    address = address_of(http) if http else None

    process = Process(grace, TO_CLOSE_ALL if supervised else TO_CLOSE)
    target = replace(target, app=reference or target.app)
    app = definition_of(target.load())
    program: Worker | Supervisor
    if supervised:
        urls = target.broker, target.store
        assignment = Assignment(
            target.reference, *urls, options, log_format, log_level, pulses=bool(address)
        )
        program = Supervisor(app, assignment, processes or 1, reload)
    else:
        program = Worker(app, options)
    process.run(_monitored(program, app, address) if address else program, report_end)


def _monitored(program: Worker | Supervisor, app: Definition, address: Address) -> Program:
    require_extra("--http", "prometheus", "aiohttp", "prometheus_client")
    from semel.processes.endpoints import Monitored

    if isinstance(program, Supervisor):
        return Monitored(program, program.totals, app, address)
    program.counters.measure_all()
    return Monitored(program, program.counters.totals, app, address)
