"""The nodes that a URL lists, and a connection to whichever of them answers."""

import asyncio
from functools import partial

from yarl import URL

from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.faults import Closed, Kind
from semel.brokers.rabbitmq.frames import Receiver
from semel.drivers.urls import for_each_host, redacted
from semel.errors import UsageError

_CONNECT_TIMEOUT = 10.0
_DOCTOR_PATIENCE = 2.0
_HEAD_START = 0.25
"""Seconds that a node gets before the next is tried beside it."""
_SHORTEST_REPLY_TIMEOUT = 10.0
"""A live server can take seconds over a request, however short the lease is."""
# The client ignores any other in silence, also a misspelt one that was meant to secure it.
_URL_OPTIONS = (
    *("auth", "cadata", "cafile", "capath", "certfile", "happy_eyeballs_delay", "heartbeat"),
    *("interleave", "keyfile", "name", "no_verify_ssl", "timeout"),
)


class Nodes:
    def __init__(self, url: str, lease: float) -> None:
        self.name = f"broker {redacted(url)}"
        self._urls = [self._parsed(one) for one in for_each_host(url)]
        """In the order in which to try them."""
        self.is_cluster = len(self._urls) > 1
        # Each side gives up on a silent connection after two to three heartbeat periods.
        self._heartbeat = max(1, round(lease / 2.5))
        self._reply_timeout = max(1.5 * lease, _SHORTEST_REPLY_TIMEOUT)

    async def connect(
        self, *, confirms: bool = False, receiver: Receiver | None = None, heartbeat: int = 0
    ) -> AmqpConnection:
        """Try each node once. The first to answer is kept, and is the first to be tried next."""
        untried = self._urls.copy()
        attempts: dict[asyncio.Task[None], tuple[URL, AmqpConnection]] = {}
        failures: dict[URL, Closed] = {}
        try:
            while untried or attempts:
                if untried:
                    url = untried.pop(0)
                    connection = self._connection(url, confirms, receiver, heartbeat)
                    attempt = asyncio.create_task(connection.open(_CONNECT_TIMEOUT))
                    attempts[attempt] = url, connection
                done, _ = await asyncio.wait(
                    attempts,
                    timeout=_HEAD_START if untried else None,
                    return_when="FIRST_COMPLETED",
                )
                for attempt in done:
                    url, connection = attempts.pop(attempt)
                    try:
                        attempt.result()
                    except Closed as error:
                        failures[url] = error
                    else:
                        self._move(url, 0)
                        return connection
        finally:
            # Nothing is awaited here, so that no cancellation can strand the one that answered.
            for attempt, (_, connection) in attempts.items():
                attempt.add_done_callback(lambda done: done.cancelled() or done.exception())
                connection.abandon("another node answered")
        raise _summary(failures)

    async def diagnose(self) -> list[str]:
        """AMQP does not show a quorum queue's members, so the URL's nodes stand in for them."""
        if not self.is_cluster:
            return []
        findings = list(filter(None, await asyncio.gather(*map(self._examine, self._urls))))
        if len(self._urls) == 2:
            findings.append(
                f"{self.name} lists two nodes, and a quorum queue with two members stops when "
                "either fails. Run at least three nodes, and list them all."
            )
        return findings

    async def _examine(self, url: URL) -> str | None:
        connection = self._connection(url)
        try:
            await connection.open(_DOCTOR_PATIENCE)
        except Closed as error:
            return (
                f"{self.name}: node {url.host_port_subcomponent} cannot be used ({error}), so the "
                f"queues may not survive the loss of another node. {error.remedy}"
            )
        await connection.close()
        return None

    def _connection(
        self, url: URL, confirms: bool = False, receiver: Receiver | None = None, heartbeat: int = 0
    ) -> AmqpConnection:
        try_last = partial(self._move, url, len(self._urls))
        return AmqpConnection(
            url, heartbeat or self._heartbeat, self._reply_timeout, try_last, confirms, receiver
        )

    def _move(self, url: URL, place: int) -> None:
        self._urls.remove(url)
        self._urls.insert(place, url)

    def _parsed(self, text: str) -> URL:
        try:
            url = URL(text)
        except ValueError:
            raise UsageError(f"{self.name}: the URL is malformed. Correct it.") from None
        if not url.host:
            raise UsageError(f"{self.name}: the URL has no host. Write amqp://user:password@host/.")
        for option in url.query:
            if option not in _URL_OPTIONS:
                raise UsageError(
                    f"{self.name}: the URL has the unknown option {option!r}. "
                    f"Remove it, or use one of {', '.join(_URL_OPTIONS)}."
                )
        return url


def _summary(failures: dict[URL, Closed]) -> Closed:
    """A node that refuses the login says more than one that is down."""
    chief = min(failures.values(), key=lambda each: each.kind is Kind.OUTAGE)
    if len(failures) == 1:
        return chief
    return chief.reworded(
        "; ".join(f"{url.host_port_subcomponent}: {each}" for url, each in failures.items())
    )
