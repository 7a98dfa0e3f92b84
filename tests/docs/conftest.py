from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery import Celery, current_app
from django.apps import apps
from django.test.utils import isolate_apps

from tests.docs.pages import ROOT, compile_examples, execute_example

MOCKED_FUNCTIONS = [
    *(
        "send_report",
        "update_prices",
        "upload_export",
        "read_catalog",
        "call_payment_api",
        "import_rows",
    ),
    *("record_failure", "apply_payment", "create_invoices", "call_geocoder", "ship_order"),
    *("create_charge", "send_receipt"),
]


@pytest.fixture(autouse=True)
def _isolate_celery_app():
    """Isolate `current_app`: a shared task would otherwise cache another test's result backend."""
    previous_app = current_app._get_current_object()
    with Celery("manual"):
        yield
    previous_app.set_current()


@pytest.fixture
def namespace(db):
    """The models, rows and functions that the examples assume."""
    models = {model.__name__: model for model in apps.get_app_config("docs").get_models()}
    pk, other_pk = (models["Product"].objects.create(stock=stock).pk for stock in (3, 10))
    mocks = {name: Mock(return_value=None) for name in MOCKED_FUNCTIONS}
    return {**models, **mocks, "pk": pk, "other_pk": other_pk}


@pytest.fixture
def run_page(namespace):
    """`run_page(page, heading)` executes the examples, and returns the names that they define."""

    def run_page(page, heading=None, **replacements):
        namespace.update(replacements)
        with isolate_apps("tests.docs"):
            for example in compile_examples(ROOT / "docs" / f"{page}.md", heading):
                execute_example(example, namespace)
        return SimpleNamespace(**namespace)

    return run_page
