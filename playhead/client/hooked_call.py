"""Carries out one call of a hooked function.

The call asks the proxy first. The proxy either has a recorded outcome, which the call returns or raises, or it tells
the call to run the function and report the outcome. Two rules hold throughout: recording must never break the agent,
and a replay must never run the tool unless the proxy says so.
"""

import contextlib
import contextvars
import enum
import functools
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPResponse
from types import CoroutineType
from typing import Any, NoReturn

from playhead.client import inner_calls
from playhead.client.address import in_replay, proxy_url
from playhead.client.call_body import CallBody, RecordedOutcome, error_body, result_body, to_json
from playhead.client.errors import ReplayError, RunStoppedError
from playhead.client.hook import Hook
from playhead.client.reporter import OpenToolCall, Reporter, refusal_error
from playhead.client.values.encode import encode_value
from playhead.journal.environment import secrets_in_environment
from playhead.schemas import headers as own_headers

log = logging.getLogger("playhead")

_POLL_SECONDS = 0.05


class _Warning(enum.Enum):
    """The kinds of warning about a hooked function, each with the words that follow its name in the message."""

    NOT_RECORDED = "was not recorded"
    NOT_REPLAYABLE = "is recorded, but cannot be replayed"
    NOT_COMPARABLE = "cannot be told apart by all its arguments"


