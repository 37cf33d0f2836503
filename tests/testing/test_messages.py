import pytest

from semel import UsageError
from semel.testing import crashtest
from semel.testing.crashes.inputs import raw_messages_in
from tests.testing import apps

FIRST = b'{"topic": "orders", "id": 7, "payload": {"n": 12345678901234567.10}}'
SECOND = b'{"topic": "orders", "payload": "gr\xc3\xbc\xc3\x9f", "headers": {"a": 1}}'


def read(tmp_path, content):
    path = tmp_path / "messages.jsonl"
    path.write_bytes(content)
    return list(raw_messages_in(path).values())


@pytest.mark.parametrize(
    "layout", [b"%s\n%s\n", b"\xef\xbb\xbf%s\r\n\r\n  \r\n%s", b"\n%s\r%s\r", b"[\n%s,\n%s\n]"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, layout):
    first, second = read(tmp_path, layout % (FIRST, SECOND))

    assert (first.message_id, first.body) == ("7", b'{"n": 12345678901234567.10}')
    assert (second.message_id, second.body.decode()) == ("message-2", '"grüß"')
    assert second.headers == {"a": 1}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"topic": "orders"', "truncated"),
        (b'{"topic": "orders"}', "missing required field `payload`"),
        (b'{"topic": "orders", "payload": 1, "ID": 1}', "unknown field `ID`"),
        (b'{"topic": "orders", "payload": 1, "id": ""}', "not a message id"),
        (b'{"topic": "", "payload": 1}', "not a topic"),
        (b'{"topic": "orders", "payload": "\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, fault):
    with pytest.raises(UsageError, match=rf"messages\.jsonl, line 3: .*{fault}"):
        read(tmp_path, FIRST + b"\n\n" + line)


def test_no_messages_are_no_test(tmp_path):
    with pytest.raises(UsageError, match="no messages"):
        crashtest(apps.invoicing, [])
    with pytest.raises(UsageError, match="No such file"):
        raw_messages_in(tmp_path / "absent")
