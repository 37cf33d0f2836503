"""SQLite and the embedded queue, unless PGDATABASE or SHOP_BROKER name servers."""

import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent

INSTALLED_APPS = ["semel.django", "shop"]
SEMEL = {
    "NAME": "shop",
    "BROKER": os.environ.get("SHOP_BROKER", f"sqlite:///{BASE_DIR}/.semel/broker.db"),
}

if "PGDATABASE" in os.environ:
    database = {"ENGINE": "django.db.backends.postgresql"} | {
        setting: os.environ.get(f"PG{setting}", "")
        for setting in ("HOST", "PORT", "USER", "PASSWORD")
    }
    database["NAME"] = os.environ["PGDATABASE"]
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db.sqlite3"}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
DATABASES = {"default": database | {"ATOMIC_REQUESTS": True}}

ROOT_URLCONF = "config.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
SECRET_KEY = "only-for-this-example"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
TIME_ZONE = "Europe/Berlin"
