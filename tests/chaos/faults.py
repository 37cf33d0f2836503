"""The faults. Each strikes one worker's post, or a server that all of them use."""

import asyncio
import signal
from itertools import islice

from tests.chaos.crew import LEASE

_PAST_THE_LEASE = 2 * LEASE


async def kill(post):
    post.kill()


async def terminate(post):
    post.terminate()


async def deploy(post):
    """The next worker has other options than the one that is killed, and than the others."""
    post.release += 1
    post.kill()


async def pause(post):
    worker = post.worker
    worker.signal(signal.SIGSTOP)
    await asyncio.sleep(_PAST_THE_LEASE)
    worker.signal(signal.SIGCONT)


async def cut_broker(post):
    post.broker.cut()


async def cut_store(post):
    post.store.cut()


async def isolate(post):
    post.store.down()
    await asyncio.sleep(_PAST_THE_LEASE)
    post.store.up()


def restart(server):
    server.restart()


def crash(server):
    server.kill()
    server.start()


# By name: how often in each round, what it strikes, and how.
FAULTS = {
    "kill": (2, "worker", kill),
    "terminate": (2, "worker", terminate),
    "deploy": (3, "worker", deploy),
    "pause": (3, "worker", pause),
    "cut-broker": (2, "worker", cut_broker),
    "cut-store": (2, "worker", cut_store),
    "isolate": (1, "worker", isolate),
    "restart-broker": (1, "broker", restart),
    "crash-broker": (1, "broker", crash),
    "restart-store": (1, "store", restart),
    "crash-store": (1, "store", crash),
}


def applicable(names, store):
    """SQLite has neither a server nor a network."""
    needs_server = {"cut-store", "isolate", "restart-store", "crash-store"}
    return [name for name in names if store != "sqlite" or name not in needs_server]


def schedule(names, count, chance):
    """`count` names, in shuffled rounds, so that no kind is left out by chance."""
    one_round = [name for name in names for _ in range(FAULTS[name][0])]
    rounds = (chance.sample(one_round, len(one_round)) for _ in range(count))
    return list(islice((name for each in rounds for name in each), count))
