"""One call of a hooked function: it asks the proxy first, and then plays what that has, or runs and reports.

What a tape or a mock has for a hooked call, made into the value or the exception that the function gave.
"""

import contextlib
import contextvars
import functools
import json
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from types import CoroutineType
from typing import Any, NoReturn

from playhead.client import inner_calls
from playhead.client import reporter as link
from playhead.client.address import in_replay, proxy_url
from playhead.client.call_body import CallBody, as_json
from playhead.client.errors import ReplayError, RunStoppedError
from playhead.client.hook import Hook
from playhead.client.reporter import OpenToolCall, Reporter, in_background, loop_library, thread_and_task, wait_for
from playhead.client.values.decode import UnrestorableError, restore
from playhead.client.values.encode import Recipe, keep
from playhead.client.values.exceptions import STAND_IN, keep_exception, restore_exception
from playhead.journal.environment import secrets_in_environment
from playhead.schemas import headers as own_headers

log = logging.getLogger("playhead")

_REDACTED = "[playhead:redacted]"  # as in schemas.exchange, which needs more than the standard library


class RecordedOutcome:
    """`body` is the proxy's reply to a call of the tool `name`."""

    def __init__(self, name: str, body: bytes) -> None:
        self._name = name
        self._outcome: dict[str, Any] = dict(json.loads(body))
        recipe = self._outcome.get("restore")
        self._recipe: Recipe = recipe if isinstance(recipe, dict) else {}
        self.was_awaited = bool(self._recipe.get("awaited"))

    def play(self, refuse: Callable[[str], NoReturn]) -> Any:
        """Returns or raises as the function did. If that cannot be done, `refuse` gets the reason."""
        outcome, recipe = self._outcome, self._recipe
        try:
            if not outcome.get("error"):
                return restore(outcome["result"], recipe.get("value"))
            error = restore_exception(outcome["error"], recipe, refuse)
        except UnrestorableError as problem:
            if _REDACTED in json.dumps(outcome.get("result")) and "does not fit" in str(problem):
                refuse("a part of its result was taken for a credential and replaced. Give that part as a str")
            refuse(f"{problem}. Mend that, and record the tape again")
        except (AttributeError, KeyError, TypeError, ValueError):
            refuse("its outcome on the tape is damaged. Record the tape again")
        if (own := recipe.get("classes", [""])[0]) and own.rpartition(":")[2] not in _lineage(error):
            log.warning("playhead: the class %s is not loaded, so '%s' raises a stand-in of that name", own, self._name)
        raise error


def _lineage(error: BaseException) -> list[str]:
    """The names of its classes, other than a stand-in's."""
    return [cls.__qualname__ for cls in type(error).__mro__ if STAND_IN not in vars(cls)]


_NEVER_RETURNED = "it never returned when it was recorded, or its result was over the size limit"
_LOOK_SECONDS = 0.05


@functools.lru_cache(16)
def _reporter(url: str, is_replay: bool) -> Reporter:
    return Reporter(url, is_replay, lambda: list(secrets_in_environment(os.environ.copy())))


def announce(name: str) -> None:
    """Tells a replay that a function still has its hook."""
    with contextlib.suppress(Exception):
        _reporter(proxy_url(), in_replay()).tell("hooks", as_json({"name": name}))


