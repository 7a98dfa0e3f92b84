"""Exactly-once execution: `run_once`, `idempotent` and `lock_once`."""
