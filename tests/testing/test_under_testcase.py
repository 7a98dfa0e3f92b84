"""Locks ignore the transaction in which `TestCase` wraps each test."""

from django.db import transaction
from django.test import TestCase

from distlock import Lock, LockLost
from tests.support.locks import is_held, revoke_lock
from tests.testapp.models import Item


class UnderTestCase(TestCase):
    def test_lock_is_released_at_block_exit(self):
        with Lock("stock"):
            Item.objects.create()
        assert not is_held("stock")

    def test_unbounded_wait_is_allowed(self):
        with Lock("stock", wait=None):
            assert is_held("stock")

    def test_lock_is_held_until_outermost_application_atomic_exits(self):
        for savepoint in (True, False):
            with self.subTest(savepoint=savepoint):
                with transaction.atomic(savepoint=savepoint):
                    with transaction.atomic(), Lock("stock"):
                        Item.objects.create()
                    assert is_held("stock")
                assert not is_held("stock")

    def test_rollback_releases_lock(self):
        with self.assertRaises(ZeroDivisionError), transaction.atomic(), Lock("stock"):
            Item.objects.create()
            raise ZeroDivisionError
        assert not is_held("stock")
        assert not Item.objects.exists()

    def test_assert_num_queries_excludes_fence_query(self):
        with self.assertNumQueries(1), Lock("stock"):
            Item.objects.count()

    def test_lock_loss_rolls_back_only_application_transaction(self):
        existing_item = Item.objects.create()
        with self.assertRaises(LockLost), Lock("stock", atomic=True):
            Item.objects.create()
            revoke_lock("stock")
            Item.objects.count()
        assert Item.objects.get() == existing_item

    def test_lock_loss_outside_atomic_keeps_test_transaction_usable(self):
        with self.assertRaises(LockLost), Lock("stock"):
            revoke_lock("stock")
            Item.objects.count()
        assert not Item.objects.exists()

    def test_lock_loss_after_last_query_prevents_commit(self):
        with self.assertRaises(LockLost), Lock("stock"), transaction.atomic():
            Item.objects.create()
            revoke_lock("stock")
        assert not Item.objects.exists()

    def test_rolled_back_block_does_not_set_after_commit(self):
        with self.assertRaises(LockLost) as raised, Lock("stock"):
            with self.assertRaises(ZeroDivisionError), transaction.atomic():
                Item.objects.create()
                raise ZeroDivisionError
            revoke_lock("stock")
        assert not raised.exception.after_commit

    def test_captured_callbacks_exclude_internal_callbacks(self):
        with self.captureOnCommitCallbacks() as callbacks, Lock("stock", atomic=True):
            transaction.on_commit(print)
        assert callbacks == [print]


def test_pytest_django_db_fixture_transaction_is_ignored(db):
    with Lock("stock", atomic=True):
        Item.objects.create()
    assert not is_held("stock")
