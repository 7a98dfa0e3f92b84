"""With django-tenants, a message keeps its tenant, whichever schema has its table."""

import json
import os
import subprocess
import sys

import pytest
from django.db import connection


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_messages_are_sent_and_listed_per_tenant():
    environment = {**os.environ}
    del environment["DJANGO_SETTINGS_MODULE"]
    command = [sys.executable, "-m", "tests.celery.tenant_project"]
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE SCHEMA a; CREATE TABLE a.distlock_outboxmessage (LIKE distlock_outboxmessage)"
        )
        try:
            process = subprocess.run(command, env=environment, capture_output=True, text=True)
        finally:
            cursor.execute("DROP SCHEMA a CASCADE")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "before": [["task_of_a"], ["task_of_b"], ["task_of_c"]],
        "sent": [*"aabbcc"],
        "after": [[], [], []],
    }
