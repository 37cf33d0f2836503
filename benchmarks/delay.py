"""A proxy that makes a server on loopback seem far away: python -m benchmarks.delay PORT SECONDS.

It prints its own port. Requests pass at once and each piece of a reply is held for the whole round
trip, which a client cannot tell from half each way, and which needs half the timers. Pieces are
held side by side, so a pipeline waits once. asyncio is not used: its timers round to milliseconds.
"""

import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"


class Delay:
    def __init__(self, port, seconds):
        self._port, self._seconds = port, seconds
        self.listener = socket.create_server((LOOPBACK, 0), backlog=256)
        self._epoll = select.epoll()
        self._epoll.register(self.listener, select.EPOLLIN)
        self._routes = {}  # by descriptor: source, destination, and whether to hold its data
        self._held = deque()  # due time, destination and data; one delay for all keeps it sorted
        self._unsent = {}  # by destination: what it had no room for

    def run(self):
        while True:
            wait = max(self._held[0][0] - time.monotonic(), 0) if self._held else None
            # epoll's own timeout is in milliseconds too, and select's is in microseconds.
            readable, writable, _ = select.select([self._epoll], self._unsent, [], wait)
            for destination in writable:
                self._send(destination, self._unsent.pop(destination))
            for descriptor, _ in self._epoll.poll(0) if readable else ():
                if descriptor in self._routes:
                    self._receive(*self._routes[descriptor])
                else:
                    self._accept()
            while self._held and self._held[0][0] <= time.monotonic():
                self._send(*self._held.popleft()[1:])

    def _accept(self):
        client, server = self.listener.accept()[0], socket.create_connection((LOOPBACK, self._port))
        for source, destination in ((client, server), (server, client)):
            source.setblocking(False)
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._routes[source.fileno()] = source, destination, source is server
            self._epoll.register(source, select.EPOLLIN)

    def _receive(self, source, destination, hold):
        try:
            data = source.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:  # the socket closes when nothing refers to it any more
            self._epoll.unregister(source)
            del self._routes[source.fileno()]
        if hold:
            self._held.append((time.monotonic() + self._seconds, destination, data))
        else:
            self._send(destination, data)

    def _send(self, destination, data):
        """Never blocks, since a server that is sent a long pipeline also needs to be read."""
        if destination in self._unsent:
            self._unsent[destination] += data
        elif not data:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_WR)
        else:
            try:
                sent = destination.send(data)
            except BlockingIOError:
                sent = 0
            except ConnectionError:
                return
            if sent < len(data):
                self._unsent[destination] = data[sent:]


if __name__ == "__main__":
    Path("/proc/self/timerslack_ns").write_text("1")  # else Linux may wake it 50 µs late
    delay = Delay(int(sys.argv[1]), float(sys.argv[2]))
    print(delay.listener.getsockname()[1], flush=True)
    delay.run()
