"""Result aggregation in the benchmarks: invalid entries are excluded and starvation is counted."""

import math

from benchmarks import report
from benchmarks.definitions import BEST_PEER, DISTLOCK, Entry, Measure, Row, Sample
from benchmarks.results import Result, compute_percentile, compute_wait_times

RATE = Measure("x", "rate", "higher", {BEST_PEER: 2})
WAIT = Measure("x", "wait", "lower", {BEST_PEER: 2})
KINDS = {DISTLOCK: "distlock", "floor": "reference"}


def create_result(measure, **samples):
    entries = [Entry(label, None, KINDS.get(label, "redis")) for label in samples]
    return Result(Row("row", "A row", entries, [measure]), samples)


def create_samples(*values, **failures):
    return [Sample({"x": value}, **failures) for value in values]


def test_comparison_uses_best_peer_median_and_ignores_references():
    samples = {
        DISTLOCK: create_samples(1, 40, 50),
        "a": create_samples(20),
        "b": create_samples(10),
        "floor": create_samples(99),
    }

    (rate,) = create_result(RATE, **samples).iter_comparisons()
    (wait,) = create_result(WAIT, **samples).iter_comparisons()

    assert (rate.baseline_label, rate.speedup, rate.is_target_met) == ("a", 2, True)
    assert (wait.baseline_label, wait.speedup, wait.is_target_met) == ("b", 0.25, False)
    assert "40 (1 to 50)" in report.format_summary([create_result(RATE, **samples)])


def test_entry_with_errors_or_overlaps_is_excluded():
    (broken_peer,) = create_result(
        RATE, distlock=create_samples(9), a=create_samples(99, overlaps=1), b=create_samples(3)
    ).iter_comparisons()
    (broken_distlock,) = create_result(
        RATE, distlock=create_samples(99, errors=["Boom"]), a=create_samples(3)
    ).iter_comparisons()

    assert broken_peer.baseline_label == "b"
    assert not broken_distlock.is_target_met


def test_docs_table_omits_repeated_values_and_targets():
    two_targets = Measure("x", "rate", "higher", {"a": 2, "b": 2})
    samples = {
        DISTLOCK: create_samples(77),
        "a": create_samples(20),
        "b": create_samples(9, overlaps=1),
    }

    text = report.format_docs_table([create_result(two_targets, **samples)])

    assert text.count("77") == 1 and "Target" not in text
    assert "3.85x" in text and "overlap: b in `row`" in text


def test_starved_waiter_counts_for_entire_window():
    before, granted, starved = [1, 2], [11, 12], [5, math.inf]

    waits = compute_wait_times(10, 20, [before, granted, starved])

    assert waits == [1, 10]
    assert (compute_percentile(waits, 50), compute_percentile(waits, 99)) == (1, 10)


def test_publishing_replaces_only_text_between_markers():
    page = f"Before\n{report.START_MARKER}\nold\n{report.END_MARKER}\nAfter\n"

    assert report.replace_between_markers(page, "new") == page.replace("\nold\n", "\n\nnew\n\n")
