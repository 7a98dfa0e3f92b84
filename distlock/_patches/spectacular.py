"""drf-spectacular has no extension point for an operation, other than the project's settings.

tests/rest_framework/test_schemas.py fails if `AutoSchema.get_operation` changes.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

lazy from drf_spectacular.openapi import AutoSchema


@cache
def install(extend_operation: Callable[[dict[str, Any], Any, str], None]) -> None:
    """Call `extend_operation(operation, view, method)` for each operation of a schema."""
    original = AutoSchema.get_operation

    @wraps(original)
    def get_operation(self: AutoSchema, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        if operation := original(self, *args, **kwargs):
            extend_operation(operation, self.view, self.method)
        return operation

    AutoSchema.get_operation = get_operation  # type: ignore[method-assign]
