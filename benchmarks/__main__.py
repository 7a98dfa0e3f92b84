import os

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
django.setup()

from .cli import main  # noqa: E402  (cli imports models)

raise SystemExit(main())
