import os
import sys

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
if os.environ.pop("MIGRATE_FIRST", None):  # saves the tests a process
    for alias in ("default", "other"):
        execute_from_command_line(["", "migrate", "--run-syncdb", "-v0", "--database", alias])
execute_from_command_line(sys.argv)
