"""Every public name has a docstring that mentions each of its parameters."""

import inspect
from importlib import import_module

import pytest

from distlock import Lock
from distlock._conf.options import LockOptions
from distlock._tasks.policy import ATTRIBUTES
from distlock.celery import LockedTask

MODULES = (
    "admin cache celery decorators middleware models otel rest_framework signals tasks testing"
)
FRAMEWORK_MODULES = ("admin", "middleware", "rest_framework")


def iter_public_objects():
    for path in ["distlock", *(f"distlock.{name}" for name in MODULES.split())]:
        module = import_module(path)
        yield pytest.param(module, id=path)
        for name in module.__all__:
            yield pytest.param(public_object := getattr(module, name), id=f"{path}.{name}")
            # Only Django or DRF calls the methods of admin, middleware and view classes.
            if inspect.isclass(public_object) and not path.endswith(FRAMEWORK_MODULES):
                for attribute, member in vars(public_object).items():
                    member = getattr(member, "__func__", member)
                    is_code = inspect.isfunction(member) or isinstance(member, property)
                    if is_code and not attribute.startswith("_") and attribute != "bind":
                        yield pytest.param(member, id=f"{name}.{attribute}")


@pytest.mark.parametrize("public_object", list(iter_public_objects()))
def test_public_name_has_its_own_docstring(public_object):
    docstring = (
        vars(public_object).get("__doc__")
        if inspect.isclass(public_object)
        else public_object.__doc__
    )
    assert docstring and docstring.strip().endswith(".")
    if inspect.isfunction(public_object) and not docstring.startswith(("As ", "Send once")):
        arguments = inspect.signature(public_object).parameters.keys() - {
            "self",
            "cls",
            "misplaced",
        }
        assert [name for name in arguments if name not in docstring] == []


@pytest.mark.parametrize(
    ("owner", "options"), [(Lock, LockOptions.__optional_keys__), (LockedTask, ATTRIBUTES)]
)
def test_every_option_is_documented(owner, options):
    assert [option for option in options if f" {option}: " not in owner.__doc__] == []
