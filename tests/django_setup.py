"""Django with no project, for a process that has a store's URL."""

from urllib.parse import urlsplit

import django
from django.conf import settings


def database_at(url):
    if url.startswith("sqlite:"):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
    parts = urlsplit(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }


def set_up_django(name, broker, store, **options):
    """Returns the project's app. The arguments are those of `App`."""
    options = {"name": name, "broker": broker} | options
    settings.configure(
        DATABASES={"default": database_at(store)},
        INSTALLED_APPS=["semel.django"],
        SEMEL={option.upper(): value for option, value in options.items()},
    )
    django.setup()
    from semel.django import app

    return app
