"""Django's `flush`, which also forgets the messages that made the data it removes.

Otherwise a new order with an old one's id would be taken for a duplicate.
"""

from typing import Any

from django.core.management.commands import flush
from django.db import connections, transaction

from semel.api.orm.django_writes import Execute, changes_data
from semel.django.project import definition_in
from semel.django.settings import configured


class Command(flush.Command):  # type: ignore[misc]
    def handle(self, **options: Any) -> None:
        definition, connection = definition_in(configured().app), connections[options["database"]]
        has_flushed = False

        def notice(execute: Execute, sql: Any, params: Any, many: bool, context: Any) -> Any:
            nonlocal has_flushed  # nothing else tells whether the user said yes
            has_flushed = has_flushed or changes_data(sql)
            return execute(sql, params, many, context)

        with connection.execute_wrapper(notice):
            super().handle(**options)
        if has_flushed and connection.alias == definition.alias and not definition.refusal:
            with transaction.atomic(connection.alias), connection.wrap_database_errors:
                definition.unconnected_guest().clear(connection.connection)
