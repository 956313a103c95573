"""Lets a coroutine wait for the proxy without holding up its loop, or the pool that the agent's own tools use."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_THREADS = 8


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A child that was forked has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "playhead")


def in_background(work: Callable[[], None], is_long: bool = False) -> Future[None]:
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()  # so that it is done even if its caller is cancelled
    try:
        if is_long:
            threading.Thread(target=run, daemon=True).start()
        else:
            _pool(os.getpid()).submit(run)
    except RuntimeError:  # the interpreter is shutting down
        run()
    return future


async def off_the_loop(work: Callable[[], None], is_long: bool = False) -> None:
    """Under another loop than asyncio's, it blocks."""
    loop = None
    with contextlib.suppress(KeyError, RuntimeError):
        loop = sys.modules["asyncio"].get_running_loop()
    if loop is None:
        return work()
    await sys.modules["asyncio"].wrap_future(in_background(work, is_long), loop=loop)
    return None
