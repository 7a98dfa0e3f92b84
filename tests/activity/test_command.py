"""Tests of `manage.py distlock stats`."""

import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from distlock.testing import unavailable
from tests.activity.records import record_calls


def run_stats(*arguments):
    call_command("distlock", "stats", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def test_table_ranks_patterns_and_lists_incidents():
    assert run_stats().startswith("No activity since ")
    record_calls(
        [("quiet", "quiet", "", 0, 0.001), ("order:{pk}", "order:\x1b[2J", "shop.buy", 4, 1)]
    )
    _, ranking, incidents = run_stats().split("\n\n")
    _, first, second = ranking.splitlines()
    assert first.split()[:6] == ["order:{pk}", "4.0", "s", "1", "0", "0"]
    assert second.startswith("quiet ")
    assert r"4.0 s   order:\x1b[2J  shop.buy      shop.export, pid 7 on web" in incidents


def test_json_contains_all_metrics_of_the_period():
    record_calls([("order:{pk}", "order:7", "shop.buy", 4, 1)], ago=10 * 3600)
    assert json.loads(run_stats("--json", "--since", "30m"))["patterns"] == []
    report = json.loads(run_stats("--json", "--since", " 12 H"))
    [pattern], [incident] = report["patterns"], report["incidents"]
    assert (pattern["waited"], pattern["acquired"], pattern["hold"]["max"]) == (4, 1, 1)
    assert (pattern["names"][0]["name"], pattern["labels"][0]["label"]) == ("order:7", "shop.buy")
    assert (incident["kind"], incident["waited"]) == ("slow", 4)


@pytest.mark.parametrize(
    ("since", "message"),
    [("12", "is not a period"), ("soon", "is not a period"), ("8d", "a week"), ("0h", "a week")],
)
def test_invalid_period_raises_command_error(since, message):
    with pytest.raises(CommandError, match=message):
        run_stats("--since", since)


def test_command_fails_if_redis_is_unavailable_or_activity_is_disabled(settings):
    with unavailable(), pytest.raises(CommandError) as exc_info:
        run_stats()
    assert exc_info.value.returncode == 69
    settings.DISTLOCK = {**settings.DISTLOCK, "ACTIVITY": False}
    with pytest.raises(CommandError, match="ACTIVITY"):
        run_stats()
