"""Validation of settings, options and lock names, and the per-process runtime."""
