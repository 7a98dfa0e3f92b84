"""gunicorn configuration for gevent with --preload: patch before Django is imported."""

from gevent import monkey

monkey.patch_all()
