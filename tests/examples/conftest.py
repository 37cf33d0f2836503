import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


@pytest.fixture
def example(request, monkeypatch):
    """The folder of the example that this module tests, which can be imported from."""
    folder = EXAMPLES / request.path.stem.removeprefix("test_")
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def serve(monkeypatch):
    """Run a fake service on a thread, and name it in an environment variable."""

    def serve(server, variable):
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        monkeypatch.setenv(variable, server.url)

    with ExitStack() as stack:
        yield serve


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def scratch(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None
