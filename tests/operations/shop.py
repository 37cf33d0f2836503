"""An app whose handler fails until it is fixed, and ways to give it dead letters."""

import io

from semel import App, Context, Message, Reject
from semel.api.events import MessageRef
from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.messages.envelope import Envelope
from semel.messages.outcomes import Dead
from semel.runtime.dead_letters import unkeyed_dead_letter


class Shop:
    def __init__(self, trial):
        self.trial = trial
        self.app = trial.app
        self.dead_letters = trial.app.dead_letters
        self.services = trial.services
        self.error = Reject("closed")
        self.payloads = []

        @trial.app.handler("orders")
        async def book(message: Message, ctx: Context):
            if self.error:
                raise self.error
            self.payloads.append(message.payload)
            trial.book(ctx, message.id)

    async def send(self, *ids):
        async with self.app:
            for id in ids:
                await self.app.publish("orders", {"order": id}, id=id)
        await self.trial.drain()

    async def send_raw_messages(self, *raw_messages):
        await send(self.trial, *raw_messages)

    async def fix(self):
        """Let the handler work, run what has been replayed, and return the ledger."""
        self.error = None
        await self.trial.drain()
        return await self.trial.ledger()

    async def stock(self, count, body=b"{}"):
        """Many unkeyed dead letters, quickly."""
        store = await self.services.migrated_store()
        raw_messages = [RawMessage("orders", body, f"m{number}") for number in range(count)]
        await store.dead_letters.add([dead_letter(raw) for raw in raw_messages])

    async def exported(self, *ids):
        await self.dead_letters.export(file := io.BytesIO(), *ids)
        return file.getvalue()

    async def dead(self, *ids, **filters):
        return [one.message_id for one in await self.dead_letters.list(*ids, **filters)]


async def send(trial, *raw_messages):
    assert not any(await trial.services.publish(raw_messages))
    await trial.drain()


def dead_letter(raw, handler="book", reason="failed"):
    ref = MessageRef(handler, raw.topic, raw.message_id)
    return unkeyed_dead_letter(definition_of(App("shop")), Envelope(raw), ref, Dead(reason, "boom"))
