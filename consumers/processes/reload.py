"""Noticing that the app's source has changed."""

import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from semel.processes.loading import module_name


async def source_changes(folder: Path, app: str) -> AsyncIterator[Path]:
    """For each batch of changes to Python files in the folder or the app's package, one file."""
    import watchfiles

    package = sys.modules[module_name(app).partition(".")[0]]
    homes = getattr(package, "__path__", [])
    roots = [folder, *(home for home in homes if not Path(home).is_relative_to(folder))]
    only_python = watchfiles.PythonFilter()
    async for changes in watchfiles.awatch(
        *roots, watch_filter=only_python, ignore_permission_denied=True
    ):
        paths = sorted(path for _, path in changes)
        for path in paths:
            # Python takes bytecode as current if the file kept its size within one second.
            with suppress(OSError):
                Path(cache_from_source(path)).unlink()
        yield Path(paths[0])
