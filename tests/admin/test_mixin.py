"""`LockableAdminMixin`: admin saves and deletes acquire the row's lock."""

import os
import re
import socket

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import transaction
from django.forms import modelform_factory

from distlock import Lock, LockBusy
from distlock.admin import _mixin
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.waiting import wait_until
from tests.admin.pages import get_links, get_messages, get_rows, get_text
from tests.admin.urls import ItemAdmin, save_and_lock
from tests.support.locks import get_queue_length, hold_in_thread, is_held, revoke_lock
from tests.testapp.models import Item, Sale

ITEMS = "/ops/testapp/item/"

pytestmark = pytest.mark.django_db
transactional = pytest.mark.django_db(transaction=True)


@pytest.fixture
def item():
    return Item.objects.create(stock=10)


@pytest.fixture
def zero_wait(settings):
    settings.DISTLOCK = {**settings.DISTLOCK, "WAIT": 0}


def get_stock():
    return Item.objects.get().stock


def build_list_edit_data(item, **fields):
    counts = {"form-TOTAL_FORMS": 1, "form-INITIAL_FORMS": 1}
    return {**counts, "form-0-id": item.pk, "form-0-stock": 77, "_save": "Save", **fields}


def test_locked_by_column_queries_redis_once_per_page(
    admin_client, create_staff_client, acquire_lock, monkeypatch
):
    items = [Item.objects.create() for _ in range(5)]
    acquire_lock(items[-1])
    batches, describe_locks = [], _mixin.describe_locks
    monkeypatch.setattr(_mixin, "describe_locks", lambda n: batches.append(n) or describe_locks(n))

    locked, *free = get_rows(admin_client.get(ITEMS))

    assert [len(batch) for batch in batches] == [5]
    assert f"pid {os.getpid()}" in get_text(locked)
    assert not any("pid" in get_text(row) for row in free)
    assert "Release" in get_links(admin_client.get([*get_links(locked).values()][-1]))
    assert "/distlock/lock/" not in create_staff_client("view_item").get(ITEMS).text


def test_locked_by_renders_as_readonly_field(admin_client, acquire_lock, item):
    acquire_lock(item)
    assert f"pid {os.getpid()}" in get_text(admin_client.get(f"{ITEMS}{item.pk}/change/"))
    assert admin_client.post(f"{ITEMS}add/", {"stock": 1}).status_code == 302
    assert admin_client.get(f"{ITEMS}add/").status_code == 200


@pytest.mark.parametrize("permissions", [[], ["view_lock"], ["release_lock"]])
def test_locked_by_shows_holder_only_with_lock_permission(
    create_staff_client, acquire_lock, item, permissions
):
    acquire_lock(item)
    user = create_staff_client("view_item", *permissions)

    for page in (user.get(ITEMS), user.get(f"{ITEMS}{item.pk}/change/")):
        if permissions:
            url = get_links(page)[f"pid {os.getpid()} on {socket.gethostname()}"]
            assert user.get(url).status_code == 200
        else:
            assert re.search('(locked_by|readonly)">Locked<', page.text)
            assert "pid " not in page.text and "/distlock/lock/" not in page.text


@transactional
@pytest.mark.parametrize("as_new", [False, True])
def test_add_form_preserves_input_when_lock_is_unavailable(
    admin_client, settings, item, monkeypatch, atomic_requests, as_new
):
    monkeypatch.setattr(ItemAdmin, "save_model", save_and_lock)
    settings.DISTLOCK = {"URL": f"redis://{HOST}:{find_free_port()}", "WAIT": 0}

    url, button = (f"{item.pk}/change/", "_saveasnew") if as_new else ("add/", "_save")
    page = admin_client.post(ITEMS + url, {"stock": 77, button: "Save"})

    assert "lock is unavailable" in get_text(page) and 'value="77"' in page.text
    assert get_stock() == 10


@transactional
@pytest.mark.usefixtures("zero_wait")
@pytest.mark.parametrize("adding", [False, True])
def test_lock_error_after_commit_propagates(admin_client, item, monkeypatch, adding):
    def save_model(self, request, obj, form, change):
        obj.save()
        transaction.on_commit(Lock("busy").acquire)

    monkeypatch.setattr(ItemAdmin, "save_model", save_model)

    with hold_in_thread("busy"), pytest.raises(LockBusy) as raised:
        admin_client.post(ITEMS + ("add/" if adding else f"{item.pk}/change/"), {"stock": 77})
    assert raised.value.after_commit
    assert Item.objects.filter(stock=77).exists()


@transactional
@pytest.mark.usefixtures("zero_wait")
def test_action_reports_busy_lock(admin_client, item, monkeypatch, atomic_requests):
    def restock_items(model_admin, request, queryset):
        queryset.update(stock=77)
        model_admin.message_user(request, "Restocked.")
        Lock("busy").acquire()

    monkeypatch.setattr(ItemAdmin, "actions", [restock_items])

    with hold_in_thread("busy"):
        data = {"action": "restock_items", "_selected_action": item.pk}
        page = admin_client.post(ITEMS, data, follow=True)

    assert "stopped at a lock" in get_messages(page) and "pid" not in get_messages(page)
    assert (get_stock(), "Restocked." in get_messages(page)) == (
        (10, False) if atomic_requests else (77, True)
    )