class HookedCall:
    """One call of a hooked function. Call `run` or `run_async` once."""

    def __init__(self, hook: Hook, arguments: dict[str, Any], instance: dict[str, Any]) -> None:
        self._hook = hook
        self._reporter = _get_reporter(proxy_url(), in_replay())
        self._headers = {
            own_headers.WITHIN: inner_calls.current_step(),
            own_headers.THREAD: _identify_thread_and_task(),
            own_headers.HOOK_AGE: str(round((time.monotonic() - hook.created_at) * 1000)),
        }
        self._open_call: OpenToolCall | None = None  # set while the proxy waits for an outcome, or has one to give
        self._step = ""
        self._recorded: RecordedOutcome | None = None
        self._delay_seconds = 0.0  # how long a mock wants the call to take
        self._started_at = 0.0
        self._body: CallBody | None = None
        with self._handling_failures():
            inner_calls.install()
            self._body = CallBody(hook.name, arguments, instance, hook.ignored)
            for parameter in self._body.uncompared:
                reason = f"'{parameter}' has no plain data, or too much. If it does not matter, name it in ignore=."
                self._warn(_Warning.NOT_COMPARABLE, reason)

    def run(self, function: Callable[[], Any], wraps_async: bool) -> Any:
        """Carry out the call of a function that looks sync.

        An async function under a sync decorator looks sync too, but returns a coroutine. `wraps_async` is true in that
        case.
        """
        self._ask_proxy()
        if self._recorded and self._recorded.was_awaited:
            return self._play_async(self._recorded)
        if self._delay_seconds:
            time.sleep(self._delay_seconds)
        if self._recorded:
            return self._recorded.play(self._refuse)
        if self._never_returned:
            if wraps_async and _running_loop_library():
                return self._hang_async()
            self._hang()
        return self._execute(function)

    async def run_async(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Carry out the call of an async function, without blocking its event loop."""
        try:
            await _wait_for(_in_background(self._ask_proxy))
        except BaseException:
            _in_background(self._close)  # This queues behind the request, which may still be on its way.
            raise
        if self._recorded:
            return await self._play_async(self._recorded)
        await self._delay_async()
        if self._never_returned:
            await self._hang_async()
        return await self._execute_async(function, looks_sync=False)

    # Talking to the proxy.

    def _ask_proxy(self) -> None:
        if self._body is None:
            return
        with self._handling_failures():
            call = self._reporter.begin("tools", self._body.json, self._headers)
            self._open_call = call
            self._step = call.step
            response = call.response
            if response.getheader(own_headers.MISS):
                raise ReplayError(_read_error_message(response))
            if response.getheader(own_headers.STOPPED):
                raise RunStoppedError(_read_error_message(response))
            if response.status not in (200, 202) or not call.step:
                raise refusal_error(response)
            self._delay_seconds = float(response.getheader(own_headers.DELAY) or 0) / 1000
            if response.status == 200 and response.length is not None:
                self._recorded = RecordedOutcome(self._hook.name, response.read())
                self._close()

    def _report(self, outcome: bytes | None) -> None:
        """Send the outcome. None means that the call was cancelled, or that its outcome could not be encoded."""
        with self._handling_failures():
            if self._open_call:
                self._open_call.end(outcome or b"", is_abandoned=outcome is None)

    def _close(self) -> None:
        self._release_objects()
        call = self._open_call
        self._open_call = None
        if call:
            call.close()

    @contextlib.contextmanager
    def _handling_failures(self) -> Iterator[None]:
        """Turn a failure of Playhead's into a warning when recording, and into a `ReplayError` when replaying."""
        try:
            yield
        except (ReplayError, RunStoppedError):
            self._close()
            raise
        except Exception as error:
            self._close()
            if self._reporter.is_replay:
                message = f"playhead: {self._hook.name} was not run, and the replay gave no answer: {error}"
                raise ReplayError(message) from None
            self._warn(_Warning.NOT_RECORDED, error)

    def _warn(self, warning: _Warning, reason: object) -> None:
        if self._reporter.is_replay or warning in self._hook.logged_warnings:
            return
        self._hook.logged_warnings.add(warning)
        log.warning("playhead: the tool '%s' %s: %s", self._hook.name, warning.value, reason)

    # Running the function.

    def _execute(self, function: Callable[[], Any]) -> Any:
        token = self._enter_function()
        try:
            value = function()
        except BaseException as error:
            self._report(self._encode_error(error, was_awaited=False))
            raise
        finally:
            inner_calls.running_step.reset(token)
        if isinstance(value, CoroutineType):
            return self._execute_async(lambda: value, looks_sync=True)
        self._report(self._encode_result(value, was_awaited=False))
        return value

    async def _execute_async(self, function: Callable[[], Awaitable[Any]], looks_sync: bool) -> Any:
        token = self._enter_function()
        try:
            value = await function()
        except BaseException as error:
            reported = self._report_in_background(self._encode_error(error, was_awaited=looks_sync))
            if isinstance(error, Exception):  # A task that was cancelled must not wait.
                await _wait_for(reported)
            raise
        finally:
            with contextlib.suppress(ValueError):  # A coroutine that is garbage-collected ends in another context.
                inner_calls.running_step.reset(token)
        await _wait_for(self._report_in_background(self._encode_result(value, was_awaited=looks_sync)))
        return value

    def _enter_function(self) -> contextvars.Token[str | None]:
        """Note that the function starts. The caller resets the returned token when it ends.

        This is not a `@contextmanager`, because a `@contextmanager` sets an attribute on any exception that passes
        through it, which fails if the exception is frozen.
        """
        if not self._started_at:  # A function that returns a coroutine is entered twice.
            self._started_at = time.perf_counter()
        if self._body:
            self._body.enter()
        return inner_calls.running_step.set(self._step)

    def _encode_result(self, value: Any, was_awaited: bool) -> bytes | None:
        duration_ms = self._elapsed_ms()
        self._release_objects()
        with self._handling_failures():
            result = encode_value(value)
            if result.lost:
                self._warn(_Warning.NOT_REPLAYABLE, f"its result held {result.lost.description}")
            return result_body(result, duration_ms, was_awaited)
        return None

    def _encode_error(self, error: BaseException, was_awaited: bool) -> bytes | None:
        duration_ms = self._elapsed_ms()
        self._release_objects()
        if not isinstance(error, Exception | SystemExit):  # The call was cancelled or interrupted.
            return None
        with self._handling_failures():
            return error_body(error, duration_ms, was_awaited)
        return None

    def _report_in_background(self, outcome: bytes | None) -> "Future[object]":
        return _in_background(lambda: self._report(outcome))

    def _elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._started_at) * 1000, 3)

    def _release_objects(self) -> None:
        if self._body:
            with contextlib.suppress(Exception):  # Another thread may be changing one of the objects.
                self._body.close()

    # Replaying.

    async def _play_async(self, recorded: RecordedOutcome) -> Any:
        await self._delay_async()
        return recorded.play(self._refuse)

    async def _delay_async(self) -> None:
        library = _running_loop_library()
        if not library or not self._delay_seconds:
            return
        try:
            await library.sleep(self._delay_seconds)
        except BaseException:
            self._close()
            raise

    @property
    def _never_returned(self) -> bool:
        """Whether the tape has this call with no outcome.

        The proxy then keeps its response open for as long as the agent waited, so that the agent's timeout fires again.
        """
        return self._open_call is not None and self._open_call.response.status == 200

    def _hang(self) -> NoReturn:
        """Wait until the proxy gives up, and then fail."""
        try:
            if self._open_call:
                self._open_call.wait_readable(None)
        finally:
            self._close()
        raise ReplayError(
            f"playhead: {self._hook.name} cannot be replayed: "
            "it never returned when it was recorded, or its result was over the size limit"
        )

    async def _hang_async(self) -> NoReturn:
        library = _running_loop_library()
        try:
            while library and self._open_call and not self._open_call.wait_readable(0):
                await library.sleep(_POLL_SECONDS)
        except BaseException:
            self._close()
            raise
        self._hang()

    def _refuse(self, reason: str) -> NoReturn:
        """Fail the call, and tell the proxy, so that the replay fails even if the agent swallows the error."""
        message = f"{self._hook.name} cannot be replayed: {reason}"
        with contextlib.suppress(Exception):
            self._reporter.post(f"tools/{self._step}", to_json({"unusable": message}))
        raise ReplayError(f"playhead: {message}") from None


