"""Preloaded by the fork server, so that each `spawn` process starts after `django.setup()`."""

import gc
from importlib import import_module

import django

django.setup()
for name in ("django.test", "rest_framework.viewsets", "distlock.testing", "tests.support.views"):
    import_module(name)
gc.freeze()  # prevents a copy-on-write of the whole heap at a child's first garbage collection
