"""Who takes part: how each is sent messages, and how its worker is started."""

import sys
from typing import NamedTuple

_HERE = "benchmarks.contenders"


class Contender(NamedTuple):
    name: str
    producer: str
    """A module that publishes the JSON lines on its stdin, in the contender's own format."""
    worker: tuple[str, ...]
    """Arguments for Python."""
    distinct: int
    """Enough messages for a few seconds of work."""
    style: str = "stage"
    """Which handler runs. All contenders know "stage", one statement, and "two"."""
    connections: int = 0
    """Of a peer, in each of its processes."""
    python: str = sys.executable


def semel(name, distinct, style="stage", *options, app="app"):
    worker = ("-m", "semel", "run", f"{_HERE}.with_semel:{app}", *options)
    return Contender(name, f"{_HERE}.with_semel", worker, distinct, style)


def faststream(connections):
    module = f"{_HERE}.with_faststream"
    name = f"FastStream, {connections} connections"
    return Contender(name, module, ("-m", module, "work"), 4000, connections=connections)


def dramatiq(processes, threads):
    module = f"{_HERE}.with_dramatiq"
    worker = ("-m", "dramatiq", module, f"-p{processes}", f"-t{threads}")
    return Contender(f"Dramatiq, {processes} x {threads} threads", module, worker, 4000)


def celery(processes, module=f"{_HERE}.with_celery"):
    worker = ("-m", "celery", "-A", module, "worker", f"-c{processes}", "--loglevel=ERROR")
    worker += ("--without-gossip", "--without-mingle", "--without-heartbeat")
    return Contender(f"Celery, {processes} processes", module, worker, 1200)


def django_celery(pool, size):
    peer = celery(size, f"{_HERE}.with_django_celery")
    name, worker = f"Celery, {pool} pool of {size}", (*peer.worker, f"--pool={pool}")
    return peer._replace(name=name, worker=worker, distinct=2500, style="orm")


STAGE = semel("semel, `ctx.stage`", 30_000)
TWO = semel("semel, `ctx.stage`", 20_000, "two")
DB = semel("semel, `ctx.db`", 5000, "db")
BATCH = semel("semel, a batch handler", 40_000, "batch")
BATCHING_PEER = faststream(1)._replace(
    name="FastStream's batch mode, with a batched inbox", distinct=40_000, style="batch"
)
BARE = STAGE._replace(name="a bare loop, as the limit", worker=("-m", f"{_HERE}.bare_loop"))
_DJANGO = f"{_HERE}.with_django_semel"
DJANGO = Contender("semel.django", _DJANGO, ("-m", "semel", "run", _DJANGO), 2500, "orm in semel")
DJANGO_PEERS = (django_celery("solo", 1), django_celery("prefork", 2), django_celery("prefork", 4))

# Keep these at the best of CANDIDATES, which `--only peers` compares.
PEERS = (faststream(64), dramatiq(2, 8), celery(4))
DISTANT_PEERS = (faststream(64), dramatiq(2, 8), celery(16))
CANDIDATES = (
    *(faststream(connections) for connections in (8, 16, 32, 64)),
    *(dramatiq(processes, threads) for processes in (1, 2) for threads in (4, 8, 16, 32)),
    *(celery(processes) for processes in (2, 4, 8, 16, 32)),
)
