import os

import dj_database_url
import django
from django.conf import settings

REDIS_URL = os.environ["TEST_REDIS_URL"]


def configure_django(engine=None, **changes):
    database = dj_database_url.parse(os.environ["TEST_DATABASE_URL"], engine=engine)
    database["NAME"] = os.environ.get("NEIGHBOUR_DATABASE", database["NAME"])
    settings.configure(
        SECRET_KEY="only-for-tests",
        DATABASES={"default": database},
        DISTLOCK={"URL": f"{REDIS_URL}/1"},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        **changes,
    )
    django.setup()
