"""Serves many proxies on one port and one event loop, each under a path of its own.

An experiment has too many trials to give each a server, which takes tenths of a second to start and stop. Sharing one
loop also lets the trials share their connections and their `max_concurrent` queues.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from playhead.proxy import asgi
from playhead.proxy.app import ProxyApp
from playhead.proxy.server import Server, listen, local_url
from playhead.schemas.exchange import new_id
from playhead.session.terminal import block_signals
from playhead.wire.providers.registry import get_provider

_GRACE_SECONDS = 1
_NOT_MOUNTED = (
    "no trial is running at this address. Use the whole base URL, and only the one that this process was given."
)


@dataclass
class _MountedApp:
    """One proxy on the listener, with its calls in flight."""

    app: ProxyApp
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    loop: asyncio.AbstractEventLoop | None = None
    """Known from its first call."""

    async def end_calls(self) -> None:
        """Give the calls a second to finish, and cancel those that do not."""
        if self.calls:
            await asyncio.wait(self.calls, timeout=_GRACE_SECONDS)
        unfinished = list(self.calls)
        for call in unfinished:
            call.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)


class SharedListener:
    """A server in a background thread. `close` runs on its event loop once it has stopped."""

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._mounted: dict[bytes, _MountedApp] = {}
        self._socket = listen("127.0.0.1", 0)
        self._server = Server(self, _GRACE_SECONDS, close=close)
        self._url = local_url(self._socket)
        self._thread = threading.Thread(target=self._server.run_on, args=(self._socket,), daemon=True)

    def __enter__(self) -> Self:
        with block_signals():
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._server.stop()
        self._thread.join()
        self._socket.close()

    @contextlib.contextmanager
    def mount(self, app: ProxyApp) -> Iterator[str]:
        """Serve a proxy under a new path, and yield its URL. When the context ends, so have all of its calls."""
        name = new_id()
        mounted = _MountedApp(app)
        self._mounted[name.encode()] = mounted
        try:
            yield f"{self._url}/{name}"
        finally:
            del self._mounted[name.encode()]
            if mounted.loop:
                asyncio.run_coroutine_threadsafe(mounted.end_calls(), mounted.loop).result()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        name, _, rest = scope["raw_path"][1:].partition(b"/")
        mounted = self._mounted.get(name)
        if not mounted:
            await asgi.send_json(
                send, 404, get_provider(None).error_body(404, "unknown_upstream", _NOT_MOUNTED), [asgi.NO_RETRY]
            )
            return

        call = asyncio.current_task()
        assert call
        mounted.loop = asyncio.get_running_loop()
        mounted.calls.add(call)
        call.add_done_callback(mounted.calls.discard)
        scope["raw_path"] = b"/" + rest
        scope["path"] = scope["path"][len(name) + 1 :]
        await mounted.app(scope, receive, send)
