"""Servers, and URLs on them that are clean for each test."""

import os
import signal
from collections import Counter
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest

from tests.processes import Processes
from tests.servers import PgBouncer, Postgres, Proxy, RabbitMQ, Redis, Unavailable
from tests.trial import Trial

_NO_SERVERS = "SEMEL_TEST_NO_SERVERS"


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="skip the tests that need a server")


def pytest_configure(config):
    if config.getoption("--no-servers"):
        os.environ[_NO_SERVERS] = "1"
    # A shell starts a background job with SIGINT ignored, which every child would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    kept = item.get_closest_marker("slow_except")
    if kept and kept.args[0] not in item.callspec.id:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield  # so that this comes last, below pytest's own long list of skips
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ")
        for report in terminalreporter.stats.get("skipped", [])
    )
    missing = sorted(reason for reason in reasons if Unavailable.PHRASE in reason)
    if missing:
        terminalreporter.section("tests skipped for want of a server", yellow=True)
        for reason in missing:
            terminalreporter.line(f"{reasons[reason]} skipped: {reason}")


@pytest.fixture(scope="session")
def _shared_servers():
    """The servers that this process has started so far."""
    return []


@contextmanager
def _running(server):
    if os.environ.get(_NO_SERVERS):
        pytest.skip("--no-servers")
    with ExitStack() as stack:
        try:
            stack.enter_context(server)
        except Unavailable as missing:
            if os.environ.get("CI") == "true":
                raise pytest.fail.Exception(str(missing), pytrace=False) from None
            pytest.skip(str(missing))
        yield server


def _share(server, shared):
    with _running(server):
        shared.append(server)
        yield server
        shared.remove(server)


@pytest.fixture(scope="session")
def rabbitmq(_shared_servers):
    yield from _share(RabbitMQ(), _shared_servers)


@pytest.fixture(scope="session")
def redis_server(_shared_servers):
    yield from _share(Redis(), _shared_servers)


@pytest.fixture(scope="session")
def postgres(_shared_servers):
    yield from _share(Postgres(), _shared_servers)


@pytest.fixture(scope="session")
def pgbouncer(postgres, _shared_servers):
    yield from _share(PgBouncer(postgres), _shared_servers)


@pytest.fixture(autouse=True)
def _revive_servers(_shared_servers):
    yield
    for server in _shared_servers:
        server.start()


@pytest.fixture
def private_server():
    """Start a server for this test alone: `private_server(Redis({"maxmemory": "2mb"}))`."""
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(_running(server))


@pytest.fixture
def server_of(_shared_servers):
    """The server behind a URL, or None for SQLite."""

    def find(url):
        if url.startswith("sqlite:"):
            return None
        return {server.port: server for server in _shared_servers}[urlsplit(url).port]

    return find


@contextmanager
def _fresh_url(server):
    url = server.fresh_url()
    yield url
    server.start()
    server.drop(url)


@pytest.fixture
def rabbitmq_url(rabbitmq):
    with _fresh_url(rabbitmq) as url:
        yield url


@pytest.fixture
def redis_url(redis_server):
    with _fresh_url(redis_server) as url:
        yield url


@pytest.fixture
def postgres_url(postgres):
    with _fresh_url(postgres) as url:
        yield url


@pytest.fixture
def pgbouncer_url(pgbouncer):
    with _fresh_url(pgbouncer) as url:
        yield url


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def _redis_broker_url(redis_server):
    with _fresh_url(redis_server) as url:
        yield url


@pytest.fixture
def _embedded_broker_url(tmp_path):
    return f"sqlite:///{tmp_path}/broker.db"


_BROKERS = {
    "rabbitmq": "rabbitmq_url",
    "redis": "_redis_broker_url",
    "embedded": "_embedded_broker_url",
}


@pytest.fixture(params=list(_BROKERS))
def broker_url(request):
    return request.getfixturevalue(_BROKERS[request.param])


@pytest.fixture(params=["postgres", "redis", "sqlite"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def proxy():
    """`proxy(url)` gives a running `Proxy` before that URL's server."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(Proxy(url))


@pytest.fixture
def processes(tmp_path):
    """Starts real processes, by default in `tmp_path`. Their logs are shown if the test fails."""
    with Processes(tmp_path) as started:
        yield started
        print(started.report())


@pytest.fixture
async def make_trial(_embedded_broker_url, sqlite_url):
    """`make_trial(broker=, store=, **app_options)`; both are embedded unless given."""
    trials = []

    def make(broker=_embedded_broker_url, store=sqlite_url, **options):
        trials.append(Trial(broker, store, **options))
        return trials[-1]

    yield make
    for trial in trials:
        await trial.services.close()


@pytest.fixture
def trial(store_url, make_trial):
    """An app on each store in turn."""
    return make_trial(store=store_url)
