"""Compatibility with third-party libraries that also patch Django's database layer."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.databases import run_query

pytestmark = pytest.mark.django_db(transaction=True)


def run_project(project, *arguments, **variables):
    environment = {**os.environ, **variables}
    del environment["DJANGO_SETTINGS_MODULE"]
    command = [sys.executable, "-m", f"tests.deployments.neighbours.{project}", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("cache", ["cacheops", "cachalot"])
def test_orm_cache_is_bypassed_under_lock_and_still_invalidated(cache):
    assert run_project("orm_cache", cache) == {
        "with no lock": 1,
        "with using=None": 1,
        "under a lock": 2,
        "in the mixin": 2,
        "after a locked save": 3,
        "after a rejected commit": 4,
        "after a rejected savepoint": 5,
    }


@pytest.mark.postgres
@pytest.mark.parametrize(
    "listed_in",
    [
        "shared",
        pytest.param("tenant", marks=pytest.mark.slow),
        pytest.param("both", marks=pytest.mark.slow),
    ],
)
def test_tenants_share_fence_row_and_have_separate_run_records(listed_in):
    run_query("CREATE DATABASE tenants")
    try:
        results = run_project("tenants", listed_in, NEIGHBOUR_DATABASE="tenants")
    finally:
        run_query("DROP DATABASE tenants WITH (FORCE)")
    assert results == {
        "rejected": [False, True],
        "rows": 2,
        "charges": [1, 2, 1, 1, 5],
        "batches": ["a2", "b1", "a2"],
    }


def test_debug_toolbar_cursors_are_guarded_and_classes_do_not_leak():
    assert run_project("toolbar") == {"rows": 1, "leaked": 0}
