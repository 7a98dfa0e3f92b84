"""Lock holders that run in a subprocess, through the `spawn` fixture."""

from contextlib import suppress

from distlock import Lock, LockLost
from scripts.lib.waiting import wait_until
from tests.support.databases import run_query
from tests.support.processes import parent
from tests.testapp.models import Item

#: In seconds. Long enough for a browser test on a loaded machine.
TIMEOUT = 180


def get_backend_pid():
    return run_query("SELECT pg_backend_pid()")


def hold_in_transaction(name):
    """Write under the lock, send the backend pid, and commit on the parent's message."""
    with Lock(name, atomic=True, wait=TIMEOUT):
        Item.objects.create()
        parent.send(get_backend_pid())
        parent.receive(TIMEOUT)


def hold_lock(name, **options):
    """Send the fence, and release on the parent's message."""
    hold = Lock(name, using=None, wait=TIMEOUT, **options).acquire()
    parent.send(hold.fence)
    parent.receive(TIMEOUT)
    with suppress(LockLost):
        hold.release()


def hold_until_lost(name):
    """Use `lease=600`, so that a notification detects the loss before any renewal."""
    with Lock(name, using=None, lease=600) as hold:
        parent.send()
        wait_until(lambda: hold.lost, timeout=TIMEOUT)
