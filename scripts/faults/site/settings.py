import os

import dj_database_url

SECRET_KEY = "only-for-experiments"
DEBUG_PROPAGATE_EXCEPTIONS = True
ALLOWED_HOSTS = ["testserver"]
INSTALLED_APPS = ["distlock", "scripts.faults.site"]
ROOT_URLCONF = "scripts.faults.site.routes"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES = {"default": dj_database_url.config("CHAOS_DATABASE_URL", conn_max_age=None)}
DISTLOCK = {"URL": os.environ.get("CHAOS_REDIS_URL")}
CACHES = {
    "default": {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": DISTLOCK["URL"],
        # SOCKET_TIMEOUT must exceed python-redis-lock's blocking timeout, `WAIT`.
        "OPTIONS": {"SOCKET_TIMEOUT": 3, "SOCKET_CONNECT_TIMEOUT": 1},
    }
}
