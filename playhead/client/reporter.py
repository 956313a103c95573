"""Tells a proxy of tool calls as they begin and end. The hook and the stdio shim both go through this.

One request to the proxy's own routes. It goes past any HTTP_PROXY, and past whatever instruments HTTP libraries.

Waits without blocking the event loop that runs in this thread, be it asyncio's or trio's. It imports neither.
"""

import contextlib
import functools
import http.client
import json
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from playhead.schemas import headers as own_headers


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


class ProxyConnection:
    """`seconds` bounds each wait for the proxy."""

    def __init__(self, url: str, seconds: float | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("PLAYHEAD_URL is not a URL. Set it like http://127.0.0.1:7410")
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connect(parts.hostname, parts.port, timeout=seconds)
        self._root = f"{parts.path.rstrip('/')}/_playhead/"

    def connect(self) -> None:
        self._connection.connect()

    def post(self, route: str, body: bytes, headers: Mapping[str, str] | None = None) -> http.client.HTTPResponse:
        given = {"content-type": "application/json", own_headers.TOKEN: os.environ.get("PLAYHEAD_TOKEN", "").strip()}
        sent = {name: value.encode() for name, value in {**given, **(headers or {})}.items() if value}
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the body is sent
            self._connection.request("POST", self._root + route, body, sent)
        return self._connection.getresponse()

    def interrupt(self) -> None:
        """Ends a wait in another thread."""
        with contextlib.suppress(OSError):
            if sock := self._connection.sock:
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def refusal(response: http.client.HTTPResponse) -> ValueError:
    said = response.read(1000).decode("utf-8", "replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        said = json.loads(said)["error"]["message"].removeprefix("playhead: ")
    return ValueError(f"{response.status}, {said}")


def tell(url: str, seconds: float, route: str, body: bytes, headers: Mapping[str, str] | None = None) -> None:
    with contextlib.closing(ProxyConnection(url, seconds)) as link:
        if (response := link.post(route, body, headers)).status != 204:
            raise refusal(response)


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
        connection = ProxyConnection(self._url, None if self.is_replay else _SECONDS)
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
            tell(self._url, _SECONDS, route, body, self._secrets_in(body))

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

    def __init__(self, reporter: Reporter, connection: ProxyConnection, hold: threading.Semaphore | None) -> None:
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
