"""`semel.django`, with its default settings. Run as a module, it migrates and sends."""

import asyncio

from django.core.management import call_command

from benchmarks import orm
from benchmarks.work import TOPIC, send_each
from semel.django import app


@app.handler(TOPIC)
def book(payment: dict):
    orm.book(payment)


async def send():
    async with app:
        await send_each(lambda payment: app.publish(TOPIC, payment, id=payment["id"]))


if __name__ == "__main__":
    call_command("migrate", verbosity=0)
    asyncio.run(send())
