"""Waits without blocking the event loop that runs in this thread, be it asyncio's or trio's. It imports neither."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def loop_library() -> Any:
    """The module of the loop that runs in this thread, or None."""
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["asyncio"].get_running_loop()
        return sys.modules["asyncio"]
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["trio"].lowlevel.current_task()
        return sys.modules["trio"]
    return None


def thread_and_task() -> str:
    """Tells this line of execution from those that may run beside it."""
    task = None
    if library := loop_library():
        task = library.current_task() if library.__name__ == "asyncio" else library.lowlevel.current_task()
    return f"{os.getpid():x}-{threading.get_native_id():x}-{id(task):x}"


@functools.lru_cache(64)
def _worker_of(process: int, thread: int) -> ThreadPoolExecutor:
    """One for each loop, so that its tasks reach the proxy, and go on, in the order in which they came."""
    return ThreadPoolExecutor(1, "playhead")


def in_background(work: Callable[[], object]) -> "Future[object]":
    try:
        return _worker_of(os.getpid(), threading.get_ident()).submit(work)
    except RuntimeError:  # no thread can start once the interpreter is shutting down
        done: Future[object] = Future()
        done.set_result(work())
        return done


async def wait_for(work: "Future[object]") -> None:
    """If the waiting task is cancelled, the work goes on."""
    library = loop_library()
    if library is None:
        work.result()
    elif library.__name__ == "asyncio":
        await library.shield(library.wrap_future(work))
    else:
        await library.to_thread.run_sync(work.result, abandon_on_cancel=True)
