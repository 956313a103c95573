"""Tells a proxy of tool calls as they begin and end. The hook and the stdio shim both go through this."""

import contextlib
import http.client
import json
import selectors
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from playhead.client import link
from playhead.schemas import own_headers

_SECONDS = 5.0
_PAUSE_SECONDS = 30.0
_MOST_HELD = 32  # an agent may have thousands of calls open, and needs its file descriptors itself
_LONGEST_SECRETS = 30_000


class Reporter:
    """`secrets` gives the credentials that this process knows. The proxy scrubs, since results go on to the model."""

    def __init__(self, url: str, is_replay: bool, secrets: Callable[[], Iterable[str]]) -> None:
        self._url = url
        self.is_replay = is_replay
        self._secrets = secrets
        self._holds = threading.Semaphore(_MOST_HELD)
        self._paused_until = 0.0

    def begin(self, route: str, body: bytes, headers: Mapping[str, str]) -> "OpenToolCall":
        connection = link.ProxyConnection(self._url, None if self.is_replay else _SECONDS)
        begun = OpenToolCall(self, connection, self._holds if self._holds.acquire(blocking=False) else None)
        sent = {**headers, **self._secrets_in(body)} | ({own_headers.HOLD: "1"} if begun.is_held else {})
        try:
            with self._unless_stalled():
                begun.take(connection.post(route, body, sent))
        except BaseException:
            begun.close()
            raise
        return begun

    def tell(self, route: str, body: bytes) -> None:
        with self._unless_stalled():
            link.tell(self._url, _SECONDS, route, body, self._secrets_in(body))

    @contextlib.contextmanager
    def _unless_stalled(self) -> Iterator[None]:
        """A proxy that hangs costs one wait, and not one for each call."""
        if time.monotonic() < self._paused_until and not self.is_replay:
            raise TimeoutError("the proxy has stopped answering")
        try:
            yield
        except TimeoutError:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise

    def _secrets_in(self, body: bytes) -> dict[str, str]:
        """Only those that the proxy is about to see anyway."""
        spellings = (
            (one, json.dumps(one, ensure_ascii=flag)[1:-1]) for one in self._secrets() for flag in (True, False)
        )
        found = sorted({one for one, spelled in spellings if one and spelled.encode(errors="replace") in body}, key=len)
        while len(listed := json.dumps(found)) > _LONGEST_SECRETS:
            found.pop()
        return {own_headers.SECRETS: listed} if found else {}


class OpenToolCall:
    """A call that the proxy was told of. While its connection is held, the proxy sees at once if this process dies."""

    response: http.client.HTTPResponse

    def __init__(self, reporter: Reporter, connection: link.ProxyConnection, hold: threading.Semaphore | None) -> None:
        self.step = ""
        self.is_held = hold is not None
        self._reporter = reporter
        self._connection = connection
        self._holds = [hold] if hold else []

    def take(self, response: http.client.HTTPResponse) -> None:
        self.response, self.step = response, response.getheader(own_headers.STEP) or ""
        if response.status == 202 and not self.is_held and not self._reporter.is_replay:
            self._connection.close()

    def end(self, body: bytes, is_left: bool = False, exit_code: int | None = None) -> None:
        """It `is_left` if its caller gave up on it. `exit_code` is that of a server which ended before it answered."""
        query = "?left=1" if is_left else "" if exit_code is None else f"?exit={exit_code}"
        with contextlib.closing(self):
            self._reporter.tell(f"tools/{self.step}{query}", body)

    def has_news(self, seconds: float | None) -> bool:
        """Whether, within that time, more of the reply has come or it has broken off."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.response, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def interrupt(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(IndexError):
            self._holds.pop().release()
