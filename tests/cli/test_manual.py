"""`--help` explains every command and option, and docs/cli.md names them all."""

import re

import pytest
import typer

from semel.cli import cli
from tests.processes import ROOT

MANUAL = (ROOT / "docs/cli.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in MANUAL.split("\n## ")[1:])


def commands_in(command, name="semel"):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands_in(inner, f"{name} {word}")


COMMANDS = dict(commands_in(typer.main.get_command(cli)))


def names_of(command):
    """Its options, in every spelling, and their variables."""
    names = {name for one in command.params for name in one.opts if name.startswith("-")}
    return names | {one.envvar for one in command.params if one.envvar}


def names_in(text):
    return set(re.findall(r"(?<![\w#-])(--[a-z][a-z-]*|-[a-zA-Z]\b|SEMEL_[A-Z_]+)", text))


def section_of(name):
    words = " ".join(name.split()[:2])
    [section] = [text for title, text in SECTIONS.items() if words in title.split(", ")]
    return section


@pytest.mark.parametrize("name", list(COMMANDS)[1:])
def test_manual_names_the_command_with_its_options_and_variables(name):
    section = section_of(name)
    assert names_of(COMMANDS[name]) <= names_in(section + SECTIONS["Shared options"])
    for inner in getattr(COMMANDS[name], "commands", ()):
        assert f"| `{inner}" in section


def test_manual_names_no_option_that_is_gone():
    real = set().union(*map(names_of, COMMANDS.values()))
    assert names_of(COMMANDS["semel"]) <= names_in(MANUAL)
    assert names_in(MANUAL) - real == {"-h", "--help", "SEMEL_APP", "SEMEL_BROKER", "SEMEL_STORE"}


def test_help_explains_every_parameter_and_cuts_no_summary():
    for name, command in COMMANDS.items():
        assert all(one.help for one in command.params), name
        assert "...\n" not in command.get_help(typer.Context(command)).partition("\nCommands")[2]
