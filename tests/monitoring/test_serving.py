import pytest

from semel.errors import UsageError
from semel.processes.serving import address_of


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("0.0.0.0:9464", ("0.0.0.0", 9464)),
        ("my-host.internal:0", ("my-host.internal", 0)),
        ("[::1]:80", ("::1", 80)),
        (" 9464\n", ("127.0.0.1", 9464)),
        (":9464", ("127.0.0.1", 9464)),
    ],
)
def test_address_is_a_host_and_a_port_and_loopback_by_default(text, address):
    assert address_of(text) == address
    assert address_of(str(address_of(text))) == address


@pytest.mark.parametrize(
    "text", ["localhost", "h:65536", "h:-1", "::1:80", "a..b:80", "h:²", "http://u:secret@h:80"]
)
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(UsageError, match="Give HOST:PORT, such as") as refusal:
        address_of(text)
    assert "secret" not in str(refusal.value)
