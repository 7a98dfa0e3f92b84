"""Stores a view's status, headers and body in its run record, and replays them."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csp import get_nonce

from distlock._lock import Lock
from distlock._requests import get_django_request, is_drf_request
from distlock._templates import ResolvedName
from distlock._views.responses import is_rejected

from . import results
from .access import create_order_error
from .runs import SingleRun, UnrecordedResultError

#: The prefix of a stored response. No JSON value starts with this prefix.
_RESPONSE_PREFIX = b"HTTP "
#: The header that stores `metadata`. In a replay, every version sets the header to "true".
REPLAYED_HEADER = "Idempotent-Replayed"


class RequestRun(SingleRun):
    """A run of a view, or of a helper that has a request parameter and returns any value."""

    def __init__(
        self,
        lock: Lock,
        keep: float | None,
        request: HttpRequest,
        label: str,
        name: ResolvedName | None = None,
    ) -> None:
        super().__init__(lock, keep, name)
        self.request, self._label = request, label
        #: Stored with the response, in the `REPLAYED_HEADER` header.
        self.metadata: dict[str, str] = {}
        self._had_auth = getattr(request, "auth", None) is not None

    def is_recorded_status(self, status: int) -> bool:
        """Return whether to record `status`. Errors are not recorded, so that a retry can run."""
        return status < 400

    def serialize_result(self, result: object) -> tuple[object, bytes]:
        if not isinstance(result, HttpResponseBase):
            return super().serialize_result(result)
        if not self._had_auth and getattr(self.request, "auth", None) is not None:
            raise create_order_error(self._label)
        response = self._render_response(result)
        is_error = is_rejected(self.request) or getattr(response, "exception", None) is True
        if is_error or not self.is_recorded_status(response.status_code):
            raise UnrecordedResultError(response)
        if response.streaming:
            raise results.SerializationError(
                "A streaming response cannot be stored for a repeat. Return an HttpResponse, such "
                "as a redirect to the download."
            )
        results.check_size(response.content)
        if nonce := get_nonce(get_django_request(self.request)):  # the nonce is falsy if unused
            self.metadata["csp_nonce"] = str(nonce)
        omitted = "set-cookie", REPLAYED_HEADER.lower()
        headers = [pair for pair in response.items() if pair[0].lower() not in omitted]
        if self.metadata:
            headers.append((REPLAYED_HEADER, json.dumps(self.metadata)))
        head = json.dumps([response.status_code, response.reason_phrase, headers]).encode()
        return response, _RESPONSE_PREFIX + head + b"\n" + response.content

    def deserialize_result(self, data: bytes) -> object:
        if not data.startswith(_RESPONSE_PREFIX):
            return super().deserialize_result(data)
        old_nonce = get_metadata(data).get("csp_nonce")
        if old_nonce and (nonce := get_nonce(get_django_request(self.request))) is not None:
            data = data.replace(old_nonce.encode(), str(nonce).encode())
        head, _, body = data.removeprefix(_RESPONSE_PREFIX).partition(b"\n")
        status, reason, headers = json.loads(head)
        response = HttpResponse(body, status=status, reason=reason)
        del response["Content-Type"]
        for name, value in [*headers, (REPLAYED_HEADER, "true")]:
            response[name] = value
        return response

    def _render_response(self, response: Any) -> Any:
        """Render `response` immediately, since the run record includes the response body."""
        if getattr(response, "is_rendered", True):
            return response
        if is_drf_request(self.request) and hasattr(response, "data"):
            view = self.request.parser_context["view"]
            response = view.finalize_response(self.request, response, *view.args, **view.kwargs)
        return response.render()


def get_metadata(data: bytes) -> dict[str, str]:
    """Return the metadata of the stored response in `data`. Version 0.2.0 stores no metadata."""
    if not data.startswith(_RESPONSE_PREFIX):
        return {}
    *_, headers = json.loads(data[len(_RESPONSE_PREFIX) : data.index(b"\n")])
    text = dict(headers).get(REPLAYED_HEADER, "")
    return json.loads(text) if text.startswith("{") else {}
