import subprocess
import sys

PRINT_FRAMEWORKS = """
import sys, django
from django.conf import settings
settings.configure(INSTALLED_APPS=["distlock"])
django.setup()
import distlock.decorators, distlock.middleware
print(sorted(sys.modules.keys() & {"drf_spectacular", "ninja", "rest_framework"}))
"""


def test_distlock_imports_neither_drf_nor_ninja():
    assert subprocess.check_output([sys.executable, "-c", PRINT_FRAMEWORKS], text=True) == "[]\n"
