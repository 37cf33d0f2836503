"""SQL and Lua live in files of their own, as scripts that each follow a `-- name:` line."""

import re
from pathlib import Path

_NAME = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_PLACEHOLDER = re.compile(r"\{(\w+)}")


def named_scripts(path: Path) -> dict[str, str]:
    """The file's scripts by name. What stands before the first name is the file's own comment."""
    _, *parts = _NAME.split(path.read_text(encoding="utf-8"))
    return {name: text.strip() for name, text in zip(parts[::2], parts[1::2], strict=True)}


def sql_beside(*module_files: str) -> dict[str, str]:
    """The scripts in the modules' SQL files. `{name}` in one stands for the script of that name."""
    scripts: dict[str, str] = {}
    for file in module_files:
        scripts |= named_scripts(Path(file).with_suffix(".sql"))

    def filled(found: re.Match[str]) -> str:
        return _PLACEHOLDER.sub(filled, scripts[found[1]]) if found[1] in scripts else found[0]

    return {name: _PLACEHOLDER.sub(filled, sql) for name, sql in scripts.items()}
