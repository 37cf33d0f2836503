import os

from tests.django_setup import database_at

INSTALLED_APPS = ["semel.django", "books"]
SEMEL = {"NAME": "books", "BROKER": "sqlite:///real-broker.db"}
DATABASES = {
    "default": database_at(os.environ["DATABASE"]),
    "audit": database_at("sqlite:///real-audit.db"),
}
DATABASES["replica"] = DATABASES["default"] | {"NAME": "real-copy", "TEST": {"MIRROR": "default"}}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
EMAIL_FILE_PATH = "real-mail"
SECRET_KEY = "of a test"
