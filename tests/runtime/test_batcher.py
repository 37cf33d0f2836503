import asyncio

import pytest

from semel.runtime.batcher import Batcher


async def test_what_gathers_during_one_round_trip_goes_in_the_next():
    batches, sending, reply = [], asyncio.Event(), asyncio.Event()

    async def send(items):
        batches.append(items)
        sending.set()
        await reply.wait()
        return [-item for item in items]

    batcher = Batcher(send, asyncio.create_task)
    answers = [batcher.submit(1)]
    await sending.wait()
    answers += [batcher.submit(item) for item in (2, 3, 4)]
    answers.pop().cancel()
    reply.set()
    assert await asyncio.gather(*answers) == [-1, -2, -3]
    assert batches == [[1], [2, 3, 4]]


async def test_heavy_items_go_in_small_batches():
    async def send(items):
        return [len(items)] * len(items)

    batcher = Batcher(send, asyncio.create_task)
    assert await asyncio.gather(*(batcher.submit(n, 8 * 2**20) for n in range(5))) == [
        2,
        2,
        2,
        2,
        1,
    ]


async def test_failed_batch_fails_its_own_items_only():
    async def send(items):
        return [1 / item for item in items]

    batcher = Batcher(send, asyncio.create_task)
    with pytest.raises(ZeroDivisionError):
        await batcher.submit(0)
    assert await batcher.submit(1) == 1
