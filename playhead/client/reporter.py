"""Tells the proxy about tool calls as they begin and end. Both the hook and the MCP shim use this.

It uses `http.client` directly, which bypasses any `HTTP_PROXY` and whatever instruments the agent's HTTP libraries.
"""

import contextlib
import http.client
import json
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from playhead.schemas import headers as own_headers

_TIMEOUT_SECONDS = 5.0
_PAUSE_SECONDS = 30.0
_MAX_HELD_CONNECTIONS = 32  # An agent may have thousands of calls open, and needs its file descriptors itself.
_MAX_SECRETS_HEADER_LENGTH = 30_000


class Reporter:
    """Reports tool calls to one proxy.

    For up to 32 concurrent calls, the reporter keeps open the connection that began the call, so that the proxy notices
    immediately if this process dies.

    `get_secrets` returns the credentials that this process knows. The credentials are sent to the proxy instead of
    being removed here, because a tool's result goes on to the model, and the proxy must remove them from the model's
    request too.
    """

    def __init__(self, url: str, is_replay: bool, get_secrets: Callable[[], Iterable[str]]) -> None:
        self.is_replay = is_replay
        self._url = url
        self._get_secrets = get_secrets
        self._hold_slots = threading.Semaphore(_MAX_HELD_CONNECTIONS)
        self._paused_until = 0.0

    def begin(self, route: str, body: bytes, headers: Mapping[str, str]) -> "OpenToolCall":
        """Post a call before it runs. The proxy's response says whether to run it."""
        timeout = None if self.is_replay else _TIMEOUT_SECONDS  # A replay must not give up and run the tool.
        call = OpenToolCall(self, ProxyConnection(self._url, timeout), self._hold_slots)
        try:
            all_headers = {**headers, **self._secrets_header(body)}
            with self._pausing_after_timeout():
                call.send(route, body, all_headers)
        except BaseException:
            call.close()
            raise
        return call

    def post(self, route: str, body: bytes) -> None:
        """Post something that needs no answer, on a connection of its own."""
        with self._pausing_after_timeout():
            post_once(self._url, _TIMEOUT_SECONDS, route, body, self._secrets_header(body))

    @contextlib.contextmanager
    def _pausing_after_timeout(self) -> Iterator[None]:
        """Fail at once for a while after a timeout, so that a proxy that hangs does not delay every call."""
        if time.monotonic() < self._paused_until and not self.is_replay:
            raise TimeoutError("the proxy has stopped answering")
        try:
            yield
        except TimeoutError:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise

    def _secrets_header(self, body: bytes) -> dict[str, str]:
        """Build the header that lists credentials for the proxy to remove. It lists only those in the body, which the
        proxy is about to see anyway.
        """
        secrets = sorted({secret for secret in self._get_secrets() if _occurs_in_json(secret, body)}, key=len)
        while len(json.dumps(secrets)) > _MAX_SECRETS_HEADER_LENGTH:
            secrets.pop()
        if not secrets:
            return {}
        return {own_headers.SECRETS: json.dumps(secrets)}


def _occurs_in_json(text: str, document: bytes) -> bool:
    if not text:
        return False
    spellings = (json.dumps(text, ensure_ascii=True), json.dumps(text, ensure_ascii=False))
    return any(spelling[1:-1].encode(errors="replace") in document for spelling in spellings)


class OpenToolCall:
    """A tool call that the proxy was told about, and that has not ended."""

    response: http.client.HTTPResponse
    """The proxy's response. 202 means to run the tool and report its outcome. 200 carries a recorded outcome."""

    def __init__(self, reporter: Reporter, connection: "ProxyConnection", hold_slots: threading.Semaphore) -> None:
        self.step = ""
        self._reporter = reporter
        self._connection = connection
        # A list, because popping from it releases the slot exactly once even if two threads close the call.
        self._held_slots: list[threading.Semaphore] = []
        if hold_slots.acquire(blocking=False):
            self._held_slots.append(hold_slots)

    def send(self, route: str, body: bytes, headers: Mapping[str, str]) -> None:
        """Post the call, and read the head of the response."""
        is_held = bool(self._held_slots)
        if is_held:
            headers = {**headers, own_headers.HOLD: "1"}
        self.response = self._connection.post(route, body, headers)
        self.step = self.response.getheader(own_headers.STEP, "")
        if self.response.status == 202 and not is_held and not self._reporter.is_replay:
            self._connection.close()

    def end(self, body: bytes, is_abandoned: bool = False, exit_code: int | None = None) -> None:
        """Report the outcome.

        The call `is_abandoned` if its caller gave up on it. `exit_code` is set if its server exited before answering.
        """
        route = f"tools/{self.step}"
        if is_abandoned:
            route += "?left=1"
        elif exit_code is not None:
            route += f"?exit={exit_code}"
        with contextlib.closing(self):
            self._reporter.post(route, body)

    def wait_readable(self, seconds: float | None) -> bool:
        """Wait until more of the response arrives or it breaks off. Return False if the time runs out first."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.response, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def interrupt(self) -> None:
        """End another thread's wait for the response."""
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(IndexError):
            self._held_slots.pop().release()


class ProxyConnection:
    """One connection to the proxy's own routes, under `/_playhead/`. `timeout` bounds each wait, in seconds."""

    def __init__(self, url: str, timeout: float | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("PLAYHEAD_URL is not a URL. Set it like http://127.0.0.1:7410")
        connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connection_class(parts.hostname, parts.port, timeout=timeout)
        self._root = f"{parts.path.rstrip('/')}/_playhead/"

    def connect(self) -> None:
        self._connection.connect()

    def post(self, route: str, body: bytes, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        """Post JSON. Headers with an empty value are left out."""
        token = os.environ.get("PLAYHEAD_TOKEN", "").strip()
        all_headers = {"content-type": "application/json", own_headers.TOKEN: token, **headers}
        encoded_headers = {name: value.encode() for name, value in all_headers.items() if value}
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # The proxy may refuse the request early.
            self._connection.request("POST", self._root + route, body, encoded_headers)
        return self._connection.getresponse()

    def interrupt(self) -> None:
        """End another thread's wait on this connection."""
        with contextlib.suppress(OSError):
            if sock := self._connection.sock:
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def post_once(url: str, timeout: float, route: str, body: bytes, headers: Mapping[str, str]) -> None:
    """Post on a new connection, and raise unless the proxy answers 204."""
    with contextlib.closing(ProxyConnection(url, timeout)) as connection:
        response = connection.post(route, body, headers)
        if response.status != 204:
            raise refusal_error(response)


def refusal_error(response: http.client.HTTPResponse) -> ValueError:
    """Build an error with the status and the message of a response that refuses a request."""
    message = response.read(1000).decode("utf-8", "replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        message = json.loads(message)["error"]["message"].removeprefix("playhead: ")
    return ValueError(f"{response.status}, {message}")
