"""Writes activity statistics to Redis, and reads reports."""

from distlock._activity import store
from distlock._activity.counters import Counters
from distlock._activity.recorder import flush
from distlock._activity.report import read_report
from distlock._conf.process import get_process
from distlock._core.journal import Incident, Journal, Subject, Wait
from scripts.lib.waiting import wait_until


def reset_activity(redis):
    """Delete all statistics, including counters that earlier tests buffered in this process."""
    flush_counters()
    redis.flushall()


def flush_counters():
    recorder = get_process().runtime.journal
    wait_until(lambda: flush() or not (recorder.send_lock.locked() or recorder._unsent))


def get_report(seconds=store.HOUR):
    flush_counters()
    return read_report(seconds)


def get_patterns(seconds=store.HOUR):
    return {pattern.pattern: pattern for pattern in get_report(seconds).patterns}


def get_incidents(kind):
    return [incident for incident in get_report().incidents if incident.kind == kind]


def create_write_commands(journal, ago=0):
    counters, now = Counters(), store.get_wall_time() - ago
    counters.read_journal(journal, now)
    return list(store.build_write_commands(get_process().runtime.prefix, counters.rows, now))


def create_journal(calls):
    """Return a `Journal` of `calls`: (pattern, name, label, seconds waited, seconds held)."""
    journal = Journal()
    for pattern, name, label, waited, held in calls:
        subject = Subject(pattern, name, label)
        journal.holds.append((pattern, name, label.encode(), held, waited > 0))
        if waited:
            journal.events.append(Wait(subject, waited, False))
        if waited > 1:
            journal.events.append(Incident(subject, "slow", "shop.export, pid 7 on web", waited))
    return journal


def record_calls(calls, ago=0):
    for command in create_write_commands(create_journal(calls), ago):
        get_process().runtime.call(command)


def fill_all_intervals(redis, names=100_000):
    """Fill one interval to its budget, and copy its hash to all other intervals."""
    for first_index in range(0, names, names // 10):
        journal = create_journal(
            (f"app.model{n % 400}:{{pk}}", f"name:{n}", f"view{n % 7}", *[1.3 ** (n % 41 - 35)] * 2)
            for n in range(first_index, first_index + names // 10)
        )
        for n in range(100):
            journal.events.append(
                Incident(Subject("lost", f"{first_index + n}", ""), "lost", "why")
            )
        for command in create_write_commands(journal):
            get_process().runtime.call(command)
    largest_key = max(redis.keys(f"*{{activity}}:{store.STEPS[store.WEEK]}:*"), key=redis.hlen)
    dump, now = redis.dump(largest_key), int(store.get_wall_time())
    for period, step in store.STEPS.items():
        for start in range((now - period) // step * step, now + 1, step):
            redis.restore(store.get_key(b"distlock", step, start), 0, dump, replace=True)
