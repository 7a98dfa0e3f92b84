"""Enables uWSGI's `py-call-uwsgi-fork-hooks` if distlock starts a thread before the fork.

By default uWSGI forks from C, without Python's hooks. If a background thread holds or requests the
GIL at that instant, the worker blocks on the GIL forever. With the option, uWSGI forks as
`os.fork()` does. uWSGI has no Python API that sets an option, so this calls its C function.
"""

import sys

#: uWSGI runs no hooks for a mule, which would then start without the GIL. The hooks also delete
#: the subinterpreters of mounted applications.
_INCOMPATIBLE_OPTIONS = frozenset({"mule", "mules", "farm", "mount"})


def enable_fork_hooks() -> None:
    uwsgi = sys.modules.get("uwsgi")
    # uWSGI loads the application before the fork in worker 0, with or without a master.
    if uwsgi and uwsgi.worker_id() == 0 and _INCOMPATIBLE_OPTIONS.isdisjoint(uwsgi.opt):
        import ctypes

        # pyuwsgi is an extension module. Otherwise uWSGI is the executable, which `PyDLL(None)`
        # loads.
        library = ctypes.PyDLL(getattr(sys.modules.get("pyuwsgi"), "__file__", None))
        if set_option := getattr(library, "uwsgi_manage_opt", None):
            set_option(b"py-call-uwsgi-fork-hooks", None)
