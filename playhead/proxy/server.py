"""Listens on a port, and runs an ASGI app there with uvicorn.

`HttpProtocol` and `Server` override parts of uvicorn that are not public. `pyproject.toml` bounds uvicorn's version,
and `tests/proxy/test_private_apis.py` fails if those parts change.
"""

import asyncio
import contextlib
import errno
import functools
import logging
import re
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.proxy import asgi
from playhead.proxy.peer import Peer, SocketAddress
from playhead.schemas.errors import PlayheadError
from playhead.wire.providers.registry import get_provider

_Callback = Callable[[], Awaitable[None]]

MAX_HEAD_BYTES = 2**18
HEAD_LIMIT_MESSAGE = f"a URL and its headers may have {MAX_HEAD_BYTES // 1024} KB."

_STALL_SECONDS = 60
_LINGER_SECONDS = 2
_KEEP_ALIVE_SECONDS = 120  # Longer than any SDK keeps a connection, so the server never closes it as a request arrives.
_BACKLOG = 4096
_SPARE_FILES = 64
_MACOS_MAX_FILES = 10_240  # macOS may refuse more than this, whatever its hard limit says.
_UNKNOWN_ADDRESS = ("0.0.0.0", 0)  # The address of a client that has already disconnected.
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)

# uvicorn logs these when the proxy drops a connection or refuses an upgrade, which it does on purpose.
_EXPECTED_WARNINGS = (
    "ASGI callable returned without",
    "Unsupported upgrade request",
    "No supported WebSocket",
    "Cancel %s",
)


class Server(uvicorn.Server):
    """A uvicorn server that leaves signals to its owner, who calls `stop`.

    Calls in flight then get `grace_seconds` to finish. `drain` runs in the first of those seconds, while connections
    are still accepted. `close` runs on the same event loop once every call has ended.
    """

    def __init__(
        self, app: asgi.App, grace_seconds: int, drain: _Callback | None = None, close: _Callback | None = None
    ) -> None:
        self.grace_seconds = grace_seconds
        self._drain = drain
        self._close = close
        self._wake: Callable[[], object] = lambda: None
        logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=grace_seconds,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket) -> None:
        """Serve until `stop` is called and every call has ended."""

        async def serve() -> None:
            await self.serve([listener])
            unfinished = list(self.server_state.tasks)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
            if self._close:
                await self._close()

        with asyncio.Runner(loop_factory=self.config.get_loop_factory()) as runner:
            runner.run(serve())

    def stop(self) -> None:
        """Ask the server to stop. Any thread or signal handler may call this."""
        self.should_exit = True
        with contextlib.suppress(RuntimeError):  # Its event loop has ended already.
            self._wake()

    async def main_loop(self) -> None:
        """Wait for `stop`. uvicorn's own loop polls ten times a second, which is most of an idle process's work."""
        stopping = asyncio.Event()
        self._wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stopping.set)
        if not self.should_exit:
            await stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain:
            await self._drain_within_grace(self._drain)
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
            return
        # There is nothing to wait for, but uvicorn would still sleep.
        for listener in (*self.servers, *(sockets or ())):
            listener.close()

    async def _drain_within_grace(self, drain: _Callback) -> None:
        draining = asyncio.ensure_future(drain())
        deadline = time.monotonic() + self.grace_seconds
        while not draining.done() and not self.force_exit and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        self.config.timeout_graceful_shutdown = max(1, round(deadline - time.monotonic()))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with limits on an unfinished request.

    A request's head may have 256 KB and must come within 60 seconds. Its body may not pause for longer than that.
    """

    _head_bytes: int | None = None  # The bytes so far, while a request's head is incomplete.
    _close_timer: asyncio.TimerHandle | None = None
    _is_refused = False
    _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._fewest_connections = len(self.connections)
        self._peer = Peer(self.client or _UNKNOWN_ADDRESS, cast(SocketAddress, self.server or _UNKNOWN_ADDRESS))
        self._close_after(_STALL_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_close()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        # A connection that was once within `max_connections` stays accepted, however many come after it.
        self._fewest_connections = min(self._fewest_connections, len(self.connections))
        scope = cast(asgi.Scope, self.scope)
        scope[asgi.CLOSE_CONNECTION] = self.transport.close
        scope[asgi.OPEN_CONNECTIONS] = self._fewest_connections
        scope[asgi.PEER] = self._peer

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._is_in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._cancel_close()
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if self.cycle is None or self.cycle.response_complete:
            data = _without_h2c_offer(data)
        super().data_received(data)

        if self._is_in_body:
            self._close_after(_STALL_SECONDS)
        elif self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse_long_head()
            elif not self._close_timer:
                self._close_after(_STALL_SECONDS)

    def _refuse_long_head(self) -> None:
        body = get_provider(None).error_body(431, "headers_too_large", HEAD_LIMIT_MESSAGE)
        head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close"
        self.transport.write(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self._is_refused = True
        # To close at once, with bytes unread, would reset the connection and lose the response.
        self._close_after(_LINGER_SECONDS)

    def _close_after(self, seconds: float) -> None:
        self._cancel_close()
        self._close_timer = self.loop.call_later(seconds, self.transport.close)

    def _cancel_close(self) -> None:
        if self._close_timer:
            self._close_timer.cancel()
            self._close_timer = None


def _without_h2c_offer(data: bytes) -> bytes:
    """Remove `Upgrade: h2c` from a request. Java's client sends it, and the parser would then skip the body."""
    blank_line = data.find(b"\r\n\r\n")
    head_end = blank_line + 2 if blank_line >= 0 else len(data)
    offer = _H2C_OFFER.search(data, 0, head_end)
    if not offer:
        return data
    return data[: offer.start()] + data[offer.end() :]


def _is_unexpected(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_EXPECTED_WARNINGS)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Open a listening socket. `flag` is the option that an error tells the user to change."""
    address = host.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PlayheadError(
                f"port {port} is in use, perhaps by another `playhead serve`. Stop that, or choose another with {flag}."
            ) from None
        raise PlayheadError(f"cannot listen on {host}:{port}: {error.strerror}. Check --host and {flag}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it, so no token is held back.
    return listener


def local_address(listener: socket.socket) -> SocketAddress:
    """Return the address at which this machine reaches a listener."""
    host, port = listener.getsockname()[:2]
    return _LOOPBACK_FOR_WILDCARD.get(host, host), port


def local_url(listener: socket.socket) -> str:
    host, port = local_address(listener)
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def listens_on_all_addresses(listener: socket.socket) -> bool:
    return listener.getsockname()[0] in _LOOPBACK_FOR_WILDCARD


def raise_file_limit(connections: int) -> int:
    """Raise the open-file limit to fit `connections`, and return how many connections the limit allows."""
    if sys.platform == "win32":
        return connections
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 3 * connections + _SPARE_FILES
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= needed:
        return connections

    for limit in (needed, hard_limit, _MACOS_MAX_FILES):
        if soft_limit < limit <= needed:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
                soft_limit = limit
    # Each client needs a second connection to its upstream. A fifth of the files is kept for clients that are refused.
    fitting = (soft_limit - _SPARE_FILES) * 2 // 5
    return max(1, min(connections, fitting))
