import pytest
from celery import Celery


@pytest.fixture
def client():
    """Celery's real client, on its in-memory transport."""
    with Celery(broker="memory://", set_as_current=False) as celery:
        yield celery


@pytest.fixture
def deliver(client):
    """Hands a harness the next message that `client` has sent, byte for byte."""

    async def next_to(harness):
        with client.connection_for_read() as connection:
            sent = client.amqp.queues["celery"](connection.default_channel).get(no_ack=True)
        body = sent.body.encode() if isinstance(sent.body, str) else sent.body
        headers = {name: value for name, value in sent.headers.items() if name != "compression"}
        return await harness.deliver("celery", body, None, headers, content_type=sent.content_type)

    return next_to
