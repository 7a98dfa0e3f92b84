"""Run by test_async_atomic_sessions.py. Prints the schema that each transaction queries."""

import asyncio
import json

from tests.deployments.neighbours.project import configure_django

APPS = ["django_tenants", "django.contrib.contenttypes", "tests.deployments.neighbours", "distlock"]
configure_django(
    engine="django_tenants.postgresql_backend",
    INSTALLED_APPS=["django.contrib.auth", *APPS],
    SHARED_APPS=APPS,
    TENANT_APPS=["django.contrib.auth"],
    TENANT_MODEL="neighbours.Tenant",
    TENANT_DOMAIN_MODEL="neighbours.Domain",
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
)

from asgiref.sync import ThreadSensitiveContext, sync_to_async  # noqa: E402
from django.db import connection, connections  # noqa: E402

from distlock import Lock  # noqa: E402
from tests.support.databases import run_query  # noqa: E402


async def handle_request(schema):
    async with ThreadSensitiveContext():
        await sync_to_async(lambda: connection.set_schema(schema))()
        async with Lock(schema, atomic=True):
            search_path = await sync_to_async(run_query)("SHOW search_path")
        await sync_to_async(connections.close_all)()
    return search_path


async def handle_requests():
    return await asyncio.gather(handle_request("a"), handle_request("b"))


print(json.dumps(asyncio.run(handle_requests())))
