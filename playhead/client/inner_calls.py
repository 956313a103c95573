"""Marks the calls that a hooked function makes, so that a replay that skips the function's body does not expect those
calls.

Each request from inside the function to Playhead's proxy gets the header `x-playhead-within`, with the function's step.
To add it, this module wraps urllib, requests, httpx and aiohttp. It also wraps threads and thread pools, so that work
that the function passes to another thread keeps the step. Requests to other hosts are not changed.

A call from a subprocess, or from a worker that was already running, gets no mark. A replay then relies on the call's
timing.
"""

import contextlib
import contextvars
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from playhead.client.address import proxy_url
from playhead.schemas.headers import WITHIN

_LOOPBACK_HOSTS = {"127.0.0.1", "localhost", "::1"}
_THREAD_ATTRIBUTE = "_playhead_step"

running_step: contextvars.ContextVar[str | None] = contextvars.ContextVar("playhead_step", default=None)
"""The step of the hooked call that is running. If it is None, `current_step` reads the step from the thread object,
because a new thread does not inherit context variables.
"""


def current_step() -> str:
    """Return the step of the hooked call within which this code runs, or an empty string."""
    step = running_step.get()
    if step is not None:
        return step
    return getattr(threading.current_thread(), _THREAD_ATTRIBUTE, "")


@functools.cache
def install() -> None:
    """Wrap the libraries, now or when the agent imports them. Later calls do nothing."""
    _wrap_threads()
    on_import("concurrent.futures.thread", _wrap_thread_pool)
    on_import("http.client", _wrap_http_client)  # urllib, urllib3 and requests all use it.
    on_import("httpx", _wrap_httpx)
    on_import("httpx2", _wrap_httpx)
    on_import("aiohttp", _wrap_aiohttp)


def _step_for_request(host: str | None, port: int | None) -> str:
    """Return the step to name in a request to this address, or an empty string if it needs no mark."""
    step = current_step()
    if step and _is_proxy_address(host, port):
        return step
    return ""


def _is_proxy_address(host: str | None, port: int | None) -> bool:
    try:
        proxy = urlsplit(proxy_url())
        proxy_port = proxy.port
    except ValueError:
        return False
    default_port = 443 if proxy.scheme == "https" else 80
    is_same_host = host == proxy.hostname or {host, proxy.hostname} <= _LOOPBACK_HOSTS
    return is_same_host and (port or default_port) == (proxy_port or default_port)


def _wrap_threads() -> None:
    original_start = threading.Thread.start

    @functools.wraps(original_start)
    def start(thread: threading.Thread) -> None:
        if step := current_step():
            setattr(thread, _THREAD_ATTRIBUTE, step)
        original_start(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _wrap_thread_pool(module: Any) -> None:
    original_submit = module.ThreadPoolExecutor.submit

    @functools.wraps(original_submit)
    def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if step := current_step():
            function = functools.partial(_run_within, step, function)
        # A worker thread that starts now belongs to the pool and not to this call, so it must not inherit the step.
        return _run_within("", original_submit, pool, function, *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit


def _run_within(step: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = running_step.set(step)
    try:
        return function(*args, **kwargs)
    finally:
        running_step.reset(token)


def _wrap_http_client(module: Any) -> None:
    original_endheaders = module.HTTPConnection.endheaders

    @functools.wraps(original_endheaders)
    def endheaders(connection: Any, *args: Any, **kwargs: Any) -> None:
        if step := _step_for_request(connection.host, connection.port):
            connection.putheader(WITHIN, step)
        original_endheaders(connection, *args, **kwargs)

    module.HTTPConnection.endheaders = endheaders


def _wrap_httpx(module: Any) -> None:
    original_handle = module.HTTPTransport.handle_request
    original_handle_async = module.AsyncHTTPTransport.handle_async_request

    @functools.wraps(original_handle)
    def handle_request(transport: Any, request: Any) -> Any:
        with _marked_while_sent(request):
            return original_handle(transport, request)

    @functools.wraps(original_handle_async)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        with _marked_while_sent(request):
            return await original_handle_async(transport, request)

    module.HTTPTransport.handle_request = handle_request
    module.AsyncHTTPTransport.handle_async_request = handle_async_request


@contextlib.contextmanager
def _marked_while_sent(request: Any) -> Iterator[None]:
    """Add the `x-playhead-within` header while a request is sent. It is removed afterwards, because httpx would copy it
    into a redirect to another host.
    """
    step = _step_for_request(request.url.host, request.url.port)
    if not step:
        yield
        return
    request.headers[WITHIN] = step
    try:
        yield
    finally:
        del request.headers[WITHIN]


def _wrap_aiohttp(module: Any) -> None:
    original_init = module.ClientRequest.__init__

    @functools.wraps(original_init)
    def init(request: Any, *args: Any, **kwargs: Any) -> None:
        original_init(request, *args, **kwargs)
        if step := _step_for_request(request.url.host, request.url.port):
            request.headers[WITHIN] = step

    module.ClientRequest.__init__ = init


def on_import(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with a module as soon as the agent has imported it. This never imports the module itself."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder:
    """An import hook that lets the other finders find a module, and wraps its loader."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name = name
        self._patch = patch
        self._is_searching = False  # The search below comes back to this finder too.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader, self._patch)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    """Wraps another loader, and patches the module after that loader has executed it."""

    def __init__(self, loader: Any, patch: Callable[[Any], None]) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)
