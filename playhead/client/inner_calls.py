"""Marks the calls that a hooked function makes, so that a replay which answers for it does not wait for them.

Each request from inside the function to Playhead's proxy gets a header with the function's step. For that, the usual
HTTP libraries are wrapped, and so are the two ways to start work in a thread. No request to another host is changed.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from playhead.client.address import proxy_url
from playhead.client.on_import import on_import
from playhead.schemas.headers import WITHIN

_LOOPBACK = {"127.0.0.1", "localhost", "::1"}
_THREADS_STEP = "_playhead_step"

running_step: contextvars.ContextVar[str | None] = contextvars.ContextVar("playhead_step", default=None)


def current_step() -> str:
    """That of the hooked call within which this code runs. Empty outside of one."""
    step = running_step.get()
    return getattr(threading.current_thread(), _THREADS_STEP, "") if step is None else step


@functools.cache
def install() -> None:
    _wrap_threads()
    on_import("concurrent.futures.thread", _wrap_thread_pool)
    on_import("http.client", _wrap_http_client)  # under urllib, urllib3 and requests
    on_import("httpx", _wrap_httpx)
    on_import("httpx2", _wrap_httpx)
    on_import("aiohttp", _wrap_aiohttp)


def _step_for(host: str | None, port: int | None) -> str:
    """The step to name in a request to this address. Empty unless that is the proxy's."""
    if not (step := current_step()):
        return ""
    with contextlib.suppress(ValueError):
        proxy = urlsplit(proxy_url())
        is_its_host = host == proxy.hostname or {host, proxy.hostname} <= _LOOPBACK
        usual_port = 443 if proxy.scheme == "https" else 80
        if is_its_host and (port or usual_port) == (proxy.port or usual_port):
            return step
    return ""


def _wrap_threads() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_within(thread: threading.Thread) -> None:
        if step := current_step():
            setattr(thread, _THREADS_STEP, step)
        start(thread)

    threading.Thread.start = start_within  # type: ignore[method-assign, assignment]


def _wrap_thread_pool(module: Any) -> None:
    submit = module.ThreadPoolExecutor.submit

    def run_within(step: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = running_step.set(step)
        try:
            return function(*args, **kwargs)
        finally:
            running_step.reset(token)

    @functools.wraps(submit)
    def submit_within(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = current_step()
        token = running_step.set("")  # a worker that starts now belongs to the pool, and not to this call
        try:
            if not step:
                return submit(pool, function, *args, **kwargs)
            return submit(pool, run_within, step, function, *args, **kwargs)
        finally:
            running_step.reset(token)

    module.ThreadPoolExecutor.submit = submit_within


def _wrap_http_client(module: Any) -> None:
    end_headers = module.HTTPConnection.endheaders

    @functools.wraps(end_headers)
    def end_headers_within(connection: Any, *args: Any, **kwargs: Any) -> None:
        if step := _step_for(connection.host, connection.port):
            connection.putheader(WITHIN, step)
        end_headers(connection, *args, **kwargs)

    module.HTTPConnection.endheaders = end_headers_within


def _wrap_httpx(module: Any) -> None:
    send, send_async = module.HTTPTransport.handle_request, module.AsyncHTTPTransport.handle_async_request

    @contextlib.contextmanager
    def marked(request: Any) -> Iterator[None]:
        """Only while it is sent, since a redirect would copy the header."""
        if step := _step_for(request.url.host, request.url.port):
            request.headers[WITHIN] = step
        try:
            yield
        finally:
            if step:
                del request.headers[WITHIN]

    @functools.wraps(send)
    def send_within(transport: Any, request: Any) -> Any:
        with marked(request):
            return send(transport, request)

    @functools.wraps(send_async)
    async def send_async_within(transport: Any, request: Any) -> Any:
        with marked(request):
            return await send_async(transport, request)

    module.HTTPTransport.handle_request = send_within
    module.AsyncHTTPTransport.handle_async_request = send_async_within


def _wrap_aiohttp(module: Any) -> None:
    create = module.ClientRequest.__init__

    @functools.wraps(create)
    def create_within(request: Any, *args: Any, **kwargs: Any) -> None:
        create(request, *args, **kwargs)
        if step := _step_for(request.url.host, request.url.port):
            request.headers[WITHIN] = step

    module.ClientRequest.__init__ = create_within
