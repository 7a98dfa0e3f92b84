"""Print, as JSON, the results with django-debug-toolbar, which creates a class per cursor."""

import gc
import json
import weakref
from contextlib import suppress
from unittest.mock import Mock

from django.db import connections

from tests.deployments.neighbours.project import configure_django

configure_django(
    INSTALLED_APPS=["django.contrib.contenttypes", "debug_toolbar", "distlock", "tests.testapp"],
    STATIC_URL="/static/",
)

from debug_toolbar.panels.sql.tracking import wrap_cursor  # noqa: E402

from distlock import Lock, LockLost  # noqa: E402
from distlock.testing import lose  # noqa: E402
from tests.testapp.models import Item  # noqa: E402

connection = connections["default"]
wrap_cursor(connection)  # before the connection opens, as in a thread's first request
connection._djdt_logger = Mock()
with suppress(LockLost), Lock("x"):
    Item.objects.create()
    lose("x")
    Item.objects.create()
class_references = [weakref.ref(type(connection.cursor())) for _ in range(5)]
gc.collect()
print(
    json.dumps(
        {
            "rows": Item.objects.count(),
            "leaked": sum(bool(reference()) for reference in class_references),
        }
    )
)
