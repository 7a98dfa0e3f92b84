"""Runs the database modules of Django's own test suite with distlock installed."""
