from .settings import *  # noqa: F403
from .settings import DATABASES

DEBUG_PROPAGATE_EXCEPTIONS = False
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "scripts.faults.site.checkout"
# Under ASGI each request has its own thread, so persistent connections would accumulate.
DATABASES["default"]["CONN_MAX_AGE"] = 0
