"""The interface that a task system implements for the outbox."""

from typing import Protocol


class BrokerUnavailable(Exception):
    """No connection to the broker could be opened, so every other message would fail too."""


class Broker(Protocol):
    #: Identifies the broker in each message. A dispatcher publishes only its own `destination`.
    destination: str

    def publish(self, payload: bytes, timeout: float) -> None:
        """Publish `payload` and wait for confirmation. `timeout` bounds each network operation."""


def describe_error(error: BaseException) -> str:
    """Return the class names of `error` and its cause. `str(error)` may contain a password."""
    name = type(error).__name__
    return f"{name} ({type(error.__cause__).__name__})" if error.__cause__ else name
