"""Inspection and forced termination of lock holds and database sessions, for operators."""
