"""`semel publish`."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, Subscription
from tests.waiting import eventually

ORDERS = Subscription("orders", ("orders",))
SMALL_LIMITS = 'from semel import App\napp = App("small", max_body=100, max_nesting=3)'


class Desk:
    """Runs the command, and reads what it sent."""

    def __init__(self, processes, folder, url):
        self._processes, self.folder, self.url = processes, folder, url
        self.broker = broker_for(url, BrokerOptions())

    def start(self, *arguments, topic="orders"):
        return self._processes.semel("publish", topic, *arguments, SEMEL_BROKER=self.url)

    async def publish(self, *arguments, status=0, **options):
        command = self.start(*arguments, **options)
        assert await command.exited() == status
        return command

    async def send_file(self, content, *arguments, name="in.json", **options):
        (self.folder / name).write_bytes(content)
        return await self.publish("--file", name, *arguments, **options)

    async def waiting(self):
        return (await self.broker.backlog(ORDERS)).ready

    async def raw_messages(self, count):
        await eventually(self._holds(count))
        consumer, raw_messages = self.broker.consumer(ORDERS, "test", 5000), []
        while len(raw_messages) < count:
            raw_messages += [delivery.raw for delivery in await consumer.receive()]
        await consumer.close()
        return raw_messages

    def _holds(self, count):
        async def check():
            return await self.waiting() == count

        return check


@pytest.fixture
async def make_desk(processes, tmp_path):
    desks = []

    async def make(url):
        desks.append(Desk(processes, tmp_path, url))
        await desks[-1].broker.declare(ORDERS)
        return desks[-1]

    yield make
    for desk in desks:
        await desk.broker.close()


@pytest.fixture
async def desk(make_desk, tmp_path):
    return await make_desk(f"sqlite:///{tmp_path}/broker.db")


def lines(ids):
    return "".join(f'{{"id": "{id}"}}\n' for id in ids).encode()


async def test_message_is_sent_as_written_with_only_a_broker(make_desk, broker_url):
    desk = await make_desk(broker_url)
    body = '{"n": 18446744073709551617, "price": 0.10000000000000000001, "name": "Zoë"}'
    command = await desk.publish(body, "--id", "o-1", "--header", "trace=a=b")
    [raw] = await desk.raw_messages(1)
    assert (raw.body.decode(), raw.message_id) == (body, "o-1")
    assert (raw.content_type, raw.headers["trace"]) == ("application/json", "a=b")
    assert (command.output, command.log) == ("Sent 1 message to orders, with id o-1.\n", "")


async def test_file_of_many_batches_is_sent_whole_and_in_order(make_desk, broker_url):
    desk = await make_desk(broker_url)
    command = await desk.send_file(lines(range(2500)), "--id-field", "id")
    assert [one.message_id for one in await desk.raw_messages(2500)] == [*map(str, range(2500))]
    assert (command.output, command.log) == ("Sent 2,500 messages to orders.\n", "")


async def test_with_an_app_its_queues_are_declared_first(processes, tmp_path):
    handler = '@app.handler("t")\ndef show(payload): print(payload)'
    (tmp_path / "shop.py").write_text(f'from semel import App\napp = App("shop")\n{handler}')
    assert await processes.semel("publish", "t", "[7]", SEMEL_APP="shop").exited() == 0
    worker = processes.semel("run", "shop", "--drain")
    assert (await worker.exited(), worker.output) == (0, "[7]\n")


@pytest.mark.parametrize(
    ("content", "bodies"),
    [
        (b'\xef\xbb\xbf{"a": 1}\r\n\r\n  \r\n{"a": 2.50}', [b'{"a": 1}', b'{"a": 2.50}']),
        (b'1\n\xef\xbb\xbf"\xe2\x80\xa8"\n', [b"1", b'"\xe2\x80\xa8"']),
        (b"[1, 2]\n\n[3]\n", [b"[1, 2]", b"[3]"]),
        (b"[18446744073709551617, 1.10]\n\n", [b"18446744073709551617", b"1.10"]),
        (b'\xef\xbb\xbf\r\n[\r\n  {"a": 1},\r\n  [2]\r\n]\r\n', [b'{"a": 1}', b"[2]"]),
        (b'{\n  "a": 1\n}\n', [b'{\n  "a": 1\n}']),
        (b"\n", []),
    ],
    ids=["windows", "joined", "lines of arrays", "array", "indented array", "object", "empty"],
)
async def test_files_are_read_as_people_save_them(desk, content, bodies):
    await desk.send_file(content)
    assert [raw.body for raw in await desk.raw_messages(len(bodies))] == bodies


async def test_lone_array_in_a_json_lines_file_is_not_guessed_at(desk):
    command = await desk.send_file(b"[1, 2]\n", name="in.jsonl", status=1)
    assert "--format" in command.log
    await desk.publish("--file", "in.jsonl", "--format", "lines")
    assert [raw.body for raw in await desk.raw_messages(1)] == [b"[1, 2]"]


async def test_broken_array_names_its_line_and_sends_nothing(desk):
    command = await desk.send_file(b"\n[\n  1,\n  2 3,\n  4\n]", status=1)
    assert "in.json, line 4: " in command.log and "Sent 0 messages" in command.log
    assert await desk.waiting() == 0


async def test_random_ids_are_distinct_and_announced(desk):
    command = await desk.send_file(b"1\n1\n")
    assert "would not be deduplicated" in command.log
    assert len({raw.message_id for raw in await desk.raw_messages(2)}) == 2


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"id": ', "is not JSON"),
        (b'{"id": "caf\xe9"}', "not UTF-8"),
        (b'{"key": 1}', "has no 'id'"),
        (b'{"id": 1.5}', "is not an id"),
        (b'{"id": 1}' + b" " * 500 + b"junk", "max_body"),
        (b'{"id": 1, "a": [[[[1]]]]}', "max_nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_line_is_named_after_those_before_it_are_sent(desk, line, fault):
    (desk.folder / "small.py").write_text(SMALL_LIMITS)
    options = "--id-field", "id", "--app", "small"
    content = lines("ab") + b"\n" + line + b"\n" + lines("c")
    [error] = (await desk.send_file(content, *options, status=1)).log.splitlines()
    assert error.startswith("semel: in.json, line 4: ") and fault in error
    assert error.endswith("Sent 2 messages; --start 4 sends the rest.")
    await desk.send_file(content, *options, "--start", "5")
    assert [raw.message_id for raw in await desk.raw_messages(3)] == ["a", "b", "c"]


async def test_refusal_within_a_batch_says_exactly_what_was_sent(make_desk, rabbitmq_url):
    desk = await make_desk(rabbitmq_url)
    command = await desk.send_file(lines(["a", "x" * 300, "b"]), "--id-field", "id", status=1)
    assert "in.json, line 2: " in command.log and "255" in command.log
    assert "Sent 2 messages, which is all up to line 3 but 2; --start 4" in command.log
    assert [raw.message_id for raw in await desk.raw_messages(2)] == ["a", "b"]


async def test_topic_that_nothing_handles_fails(desk):
    command = await desk.send_file(b"1\n2\n", topic="odrers", status=1)
    assert "line 1: no queue is bound" in command.log and "Sent 0 messages." in command.log


async def test_outage_says_which_lines_are_in_doubt(make_desk, redis_url, proxy):
    desk = await make_desk(redis_url)
    link = proxy(redis_url)
    link.lose_reply(b"the-marked-one")
    content = lines([*range(1000), "the-marked-one", "last"])
    command = await desk.send_file(content, "--broker", link.url, status=1)
    assert (
        "Sent 1,000 messages, and perhaps some of lines 1001 to 1002; --start 1001" in command.log
    )


async def test_endless_line_is_refused(desk):
    command = await desk.publish("--file", "/dev/zero", status=1)
    assert "line 1: " in command.log and "max_body" in command.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_slow_pipe_is_sent_as_it_comes_and_a_signal_gives_the_count(desk, number):
    os.mkfifo(desk.folder / "pipe")
    pipe = os.open(desk.folder / "pipe", os.O_RDWR)
    os.write(pipe, lines("ab"))
    command = desk.start("--file", "pipe")
    await desk.raw_messages(2)
    command.signal(number)
    assert await command.exited() == 1
    os.close(pipe)
    # The signal may come between the broker's taking the batch and its saying so.
    assert "Sent 2 messages" in command.log or "perhaps some of lines 1 to 2" in command.log


async def test_stdin_is_read_and_a_terminal_gets_a_progress_bar(desk):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "semel", "publish", "orders", "-f", "-", "--broker", desk.url]
    options = {"input": lines("abc"), "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    await asyncio.to_thread(subprocess.run, command, check=True, cwd=desk.folder, **options)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert b"Sending" in shown
    assert await desk.waiting() == 3


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "Give one of the two"),
        (["{id: 1}"], "is not JSON"),
        (["--file", "missing.jsonl"], "Name a readable file"),
        (["orders.jsonl"], "put --file before it"),
        (["--file", "-", "--id", "1"], "--id-field"),
        (["1", "--header", "trace"], "NAME=VALUE"),
    ],
    ids=str,
)
async def test_wrong_use_sends_nothing(desk, arguments, remedy):
    [error] = (await desk.publish(*arguments, status=2)).log.splitlines()
    assert remedy in error
    assert await desk.waiting() == 0
