"""Runs a view under a lock."""