def test_outage_allows_listing_and_rejects_save(admin_client, settings, item):
    settings.DISTLOCK = {"URL": f"redis://{HOST}:{find_free_port()}", "WAIT": 0}

    assert "Unknown: Redis is unavailable" in get_text(admin_client.get(ITEMS))
    assert "lock is unavailable" in get_text(
        admin_client.post(f"{ITEMS}{item.pk}/change/", {"stock": 1})
    )
    assert get_stock() == 10


@transactional
def test_save_rereads_row_after_acquiring_lock(
    admin_client, item, in_thread, monkeypatch, atomic_requests
):
    monkeypatch.setattr(
        ItemAdmin, "readonly_fields", ["stock"]
    )  # `save()` still writes `get_stock`
    with item.locked():
        future = in_thread(admin_client.post, f"{ITEMS}{item.pk}/change/")
        wait_until(lambda: get_queue_length(item.lock_name))
        item.stock -= 1
        item.save()

    assert future.result(30).status_code == 302
    assert get_stock() == 9
    assert not is_held(item.lock_name)


@pytest.mark.usefixtures("zero_wait")
def test_busy_row_is_unchanged_and_form_preserves_input(admin_client, item, atomic_requests):
    with hold_in_thread(item):
        pages = [
            admin_client.post(f"{ITEMS}{item.pk}/change/", {"stock": 77}),
            admin_client.post(f"{ITEMS}00{item.pk}/change/", {"stock": 77}),
            admin_client.post(ITEMS, build_list_edit_data(item)),
        ]
        bulk_data = {"action": "delete_selected", "_selected_action": item.pk, "post": "yes"}
        deletions = [
            admin_client.post(f"{ITEMS}{item.pk}/delete/", {"post": "yes"}, follow=True),
            admin_client.post(ITEMS, bulk_data, follow=True),
        ]

    assert all('value="77"' in page.text for page in pages)
    assert all("other work has the lock" in get_text(page) for page in pages + deletions)
    assert get_stock() == 10
    assert not LogEntry.objects.exists()


@pytest.mark.usefixtures("zero_wait")
def test_overridden_get_form_cannot_save_without_lock(admin_client, item, monkeypatch):
    form = modelform_factory(Item, fields=["stock"])
    monkeypatch.setattr(ItemAdmin, "get_form", lambda *args, **kwargs: form)

    with hold_in_thread(item), pytest.raises(LockBusy):
        admin_client.post(f"{ITEMS}{item.pk}/change/", {"stock": 77})
    assert get_stock() == 10


def test_unlocked_row_can_be_edited_and_deleted(admin_client, item):
    admin_client.post(ITEMS, build_list_edit_data(item))
    assert get_stock() == 77
    assert admin_client.post(
        ITEMS, build_list_edit_data(item, **{"form-0-id": "x"})
    ).status_code in (200, 400)

    admin_client.post(f"{ITEMS}{item.pk}/delete/", {"post": "yes"})
    assert not Item.objects.exists()
    response = admin_client.post(ITEMS, build_list_edit_data(item), follow=True)
    assert "Nothing was changed" in get_text(response)


def test_unauthorized_post_acquires_no_lock(create_staff_client, item, lock_redis):
    viewer = create_staff_client("view_item")

    assert viewer.post(f"{ITEMS}{item.pk}/change/", {"stock": 1}).status_code == 403
    assert viewer.post(f"{ITEMS}{item.pk}/delete/", {"post": "yes"}).status_code == 403
    assert lock_redis.keys("*:lock:*") == []


@transactional
def test_lost_lock_rolls_back_save_and_success_message(
    admin_client, item, monkeypatch, atomic_requests
):
    def respond_then_revoke(*args):
        response = admin.ModelAdmin.response_change(*args)
        revoke_lock(item.lock_name)
        return response

    monkeypatch.setattr(ItemAdmin, "response_change", respond_then_revoke)

    page = admin_client.post(f"{ITEMS}{item.pk}/change/", {"stock": 77}, follow=True)

    assert get_stock() == 10
    assert "Nothing was changed" in get_text(page)
    assert "successfully" not in get_text(page)


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "sqlite" if model is Item else None

    def db_for_write(self, model, **hints):
        return "default"


@pytest.mark.django_db(databases="__all__")
def test_save_does_not_read_from_replica(admin_client, item, settings, monkeypatch):
    Item.objects.using("sqlite").create(pk=item.pk, stock=11)
    monkeypatch.setattr(ItemAdmin, "readonly_fields", ["stock"])
    settings.DATABASE_ROUTERS = [ReplicaRouter()]

    assert admin_client.post(f"{ITEMS}{item.pk}/change/").status_code == 302
    assert Item.objects.using("default").get().stock == 10


def test_non_lockable_model_fails_check_e101():
    assert "distlock.E101" in [error.id for error in ItemAdmin(Sale, admin.site).check()]
