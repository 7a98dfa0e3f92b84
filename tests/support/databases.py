from django.db import connection


def run_query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def is_behind_pooler():
    """Return whether the client's `backend_pid` differs from the server's, as behind a pooler."""
    if connection.vendor != "postgresql":
        return False
    return run_query("SELECT pg_backend_pid()") != connection.connection.info.backend_pid


class Router:
    def __init__(self, reads, writes):
        self.db_for_read = lambda model, **hints: reads
        self.db_for_write = lambda model, **hints: writes
