"""Run records in the admin and in `manage.py distlock forget`."""

import os

import pytest
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.db import connections, transaction
from django.urls import reverse
from django.utils import timezone

from distlock import LockError, run_once
from distlock.models import RunRecord
from tests.admin.pages import HISTORY, get_messages, get_rows, get_text
from tests.admin.test_stale_forms import FormParser

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

NAME = "event:<b>\x1b"
ESCAPED_NAME = "event:<b>\\x1b"


def get_admin_url(page, *args):
    return reverse(f"admin:distlock_runrecord_{page}", args=args)


@pytest.fixture
def record(using):
    run_once(NAME, using=using)(lambda: "hunter2")()
    run_once("other", using=using)(lambda: "hunter2")()
    return RunRecord.objects.using(using).exclude(name="other").get()


def log_in_staff(client, *permissions):
    user = User.objects.create(username="staff", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client.force_login(user)
    return client


def test_admin_lists_and_searches_records_without_results(client, record, using):
    viewer = log_in_staff(client, "view_runrecord")
    listing = viewer.get(get_admin_url("changelist"), {"q": "EVENT", "database": using}).text
    detail = viewer.get(get_admin_url("change", record.pk)).text
    for page in (listing, detail):
        assert ESCAPED_NAME in get_text(page) and f"pid {os.getpid()} on " in get_text(page)
        assert "hunter2" not in page and ">other<" not in page and "<b>" not in page
    assert viewer.post(get_admin_url("delete", record.pk), {"post": "yes"}).status_code == 403


def test_records_are_isolated_by_tenant(client, monkeypatch):
    for schema in ("tenant_b", "tenant_a"):
        monkeypatch.setattr(connections["default"], "schema_name", schema, raising=False)
        run_once("job")(lambda: None)()
    page = log_in_staff(client, "forget_runrecord").get(get_admin_url("changelist"))
    assert "tenant_a/job" in get_text(page) and "tenant_b/job" not in get_text(page)
    own, foreign = RunRecord.objects.order_by("name")
    assert client.get(get_admin_url("delete", foreign.pk)).status_code == 302
    form = FormParser(client.get(get_admin_url("delete", own.pk))).values
    client.post(get_admin_url("changelist"), form | {"_selected_action": foreign.pk})
    assert RunRecord.objects.count() == 2


def test_lock_permissions_do_not_grant_record_access(client):
    assert (
        log_in_staff(client, "view_lock", "release_lock")
        .get(get_admin_url("changelist"))
        .status_code
        == 403
    )


@pytest.mark.parametrize("in_bulk", [False, True])
def test_forget_permission_allows_logged_deletion(client, record, using, caplog, in_bulk):
    operator = log_in_staff(client, "forget_runrecord")
    url = f"{get_admin_url('changelist')}?database={using}"
    if in_bulk:
        page = operator.post(url, {"action": "delete_selected", "_selected_action": record.pk})
    else:
        page = operator.get(get_admin_url("delete", record.pk))
    assert f'action="{url}"' in page.text and "can then run again" in page.text
    for _ in range(2):  # a double click without JavaScript
        operator.post(url, FormParser(page).values)
    assert get_messages(operator.get(url)).count("are forgotten") == 1
    assert run_once(NAME, using=using)(lambda: "again")() == "again"
    assert LogEntry.objects.filter(action_flag=DELETION, object_id=record.pk).count() == 1
    assert "forgotten by 'staff'" in caplog.text

    # The old confirmation page must not forget the new run.
    response = operator.post(url, FormParser(page).values, follow=True)
    assert "has since run again" in get_messages(response)
    assert run_once(NAME, using=using)(lambda: "third")() == "again"


def test_stored_result_cannot_be_filtered(admin_client):
    for lookup in ("result__contains", "result", "fingerprint__startswith"):
        assert admin_client.get(get_admin_url("changelist"), {lookup: "a"}).status_code == 400


@pytest.mark.parametrize(
    ("ran_by", "expected"),
    [
        ("", "job - "),
        ("pid 7 on web", "job pid 7 on web - "),
        ("user 2, shop.pay, pid 7 on web", "job shop.pay pid 7 on web 2 "),
        ("user 2 (Lee, Ann), shop.pay, pid 7 on web", "job shop.pay pid 7 on web 2 (Lee, Ann) "),
    ],
)
def test_every_stored_origin_is_listed_and_replayed(admin_client, ran_by, expected):
    run_once("job")(lambda: "first")()
    RunRecord.objects.update(ran_by=ran_by)
    [row] = get_rows(admin_client.get(get_admin_url("changelist")))
    assert get_text(row).startswith(expected)
    assert run_once("job")(lambda: "second")() == "first"


def test_history_shows_records_only_with_record_permission(admin_client, create_staff_client):
    run_once("job")(lambda: None)()
    page = admin_client.get(get_admin_url("delete", RunRecord.objects.get().pk))
    admin_client.post(get_admin_url("changelist"), FormParser(page).values)
    assert "Forgot" in get_text(create_staff_client("view_runrecord").get(HISTORY))
    assert "Forgot" not in get_text(create_staff_client("release_lock").get(HISTORY))


def test_clearing_failure_mark_requires_permission_and_confirmation(client, record, using):
    job = run_once("failed", using=using)(lambda: transaction.on_commit(lambda: 1 / 0, using))
    with pytest.raises(ZeroDivisionError):
        job()
    page = f"{get_admin_url('changelist')}?database={using}"
    keys = list(RunRecord.objects.using(using).values_list("pk", flat=True))
    form = {"action": "clear_failure_marks", "_selected_action": keys}

    listing = log_in_staff(client, "view_runrecord").get(f"{page}&outcome=failed")
    assert "on_commit failed" in listing.text and ESCAPED_NAME not in get_text(listing)
    client.post(page, form | {"latest_run": timezone.now().isoformat()})
    User.objects.get().user_permissions.set(Permission.objects.filter(codename="forget_runrecord"))
    confirmation = client.post(page, form | {"index": 0})
    [row] = get_rows(confirmation, "distlock-records")
    assert get_text(row).startswith("failed ")
    with pytest.raises(LockError):
        job()

    client.post(page, FormParser(confirmation).values)
    assert job() is None
    assert LogEntry.objects.get(action_flag=CHANGE).object_repr == "failed"


@pytest.mark.parametrize("name", [NAME, "event:<b>\\x1b"], ids=["raw", "escaped"])
def test_forget_command_deletes_one_record(record, using, caplog, name):
    with pytest.raises(CommandError, match="no record"):
        call_command("distlock", "forget", name.upper())
    call_command("distlock", "forget", name)
    assert RunRecord.objects.using(using).get().name == "other"
    assert "forgotten from the command line" in caplog.text
