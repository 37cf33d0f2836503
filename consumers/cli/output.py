"""What commands print. Results go to stdout; notes, questions and progress go to stderr.

Every text passes through `printable`, so a message can never steer the terminal.
"""

import io
import re
import shutil
import signal
import sys
import textwrap
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from itertools import accumulate
from typing import Any, TypeVar

import orjson

from semel.drivers.text import printable
from semel.errors import SemelError, UsageError
from semel.operations.jsonable import jsonable

T = TypeVar("T")

_GAP = "  "
_C1_CONTROL = re.compile(rb"\xc2([\x80-\x9f])")


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def note_skipped(skipped: Mapping[str, int]) -> None:
    for why, number in skipped.items():
        note(f"Skipped {number:,}: {why}")


def paragraph(text: str, lead: str = "") -> None:
    """Text after `lead`, wrapped under its own start. A word, such as an id, is never split."""
    lines = textwrap.wrap(
        printable(text),
        max(_width() - len(lead), 20),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print((lead + f"\n{' ' * len(lead)}".join(lines)).rstrip())


def fields(values: Mapping[str, object], indent: str = "") -> None:
    """One labelled value a line. Those that are None are left out."""
    labels = {name: f"{printable(name)}:" for name, value in values.items() if value is not None}
    width = min(max(map(len, labels.values()), default=0), 30)
    for name, label in labels.items():
        paragraph(str(values[name]), f"{indent}{label:<{width}} ")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """No cell is ever cut: columns that do not fit the terminal go on lines below their row."""
    from rich.cells import cell_len

    values = list(rows)
    titles = [heading.upper() for heading in headings]
    texts = [[_cell(value) for value in row] for row in values]
    widths = [max(map(cell_len, column)) for column in zip(titles, *texts, strict=True)]
    is_numeric = [
        any(type(row[place]) in (int, float) for row in values) for place in range(len(headings))
    ]
    fitting = _fitting(widths)

    def print_line(line: Sequence[str]) -> None:
        cells = []
        for place, text in enumerate(line[:fitting]):
            padding = " " * (widths[place] - cell_len(text))
            cells.append(padding + text if is_numeric[place] else text + padding)
        print(_GAP.join(cells).rstrip())

    print_line(titles)
    for line, row in zip(texts, values, strict=True):
        print_line(line)
        fields(dict(zip(headings[fitting:], row[fitting:], strict=True)), _GAP)


async def print_list(
    items: AsyncIterable[T],
    columns: Mapping[str, Callable[[T], object]],
    *,
    limit: int | None,
    json: bool,
    if_empty: str,
) -> None:
    """The first items, as JSON or as a table, and a note if there are more."""
    is_cut = False

    async def first() -> AsyncIterator[T]:
        nonlocal is_cut
        given = 0
        async for item in items:
            if given == limit:
                is_cut = True
                return
            given += 1
            yield item

    if json:
        await _print_json_array(first())
    elif rows := [[cell(item) for cell in columns.values()] async for item in first()]:
        table(list(columns), rows)
    else:
        say(if_empty)
    if is_cut:
        note(f"There are more than these {limit:,}. Raise --limit, or pass --all instead.")


def print_json(value: Any) -> None:
    _write(_json(value, orjson.OPT_INDENT_2) + b"\n")


def print_json_line(value: Any) -> None:
    _write(_json(value) + b"\n")
    sys.stdout.buffer.flush()


async def _print_json_array(items: AsyncIterable[Any]) -> None:
    """An array of any length, one item a line."""
    opened = False
    async for item in items:
        _write((b",\n" if opened else b"[\n") + _json(item))
        opened = True
    _write(b"\n]\n" if opened else b"[]\n")


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. Shows a bar on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def frames() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yields a function that shows what another prints: on a terminal, in place of the last."""
    from rich.live import Live
    from rich.text import Text

    def append(draw: Callable[[], None]) -> None:
        draw()
        print(flush=True)

    def redraw(draw: Callable[[], None]) -> None:
        with redirect_stdout(io.StringIO()) as printed:
            draw()
        live.update(Text(printed.getvalue().rstrip()), refresh=True)

    live = Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    if sys.stdout.isatty() and live.console.is_interactive:
        with live:
            yield redraw
    else:
        yield append


def confirm(question: str) -> None:
    """Return only if the answer is yes."""
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    # The event loop's own handler would delay Ctrl-C until the line has been read.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        answer = sys.stdin.readline()
    finally:
        signal.signal(signal.SIGINT, handler)
    if not answer:
        note("")
        raise UsageError("there was no answer, so nothing was changed. Pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise SemelError("nothing was changed.")


def local_time(time: datetime) -> str:
    return time.astimezone().isoformat(" ", "seconds")


def relative(time: datetime, now: datetime) -> str:
    """Such as `5m ago` or `in 7d`."""
    seconds = abs(now - time).total_seconds()
    units = ("d", 86400), ("h", 3600), ("m", 60)
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    amount = f"{seconds / size:.0f}{unit}"
    return f"{amount} ago" if time <= now else f"in {amount}"


def when(time: datetime | None, now: datetime) -> str | None:
    return f"{local_time(time)} ({relative(time, now)})" if time else None


def _width() -> int:
    """A pipe has no edge, so that each row is one line for grep."""
    return shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns


def _fitting(widths: Sequence[int]) -> int:
    """How many columns fit side by side. The first always does."""
    ends = accumulate(widths, lambda end, width: end + len(_GAP) + width)
    return max(1, sum(end <= _width() for end in ends))


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def _json(value: Any, option: int = 0) -> bytes:
    # JSON leaves these control characters as they are, and some terminals obey them.
    text = orjson.dumps(jsonable(value), option=option)
    return _C1_CONTROL.sub(lambda control: b"\\u%04x" % ord(control[1]), text)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
