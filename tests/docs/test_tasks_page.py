import pytest

from distlock.testing import capture_locks

pytestmark = pytest.mark.django_db(transaction=True)


def test_examples_run_under_their_locks(run_page):
    with capture_locks() as acquired:
        page = run_page("tasks")
        page.reprice_catalog.apply().get()
    assert acquired == ["order:7", "catalog"]
    assert page.fulfil_order.enqueue(7).status == "SUCCESSFUL"
    page.ship_order.assert_called_once_with(7)
    page.update_prices.assert_called_once_with()
