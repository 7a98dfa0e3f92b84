import sys
from types import SimpleNamespace
from unittest import defaultTestLoader
from unittest.mock import Mock

from django.http import HttpResponse

from distlock import distributed_lock, otel, signals


def test_testing_page_examples_pass(run_page, client, serve, monkeypatch):
    payments = SimpleNamespace(charge=Mock())
    monkeypatch.setitem(sys.modules, "payments", payments)

    @distributed_lock("shop.product:{pk}")
    def buy_product(request, pk):
        payments.charge(pk)
        return HttpResponse()

    serve(buy_product, "products/<int:pk>/buy/")
    test_case_class = run_page("testing").BuyTests
    names = defaultTestLoader.getTestCaseNames(test_case_class)
    assert len(names) == 4
    for name in names:
        test = test_case_class(name)
        test.client = client
        getattr(test, name)()


def test_operations_page_examples_connect_receivers(run_page):
    try:
        page = run_page("operations")
        assert otel._subscribers
    finally:
        otel.uninstrument()
    assert signals.lock_lost.disconnect(page.report_loss)
