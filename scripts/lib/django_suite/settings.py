"""Settings for Django's runtests.py."""

import os
import sys

import dj_database_url

# runtests.py overwrites INSTALLED_APPS with ALWAYS_INSTALLED_APPS.
if apps := getattr(sys.modules["__main__"], "ALWAYS_INSTALLED_APPS", None):
    apps.append("distlock")

DATABASES = {
    alias: dj_database_url.parse(os.environ["TEST_DATABASE_URL"]) for alias in ("default", "other")
}
for alias, database in DATABASES.items():
    if "postgresql" in database["ENGINE"]:
        database["NAME"] = alias

DISTLOCK = {"URL": os.environ["TEST_REDIS_URL"]}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SECRET_KEY = "only-for-tests"
TEST_RUNNER = f"{__package__}.runner.Runner"
USE_TZ = False
