"""Listens on loopback, and runs an ASGI app there on uvicorn."""

import asyncio
import contextlib
import errno
import logging
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.proxy.asgi import HANG_UP, App, Scope
from playhead.proxy.guard import is_loopback
from playhead.schemas.errors import PlayheadError

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 120  # longer than any SDK keeps a connection, so that it is never closed under a new request
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
_EXPECTED = ("ASGI callable returned without", "Unsupported upgrade request", "No supported WebSocket", "Cancel %s")


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    if not is_loopback(host):
        raise PlayheadError(
            f"--host {host} is not loopback. Playhead has no access control and holds every prompt, so it listens only "
            "on this machine. Use 127.0.0.1, and an SSH tunnel to reach it from elsewhere."
        )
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Protocol(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[HANG_UP] = self.transport.close

    def data_received(self, data: bytes) -> None:
        # Java's HTTP client offers HTTP/2 like this by default, and the parser would then skip the request's body.
        if self.cycle is None or self.cycle.response_complete:
            head_end = data.find(b"\r\n\r\n")
            if offer := _H2C_OFFER.search(data, 0, head_end + 2 if head_end >= 0 else len(data)):
                data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)


class Server(uvicorn.Server):
    """Leaves signals to its owner, who stops it by setting `should_exit`. Calls get `grace` seconds to finish."""

    def __init__(self, app: App, grace: int, drain: Callable[[], Awaitable[None]] | None = None) -> None:
        """`drain` gets the first of those seconds, while connections are still accepted."""
        self._drain = drain
        self._grace = grace
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=_Protocol,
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._drain:
            draining, deadline = asyncio.ensure_future(self._drain()), time.monotonic() + self._grace
            while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
                await asyncio.wait([draining], timeout=0.1)
            draining.cancel()
            self.config.timeout_graceful_shutdown = max(1, round(deadline - time.monotonic()))
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _is_news(record: logging.LogRecord) -> bool:
    """The relay drops connections and refuses upgrades on purpose."""
    return not str(record.msg).startswith(_EXPECTED)
