from django.contrib.admin import AdminSite

from distlock.admin import LockModel
from shop.models import Product
from tests.docs.pages import ROOT, compile_examples, execute_example


def test_example_admin_site_passes_system_checks():
    site = AdminSite(name="example")
    namespace = {"site": site}

    for example in compile_examples(ROOT / "docs" / "admin.md"):
        execute_example(example, namespace)
    site.register(Product, namespace["ProductAdmin"])

    assert site.is_registered(LockModel)
    assert site.check(None) == []
