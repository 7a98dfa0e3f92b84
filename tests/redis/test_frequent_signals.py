"""A sampling profiler or an interval timer interrupts the main thread many times a second."""

import signal
import threading

import pytest

from distlock import Lock, LockUnavailable

#: Five seconds of signals, at one every 0.05 s.
MAX_SIGNALS = 100


def test_frequent_signals_do_not_postpone_timeout(proxy, in_thread):
    lock = Lock("name", wait=0, using=None)
    with Lock("opens a connection", using=None):
        pass
    stop_event = threading.Event()

    def send_signals():
        for signal_count in range(MAX_SIGNALS):
            if stop_event.wait(0.05):
                return signal_count
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return MAX_SIGNALS

    previous = signal.signal(signal.SIGUSR1, lambda *args: None)
    sender = in_thread(send_signals)
    try:
        with proxy.drop_traffic(), pytest.raises(LockUnavailable):
            lock.acquire()
    finally:
        stop_event.set()
        signal_count = sender.result()
        signal.signal(signal.SIGUSR1, previous)

    assert signal_count < MAX_SIGNALS
