"""Listens on a port, and runs an ASGI app there on uvicorn."""

import asyncio
import contextlib
import errno
import functools
import logging
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

import uvicorn

from playhead.proxy.asgi import App
from playhead.proxy.protocol import HttpProtocol
from playhead.schemas.errors import PlayheadError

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