class HookedCall:
    def __init__(self, hook: Hook, arguments: dict[str, Any], instance: dict[str, Any]) -> None:
        self._name = hook.name
        self._warned = hook.warned
        self._reporter = _reporter(proxy_url(), in_replay())
        self._headers = {
            own_headers.WITHIN: inner_calls.current_step(),
            own_headers.THREAD: thread_and_task(),
            own_headers.HOOK_AGE: str(round((time.monotonic() - hook.made_at) * 1000)),
        }
        self._begun: OpenToolCall | None = None  # while the proxy waits for an outcome, or has one to give
        self._step = ""
        self._recorded: RecordedOutcome | None = None
        self._began = self._delay = 0.0
        self._body: CallBody | None = None
        with self._guarded():
            inner_calls.install()
            self._body = CallBody(hook.name, arguments, instance, hook.ignored)
            for parameter in self._body.uncompared:
                why = f"'{parameter}' has no plain data, or too much. If it does not matter, name it in ignore=."
                self._warn("cannot be told apart by all its arguments", why)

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
            return self._hang_async() if wraps_async and loop_library() else self._hang()
        token = self._enter()
        try:
            value = function()
        except BaseException as error:
            self._report(self._outcome_of_error(error))
            raise
        finally:
            inner_calls.running_step.reset(token)
        if isinstance(value, CoroutineType):
            return self._awaited(lambda: value, looks_plain=True)
        self._report(self._outcome_of_value(value))
        return value

    async def run_async(self, function: Callable[[], Awaitable[Any]]) -> Any:
        try:
            await wait_for(in_background(self._ask))
        except BaseException:
            in_background(self._close)  # it comes after the question, which may still be on its way
            raise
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
            reported = in_background(functools.partial(self._report, self._outcome_of_error(error, **marks)))
            if isinstance(error, Exception):  # a task that is cancelled must not wait
                await wait_for(reported)
            raise
        finally:
            with contextlib.suppress(ValueError):  # a coroutine that is collected ends in another context
                inner_calls.running_step.reset(token)
        await wait_for(in_background(functools.partial(self._report, self._outcome_of_value(value, **marks))))
        return value

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A recording must never break the agent, and a replay must never run the tool."""
        try:
            yield
        except Exception as error:
            self._close()
            if isinstance(error, ReplayError | RunStoppedError):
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
            self._begun = begun = self._reporter.begin("tools", self._body.json, self._headers)
            self._step, response = begun.step, begun.response
            if response.getheader(own_headers.MISS):
                raise ReplayError(json.loads(response.read())["error"]["message"])
            if response.getheader(own_headers.STOPPED):
                raise RunStoppedError(json.loads(response.read())["error"]["message"])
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
            while (library := loop_library()) and self._begun and not self._begun.has_news(0):
                await library.sleep(_LOOK_SECONDS)
        except BaseException:
            self._close()
            raise
        self._hang()

    def _close(self) -> None:
        self._release_objects()
        begun, self._begun = self._begun, None
        if begun:
            begun.close()

    def _release_objects(self) -> None:
        if self._body:
            with contextlib.suppress(Exception):  # another thread may be changing one of them
                self._body.close()

    def _enter(self) -> contextvars.Token[str | None]:
        """No @contextmanager, which assigns to a passing exception and so fails on a frozen one."""
        self._began = self._began or time.perf_counter()
        if self._body:
            self._body.enter()
        return inner_calls.running_step.set(self._step)

    def _outcome_of_error(self, error: BaseException, **marks: bool) -> bytes | None:
        """None if the call was cancelled."""
        duration = self._duration()
        self._release_objects()
        if isinstance(error, Exception | SystemExit):
            with self._guarded():
                said, recipe = keep_exception(error)
                return as_json({"error": said, **duration, "restore": recipe | marks})
        return None

    def _outcome_of_value(self, value: Any, **marks: bool) -> bytes | None:
        duration = self._duration()
        self._release_objects()
        with self._guarded():
            kept = keep(value)
            if kept.lost:
                self._warn("is recorded, but cannot be replayed", f"its result held {kept.lost}")
            recipe = ({"value": kept.recipe} if kept.recipe else {}) | marks
            return as_json({"result": kept.plain, **duration} | ({"restore": recipe} if recipe else {}))
        return None

    def _duration(self) -> dict[str, float]:
        return {"duration_ms": round((time.perf_counter() - self._began) * 1000, 3)}

    def _report(self, outcome: bytes | None) -> None:
        with self._guarded():
            if self._begun:
                self._begun.end(outcome or b"", is_left=outcome is None)

    async def _wait(self) -> None:
        """As long as a mock has asked."""
        try:
            if self._delay and (library := loop_library()):
                await library.sleep(self._delay)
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
            self._reporter.tell(f"tools/{self._step}", as_json({"unusable": message}))
        raise ReplayError(f"playhead: {message}") from None
