"""Redis requests and replies. This package is independent of Django and of the lock protocol."""
