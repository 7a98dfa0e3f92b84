"""The database side of a lock: fences, statement guards and transactions."""
