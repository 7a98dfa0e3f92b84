"""A script for test_outbox_tenants.py. Tenant a has its own table. b and c use `public`."""

import json
from unittest.mock import patch

from tests.deployments.neighbours.project import configure_django

CONTRIB = [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")]
APPS = ["django_tenants", *CONTRIB, "tests.deployments.neighbours", "distlock"]
configure_django(
    engine="django_tenants.postgresql_backend",
    INSTALLED_APPS=APPS,
    SHARED_APPS=APPS,
    TENANT_APPS=["distlock"],
    TENANT_MODEL="neighbours.Tenant",
    TENANT_DOMAIN_MODEL="neighbours.Domain",
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
)

from celery import Celery, signals  # noqa: E402
from django.contrib import admin  # noqa: E402
from django.db import connection, transaction  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402

from distlock._tasks.outbox.broker import BrokerUnavailable  # noqa: E402
from distlock._tasks.outbox.dispatch import dispatch_batches  # noqa: E402
from distlock.celery import send_on_commit  # noqa: E402
from distlock.celery._broker import CeleryBroker, get_broker  # noqa: E402
from distlock.models import OutboxMessage  # noqa: E402

app = Celery("tenants", broker="memory://", fixups=[])


@signals.before_task_publish.connect
def add_schema(headers, **kwargs):
    headers["schema"] = connection.schema_name


def send_for_each_tenant():
    with transaction.atomic():  # commits in the public schema
        for schema in "abc":
            with schema_context(schema):
                send_on_commit(app.signature(f"task_of_{schema}"))


def list_admin_messages(schema):
    with schema_context(schema):
        messages = admin.site.get_model_admin(OutboxMessage).get_queryset(None)
        return [message.task_name for message in messages]


send_for_each_tenant()
with patch.object(CeleryBroker, "publish", side_effect=BrokerUnavailable):
    send_for_each_tenant()
listed_before = [list_admin_messages(schema) for schema in "abc"]
list(dispatch_batches("default", get_broker(app)))
with app.connection() as broker, broker.SimpleQueue("celery") as queue:
    sent_schemas = sorted(queue.get_nowait().headers["schema"] for _ in range(queue.qsize()))
listed_after = [list_admin_messages(schema) for schema in "abc"]
print(json.dumps({"before": listed_before, "sent": sent_schemas, "after": listed_after}))
