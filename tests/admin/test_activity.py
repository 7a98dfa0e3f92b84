"""The Activity pages."""

import pytest
from django.urls import reverse

from distlock import force_release
from distlock._activity.store import DAY, HOUR
from distlock.testing import unavailable
from scripts.lib.waiting import wait_until
from tests.activity.records import fill_all_intervals, get_incidents, record_calls, reset_activity
from tests.admin.pages import LIST, get_links, get_rows, get_text

ACTIVITY = f"{LIST}activity/"
XSS_NAME = '<img src=x onerror="alert(1)">/../?&\x00\ud800'

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _empty_statistics(lock_redis):
    reset_activity(lock_redis)


def record_sample_activity():
    record_calls(
        [("shop.product:{pk}", "shop.product:7", "shop.checkout", 5.7, 0.2)], ago=10 * HOUR
    )
    record_calls([("shop.product:*", "shop.product:8", "shop.restock", 0.3, 4)], ago=9 * HOUR)
    record_calls([("report", "report", "", 0, 0.01)] * 1200)


def get_table_text(page, name):
    return [get_text(row) for row in get_rows(page, f"distlock-{name}")]


def test_patterns_are_ranked_and_link_to_detail_page(admin_client):
    record_sample_activity()
    assert get_links(admin_client.get(LIST))["Activity"] == reverse("admin:distlock_lock_activity")
    page = admin_client.get(ACTIVITY)
    first, second = get_table_text(page, "patterns")
    assert first.startswith(
        "shop.product:{pk} shop.checkout waited 5.7 s shop.restock waited 300 ms "
    )
    assert " 6.0 s 2 0 0 " in first
    assert second.startswith("report 0 ms 1,200 0 0 0 ms / 0 ms / 0 ms ")
    [incident] = get_table_text(page, "incidents")
    assert incident.endswith("Slow wait, 5.7 s Held by shop.export, pid 7 on web")

    page = admin_client.get(get_links(page)["shop.product:{pk}"])
    assert get_table_text(page, "names") == [
        "shop.product:7 5.7 s 5.7 s 1 0",
        "shop.product:8 300 ms 300 ms 1 0",
    ]
    assert [row.split()[0] for row in get_table_text(page, "labels")] == [
        "shop.restock",
        "shop.checkout",
    ]
    assert get_table_text(page, "incidents") == [incident]
    assert "Nobody holds this lock" in get_text(admin_client.get(get_links(page)["shop.product:7"]))
    assert "Nothing has happened" in get_text(admin_client.get(get_links(page)["Last hour"]))


def test_graph_bars_use_local_time(admin_client, monkeypatch, settings):
    settings.TIME_ZONE = "Asia/Kolkata"
    monkeypatch.setattr("distlock._activity.store.get_wall_time", lambda: 20_000 * DAY + 60)
    record_calls([("job", "job", "", 4, 1)], ago=10 * HOUR)
    record_calls([("job", "job", "", 1, 1)])
    [graph] = admin_client.get(ACTIVITY).context["graphs"]
    assert graph.get_bars()[1] == ("strong", "M14.1 1h.8v-1.000h-.8zM24.1 1h.8v-0.250h-.8z")
    assert graph.get_tooltips()[14] == "Thu 19:30 - 20:30\nAll patterns: 4.0 s\njob: 4.0 s"
    assert graph.get_ticks()[:2] == [("2.0%", "06:00"), ("26.0%", "12:00")]


def test_forced_release_and_resulting_loss_are_listed(admin_client, acquire_lock):
    force_release("order:7", acquire_lock("order:7").fence)
    acquire_lock("order:8").release()
    wait_until(lambda: get_incidents("lost"))
    page = admin_client.get(get_links(admin_client.get(ACTIVITY))["order:*"])
    incident_text = " ".join(get_table_text(page, "incidents"))
    assert "Forced release The hold with fence" in incident_text
    assert "Lost Because an operator released it" in incident_text


@pytest.mark.parametrize("name", [XSS_NAME, XSS_NAME + "é" * 4000], ids=["short", "long"])
def test_names_are_html_escaped(name, admin_client):
    record_calls([(name, name, "<img src=x>", 2, 1)])
    overview = admin_client.get(ACTIVITY)
    [url] = get_links(get_rows(overview, "distlock-patterns")[0]).values()
    for page in (overview, detail := admin_client.get(url)):
        assert "<img src=x" not in page.text
        assert '<img src=x onerror="alert(1)">' in get_table_text(page, "incidents")[0]
    assert len(get_table_text(detail, "names")) == 1


def test_activity_requires_view_permission(create_staff_client):
    assert create_staff_client("view_item").get(ACTIVITY).status_code == 403
    assert create_staff_client("view_lock").get(ACTIVITY).status_code == 200


def test_activity_reports_empty_unavailable_and_disabled_states(admin_client, settings):
    page = admin_client.get(ACTIVITY, {"period": "\x00", "pattern": "~%ff"})
    assert "Nothing has happened" in get_text(page)
    with unavailable():
        assert "Activity cannot be shown. Redis is unavailable" in get_text(
            admin_client.get(ACTIVITY)
        )
    settings.DISTLOCK = {**settings.DISTLOCK, "ACTIVITY": False}
    assert "Activity is not recorded" in get_text(admin_client.get(ACTIVITY))


def test_full_week_limits_row_counts(admin_client, lock_redis):
    fill_all_intervals(lock_redis, names=5000)
    page = admin_client.get(ACTIVITY, {"period": "week"})
    assert (len(get_table_text(page, "patterns")), len(get_table_text(page, "incidents"))) == (
        50,
        20,
    )
    [all_incidents_url] = [
        url for label, url in get_links(page).items() if label.endswith(" incidents")
    ]
    assert len(get_table_text(admin_client.get(all_incidents_url), "incidents")) > 20
