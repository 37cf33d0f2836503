"""A worker process whose events go to the journal, and that can SIGKILL itself at one of them."""

import argparse
import asyncio
import os
import signal
from pathlib import Path

from semel.app import definition_of
from semel.monitoring.logs import configure_logging
from semel.processes.loading import load_app
from semel.runtime.worker import RunOptions, Worker
from tests.faults.journal import Journal


async def until_signalled(worker):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop)
    await worker.run()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--app", default="tests.faults.app")
    parser.add_argument("--drain", action="store_true")
    parser.add_argument("--lease", type=float)
    parser.add_argument("--name")
    parser.add_argument("--consumer")
    parser.add_argument("--die-at", metavar="EVENT")
    given = parser.parse_args()

    configure_logging("text")
    options = RunOptions(
        lease=given.lease, grace=60, drain=given.drain, process=given.name, consumer=given.consumer
    )
    worker = Worker(definition_of(load_app(given.app)), options)
    Journal(Path.cwd()).follow(worker)
    if given.die_at:
        worker.events.listen(lambda *_: os.kill(os.getpid(), signal.SIGKILL), given.die_at)
    asyncio.run(until_signalled(worker))


if __name__ == "__main__":
    main()
