"""One call of a hooked function, in its dealings with the proxy."""

import contextlib
import contextvars
import json
import logging
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from playhead.client import link
from playhead.client.exceptions import keep_exception, restore_exception
from playhead.client.values import UnrestorableError, keep, restore

log = logging.getLogger("playhead")

_SECONDS = 5.0
_NEVER_RETURNED = "it never returned when it was recorded, or its result was over the size limit"
_within: contextvars.ContextVar[str] = contextvars.ContextVar("playhead_within", default="")


class ReplayError(RuntimeError):
    """A replay has nothing to give for a hooked call, and the function was not run."""

    __module__ = "playhead"


class Warnings:
    """Each is logged once for a function, however often that is called."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._given: set[str] = set()

    def give(self, what: str, why: object) -> None:
        if what not in self._given:
            self._given.add(what)
            log.warning("playhead: the tool '%s' %s: %s", self._name, what, why)


class HookedCall:
    """`ask` and `report` wait for the proxy, and may run in another thread."""

    def __init__(self, url: str, name: str, arguments: dict[str, Any], warnings: Warnings) -> None:
        self.recorded: dict[str, Any] | None = None
        self._url = url
        self._name = name
        self._warnings = warnings
        self._is_replay = link.in_replay()
        self._headers = link.HOLD | ({"x-playhead-within": _within.get()} if _within.get() else {})
        self._link: link.Link | None = None
        self._step = ""
        self._is_dropped = False
        self._began = 0.0
        self._body = b""
        with self._guarded():
            self._body = _json({"name": name, "arguments": keep(arguments).plain})

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A recording must never break the agent, and a replay must never run the tool."""
        try:
            yield
        except Exception as error:
            self._close()
            if isinstance(error, ReplayError):
                raise
            if self._is_replay:
                raise ReplayError(
                    f"playhead: {self._name} was not run, and the replay gave no answer: {error}"
                ) from None
            if not self._is_dropped:
                self._warnings.give("was not recorded", error)

    def ask(self) -> None:
        """Afterwards `recorded` holds the tape's outcome, or else the function is to run."""
        with self._guarded():
            if not self._body:
                return
            self._link = link.Link(self._url, None if self._is_replay else _SECONDS)
            response = self._link.post("tools", self._body, self._headers)
            self._step = response.getheader(link.STEP_HEADER) or ""
            if response.getheader(link.MISS_HEADER):
                raise ReplayError(json.loads(response.read())["error"]["message"])
            if response.status == 200 and self._step:
                try:
                    self.recorded = dict(json.loads(response.read()))
                except Exception:
                    self._refuse(_NEVER_RETURNED, is_news=False)
            elif response.status != 202:
                raise link.refusal(response)
            if self.recorded is not None or self._is_dropped:
                self._close()

    def drop(self) -> None:
        """The call was cancelled, and the proxy sees that by the connection's end."""
        self._is_dropped = True
        if self._link:
            self._link.interrupt()
            if self._began:
                self._close()

    def _close(self) -> None:
        held, self._link = self._link, None
        if held:
            held.close()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._began = self._began or time.perf_counter()
        token = _within.set(self._step)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # a coroutine that is collected ends in another context
                _within.reset(token)

    def returned(self, value: Any, is_awaited: bool = False) -> None:
        """`is_awaited` says that a plain function returned something to await, and this came of it."""
        with self._guarded():
            duration, kept = self._duration(), keep(value)
            if kept.lost:
                self._warnings.give("is recorded, but cannot be replayed", f"its result held {kept.lost}")
            recipe = ({"value": kept.recipe} if kept.recipe else {}) | ({"awaited": True} if is_awaited else {})
            self._body = _json({"result": kept.plain, **duration} | ({"restore": recipe} if recipe else {}))

    def raised(self, error: BaseException, is_awaited: bool = False) -> None:
        with self._guarded():
            duration, (said, recipe) = self._duration(), keep_exception(error)
            self._body = _json(
                {"error": said, **duration, "restore": recipe | ({"awaited": True} if is_awaited else {})}
            )

    def _duration(self) -> dict[str, float]:
        return {"duration_ms": round((time.perf_counter() - self._began) * 1000, 3)}

    def report(self) -> None:
        with self._guarded():
            if self._link:
                link.tell(self._url, _SECONDS, f"tools/{self._step}", self._body)
        self._close()

    @property
    def was_awaited(self) -> bool:
        return bool(self._recipe.get("awaited"))

    @property
    def _recipe(self) -> dict[str, Any]:
        recipe = (self.recorded or {}).get("restore")
        return recipe if isinstance(recipe, dict) else {}

    def play(self) -> Any:
        assert self.recorded is not None
        try:
            if not self.recorded.get("error"):
                return restore(self.recorded["result"], self._recipe.get("value"))
            error = restore_exception(self.recorded["error"], self._recipe, self._refuse)
        except UnrestorableError as problem:
            self._refuse(f"{problem}. Mend that, and record the tape again")
        except (AttributeError, KeyError, TypeError):
            self._refuse("its outcome on the tape is damaged. Record the tape again")
        raise error

    def _refuse(self, why: str, is_news: bool = True) -> NoReturn:
        """The proxy is told, so that an agent which swallows the error does not pass."""
        message = f"{self._name} cannot be replayed: {why}"
        with contextlib.suppress(Exception):
            if is_news:
                link.tell(self._url, _SECONDS, f"tools/{self._step}", _json({"unusable": message}))
        raise ReplayError(f"playhead: {message}") from None


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")
