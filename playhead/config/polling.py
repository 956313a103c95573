"""Polls in the background, so that a running server notices changes to its settings and its keys."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def poll_in_thread(poll: Callable[[], None], interval_seconds: float, name: str) -> Iterator[None]:
    """Call `poll` after each interval, for as long as the context lasts. `name` is the thread's name."""
    stopping = threading.Event()

    def poll_until_stopped() -> None:
        while not stopping.wait(interval_seconds):
            poll()

    thread = threading.Thread(target=poll_until_stopped, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
