"""The history checker detects each kind of violation, and the seed determines the faults."""

from dataclasses import replace

import pytest

from scripts.faults import faults, history
from scripts.faults.history import Record, check_history

FIRST = Record("a", "1", "view", 0, 2, "ok", acquired=True, transaction=(1, 2))
SECOND = Record("b", "1", "task", 0, 4, "ok", acquired=True, transaction=(3, 4))


def find_violations(records, committed="ab", total=2):
    violations = check_history(records, set(committed), total).count_violations()
    return {name: count for name, count in violations.items() if count}


def test_valid_history_has_no_violations():
    other_counter = replace(FIRST, id="c", counter="2")
    killed_after_commit = replace(SECOND, outcome="")
    assert find_violations([FIRST, killed_after_commit, other_counter], "abc", 3) == {}


def test_lost_update_is_detected():
    assert find_violations([FIRST, SECOND], total=1) == {"Lost updates": 1}


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({"transaction": (1.5, 4)}, "Overlapping transactions"),
        ({"outcome": "refused"}, "Committed, but reported as failed"),
        ({"ended_at": history.HANG_TIMEOUT + 1}, "Hangs"),
    ],
)
def test_violation_by_committed_operation_is_detected(change, violation):
    assert find_violations([FIRST, replace(SECOND, **change)]) == {violation: 1}


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({}, "Reported as done, but not committed"),
        ({"outcome": "ConnectionError"}, "Exceptions that are not lock errors"),
        ({"outcome": "refused", "transaction": (1.5, 1.5)}, "Overlapping transactions"),
    ],
)
def test_violation_by_uncommitted_operation_is_detected(change, violation):
    assert find_violations([FIRST, replace(SECOND, **change)], "a", 1) == {violation: 1}


def test_hang_is_detected_in_killed_process(tmp_path):
    (tmp_path / "1.tsv").write_text("0\ta\tbegan\t1 view\n60\tb\tbegan\t1 view\n")
    assert find_violations(history.read_records(tmp_path), "", 0) == {"Hangs": 1}


def test_seed_determines_fault_sequence():
    steps = faults.plan_steps(22, seed=1)
    assert steps == faults.plan_steps(22, seed=1) != faults.plan_steps(22, seed=2)
    assert {name for step in steps for name in step.faults} == set(faults.FAULT_NAMES)
