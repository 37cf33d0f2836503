"""`manage.py semel ...`: every command of semel, on the project's app."""

import argparse
import sys
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from semel.cli import main
from semel.processes.loading import DJANGO_APP


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs and operates semel's handlers. See `manage.py semel --help`."

    def run_from_argv(self, argv: list[str]) -> None:
        """semel parses its own arguments, but for the two that manage.py has already used."""
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        djangos.add_argument("--skip-checks", action="store_true")
        options, arguments = djangos.parse_known_args(argv[2:])
        try:
            if not options.skip_checks:
                self.check()
        except CommandError as error:
            self.stderr.write(str(error))
            sys.exit(2)
        connections.close_all()
        main(["--app", DJANGO_APP, *(arguments or ["--help"])], f"{Path(argv[0]).name} semel")

    def print_help(self, prog_name: str, subcommand: str) -> None:
        main(["--help"], f"{prog_name} semel")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *arguments: str, **options: Any) -> None:
        """For `call_command`."""
        try:
            main(["--app", DJANGO_APP, *arguments], "manage.py semel")
        except SystemExit as end:
            if end.code:
                raise CommandError(f"semel ended with {end.code}.", returncode=end.code) from None
