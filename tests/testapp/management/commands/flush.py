from contextlib import closing
from functools import cache

from django.core.management.commands import flush
from django.db import connections

PRESERVED_TABLES = {"auth_permission", "django_content_type"}


class Command(flush.Command):
    """Overrides Django's `flush`, which runs after each transactional test.

    Django's command truncates every table and recreates the permissions, which takes far longer
    than most tests. This command deletes the rows, except those in `PRESERVED_TABLES`.
    """

    def handle(self, *, database, **options):
        connection = connections[database]
        connection.ensure_connection()
        script = get_delete_script(database, str(connection.settings_dict["NAME"]))
        with closing(connection.create_cursor()) as cursor:
            if connection.vendor == "sqlite":
                cursor.executescript(f"BEGIN; {script}; COMMIT")  # the constraints are deferred
            elif connection.vendor == "postgresql":
                cursor.execute(script)
            else:
                with connection.constraint_checks_disabled():
                    for statement in script.split(";"):
                        cursor.execute(statement)


@cache
def get_delete_script(alias, database_name):
    connection = connections[alias]
    tables = set(connection.introspection.django_table_names(only_existing=True)) - PRESERVED_TABLES
    return ";".join(f"DELETE FROM {connection.ops.quote_name(table)}" for table in tables)
