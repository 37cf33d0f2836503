"""A process that has imported semel, and forks a new one for each run.

Starting Python would otherwise be most of a crash test's time. The app itself is imported afresh
in every run.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from semel.drivers.text import printable
from semel.errors import SemelError
from semel.testing.crashes.run import Ending, Job, perform

MARK = "SEMEL_CRASHTEST"
"""Set in the environment of every run."""

_LOG_LINES = 30


class ForkServer:
    def __init__(self, folder: Path, modules: list[str]) -> None:
        self._folder = Path(mkdtemp(dir=folder))
        command = [sys.executable, "-P", "-c", f"import {__name__} as n; n.serve()"]
        self._process = subprocess.Popen(
            [*command, str(self._folder), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {MARK: "1"},
            start_new_session=True,  # so that whatever the app starts can be ended with it
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self._process:
            pass  # Leaving the block closes the pipes, and waits for the process.

    def run(self, job: Job) -> Ending:
        """Carry out the job in a new process, and wait for that to end."""
        assert self._process.stdin and self._process.stdout
        result = self._folder / "ending"
        result.unlink(missing_ok=True)
        try:
            pickle.dump((sys.path, job), self._process.stdin)
            self._process.stdin.flush()
            status = int(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise SemelError("the crash test's own process has ended. Run it again.") from None
        log = (self._folder / "log").read_text(errors="replace")
        if result.exists():
            ending: Ending = pickle.loads(result.read_bytes())
        else:
            ending = Ending(fault=_why_silent(status, log))
        ending.log = [printable(line) for line in log.splitlines()[-_LOG_LINES:]]
        return ending


def _why_silent(status: int, log: str) -> str:
    if status == 1 and "Timeout (" in log:  # as faulthandler writes it
        return (
            "the process was blocked past the timeout. "
            "Look in the log for the call that hangs, or raise the timeout."
        )
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return f"the process ended by itself, with {how}. Look for os._exit or a segfault."


def serve() -> None:
    """The fork server's own process: for each job on stdin, an exit status on stdout."""
    folder, *modules = sys.argv[1:]
    del sys.argv[1:]
    for module in modules:
        import_module(module)
    with suppress(EOFError, BrokenPipeError):
        while True:
            path, job = pickle.load(sys.stdin.buffer)
            if not (child := os.fork()):
                _be_the_run(job, path, Path(folder))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.write(1, b"%d\n" % status)


def _be_the_run(job: Job, path: list[str], folder: Path) -> None:
    def leave(ending: Ending) -> None:
        (folder / "ending").write_bytes(pickle.dumps(ending))

    try:
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        for own, new in ((0, os.open(os.devnull, os.O_RDONLY)), (1, log), (2, log)):
            os.dup2(new, own)
        sys.path[:] = path
        perform(job, leave)
        sys.stdout.flush()
    finally:
        os._exit(0)  # never back into the fork server's loop, and no waiting for the app's threads
