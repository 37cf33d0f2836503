"""The app for a process that manage.py has not set up: `semel run semel.django.worker:app`."""

import django
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from semel.django.settings import configured
from semel.errors import UsageError

try:
    if not apps.ready:
        django.setup()
except ImproperlyConfigured as error:
    raise UsageError(f"Django could not be set up: {error}") from None
if not apps.is_installed("semel.django"):
    raise UsageError("INSTALLED_APPS lacks 'semel.django'. Add it.")

app = configured().app
