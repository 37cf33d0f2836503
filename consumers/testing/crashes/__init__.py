"""The crash test: kill an app at every boundary, and see that it ends as if it had not been."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from semel.app import App
from semel.errors import Duration, UsageError, seconds
from semel.testing.crashes.fork_server import MARK
from semel.testing.crashes.messages import raw_messages_in
from semel.testing.crashes.report import CrashReport, CrashTestFailed
from semel.testing.crashes.source import source_of
from semel.testing.crashes.trials import DEFAULT_TIMEOUT, Plan, carry_out


def crashtest(
    app: App | str,
    messages: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    observe: Callable[[], Any] | str | None = None,
    ignore: Iterable[str] | str = (),
    scratch: str | None = None,
    timeout: Duration = DEFAULT_TIMEOUT,
) -> CrashReport:
    """Raise `CrashTestFailed` unless the app ends the same wherever it is killed.

    `messages` are dicts of `topic`, `id` and `payload`, or the path of a JSON Lines file of them.
    `observe` returns, and clears, what has happened outside the store. Steps make their real
    calls. This blocks; if the caller's event loop has to serve them, use `asyncio.to_thread`.
    """
    __tracebackhide__ = True
    if MARK in os.environ:
        raise UsageError(
            "importing the app calls crashtest() again. "
            'Call it in a test, or under `if __name__ == "__main__":`.'
        )
    ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    limit = seconds(timeout, "timeout")
    report = carry_out(
        Plan(source_of(app), raw_messages_in(messages), observe, ignored, scratch, limit)
    )
    if not report.ok:
        raise CrashTestFailed(report)
    return report
