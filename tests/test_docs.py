"""The manual's code runs, and its links and lists match the product.

cli/test_manual.py checks the list of commands, and monitoring/test_endpoints.py that of metrics.
"""

import ast
import inspect
import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE, STDOUT
from textwrap import dedent
from typing import get_args

import pytest

import semel
import semel.testing
from semel.api.handler import DEFAULTS
from semel.api.steps import StepCall
from semel.errors import Reason
from tests.cli.test_manual import COMMANDS, names_of

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    page
    for folder in (".", "docs", "docs/reference", "compose", "examples", "examples/*")
    for page in ROOT.glob(f"{folder}/*.md")
)
OPTIONS_AND_VARIABLES = {name for command in COMMANDS.values() for name in names_of(command)}
UNITS = {"": 1, "s": 1, "minute": 60, "day": 86400, "MiB": 2**20}


def blocks(page, language):
    fenced = rf"^ *```{language}\n(.*?)^ *```"
    return list(map(dedent, re.findall(fenced, page.read_text(), re.MULTILINE | re.DOTALL)))


def run(folder, *command):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("SEMEL_")}
    clean["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{clean['PATH']}"
    done = subprocess.run(command, cwd=folder, env=clean, stdout=PIPE, stderr=STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def follow(page, folder, first=""):
    """Type the page's console sessions, and return what they printed."""
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    return run(folder, "sh", "-ec", first + "\n".join(commands))


def save_named_blocks(page, folder):
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)


def name_of(page):
    return str(page.relative_to(ROOT))


def test_readme_books_a_payment_sent_twice_once(tmp_path):
    (tmp_path / "billing.py").write_text(blocks(ROOT / "README.md", "python")[0])
    output = follow(ROOT / "README.md", tmp_path)
    assert "1 done, 1 duplicate" in output and "book: done" in output
    with closing(sqlite3.connect(tmp_path / ".semel/store.db")) as store:
        assert store.execute("select * from ledger").fetchall() == [("o-1", 250)]


def test_celery_task_runs_with_no_server(tmp_path):
    (tmp_path / "tasks.py").write_text(blocks(ROOT / "docs/celery.md", "python")[0])
    assert "pay: done" in follow(ROOT / "docs/celery.md", tmp_path)


def test_tutorial_ends_with_correct_books(tmp_path):
    page = ROOT / "docs/tutorial.md"
    save_named_blocks(page, tmp_path)
    output = follow(page, tmp_path)
    assert "1 done, 1 duplicate" in output and "$.cents" in output
    assert output.splitlines()[-3:] == blocks(page, "console")[-1].splitlines()[-3:]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_python_blocks_run(page, tmp_path):
    """A page's blocks make one module, which may be tests. `# name.py` also saves a block."""
    save_named_blocks(page, tmp_path)
    code = "\n\n".join(blocks(page, "python"))
    (tmp_path / "page.py").write_text(code)
    if re.search(r"^(async )?def test_", code, re.MULTILINE):
        run(tmp_path, sys.executable, "-m", "pytest", "--asyncio-mode=auto", "page.py")
    else:
        run(tmp_path, sys.executable, "-c", "import page")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_readme_links_to_every_page_of_the_manual():
    linked = re.findall(r"\]\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text())
    assert set(linked) == {name_of(page) for page in ROOT.glob("docs/**/*.md")}


def test_site_lists_every_page_of_the_manual():
    listed = re.findall(r'"(docs/[\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert set(listed) == {name_of(page) for page in ROOT.glob("docs/**/*.md")}


def manual(name):
    return (ROOT / f"docs/{name}.md").read_text()


def table(page, heading, number=0):
    """The rows of a table that follows a heading, as lists of cells, without the header."""
    after = manual(page).split(f"# {heading}\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", after, re.MULTILINE)[number].splitlines()
    return [line[2:-2].split(" | ") for line in lines[2:]]


def listed(rows):
    """The names that a table's first column gives as code."""
    return {name for row in rows for name in re.findall(r"`([^`]+)`", row[0])}


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def value_of(cell):
    """A default as the manual writes it: a quantity such as 7 days, or Python."""
    if quantity := re.fullmatch(r"(\d+) ?(s|minute|day|MiB|)s?", cell):
        return int(quantity[1]) * UNITS[quantity[2]]
    return eval(cell.strip("`"), vars(semel).copy())


@pytest.mark.parametrize(
    ("where", "defaults"),
    [
        (("reference", "`App(name, ...)`"), defaults_of(semel.App)),
        (("reference", "Handler options"), defaults_of(semel.App.handler) | DEFAULTS),
        (("reference", "`Retry` and `Breaker`"), defaults_of(semel.Retry)),
        (("reference", "`Retry` and `Breaker`", 1), defaults_of(semel.Breaker)),
        (("reference", "`Batch`"), defaults_of(semel.Batch)),
        (("reference", "Schedule options"), defaults_of(semel.App.schedule)),
        (("reference", "Step options"), defaults_of(StepCall)),
        (("reference/testing", "Harness"), defaults_of(semel.testing.Harness)),
    ],
    ids=["App", "handler", "Retry", "Breaker", "Batch", "schedule", "step", "Harness"],
)
def test_every_option_is_listed_with_its_default(where, defaults):
    written = {name.strip("`"): default for name, default, _ in table(*where)}
    assert written.keys() == defaults.keys()
    for name, default in defaults.items():
        if isinstance(default, timedelta):
            assert value_of(written[name]) == default.total_seconds(), name
        elif default not in (None, ...):  # the manual says in words what these stand for
            assert value_of(written[name]) == default, name


def test_every_argument_of_publish_is_listed():
    functions = semel.App.publish, semel.App.publish_sync, semel.Context.publish
    arguments = {name for one in functions for name in inspect.signature(one).parameters}
    assert listed(table("reference", "Arguments of `publish`")) == arguments - {"self"}


def test_every_export_and_member_is_named():
    kinds = semel.App, semel.Context, semel.BatchContext, semel.Message, semel.DeadLetter
    for page, names in {
        "reference": [*semel.__all__, *(name for kind in kinds for name in dir(kind))],
        "reference/testing": [*semel.testing.__all__, *dir(semel.testing.Harness)],
    }.items():
        code = " ".join(re.findall(r"`([^`\n]+)`", manual(page)))
        assert {name for name in names if name[0] != "_"} <= set(re.findall(r"\w+", code))


def test_every_dead_letter_reason_is_listed():
    assert listed(table("dead-letters", "Reasons and remedies")) == set(get_args(Reason))


def test_every_extra_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert listed(table("reference", "Extras")) == set(project["optional-dependencies"])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_are_shown_only_with_options_that_exist(page):
    shown = " ".join(re.findall(r"(?:^|\$ |`)semel ([^`\n]*)", page.read_text(), re.MULTILINE))
    assert set(re.findall(r"--[a-z-]+", shown)) <= {"--help", *OPTIONS_AND_VARIABLES}


def strings_in_source():
    files = Path(semel.__file__).parent.rglob("*.py")
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def test_every_environment_variable_is_listed():
    texts = strings_in_source() | OPTIONS_AND_VARIABLES
    read = {text for text in texts if re.fullmatch(r"SEMEL_\w+", text)}
    between_own_processes = {"SEMEL_CRASHTEST", "SEMEL_DEMO"}
    written = listed(table("reference", "Environment variables"))
    assert written - {"VISUAL", "EDITOR"} == read - between_own_processes


def test_troubleshooting_quotes_what_semel_says():
    said = "\n".join(strings_in_source())
    quotes = listed(table("troubleshooting", "It does not start"))
    quotes |= listed(table("troubleshooting", "It is slow"))
    assert {quote for quote in quotes if quote not in said} == set()
