"""psycopg accepts queries that are not `str`. The driver receives the caller's own object."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
from django.db import connection
from django.db.backends.utils import CursorWrapper

from distlock import Lock
from tests.support.databases import run_query
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

parametrize_block = pytest.mark.parametrize(
    "block",
    [nullcontext, partial(Lock, "stock"), partial(Lock, "stock", atomic=True)],
    ids=["no lock", "autocommit", "transaction"],
)


@parametrize_block
def test_template_string_query_is_executed(block):
    text = "100% o'clock; COMMIT; %s"
    with block():
        pk = run_query(t"INSERT INTO testapp_item (stock) VALUES (length({text})) RETURNING id")
        assert run_query(t"SELECT {text} FROM testapp_item WHERE id = {pk}") == text
    assert Item.objects.get().stock == len(text)


@parametrize_block
def test_query_object_is_sent_unchanged(block):
    template = t"UPDATE testapp_item SET stock = {1}"
    connection.ensure_connection()
    spy = patch.object(CursorWrapper, "_execute", autospec=True, side_effect=CursorWrapper._execute)
    with spy as execute, block():
        run_query(template)
    assert [call.args[1] for call in execute.call_args_list] == [template]