def announce_hook(name: str) -> None:
    """Tell the replay's proxy that a function is still decorated with `playhead.tool`."""
    with contextlib.suppress(Exception):
        _get_reporter(proxy_url(), in_replay()).post("hooks", to_json({"name": name}))


@functools.lru_cache(16)
def _get_reporter(url: str, is_replay: bool) -> Reporter:
    return Reporter(url, is_replay, lambda: list(secrets_in_environment(os.environ.copy())))


def _read_error_message(response: HTTPResponse) -> str:
    message: str = json.loads(response.read())["error"]["message"]
    return message


# The functions below work with both asyncio and trio, and import neither.


def _running_loop_library() -> Any:
    """Return the module whose event loop runs in this thread, or None."""
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["asyncio"].get_running_loop()
        return sys.modules["asyncio"]
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["trio"].lowlevel.current_task()
        return sys.modules["trio"]
    return None


def _identify_thread_and_task() -> str:
    """Return an id for the current process, thread and task. Code that runs concurrently gets a different id."""
    library = _running_loop_library()
    if library is None:
        task = None
    elif library.__name__ == "asyncio":
        task = library.current_task()
    else:
        task = library.lowlevel.current_task()
    return f"{os.getpid():x}-{threading.get_native_id():x}-{id(task):x}"


@functools.lru_cache(64)
def _get_worker(process_id: int, thread_id: int) -> ThreadPoolExecutor:
    """Return the worker for a thread's event loop. Each loop has only one worker, so that its tasks reach the proxy,
    and resume, in the order of their calls.
    """
    return ThreadPoolExecutor(1, "playhead")


def _in_background(work: Callable[[], object]) -> "Future[object]":
    try:
        return _get_worker(os.getpid(), threading.get_ident()).submit(work)
    except RuntimeError:  # No thread can start once the interpreter is shutting down.
        done: Future[object] = Future()
        done.set_result(work())
        return done


async def _wait_for(work: "Future[object]") -> None:
    """Wait for background work. If the waiting task is cancelled, the work goes on."""
    library = _running_loop_library()
    if library is None:
        work.result()
    elif library.__name__ == "asyncio":
        await library.shield(library.wrap_future(work))
    else:
        await library.to_thread.run_sync(work.result, abandon_on_cancel=True)
