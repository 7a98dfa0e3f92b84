"""Print, as JSON, the results of `Lock`, `run_once` and `batched` when tenants share a name."""

import json
import sys

from django.db import connection

from tests.deployments.neighbours.project import REDIS_URL, configure_django

SHARED = ["django_tenants", "django.contrib.contenttypes", "tests.deployments.neighbours"]
TENANT = ["tests.testapp"]
APP_LISTS = {"shared": [SHARED], "tenant": [TENANT], "both": [SHARED, TENANT]}
for apps in APP_LISTS[sys.argv[1]]:
    apps.append("distlock")
configure_django(
    engine="django_tenants.postgresql_backend",
    INSTALLED_APPS=list(dict.fromkeys([*SHARED, *TENANT])),
    SHARED_APPS=SHARED,
    TENANT_APPS=TENANT,
    TENANT_MODEL="neighbours.Tenant",
    TENANT_DOMAIN_MODEL="neighbours.Domain",
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
)

from django.core.management import call_command  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402
from redis import Redis  # noqa: E402

from distlock import Lock, LockLost, batched, forget, run_once  # noqa: E402
from scripts.lib.waiting import wait_until  # noqa: E402
from tests.batching.shop import count_queued_calls  # noqa: E402
from tests.support.threads import start_thread  # noqa: E402
from tests.testapp.models import Item  # noqa: E402

if "distlock" in SHARED:
    call_command("migrate_schemas", "distlock", shared=True, verbosity=0)
with connection.cursor() as cursor:
    cursor.execute("CREATE SCHEMA a; CREATE SCHEMA b")
    for schema in "ab":
        cursor.execute(f"CREATE TABLE {schema}.testapp_item (id serial, stock int)")
for schema in "ab":
    with schema_context(schema), connection.schema_editor() as editor:
        if "distlock" in TENANT:
            editor.create_model(Item._meta.apps.get_model("distlock.Fence"))
            editor.create_model(Item._meta.apps.get_model("distlock.RunRecord"))


def create_item(schema, atomic):
    with schema_context(schema), Lock("x", atomic=atomic):
        Item.objects.create()


rejected = []
for atomic in (False, True):
    create_item("b", atomic)  # sets the session's search_path to schema "b"
    try:
        with (
            schema_context("a"),
            Lock("x", atomic=atomic),
            Redis.from_url(f"{REDIS_URL}/1") as redis,
        ):
            redis.flushdb()
            start_thread(create_item, "b", atomic).result(30)
            Item.objects.create()
    except LockLost:
        rejected.append(atomic)
    create_item("a", atomic)


def charge_once(schema, result):
    with schema_context(schema):
        return run_once("charge:1")(lambda: result)()


@batched("batch", wait=30)
def process_batch(items):
    return [f"{connection.schema_name}{len(items)}"] * len(items)


def call_batch(schema, previous_schema):
    with schema_context(previous_schema):
        Item.objects.count()
    with schema_context(schema):
        return process_batch(None)


with Lock("batch", using=None):
    futures = [start_thread(call_batch, *schemas) for schemas in ("aa", "ba", "ab")]
    wait_until(lambda: count_queued_calls() == 3)
batches = [future.result(30) for future in futures]

charges = [charge_once("a", 1), charge_once("b", 2), charge_once("a", 3)]
with schema_context("b"):
    forget("charge:1")
charges += [charge_once("a", 4), charge_once("b", 5)]
with schema_context("a"):
    row_count = Item.objects.count()
print(json.dumps({"rejected": rejected, "rows": row_count, "charges": charges, "batches": batches}))
