"""The environment chooses: DATABASE, a URL; DRIVER; and OVERRIDE, Python to run last."""

import os
import sys
from urllib.parse import urlsplit

from semel import Retry

FOLDER = os.environ["FOLDER"]
_url = urlsplit(os.environ["DATABASE"])
if os.environ.get("DRIVER") == "psycopg2":
    sys.modules["psycopg"] = None
_OPTIONS = {
    "pool": {"pool": True},
    "binding": {"server_side_binding": True, "prepare_threshold": 1},
}

SECRET_KEY = "test"
INSTALLED_APPS = ["shop", "semel.django"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends." + _url.scheme.replace("sqlite", "sqlite3"),
        "NAME": _url.path[1:],
        "USER": _url.username or "",
        "PASSWORD": _url.password or "",
        "HOST": _url.hostname or "",
        "PORT": _url.port or "",
        "OPTIONS": _OPTIONS.get(os.environ.get("DRIVER"), {}),
    },
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{FOLDER}/other.db"},
}
SEMEL = {
    "NAME": "shop",
    "BROKER": os.environ.get("BROKER", f"sqlite:///{FOLDER}/broker.db"),
    "RETRY": Retry(attempts=1),  # so a message that is done has spent no attempt
    "POOL_SIZE": 3,
}
exec(os.environ.get("OVERRIDE", ""))
