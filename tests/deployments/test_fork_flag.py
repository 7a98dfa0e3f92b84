"""uWSGI can fork from C, without Python's fork hooks."""

import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, os
from distlock._conf.process import _is_unforked
_is_unforked[0] = True
if not (pid := ctypes.PyDLL(None).fork()):
    os._exit(_is_unforked[0])
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), _is_unforked[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms compare the pid")
def test_fork_without_hooks_clears_the_flag_only_in_the_child():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "0 1\n"
