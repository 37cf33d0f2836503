"""The released semel and the present one, each in processes of its own, on one broker and store."""

import json
import os
import subprocess
import tarfile
from collections import Counter
from io import BytesIO

from tests.processes import ROOT

RELEASED = "647f269"
"""The commit of 0.1.0."""

each_pair = ("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite")


def install_released(folder):
    """From git's history. It uses this environment's dependencies, so it needs no network."""
    packages = {"consumers": "semel", "brokers": "semel/brokers", "dedupe": "semel/dedupe"}
    for source, package in packages.items():
        command = ["git", "archive", f"--prefix={package}/", f"{RELEASED}:{source}"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            for file in filter(tarfile.TarInfo.isfile, files):
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / file.name).write_bytes(files.extractfile(file).read())


class Release:
    def __init__(self, version, paths, processes, folder, **variables):
        self.version = version
        self._processes = processes
        self._folder = folder
        self.variables = variables | {
            "PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT])),
            "SEMEL_APP": "tests.compatibility.app",
        }

    def start(self, *arguments):
        return self._processes.semel(*arguments, **self.variables)

    async def script(self, name, *arguments):
        """What a script of this folder prints, as JSON."""
        module = f"tests.compatibility.{name}"
        process = self._processes.python("-m", module, *arguments, **self.variables)
        assert await process.exited(170) == 0, process.log
        return json.loads(process.output)

    async def attempt(self, *commands):
        """The exit status and the output of each command."""
        file = self._folder / f"commands-{len(self._processes.started)}.json"
        file.write_text(json.dumps([one.split() if type(one) is str else one for one in commands]))
        return await self.script("commands", file)

    async def run(self, *commands):
        """The output of each command, all of which must succeed."""
        ends = await self.attempt(*commands)
        assert [one for one, (status, _) in zip(commands, ends, strict=True) if status] == []
        return [output for _, output in ends]

    async def reports(self, *commands):
        """What each command prints as JSON, by command."""
        outputs = await self.run(*(f"{command} --json" for command in commands))
        reports = dict(zip(commands, map(json.loads, outputs), strict=True))
        if groups := reports.get("dlq summary"):  # releases divide a reason's letters differently
            assert all(one.keys() >= {"error", "first", "last"} for one in groups)
            names = (
                f"{one['handler']} {one['reason']}" for one in groups for _ in range(one["count"])
            )
            reports["dlq summary"] = dict(Counter(names))
        return reports


def order(topic, id, fault="", **fields):
    """The arguments of `app.publish`."""
    return {"topic": topic, "payload": {"id": id, "fault": fault} | fields, "id": id}


def notes(folder, name):
    """What the app has noted outside the store. Each note begins with the version that made it."""
    file = folder / f"{name}.jsonl"
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def changing(noted):
    """The orders of which two notes differ in more than the version."""
    distinct = {tuple(facts) for _, *facts in noted}
    ids = [id for id, *_ in distinct]
    return {id for id in ids if ids.count(id) > 1}


def leaves(value, path=""):
    """A JSON value as a flat mapping from paths to plain values."""
    if not (value and isinstance(value, dict | list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, one in items for at, leaf in leaves(one, f"{path}/{key}").items()}
