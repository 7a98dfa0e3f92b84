class RequestRejectedError(Exception):
    """A business rule rejected the request. The message is displayed to the customer."""


class DuplicateRequestError(RequestRejectedError):
    """The request was already processed. `url` is the URL of the original result, or ""."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message)
        self.url = url


class FormReusedError(RequestRejectedError):
    """A form's idempotency key was reused with different values."""
