"""At the moment of each acknowledgement, the effect is committed or the whole message is stored."""

import asyncio

import pytest
from msgspec.structs import replace

from semel import Reject, Retry, RetryLater
from semel.brokers.contract import RawMessage
from semel.dedupe.model import Filter
from semel.messages.envelope import decode_envelope
from semel.messages.identity import record_key, unread_key
from tests.waiting import eventually


class Witness:
    """Stands between a worker and its broker, and looks at the store before each ack."""

    def __init__(self, trial, redelivered):
        self.trial, self.redelivered, self.saw = trial, redelivered, []

    async def watch(self, worker):
        new_consumer = worker.services.broker.consumer

        def consumer(*arguments):
            return Watched(new_consumer(*arguments), self)

        worker.services.broker.consumer = consumer
        await worker.run()

    async def look(self, raw):
        store, id = self.trial.store, raw.message_id
        keys = [record_key("shop", "book", id or ""), unread_key("shop", "shop.book", id, raw)]
        keys += [
            dead_letter.key for dead_letter in await store.dead_letters.page(Filter(), None, 10)
        ]
        records = await store.records.find(keys)
        if any(one.envelope and decode_envelope(one.envelope).raw == raw for one in records):
            self.saw.append("stored")
        else:
            self.saw.append("committed" if id in await self.trial.ledger() else "nothing")


class Watched:
    def __init__(self, consumer, witness):
        self._consumer, self._witness = consumer, witness

    def __getattr__(self, name):
        return getattr(self._consumer, name)

    async def receive(self):
        deliveries = await self._consumer.receive()
        return [replace(one, redelivered=self._witness.redelivered) for one in deliveries]

    async def ack(self, deliveries):
        for delivery in deliveries:
            await self._witness.look(delivery.raw)
        await self._consumer.ack([replace(one, redelivered=False) for one in deliveries])


def message(does, id="m-1", topic="t", **more):
    body = does if isinstance(does, bytes) else b'{"does": "%s"}' % does.encode()
    return RawMessage(topic, body, id, "application/json", headers={"trace": "kept"}, **more)


def same(message):
    return message.payload


COMMITTED, STORED = "committed", "stored"
PATHS = {
    "staged": ({}, [message("stage")], [COMMITTED]),
    "direct": ({}, [message("direct")], [COMMITTED]),
    "copy of a done one": ({}, [message("stage")] * 2, [COMMITTED] * 2),
    "failed": ({}, [message("fail")], [STORED]),
    "copy of a failed one": ({}, [message("fail")] * 2, [STORED] * 2),
    "failed write": ({}, [message("miswrite")], [STORED]),
    "timed out": ({"timeout": 0.05}, [message("hang")], [STORED]),
    "deferred": ({}, [message("defer")], [STORED]),
    "rejected": ({}, [message("reject")], [STORED]),
    "invalid": ({}, [message(b"[]")], [STORED]),
    "undecodable": ({}, [message(b"{")] * 2, [STORED] * 2),
    "too large": ({}, [message(b" " * 2000)], [STORED]),
    "no id": ({}, [message("stage", id=None)], [STORED]),
    "conflict": ({}, [message("fail"), message("stage")], [STORED] * 2),
    "ignored conflict": (
        {"on_conflict": "ignore"},
        [message("stage"), message("fail")],
        [COMMITTED] * 2,
    ),
    "ordered": ({"order_by": "does"}, [message("hang")] * 2, [STORED] * 2),
    "skipped": ({"when": lambda message: False}, [message("stage")], ["nothing"]),
    "redelivered": ({}, [message("hang")], [STORED]),
    "redelivered, unread": ({"decode": same}, [message("hang")], [STORED]),
}


async def witnessed(trial, options, raw_messages, redelivered=False):
    @trial.app.handler("t", name="book", retry=Retry(first=3600), **options)
    async def book(order: dict, ctx):
        trial.book(ctx, ctx.message.id)
        match order["does"]:
            case "direct":
                await ctx.db.fetchval(*(("LLEN", "ledger") if trial.on_redis else ("select 1",)))
            case "fail":
                raise ValueError
            case "miswrite":
                ctx.stage(*(("INCR", "ledger") if trial.on_redis else ("delete from nowhere",)))
            case "hang":
                await asyncio.Event().wait()
            case "defer":
                raise RetryLater(3600)
            case "reject":
                raise Reject

    witness, worker = Witness(trial, redelivered), trial._worker(grace=0)
    running = asyncio.create_task(witness.watch(worker))
    await worker.started.wait()
    await trial.services.publish(raw_messages)
    return witness, running


@pytest.mark.parametrize("path", PATHS)
async def test_store_has_the_effect_or_the_message_before_the_ack(make_trial, store_url, path):
    options, raw_messages, expected = PATHS[path]
    trial = make_trial(store=store_url, max_body=1000)
    witness, running = await witnessed(trial, options, raw_messages, path.startswith("redelivered"))
    await eventually(lambda: len(witness.saw) == len(expected))
    trial.worker.stop()
    await running
    assert witness.saw == expected


async def test_message_that_a_stop_cuts_short_is_stored_before_the_ack(trial):
    witness, running = await witnessed(trial, {}, [message("hang")])
    await eventually(trial.store.handlers.counts)
    trial.worker.stop()
    await running
    assert witness.saw == [STORED]
