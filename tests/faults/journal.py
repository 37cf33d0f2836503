"""What happened in every process of a test, in a file that no crash or rollback takes back."""

import json
import os
from typing import NamedTuple

from tests.waiting import eventually


class Entry(NamedTuple):
    kind: str
    id: str | None
    detail: str
    pid: int


class Journal:
    def __init__(self, folder):
        self._path = folder / "journal"
        self._path.touch()

    def note(self, kind, id, detail=""):
        with self._path.open("a") as file:
            file.write(json.dumps(Entry(kind, id, detail, os.getpid())) + "\n")

    def follow(self, worker):
        """Note the worker's events too. The detail is an outcome's name, such as "Done"."""
        worker.events.listen(
            lambda kind, ref, detail: self.note(kind, ref.message_id, type(detail).__name__)
        )

    def find(self, kind, **fields):
        *lines, _unfinished = self._path.read_text().split("\n")
        entries = (Entry(*json.loads(line)) for line in lines if line.startswith(f'["{kind}"'))
        return [one for one in entries if fields.items() <= one._asdict().items()]

    async def wait(self, kind, times=1, **fields):
        await eventually(lambda: len(self.find(kind, **fields)) >= times, timeout=90)
        return self.find(kind, **fields)
