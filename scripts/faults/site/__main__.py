"""`python -m scripts.faults.site MODULE ...` runs that module's `main` with Django set up."""

import sys
from importlib import import_module

import django

django.setup()
import_module(f"{__package__}.{sys.argv.pop(1)}").main()
