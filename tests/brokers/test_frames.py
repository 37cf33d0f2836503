"""Deliveries that are taken off the socket in bulk are those that pamqp would have decoded."""

import asyncio
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from semel.brokers.rabbitmq.frames import FrameFilter
from semel.brokers.rabbitmq.messages import raw_message_of

words = st.none() | st.text(max_size=20)
properties = st.builds(
    Basic.Properties,
    content_type=words,
    content_encoding=words,
    headers=st.none() | st.dictionaries(st.text("abc", min_size=1), st.integers(0, 9) | st.text()),
    delivery_mode=st.sampled_from([None, 1, 2]),
    priority=st.none() | st.integers(0, 9),
    correlation_id=words,
    reply_to=words,
    expiration=words,
    message_id=words,
    timestamp=st.sampled_from([None, datetime(2020, 1, 1, tzinfo=UTC)]),
    message_type=words,
    app_id=words,
)
messages = st.tuples(st.text(max_size=20), properties, st.binary(max_size=30), st.booleans())


class Collector(list):
    def put(self, *delivery):
        self.append(delivery)

    async def has_room(self):
        return True


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(messages, max_size=4), st.integers(1, 300))
def test_deliveries_are_taken_whole_and_other_frames_pass_however_they_are_cut(sent, cut):
    other, beat = frame.marshal(Channel.FlowOk(True), 1), frame.marshal(Heartbeat(), 0)
    stream, expected = other, []
    for tag, (topic, given_properties, body, again) in enumerate(sent, 1):
        header = frame.marshal(ContentHeader(0, len(body), given_properties), 1)
        stream += frame.marshal(Basic.Deliver("semel-1", tag, again, "semel", topic), 1) + header
        for at in range(0, len(body), 7):
            stream += beat + frame.marshal(ContentBody(body[at : at + 7]), 1)
        stream += other
        expected.append(
            (tag, again, raw_message_of(topic, frame.unmarshal(header)[2].properties, body))
        )

    class Socket:
        chunks = iter([stream[at : at + cut] for at in range(0, len(stream), cut)])

        async def read(self, size):
            return next(self.chunks, b"")

    async def read_all():
        reader, passed = FrameFilter(Socket(), taken), b""
        try:
            while True:
                passed += await reader.readexactly(1)
        except asyncio.IncompleteReadError:
            return passed

    taken = Collector()
    assert asyncio.run(read_all()).replace(beat, b"") == other * (len(sent) + 1)
    assert taken == expected
