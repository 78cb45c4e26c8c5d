"""libpq's variables, PGHOST and so on, say where to connect."""

import os

DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
}
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.postgres",
    "shop",
]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
