import time
from collections.abc import Callable


def wait_until[T](
    condition: Callable[[], T | None], timeout: float = 30, description: str = ""
) -> T:
    """Poll `condition` and return its first truthy result, or raise after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    poll_interval = 0.001
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {description or condition}.")
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.5, 0.05)
    return result
