import sys
from contextlib import suppress
from importlib import import_module

from django.apps import AppConfig, apps
from django.utils.translation import gettext_lazy as _

from . import _logging
from ._activity import recorder
from ._conf.process import pre_build_hooks
from ._conf.settings import hide_url
from ._conf.test_runs import is_test_run
from ._holds import work_units
from ._patches import asgiref, connections, handlers, models, orm_caches, routers, sessions, uwsgi


class DistlockConfig(AppConfig):
    """Installs distlock's hooks and system checks. List "distlock" in `INSTALLED_APPS`."""

    name = "distlock"
    verbose_name = _("Distributed locks")

    def ready(self) -> None:
        import_module("distlock.checks")
        hide_url()
        for patch in (asgiref, connections, handlers, models, orm_caches, sessions):
            patch.install()
        for component in (work_units, _logging, recorder):
            component.install()
        pre_build_hooks.update([routers.install, uwsgi.enable_fork_hooks, _isolate_tests])
        # Each installed `app` needs its `adapter`, even if the project does not import the adapter.
        for app, adapter in [("drf_spectacular", "rest_framework"), ("django_tasks_db", "tasks")]:
            if apps.is_installed(app):
                import_module(f"distlock.{adapter}")
        if "celery" in sys.modules:  # a worker dispatches the outbox even if no task imports it
            with suppress(ImportError):  # a Celery that is too old must not break plain locks
                import_module("distlock.celery")


def _isolate_tests() -> None:
    if is_test_run():
        import_module("distlock.testing._isolation").watch_test_cases()
