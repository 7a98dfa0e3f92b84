"""Adds a decorator's headers and statuses to an OpenAPI operation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

#: The function attribute that stores `OperationSchema` objects. `wraps` copies it to wrappers.
_ATTRIBUTE = "_distlock_schemas"

LOCK_STATUSES = {
    409: "Another request is in conflict: `lock_busy`, `stale_instance` or `partly_done`.",
    503: "The lock is unavailable, and nothing was saved: `lock_unavailable`.",
}


@dataclass(frozen=True)
class OperationSchema:
    """The part of an OpenAPI operation that one decorator or mixin contributes."""

    #: Descriptions by status code. The exception handler defines the body, so there is no schema.
    statuses: Mapping[int, str]
    #: The request headers, as OpenAPI parameter objects without the `in` key.
    request_headers: Collection[Mapping[str, object]] = ()
    #: Descriptions of a successful response's headers, by name.
    response_headers: Mapping[str, str] = field(default_factory=dict)
    #: The HTTP methods to which this schema applies, or `None` for all methods.
    methods: Collection[str] | None = None

    def apply(self, operation: dict[str, Any], method: str, status_type: type = str) -> None:
        """Add the missing headers and statuses to `operation`, with `status_type` status keys."""
        if self.methods is not None and method.upper() not in self.methods:
            return
        parameters = list(operation.get("parameters", ()))
        declared = {item["name"].lower() for item in parameters if item.get("in") == "header"}
        for header in self.request_headers:
            if str(header["name"]).lower() not in declared:
                operation["parameters"] = parameters = [*parameters, {"in": "header", **header}]
        responses = operation["responses"] = dict(operation.get("responses", {}))
        headers = {
            name: {"description": description, "schema": {"type": "string"}}
            for name, description in self.response_headers.items()
        }
        for status, response in responses.items():
            if headers and str(status).startswith("2"):
                responses[status] = response | {"headers": headers | response.get("headers", {})}
        for status, description in self.statuses.items():
            if str(status) not in map(str, responses):
                responses[status_type(status)] = {"description": description}


def attach_schema[F](wrapper: F, schema: OperationSchema) -> F:
    vars(wrapper)[_ATTRIBUTE] = (schema, *get_schemas(wrapper))
    return wrapper


def get_schemas(function: object) -> tuple[OperationSchema, ...]:
    return getattr(function, _ATTRIBUTE, ())
