"""Many private proxies on one port and one event loop, each under a path of its own.

They share connections and queues, and a line opens and closes in no time, where a server takes tenths of a second.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from playhead.proxy import asgi
from playhead.proxy.app import ProxyApp
from playhead.proxy.server import Server, listen, url_of
from playhead.proxy.transports.base import NO_RETRY
from playhead.schemas.exchange import new_id
from playhead.session.process import signals_held
from playhead.wire.errors import error_body

_GRACE_SECONDS = 1
_NO_LINE = "no trial is running at this address. Use the whole base URL, and only the one that this process was given."


@dataclass
class _MountedApp:
    relay: ProxyApp
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    loop: asyncio.AbstractEventLoop | None = None  # known from its first call


class SharedListener:
    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        """`close` runs on the loop, once it has stopped serving."""
        self._lines: dict[bytes, _MountedApp] = {}
        self._listener = listen("127.0.0.1", 0)
        self._url = url_of(self._listener)
        self._server = Server(self, _GRACE_SECONDS)
        self._thread = threading.Thread(target=self._server.run_on, args=(self._listener, close), daemon=True)

    def __enter__(self) -> Self:
        with signals_held():
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._server.stop()
        self._thread.join()
        self._listener.close()

    @contextlib.contextmanager
    def line(self, relay: ProxyApp) -> Iterator[str]:
        """Yields its URL. Afterwards, each of its calls has ended."""
        name, line = new_id().encode(), _MountedApp(relay)
        self._lines[name] = line
        try:
            yield f"{self._url}/{name.decode()}"
        finally:
            del self._lines[name]
            if line.loop:
                asyncio.run_coroutine_threadsafe(_hang_up(line), line.loop).result()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        name, _, rest = scope["raw_path"][1:].partition(b"/")
        if not (line := self._lines.get(name)) or not (call := asyncio.current_task()):
            return await asgi.respond(send, 404, error_body(None, 404, "unknown_upstream", _NO_LINE), [NO_RETRY])
        line.loop = asyncio.get_running_loop()
        line.calls.add(call)
        call.add_done_callback(line.calls.discard)
        scope["raw_path"], scope["path"] = b"/" + rest, scope["path"][len(name) + 1 :]
        return await line.relay(scope, receive, send)


async def _hang_up(line: _MountedApp) -> None:
    if line.calls:
        await asyncio.wait(line.calls, timeout=_GRACE_SECONDS)
    for call in (left := list(line.calls)):
        call.cancel()
    await asyncio.gather(*left, return_exceptions=True)
