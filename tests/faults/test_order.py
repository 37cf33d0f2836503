import asyncio
import random
import signal
from collections import defaultdict
from functools import partial

import pytest

from semel import App
from tests.faults.sequences import Sequences
from tests.waiting import eventually

MESSAGES, KEYS, FAULTS = 9000, 100, 6


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("broker_url", "store_url"),
    [("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite")],
    indirect=True,
)
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_each_key_takes_effect_in_order_while_workers_are_killed_and_stopped(
    broker_url, store_url, processes
):
    dice, sequences, expected = random.Random(7), Sequences(store_url), defaultdict(list)
    changes = [{"key": f"k{dice.randrange(KEYS)}", "n": n} for n in range(MESSAGES)]
    for change in changes:
        expected[change["key"]].append(change["n"])

    def worker(*options):
        app = "tests.faults.ordered_app:app"
        urls = {"SEMEL_BROKER": broker_url, "SEMEL_STORE": store_url}
        return processes.semel("run", app, "--lease", "2", *options, **urls)

    async def has_applied(count):
        return sum(map(len, (await sequences.read(expected)).values())) >= count

    workers = [worker() for _ in range(3)]
    for each in workers:
        await each.logged("app ordered is running")
    part = MESSAGES // FAULTS
    async with App("producer", broker=broker_url) as producer:
        for start in range(0, MESSAGES, part):
            batch = []
            for n in range(start, start + part):
                batch += [changes[n], changes[dice.randint(0, n)]][: 1 + (dice.random() < 0.2)]
            sending = asyncio.gather(*(producer.publish("changes", c, id=c["n"]) for c in batch))
            await eventually(partial(has_applied, start + 1), 120)
            victim = workers.pop(0)  # in turn, so that the queue's reader is among them
            if dice.random() < 0.5:
                victim.kill()
                workers.append(worker())
            else:
                victim.signal(signal.SIGSTOP)
                await asyncio.sleep(dice.uniform(2.5, 4))  # the fault: a pause past the lease
                victim.signal(signal.SIGCONT)
                workers.append(victim)
            await sending
    assert await worker("--drain").exited(180) == 0
    assert await sequences.read(expected) == expected
