"""Creates a Django project from the README snippets."""

import re

from django.core.management import call_command

from tests.docs.pages import ROOT

# Settings, models, imports and routes that the snippets assume, unrelated to distlock.
EXTRA_SETTINGS = """
INSTALLED_APPS += ["mysite"]
"""
MODELS = """
from django.db import models

class Product(models.Model):
    stock = models.IntegerField()

class Payment(models.Model):
    amount = models.IntegerField()
"""
IMPORTS = """
from .models import Payment, Product
"""
ROUTE = """
from .views import create_payment, restock_product
urlpatterns += [path("restock/<int:pk>/", restock_product), path("payments/", create_payment)]
"""

#: A `manage.py shell` script that asserts the documented behaviour of the README's views.
EXAMPLES_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor

from django.core.management import call_command
from django.test import Client

from distlock import Lock
from mysite.models import Payment, Product

call_command("check", fail_level="WARNING")
call_command("migrate", run_syncdb=True, verbosity=0)
client, pool = Client(SERVER_NAME="localhost"), ThreadPoolExecutor(1)
Product.objects.create(pk=1, stock=0)

assert client.post("/restock/1/").json() == {"stock": 10}
with Lock("product:1"):
    assert pool.submit(client.post, "/restock/1/").result().status_code == 409

for _ in range(2):
    response = client.post("/payments/", headers={"Idempotency-Key": "key-1"})
    assert response.json() == {"id": Payment.objects.get().pk}
"""


def get_readme_snippet(filename):
    """Return the README code block whose first line is `# <filename>`."""
    readme = (ROOT / "README.md").read_text()
    return re.search(rf"```python\n(# {re.escape(filename)}\n.*?)```", readme, re.DOTALL)[1]


def start_project(directory, redis_url, **extra_modules):
    """Create the project in `directory`. `extra_modules` maps `mysite` module names to source."""
    call_command("startproject", "mysite", str(directory))
    settings, replacement_count = re.subn(
        r"redis://localhost:6379/\d+", redis_url, get_readme_snippet("settings.py")
    )
    assert replacement_count == 1
    modules = {
        "settings": settings + EXTRA_SETTINGS,
        "models": MODELS,
        "views": IMPORTS + get_readme_snippet("views.py"),
        "urls": ROUTE,
        **extra_modules,
    }
    for module, text in modules.items():
        with (directory / "mysite" / f"{module}.py").open("a") as source:
            source.write(text)
