"""semel as a Django app, whose handlers write through the ORM in their message's transaction."""

from typing import TYPE_CHECKING, Any

from semel.django.guards import allow_repeated_writes

if TYPE_CHECKING:
    from semel.django.project import DjangoApp

    app: DjangoApp

__all__ = ["allow_repeated_writes", "app"]


def __getattr__(name: str) -> Any:
    """`app` is made on first use, since it reads the settings."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from semel.django.settings import configured

    return configured().app
