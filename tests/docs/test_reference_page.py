"""docs/reference.md lists exactly the public names, with their actual parameters."""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module

import pytest

import distlock
from distlock._conf.options import LockOptions
from distlock._tasks.policy import ATTRIBUTES
from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
#: Prefixes that docs/reference.md uses for the members of `LockableMixin`.
ALIASES = {"Model": "LockableMixin", "instance": "LockableMixin"}
#: Classes with documented methods. Only Django calls the methods of the other public classes.
CLASSES = {"Lock", "Hold", "LockableMixin", "LockedTask"}


def parse_documented_signatures(path):
    """Return `{dotted name: parameter list}` from the first table column of section `path`."""
    cells = " ".join(re.findall(r"^\| (`.*?) \|", SECTIONS[path], re.MULTILINE))
    matches = re.findall(r"`@?(\w+)(\.\w+)?(?:\((.*?)\))?`", cells)
    return {ALIASES.get(name, name) + member: arguments for name, member, arguments in matches}


def get_public_objects(path):
    module = import_module(path)
    public_objects = {name: getattr(module, name) for name in module.__all__}
    for name in CLASSES & public_objects.keys():
        for member, value in vars(public_objects[name]).items():
            is_method_or_property = inspect.isroutine(value) or isinstance(value, property)
            if is_method_or_property and not member.startswith("_") and member != "bind":
                public_objects[f"{name}.{member}"] = getattr(public_objects[name], member)
    return public_objects


def test_every_public_module_has_a_section():
    names = (module.name for module in pkgutil.iter_modules(distlock.__path__))
    modules = [import_module(f"distlock.{name}") for name in names if not name.startswith("_")]
    modules_with_extra_exports = {
        module.__name__
        for module in modules
        if set(getattr(module, "__all__", ())) - set(distlock.__all__)
    }
    assert SECTIONS.keys() == {"distlock", *modules_with_extra_exports}


@pytest.mark.parametrize("path", SECTIONS)
def test_section_matches_module_exports_and_signatures(path):
    public_objects, signatures = get_public_objects(path), parse_documented_signatures(path)
    assert signatures.keys() == public_objects.keys()
    for name, arguments in signatures.items():
        if arguments != "..." and (inspect.isroutine(public_objects[name]) or arguments):
            actual_parameters = inspect.signature(public_objects[name]).parameters
            documented_parameters = re.findall(r"(?:^|, )\**(\w+)", arguments)
            assert documented_parameters == [
                parameter
                for parameter in actual_parameters
                if parameter not in ("self", "misplaced")
            ], name


def test_every_option_and_field_is_documented():
    records = (distlock.LockInfo, distlock.HolderInfo)
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    names = [*LockOptions.__optional_keys__, *ATTRIBUTES, *fields]
    assert [name for name in names if f"`{name}`" not in PAGE] == []
