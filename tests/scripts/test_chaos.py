"""Short runs of the `scripts/chaos` experiments. Only the full runs check recovery times."""

import sys

import pytest

from scripts.faults import deliveries, faults, purchases, scenarios, trial
from scripts.faults.faults import Step
from scripts.lib.child import Child
from scripts.lib.servers import PostgresServer

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.mark.slow
def test_faults_cause_no_violations(postgres):
    steps = [
        Step((name,), 0.2, worker_index=index % 3) for index, name in enumerate(faults.FAULT_NAMES)
    ]
    steps.append(Step(("holder frozen", "Redis flushed"), 1.2, worker_index=0))

    result = trial.run_trial("distlock", steps, postgres, cell_count=1, increments_per_step=10)

    assert not any(result.count_violations().values()), result
    assert len(result.check_result.commits_by_route) == 13


@pytest.mark.slow
def test_unfenced_workers_lose_updates(postgres):
    # The holder freezes after its read, and resumes after other workers have updated the counter.
    steps = [
        Step(("holder frozen", "Redis flushed"), 0.8, worker_index=index % 3) for index in range(3)
    ]

    results = (
        trial.run_trial("unfenced", steps, postgres, cell_count=1, increments_per_step=10)
        for _ in range(10)
    )

    assert any(result.check_result.lost_updates for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [False, True])
def test_batches_under_faults_do_not_oversell_or_misreport_outcomes(postgres, distributed):
    counts = purchases.run_purchases(1000, 500, postgres, distributed, fault_interval=0.1)

    assert counts["Orders"] == 500
    assert not any(counts[violation] for violation in purchases.VIOLATIONS)


@pytest.mark.slow
def test_frozen_process_delays_queue_by_one_reservation():
    assert scenarios.measure_queue_delay(Child.pause) < scenarios.WAITER_COUNT / 10


@pytest.mark.postgres
@pytest.mark.skipif(sys.platform != "linux", reason="reads the pool's PIDs from /proc")
@pytest.mark.parametrize(
    ("variant", "expected_outcome"), [("lock_once", "Once"), ("lock", "More than once")]
)
@pytest.mark.slow
def test_duplicate_deliveries_apply_once_only_with_lock_once(variant, expected_outcome):
    with PostgresServer() as postgres:
        assert deliveries.deliver_orders(variant, 60, postgres)[expected_outcome] == 60
