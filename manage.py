#!/usr/bin/env python
"""Run Django management commands for the sample shop, with development settings."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.config.settings")
    os.environ.setdefault("DEBUG", "1")
    execute_from_command_line(sys.argv)
