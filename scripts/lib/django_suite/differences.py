"""Django tests that are expected to fail under a lock, keyed by reason."""

EXPECTED_FAILURES = {
    "The ORM reads from the database that the router writes to.": [
        "multiple_database.tests.QueryTestCase.test_contenttype_in_separate_db",
        "multiple_database.tests.QueryTestCase.test_refresh_router_instance_hint",
        "multiple_database.tests.RouterTestCase.test_database_routing",
        "multiple_database.tests.RouterTestCase.test_db_selection",
        "multiple_database.tests.RouterTestCase.test_deferred_models",
        "multiple_database.tests.RouterTestCase.test_foreign_key_managers",
        "multiple_database.tests.RouterTestCase.test_generic_key_managers",
        "multiple_database.tests.RouterTestCase.test_m2m_managers",
        "multiple_database.tests.RouterTestCase.test_partial_router",
        "multiple_database.tests.RouterTestCase.test_subquery",
        "queries.test_bulk_update.BulkUpdateTests.test_database_routing_batch_atomicity",
    ],
}
