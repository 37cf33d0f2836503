"""What happens when Django starts, and when it migrates."""

from typing import Any

from django.apps import AppConfig, apps
from django.core import checks
from django.db import connections, transaction
from django.db.models.signals import pre_migrate
from django.utils.module_loading import import_module, module_has_submodule

from semel.django.guards import watch_orm
from semel.django.project import definition_in
from semel.django.settings import check_settings, configured


class SemelConfig(AppConfig):  # type: ignore[misc]
    name = "semel.django"
    label = "semel"

    def ready(self) -> None:
        checks.register(check_settings, "semel")
        pre_migrate.connect(_migrate, sender=self)
        watch_orm()
        for config in apps.get_app_configs():
            for module in configured().modules:
                # Django's own modules called `handlers` serve requests.
                is_djangos = config.name.startswith("django.")
                if not is_djangos and module_has_submodule(config.module, module):
                    import_module(f"{config.name}.{module}")


def _migrate(using: str, **details: Any) -> None:
    """Before the project's own migrations, which may publish.

    The store lists its own migrations, so Django's list would only be a second one to keep in step.
    """
    definition = definition_in(configured().app)
    if using == definition.alias and not configured().problems:
        with transaction.atomic(using), connections[using].wrap_database_errors:
            definition.unconnected_guest().migrate(connections[using].connection)
