"""`manage.py distlock list` and `release`."""

import io
import json
import os
import re

import pytest
from django.core.management import CommandError, call_command

from distlock import Lock, list_locks
from distlock._conf.options import DEFAULT_OPTIONS
from distlock._lock import create_lock_for
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length, hold_in_thread
from tests.support.processes import parent
from tests.testapp.models import Item

SPECIAL_NAMES = [
    "<b>a/b</b>",
    "a*[b]?",
    "\x1b[2J\x1b]0;owned\x07",
    "\x9b31m\u202egnp.exe",
    "two\nlines\0",
    "back\\x1bslash",
    "--fence",
    "注文 7",
]


def run_command(*arguments):
    call_command("distlock", *map(str, arguments), stdout=(output := io.StringIO()))
    return output.getvalue()


def acquire_hold(*names):
    """Return a hold outside a `with` block, so that a forced release raises nothing."""
    return Lock(*names, using=None).acquire()


def release_lost_hold(hold):
    wait_until(lambda: hold.lost)
    hold._state.release_in_background()


def test_list_shows_holders_and_waiters(in_thread):
    assert run_command("list") == "No locks are held.\n"
    with Lock("report") as hold, Lock("psp", limit=5):
        waiter = in_thread(lambda: acquire_hold("report").release())
        wait_until(lambda: get_queue_length("report"))
        heading, psp, report = (re.split(r"  +", row) for row in run_command("list").splitlines())
        [json_output] = json.loads(run_command("list", " REPO", "--json"))
    waiter.result()

    row = dict(zip(heading, report, strict=True))
    assert (row["NAME"], row["KIND"], row["WAITING"]) == ("report", "exclusive", "1")
    assert row["FENCE"] == str(hold.fence)
    assert row["HOLDER"].startswith(f"pid {os.getpid()} on ")
    assert psp[:2] == ["psp", "1 of 5"]
    assert (json_output["name"], json_output["waiters"]) == ("report", 1)
    assert json_output["holders"][0]["fence"] == hold.fence


@pytest.mark.parametrize("name", SPECIAL_NAMES, ids=ascii)
def test_special_name_is_escaped_and_releasable_by_escaped_name(name):
    hold = acquire_hold(name)
    with hold_in_thread("a-b", "back\x1bslash"):
        table, json_output = (
            run_command("list", "--", name),
            run_command("list", "--json", "--", name),
        )
        _, row = table.splitlines()
        assert [lock["name"] for lock in json.loads(json_output)] == [name]

        output = run_command("release", "--", row.split("  ")[0])
        assert (table + json_output + output).replace("\n", "").isprintable()
        assert [lock.name for lock in list_locks()] == ["a-b", "back\x1bslash"]
    release_lost_hold(hold)


def test_list_escapes_label():
    with create_lock_for(["a"], DEFAULT_OPTIONS, None, "task\x1b[2J"):
        assert r"task\x1b[2J" in run_command("list")


def test_release_grants_lock_to_next_waiter(in_thread):
    hold = acquire_hold("a")
    waiter = in_thread(lambda: acquire_hold("a").release())
    wait_until(lambda: get_queue_length("a"))
    assert f"pid {os.getpid()}" in run_command("release", "a")
    waiter.result()
    release_lost_hold(hold)


def test_release_with_stale_fence_raises_command_error():
    with Lock("a") as earlier:
        pass
    with Lock("a"), pytest.raises(CommandError, match=f"with fence {earlier.fence}"):
        run_command("release", "a", "--fence", earlier.fence)


def test_release_requires_fence_for_multiple_holders(in_thread):
    hold = Lock("a", shared=True).acquire()

    def run_second_reader():
        with Lock("a", shared=True) as second:
            with pytest.raises(CommandError, match=f"(?s)--fence.*{hold.fence}.*{second.fence}"):
                run_command("release", "a")
            run_command("release", "a", "--fence", hold.fence)

    in_thread(run_second_reader).result()
    release_lost_hold(hold)


@pytest.mark.parametrize(("name", "cause"), [("free", "Nobody holds 'free'"), ("", "empty")])
def test_release_reports_unheld_or_invalid_name(name, cause):
    with pytest.raises(CommandError, match=cause):
        run_command("release", name)


@pytest.mark.parametrize("arguments", [["list"], ["release", "a"]])
def test_outage_exits_69_and_omits_password(arguments, settings):
    settings.DISTLOCK = {"URL": f"redis://:hunter2@{HOST}:{find_free_port()}/1"}
    with pytest.raises(CommandError, match="Redis is unavailable") as caught:
        run_command(*arguments)
    assert caught.value.returncode == 69
    assert "hunter2" not in str(caught.value)


def clear_stock_and_wait(pk):
    with Item.get_locked(pk) as item:
        item.stock = 0
        item.save()
        parent.send()
        parent.receive()


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("already_released", [False, True])
def test_terminate_db_ends_stale_holder_transaction(already_released, spawn):
    item = Item.objects.create(stock=5)
    holder = spawn(clear_stock_and_wait, item.pk)
    holder.receive()
    holder.pause()
    if already_released:
        assert "Ended" not in run_command("release", item.lock_name)

    assert "Ended PostgreSQL session" in run_command("release", item.lock_name, "--terminate-db")
    with item.locked(wait=10):
        assert item.stock == 5


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_terminate_db_with_stale_fence_skips_current_holder(spawn):
    item = Item.objects.create(stock=5)
    holder = spawn(clear_stock_and_wait, item.pk)
    holder.receive()
    with pytest.raises(CommandError, match="Nobody holds"):
        run_command("release", item.lock_name, "--fence", 1, "--terminate-db")
    holder.send()
    holder.result()
    assert Item.objects.get().stock == 0


def test_shell_imports_lock_class_instead_of_admin_model(capsys):
    call_command("shell", verbosity=0, command="with Lock('a') as hold: print(*hold.fences)")
    assert capsys.readouterr().out == "a\n"
