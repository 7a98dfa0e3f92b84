"""Seeded interleavings of operations on several instances of one row, checked against a model.

The model identifies each value by its index in `VALUES`. `save()` must write exactly the edited
fields, or raise `StaleInstanceError` if another writer changed any of them after it was read.
"""

import copy
import pickle
import random
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from django.db import transaction

from distlock import Lock, StaleInstanceError
from tests.testapp.models import Coupon, Specimen

STEP_COUNT = 400
NOON = datetime(2027, 1, 1, 12, 0, 0, 1, UTC)
VALUES = {
    "big_integer": [0, 2**62, -1],
    "binary": [None, b"", b"\0\xff"],
    "boolean": [False, True],
    "char": ["", "é", "É", "é "],
    "date": [None, date(2027, 1, 1), date(1, 1, 1)],
    "datetime": [None, NOON, NOON.replace(tzinfo=timezone(timedelta(hours=2)))],
    "decimal": [Decimal(0), Decimal("0.10"), Decimal("-999999.99")],
    "duration": [None, timedelta(0), timedelta(days=-1, microseconds=1)],
    "email": ["", "a@example.com", "A@example.com"],
    "file": ["", "a.txt", "A.txt"],
    "file_path": ["", "/a", "/b"],
    "float": [0.0, 0.1 + 0.2, 0.3],
    "integer": [0, 1, -1],
    "ip_address": [None, "127.0.0.1", "::1"],
    "json": [None, {"b": 1, "a": [None]}, {"b": True, "a": [None]}, "text", [], 0],
    "positive": [0, 1, 2],
    "slug": ["", "a", "A"],
    "small_integer": [0, 1, -1],
    "text": ["", "%s\n", "%s\r\n"],
    "time": [None, time(0), time(0, 0, 0, 1)],
    "url": ["", "https://example.com", "https://example.com/"],
    "uuid": [None, UUID(int=0), UUID(int=2**127)],
    "coupon_id": [None, 1, 2],
}


@dataclass
class Writer:
    instance: Specimen
    read_indexes: dict
    edits: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, using, seed):
        self.using, self.rows, self.random = (
            using,
            Specimen.objects.using(using),
            random.Random(seed),
        )
        Coupon.objects.using(using).bulk_create([Coupon(pk=1), Coupon(pk=2)])
        self.row = dict.fromkeys(VALUES, 0)
        self.writers = [Writer(self.rows.create(), dict(self.row))]
        self.writers += [Writer(self.rows.get(), dict(self.row)) for _ in range(2)]
        self.saved_names, self.conflict_names = set(), set()

    def load_instance(self, writer):
        writer.instance, writer.read_indexes, writer.edits = self.rows.get(), dict(self.row), {}

    def edit_fields(self, writer):
        for name in self.random.sample(list(VALUES), 3):
            index = writer.edits[name] = self.random.randrange(len(VALUES[name]))
            setattr(writer.instance, name, copy.deepcopy(VALUES[name][index]))
            if index == writer.read_indexes[name]:
                del writer.edits[name]

    def save_instance(self, writer):
        expected = {name for name in writer.edits if writer.read_indexes[name] != self.row[name]}
        try:
            writer.instance.save()
        except StaleInstanceError as error:
            assert {Specimen._meta.get_field(name).attname for name in error.fields} == expected
            self.conflict_names |= expected
            self.refresh_instance(writer)
        else:
            assert not expected
            self.saved_names |= writer.edits.keys()
            self.row |= writer.edits
            writer.read_indexes, writer.edits = writer.read_indexes | writer.edits, {}

    def edit_and_save(self, writer):
        self.edit_fields(writer)
        self.save_instance(writer)

    def refresh_instance(self, writer):
        writer.instance.refresh_from_db()
        writer.read_indexes, writer.edits = dict(self.row), {}

    def copy_instance(self, writer):
        copy_with_pickle = lambda instance: pickle.loads(pickle.dumps(instance))  # noqa: E731
        writer.instance = self.random.choice([copy.deepcopy, copy_with_pickle])(writer.instance)

    def save_and_roll_back(self, writer):
        self.edit_fields(writer)
        with suppress(ZeroDivisionError, StaleInstanceError), transaction.atomic(self.using):
            with transaction.atomic(self.using):
                writer.instance.save()
            raise ZeroDivisionError

    def save_under_lock(self, writer):
        with self.random.choice([Lock, Specimen.locked])(writer.instance):
            writer.read_indexes = self.row | {
                name: writer.read_indexes[name] for name in writer.edits
            }
            assert get_indexes(writer.instance) == writer.read_indexes | writer.edits
            self.edit_and_save(writer)

    def run_step(self):
        operations = [
            self.load_instance,
            self.edit_fields,
            self.refresh_instance,
            self.copy_instance,
            self.save_and_roll_back,
        ]
        operations += [self.save_instance, self.save_under_lock, *[self.edit_and_save] * 3]
        self.random.choice(operations)(self.random.choice(self.writers))
        assert get_indexes(self.rows.get()) == self.row


def get_indexes(instance):
    def is_equal(value, other):
        if isinstance(value, dict) and isinstance(other, dict):
            return value["b"] is other["b"]
        return value == other

    return {
        name: [is_equal(getattr(instance, name), value) for value in values].index(True)
        for name, values in VALUES.items()
    }


def test_every_concrete_field_is_covered():
    computed = {"id", "doubled", "updated_at"}
    assert {column.attname for column in Specimen._meta.concrete_fields} == VALUES.keys() | computed


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_no_update_is_lost_and_no_conflict_is_spurious(using):
    simulation = Simulation(using, seed=1)
    for _ in range(STEP_COUNT):
        simulation.run_step()
    assert simulation.saved_names == VALUES.keys()
    assert len(simulation.conflict_names) > len(VALUES) / 2
