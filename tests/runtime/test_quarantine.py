"""Messages that are stored unread stay apart from all others, and keep their place."""

import pytest

from semel import Context, Message
from semel.brokers.contract import RawMessage, Subscription
from semel.dedupe.model import ClaimRequest
from semel.messages.envelope import Envelope, encode_envelope
from semel.messages.identity import unread_key


@pytest.mark.parametrize("order", [1, -1])
async def test_foreign_queue_may_be_named_like_another_handler(make_trial, redis_url, order):
    trial, foreign = make_trial(broker=redis_url), Subscription("orders", ("t",))
    await trial.services.broker.declare(foreign)

    async def audit(message: Message, ctx: Context):
        trial.book(ctx, "audit")

    async def orders(message: Message, ctx: Context):
        trial.book(ctx, "orders")
        if ctx.attempt == 1:
            raise OSError("once")

    options = {"queue": "orders", "when": lambda message: True}
    for function, own in [(audit, options), (orders, {})][::order]:
        trial.app.handler("t", **own)(function)
    await trial.drain()
    await trial.app.publish("t", {}, id="m-1")
    earlier = trial.services.broker.consumer(foreign, "earlier", 1)
    await earlier.receive()
    await earlier.close()  # so that it comes back, as at any deploy
    await trial.drain()
    assert (await trial.ledger(), await trial.dead_letters()) == (["audit", "orders"], [])


async def test_order_survives_a_deploy_from_a_function_to_a_path(make_trial):
    trial, runs = make_trial(), []

    @trial.app.handler("t", order_by="key")
    async def book(message: Message):
        runs.append(int(message.id))

    await trial.drain()
    for id in map(str, range(10)):  # as the last deploy left them
        raw = RawMessage("t", b'{"key": "a"}', id, "application/json")
        key, whole = unread_key("shop", "shop.book", id, raw), encode_envelope(Envelope(raw))
        request = ClaimRequest(key, "shop.book (unread)", id, None, whole, "<unread>")
        await trial.store.ordering.enqueue([request])
    await trial.app.publish("t", {"key": "a"}, id="10")
    await trial.drain()
    assert runs == list(range(11))
