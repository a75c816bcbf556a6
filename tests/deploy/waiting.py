"""Waits that fail instead of hanging."""

import time
from collections.abc import Callable

HANG = 180


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + HANG
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting until {what}")
        time.sleep(0.2)
