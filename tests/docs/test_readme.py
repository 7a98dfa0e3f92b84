"""Runs the README examples in a new project, with a real Celery worker."""

import json
import subprocess
import sys

import pytest

from scripts.lib.child import Child
from tests.docs.new_project import EXAMPLES_SCRIPT, get_readme_snippet, start_project

CELERY_MODULE = """
import os
from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
app = Celery(broker={url!r}, backend={url!r}, include=["mysite.tasks"])
"""

ADMIN_AND_TASK_SCRIPT = """
import json

from django.contrib.auth.models import User

from distlock.testing import held_elsewhere
from mysite.celery import app
from mysite.tasks import fulfil_order

client.force_login(User.objects.create(username="admin", is_staff=True, is_superuser=True))
with held_elsewhere("order:7"):
    results = {
        "index": client.get("/admin/").text,
        "admin": client.get("/admin/distlock/lock/").text,
    }
    first, second = fulfil_order.delay(7), fulfil_order.delay(8)
    results["while held"] = [second.get(60), first.ready()]
results["afterwards"] = first.get(60)
print(json.dumps(results))
"""


@pytest.fixture
def project(tmp_path, redis_server, monkeypatch):
    celery = CELERY_MODULE.format(url=redis_server.get_url(2))
    start_project(
        tmp_path, redis_server.get_url(1), tasks=get_readme_snippet("tasks.py"), celery=celery
    )
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    return tmp_path


def test_new_project_runs_examples_locked_task_and_admin(project):
    worker_command = [sys.executable, "-m", "celery", "-A", "mysite", "worker", "--pool=solo"]
    with Child([*worker_command, "--without-mingle", "--without-gossip"], cwd=project) as celery:
        shell_command = [
            sys.executable,
            "manage.py",
            "shell",
            "--command",
            EXAMPLES_SCRIPT + ADMIN_AND_TASK_SCRIPT,
        ]
        result = subprocess.run(shell_command, cwd=project, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + celery.read_output()
        celery.kill()

    results = json.loads(result.stdout.splitlines()[-1])
    assert "Distributed locks" in results["index"]
    assert "order:7" in results["admin"]
    assert (results["while held"], results["afterwards"]) == ([8, False], 7)
