"""Run the commands in a JSON file in one process, so that semel is imported only once.

A command is the arguments of `semel`, or the name of a function here with its own.
"""

import asyncio
import json
import os
import sqlite3
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path

from semel import App
from semel.cli import main
from tests.faults.ledger import Ledger


def create_ledger():
    asyncio.run(Ledger(os.environ["SEMEL_STORE"]).create(App("shop")))


def send(*messages):
    app = App("shop")

    async def publish():
        async with app:
            for message in messages:
                if type(message["payload"]) is str:  # which stands for bytes
                    message["payload"] = message["payload"].encode()
                await app.publish(**message)

    asyncio.run(publish())


def send_in_transaction(url, message):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60)
    else:
        import psycopg2

        connection = psycopg2.connect(url)
    with closing(connection), connection:
        App("shop").publish_sync(**message, tx=connection)


FUNCTIONS = {one.__name__: one for one in (create_ledger, send, send_in_transaction)}


def run(command):
    """Its exit status and output. A worker gets a process of its own, since it may be killed."""
    sys.argv[1:] = command
    if command[0] == "run":
        if not (pid := os.fork()):
            main()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), ""
    function, status = FUNCTIONS.get(command[0]), 0
    with tempfile.TemporaryFile("w+") as output, redirect_stdout(output):
        try:
            function(*command[1:]) if function else main()
        except SystemExit as end:
            status = end.code or 0
        output.seek(0)
        return status, output.read()


if __name__ == "__main__":
    print(json.dumps([run(command) for command in json.loads(Path(sys.argv[1]).read_text())]))
