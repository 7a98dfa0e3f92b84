"""The Django project under test in the fault injection experiments."""
