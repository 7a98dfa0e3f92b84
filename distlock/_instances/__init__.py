"""Prevents a stale model instance from overwriting its row."""
