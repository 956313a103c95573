"""One call of a hooked function: it asks the proxy first, and then plays what that has, or runs and reports.

Even an async function blocks while it talks to the proxy. An `await` there would be a place to be cancelled that the
agent did not have without Playhead.
"""

import contextlib
import contextvars
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from types import CoroutineType
from typing import Any, NoReturn

from playhead.client import link
from playhead.client.address import in_replay, proxy_url
from playhead.client.errors import ReplayError
from playhead.client.recorded import RecordedOutcome
from playhead.client.reporter import Begun, Reporter
from playhead.client.values.exceptions import keep_exception
from playhead.client.values.keeping import keep
from playhead.journal.environment import in_environment
from playhead.schemas import own_headers

log = logging.getLogger("playhead")

_NEVER_RETURNED = "it never returned when it was recorded, or its result was over the size limit"
_OR_IGNORE = "If it does not matter to the result, name it in ignore=."
_LOOK_SECONDS = 0.05
_within: contextvars.ContextVar[str] = contextvars.ContextVar("playhead_within", default="")


@functools.lru_cache(16)
def _reporter(url: str, is_replay: bool) -> Reporter:
    return Reporter(url, is_replay, lambda: list(in_environment(os.environ.copy())))


class HookedCall:
    """`warned` is what was said of this function already: each warning is logged once."""

    def __init__(self, name: str, arguments: dict[str, Any], warned: set[str]) -> None:
        self._name = name
        self._warned = warned
        self._reporter = _reporter(proxy_url(), in_replay())
        self._headers = {own_headers.WITHIN: _within.get()} if _within.get() else {}
        self._begun: Begun | None = None  # while the proxy waits for an outcome, or has one to give
        self._step = ""
        self._recorded: RecordedOutcome | None = None
        self._began = self._delay = 0.0
        self._body = b""
        with self._guarded():
            kept = {parameter: keep(value) for parameter, value in arguments.items()}
            call: dict[str, Any] = {"name": name, "arguments": {key: one.plain for key, one in kept.items()}}
            if lost := {parameter: one.lost for parameter, one in kept.items() if one.lost}:
                parameter, what = next(iter(lost.items()))
                self._warn("cannot be told apart by all its arguments", f"'{parameter}' holds {what}. {_OR_IGNORE}")
            self._body = _json(call | ({"uncompared": list(lost)} if lost else {}))

    def run(self, function: Callable[[], Any], wraps_async: bool) -> Any:
        """An async function under a plain decorator looks plain, and returns what is to be awaited."""
        self._ask()
        if self._recorded and self._recorded.was_awaited:
            return self._play_later()
        if self._delay:
            time.sleep(self._delay)
        if self._recorded:
            return self._play()
        if self._hangs:
            return self._hang_async() if wraps_async and _sleeper() else self._hang()
        token = self._enter()
        try:
            value = function()
        except BaseException as error:
            self._raised(error)
            raise
        finally:
            _within.reset(token)
        if isinstance(value, CoroutineType):
            return self._awaited(lambda: value, looks_plain=True)
        return self._returned(value)

    async def run_async(self, function: Callable[[], Awaitable[Any]]) -> Any:
        self._ask()
        await self._wait()
        if self._recorded:
            return self._play()
        return await (self._hang_async() if self._hangs else self._awaited(function))

    async def _awaited(self, function: Callable[[], Awaitable[Any]], looks_plain: bool = False) -> Any:
        """If the function `looks_plain`, a replay must know to hand back something that can be awaited."""
        marks = {"awaited": True} if looks_plain else {}
        token = self._enter()
        try:
            value = await function()
        except BaseException as error:
            self._raised(error, **marks)
            raise
        finally:
            with contextlib.suppress(ValueError):  # a coroutine that is collected ends in another context
                _within.reset(token)
        return self._returned(value, **marks)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A recording must never break the agent, and a replay must never run the tool."""
        try:
            yield
        except Exception as error:
            self._close()
            if isinstance(error, ReplayError):
                raise
            if self._reporter.is_replay:
                message = f"playhead: {self._name} was not run, and the replay gave no answer: {error}"
                raise ReplayError(message) from None
            self._warn("was not recorded", error)

    def _warn(self, what: str, why: object) -> None:
        if what not in self._warned and not self._reporter.is_replay:
            self._warned.add(what)
            log.warning("playhead: the tool '%s' %s: %s", self._name, what, why)

    def _ask(self) -> None:
        with self._guarded():
            if not self._body:
                return
            self._begun = begun = self._reporter.begin("tools", self._body, self._headers)
            self._step, response = begun.step, begun.response
            if response.getheader(own_headers.MISS):
                raise ReplayError(json.loads(response.read())["error"]["message"])
            if response.status not in (200, 202) or not begun.step:
                raise link.refusal(response)
            self._delay = float(response.getheader(own_headers.DELAY) or 0) / 1000
            if response.status == 200 and response.length is not None:
                self._recorded = RecordedOutcome(self._name, response.read())
                self._close()

    @property
    def _hangs(self) -> bool:
        """The tape has no outcome. The proxy waits as long as the agent did, so that its timeout can strike again."""
        return self._begun is not None and self._begun.response.status == 200

    def _hang(self) -> NoReturn:
        try:
            if self._begun:
                self._begun.has_news(None)
        finally:
            self._close()
        raise ReplayError(f"playhead: {self._name} cannot be replayed: {_NEVER_RETURNED}")

    async def _hang_async(self) -> NoReturn:
        try:
            while (sleep := _sleeper()) and self._begun and not self._begun.has_news(0):
                await sleep(_LOOK_SECONDS)
        except BaseException:
            self._close()
            raise
        self._hang()

    def _close(self) -> None:
        begun, self._begun = self._begun, None
        if begun:
            begun.close()

    def _enter(self) -> contextvars.Token[str]:
        """No @contextmanager, which assigns to a passing exception and so fails on a frozen one."""
        self._began = self._began or time.perf_counter()
        return _within.set(self._step)

    def _raised(self, error: BaseException, **marks: bool) -> None:
        with self._guarded():
            if isinstance(error, Exception | SystemExit):
                duration, (said, recipe) = self._duration(), keep_exception(error)
                self._report({"error": said, **duration, "restore": recipe | marks})
            elif self._begun:  # it was cancelled
                self._begun.end(b"", is_left=True)

    def _returned(self, value: Any, **marks: bool) -> Any:
        with self._guarded():
            duration, kept = self._duration(), keep(value)
            if kept.lost:
                self._warn("is recorded, but cannot be replayed", f"its result held {kept.lost}")
            recipe = ({"value": kept.recipe} if kept.recipe else {}) | marks
            self._report({"result": kept.plain, **duration} | ({"restore": recipe} if recipe else {}))
        return value

    def _duration(self) -> dict[str, float]:
        return {"duration_ms": round((time.perf_counter() - self._began) * 1000, 3)}

    def _report(self, outcome: dict[str, Any]) -> None:
        if self._begun:
            self._begun.end(_json(outcome))

    async def _wait(self) -> None:
        """As long as a mock has asked."""
        try:
            if self._delay and (sleep := _sleeper()):
                await sleep(self._delay)
        except BaseException:
            self._close()
            raise

    async def _play_later(self) -> Any:
        await self._wait()
        return self._play()

    def _play(self) -> Any:
        assert self._recorded
        return self._recorded.play(self._refuse)

    def _refuse(self, why: str) -> NoReturn:
        """The proxy is told, so that an agent which swallows the error does not pass."""
        message = f"{self._name} cannot be replayed: {why}"
        with contextlib.suppress(Exception):
            self._reporter.tell(f"tools/{self._step}", _json({"unusable": message}))
        raise ReplayError(f"playhead: {message}") from None


def _sleeper() -> Callable[[float], Awaitable[None]] | None:
    """The `sleep` of the event loop that runs in this thread, if one does."""
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["asyncio"].get_running_loop()
        return sys.modules["asyncio"].sleep  # type: ignore[no-any-return]
    with contextlib.suppress(KeyError, RuntimeError):
        sys.modules["trio"].lowlevel.current_task()
        return sys.modules["trio"].sleep  # type: ignore[no-any-return]
    return None


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")
