"""Deadlock detection, compared with a simulation that runs every unblocked owner to completion."""

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from distlock._core.cycles import Graph, LockState, Participant

LIMITS = {"a": [1], "b": [1], "c": [0, 1], "d": [2], "e": [0, 1]}


def can_admit(holders, limit):
    kinds = {participant.limit for participant in holders}
    return not holders or (kinds == {limit} and (limit == 0 or len(holders) < limit))


def simulate_requests(requests):
    """Apply each owner's requests until one blocks. The owner serves as the process id."""
    locks, waits = {name: LockState([], []) for name in LIMITS}, {}
    for serial, (owner, name, choice) in enumerate(requests):
        lock, limit = locks[name], LIMITS[name][choice % len(LIMITS[name])]
        if owner not in waits and owner not in [participant.id[0] for participant in lock.holders]:
            participant = Participant((owner, serial), limit, serial, b"")
            if lock.waiters or not can_admit(lock.holders, limit):
                lock.waiters.append(participant)
                waits[owner] = participant.id
            else:
                lock.holders.append(participant)
    return locks, waits


def get_deadlocked_owners(locks, waiting):
    """Return the owners in `waiting` that remain blocked after all other owners finish."""
    for lock in locks.values():
        holders = [participant for participant in lock.holders if participant.id[0] in waiting]
        waiters = [participant for participant in lock.waiters if participant.id[0] in waiting]
        if waiters and can_admit(holders, waiters[0].limit):
            return get_deadlocked_owners(locks, waiting - {waiters[0].id[0]})
    return waiting


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from(list(LIMITS)), st.integers(0, 1)),
        min_size=12,
        max_size=30,
    )
)
def test_victim_exists_if_and_only_if_a_waiter_is_deadlocked(requests):
    locks, waits = simulate_requests(requests)
    holders = [participant.id for lock in locks.values() for participant in lock.holders]
    graph = Graph(locks, {id_: waits[id_[0]] for id_ in holders if id_[0] in waits})

    cycles = {owner: cycle for owner in waits if (cycle := graph.find_cycle(waits[owner]))}

    deadlocked = get_deadlocked_owners(locks, set(waits))
    assert bool(cycles) == bool(deadlocked) and cycles.keys() <= deadlocked
    for owner, cycle in cycles.items():
        members = [holder.id[0] for _, holder in cycle]
        assert members[-1] == owner and cycles.keys() & members == {owner}
