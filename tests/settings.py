"""Settings for the tests and their subprocesses. conftest.py sets the `TEST_*` variables."""

import os
from importlib.util import find_spec

import dj_database_url

REDIS_URL = os.environ["TEST_REDIS_URL"]

SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "testserver"]
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "django_tasks_db",
    "distlock",
    "shop",
    "tests.docs",
    "tests.testapp",
]

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

DATABASES = {
    "default": dj_database_url.parse(os.environ["TEST_DATABASE_URL"]),
    "sqlite": dj_database_url.parse(os.environ["TEST_SQLITE_URL"]),
}
for database in DATABASES.values():
    if database["ENGINE"].endswith("sqlite3"):
        database.setdefault("OPTIONS", {})["init_command"] = "PRAGMA synchronous = OFF"

CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": f"{REDIS_URL}/0"}}
DISTLOCK = {"URL": f"{REDIS_URL}/1"}
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = f"{REDIS_URL}/2"

MIGRATION_MODULES = {"django_tasks_database": None}  # its migrations would slow every run
TASKS = {
    "default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend", "QUEUES": []},
    "dummy": {"BACKEND": "django.tasks.backends.dummy.DummyBackend", "QUEUES": []},
    "database": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []},
}
if find_spec("huey"):  # in the huey row of scripts/matrix
    INSTALLED_APPS.append("huey.contrib.djhuey")
    HUEY = {"name": "tests", "immediate": False, "url": f"{REDIS_URL}/4"}
    TASKS["huey"] = {"BACKEND": "huey.contrib.djhuey.tasks_backend.HueyBackend", "QUEUES": []}
