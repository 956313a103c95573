"""Listens on a port, and runs an ASGI app there on uvicorn.

uvicorn's HTTP/1.1, with limits on what a connection may hold before its request is whole.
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

from playhead.proxy.access import Address, Peer
from playhead.proxy.asgi import CROWD, HANG_UP, PEER, App, Scope
from playhead.schemas.errors import PlayheadError
from playhead.wire.errors import error_body

LONGEST_HEAD = 2**18
_STALL_SECONDS = 60
_LINGER_SECONDS = 2
_NOWHERE = ("0.0.0.0", 0)  # the address of a client that has gone already
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
HEAD_LIMIT = f"a URL and its headers may have {LONGEST_HEAD // 1024} KB."
_TOO_LONG = error_body(None, 431, "headers_too_large", HEAD_LIMIT)


class HttpProtocol(HttpToolsProtocol):
    _head: int | None = None  # the bytes so far, while a request's head is incomplete
    _timer: asyncio.TimerHandle | None = None
    _is_refused = _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._place = len(self.connections)
        self._peer = Peer(self.client or _NOWHERE, cast(Address, self.server or _NOWHERE))
        self._close_in(_STALL_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_in(None)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head, scope = 0, cast(Scope, self.scope)
        self._place = min(self._place, len(self.connections))  # those that came within a limit stay within it
        scope[HANG_UP], scope[CROWD] = self.transport.close, self._place
        scope[PEER] = self._peer

    def on_headers_complete(self) -> None:
        self._head, self._is_in_body = None, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._close_in(None)
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        # Java's HTTP client offers HTTP/2 like this by default, and the parser would then skip the request's body.
        if self.cycle is None or self.cycle.response_complete:
            head_end = data.find(b"\r\n\r\n")
            if offer := _H2C_OFFER.search(data, 0, head_end + 2 if head_end >= 0 else len(data)):
                data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)
        if self._is_in_body:
            self._close_in(_STALL_SECONDS)
        elif self._head is not None:
            self._head += len(data)
            if self._head > LONGEST_HEAD:
                self._refuse()
            elif not self._timer:
                self._close_in(_STALL_SECONDS)

    def _refuse(self) -> None:
        """A close with bytes unread would reset the connection, and take the reply with it."""
        head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close"
        self.transport.write(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(_TOO_LONG), _TOO_LONG))
        self._is_refused = True
        self._close_in(_LINGER_SECONDS)

    def _close_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self.transport.close)


_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 120  # longer than any SDK keeps a connection, so that it is never closed under a new request
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SPARE_FILES = 64
_EXPECTED = ("ASGI callable returned without", "Unsupported upgrade request", "No supported WebSocket", "Cancel %s")


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    address = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PlayheadError(
                f"port {port} is in use, perhaps by another `playhead serve`. Stop that, or choose another with {flag}."
            ) from None
        raise PlayheadError(f"cannot listen on {host}:{port}: {error.strerror}. Check --host and {flag}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


def address_of(listener: socket.socket) -> tuple[str, int]:
    """Where this machine reaches it."""
    host, port = listener.getsockname()[:2]
    return _EVERYWHERE.get(host, host), port


def is_everywhere(listener: socket.socket) -> bool:
    return listener.getsockname()[0] in _EVERYWHERE


def make_room(connections: int) -> int:
    """Raises the limit on open files, and returns how many connections fit. Each needs another to its upstream."""
    if sys.platform == "win32":
        return connections
    import resource

    (soft, hard), needed = resource.getrlimit(resource.RLIMIT_NOFILE), 3 * connections + _SPARE_FILES
    if soft != resource.RLIM_INFINITY and soft < needed:
        for limit in (needed, hard, 10_240):  # macOS may take no more than the last, whatever its hard limit
            with contextlib.suppress(ValueError, OSError):
                if soft < limit <= needed:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                    soft = limit
        return max(1, min(connections, (soft - _SPARE_FILES) * 2 // 5))  # a fifth is for those that are refused
    return connections


def url_of(listener: socket.socket) -> str:
    host, port = address_of(listener)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Leaves signals to its owner, who calls `stop`. Calls get `grace` seconds to finish."""

    def __init__(self, app: App, grace: int, drain: Callable[[], Awaitable[None]] | None = None) -> None:
        """`drain` gets the first of those seconds, while connections are still accepted."""
        self._drain = drain
        self.grace = grace
        self._wake: Callable[[], object] = lambda: None
        logging.getLogger("uvicorn.error").addFilter(_is_news)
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
            timeout_graceful_shutdown=grace,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket, close: Callable[[], Awaitable[None]] | None = None) -> None:
        """Returns once it has stopped and every call has ended. `close` then runs on the same loop."""

        async def serve() -> None:
            await self.serve([listener])
            unfinished = list(self.server_state.tasks)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
            if close:
                await close()

        with asyncio.Runner(loop_factory=self.config.get_loop_factory()) as runner:
            runner.run(serve())

    def stop(self) -> None:
        """From any thread, or from a signal's handler."""
        self.should_exit = True
        with contextlib.suppress(RuntimeError):  # its loop has ended
            self._wake()

    async def main_loop(self) -> None:
        """uvicorn's looks ten times a second, which is most of an idle process's work and delays every stop."""
        stopping = asyncio.Event()
        self._wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stopping.set)
        if not self.should_exit:
            await stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain:
            draining, deadline = asyncio.ensure_future(self._drain()), time.monotonic() + self.grace
            while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
                await asyncio.wait([draining], timeout=0.1)
            draining.cancel()
            self.config.timeout_graceful_shutdown = max(1, round(deadline - time.monotonic()))
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
        else:  # there is nothing to sleep for, as uvicorn would
            for listening in (*self.servers, *(sockets or ())):
                listening.close()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _is_news(record: logging.LogRecord) -> bool:
    """The relay drops connections and refuses upgrades on purpose."""
    return not str(record.msg).startswith(_EXPECTED)
