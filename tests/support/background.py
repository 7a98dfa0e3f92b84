"""Waits for signals and logs from background threads, so that they do not leak between tests."""

import threading

from distlock._conf.process import get_running_runtime


def wait_for_reports():
    for thread in threading.enumerate():
        if thread.name == "distlock-former-holder":
            thread.join(30)
    if runtime := get_running_runtime():
        runtime.wait_for_releases()
        reported = threading.Event()
        runtime.renewer.report(reported.set)
        assert reported.wait(30)
