"""Workers that are restarted whenever they end, each behind a network of its own."""

import signal

from tests.waiting import eventually

LEASE = 2


class Post:
    """One worker after another. `start(broker_url, store_url, release)` gives a new process."""

    def __init__(self, start, broker, store):
        self._start = start
        self.broker, self.store = broker, store
        """The proxies."""
        self.worker = None
        self.release = 0
        self.complaints = []
        self._expected_status = None

    async def keep_filled(self):
        try:
            while True:
                self._expected_status = None
                self.worker = worker = self._start(self.broker.url, self.store.url, self.release)
                self._judge(worker, await worker.exited(timeout=float("inf")))
                worker.kill()
        finally:
            self.worker.kill()

    async def ready(self):
        """Wait for a worker that has started, and that has not been told to end."""
        await eventually(self._is_ready, timeout=float("inf"))

    def kill(self):
        self._expected_status = -signal.SIGKILL
        self.worker.kill()

    def terminate(self):
        self._expected_status = 0
        self.worker.signal(signal.SIGTERM)

    def _is_ready(self):
        worker = self.worker
        return worker and worker.running and self._expected_status is None and _started(worker)

    def _judge(self, worker, status):
        # A worker rightly refuses to start while a server is down.
        refused = status == 1 and not _started(worker) and "Traceback" not in worker.log
        if status != self._expected_status and not refused:
            last_words = worker.log.strip().rpartition("\n")[2]
            self.complaints.append(f"worker {worker.pid} ended with status {status}: {last_words}")


def _started(worker):
    return "app chaos is running" in worker.log
