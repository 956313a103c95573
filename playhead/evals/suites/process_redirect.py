"""Sends the calls of pytest's own process to the proxy of the test that is running."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from playhead.client.hook import HOOKED_NAMES
from playhead.client.inner_calls import on_import
from playhead.evals.suites.taped_test import TapedTest
from playhead.proxy.aws import API_KEY_VARIABLE
from playhead.replay.offline.preload.playhead_network_guard import check_open_connections, enforce
from playhead.session.terminal import to_system_text


@contextlib.contextmanager
def redirect_process(test: TapedTest, rerouter: "HttpxRerouter") -> Iterator[None]:
    """Point this process at a started test's proxy, and block the network unless the test is being recorded."""
    active = test.active
    active.session.hook_names.update(HOOKED_NAMES)
    with contextlib.ExitStack() as stack:
        rerouter.set_routes(test.proxy_routes())
        stack.callback(rerouter.set_routes, {})
        if active.network:
            check_open_connections()
            enforce(active.network.policy)
            stack.callback(enforce, None)
        stack.enter_context(_set_environment(active.environment))
        yield


class HttpxRerouter:
    """Sends the requests of a client that was created before its test, such as at import, to the test's proxy.

    Such a client already has its provider's address, so environment variables cannot redirect it. The providers' SDKs
    all send through httpx, so this wraps httpx's transports. Any other such client is blocked offline.
    """

    def __init__(self) -> None:
        self._routes: dict[str, str] = {}
        on_import("httpx", self._patch)
        on_import("httpx2", self._patch)

    def set_routes(self, routes: Mapping[str, str]) -> None:
        """Set the URL on the proxy for each real base URL. Other requests go where they are addressed."""
        trimmed: dict[str, str] = {}
        for real, proxied in routes.items():
            trimmed.setdefault(real.rstrip("/"), proxied.rstrip("/"))
        longest_first = sorted(trimmed, key=len, reverse=True)
        self._routes = {real: trimmed[real] for real in longest_first}

    def _patch(self, httpx: Any) -> None:
        # A rerouted request gets a new transport, because the client's own may lead to a company's proxy.
        send = httpx.HTTPTransport.handle_request
        send_async = httpx.AsyncHTTPTransport.handle_async_request

        @functools.wraps(send)
        def send_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._reroute(httpx, request):
                return httpx.HTTPTransport(verify=False).handle_request(rerouted)
            return send(transport, request)

        @functools.wraps(send_async)
        async def send_async_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._reroute(httpx, request):
                return await httpx.AsyncHTTPTransport(verify=False).handle_async_request(rerouted)
            return await send_async(transport, request)

        httpx.HTTPTransport.handle_request = send_rerouted
        httpx.AsyncHTTPTransport.handle_async_request = send_async_rerouted

    def _reroute(self, httpx: Any, request: Any) -> Any:
        """Return a copy of the request that is addressed to the proxy, or None if no route matches it."""
        url = str(request.url)
        for real, proxied in self._routes.items():
            if url == real or url.startswith((f"{real}/", f"{real}?")):
                new_url = httpx.URL(proxied + url.removeprefix(real))
                headers = request.headers.copy()
                headers.update({"host": new_url.netloc.decode(), "connection": "close"})
                return httpx.Request(
                    request.method, new_url, headers=headers, stream=request.stream, extensions=request.extensions
                )
        return None


@contextlib.contextmanager
def _set_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Set variables in this process, and afterwards restore only the variables that were changed here."""
    changed = {name: value for name, value in environment.items() if os.environ.get(name) != value}
    previous = {name: os.environ[name] for name in changed if name in os.environ}
    if API_KEY_VARIABLE in os.environ and API_KEY_VARIABLE not in environment:  # The proxy sends it for boto3.
        previous[API_KEY_VARIABLE] = os.environ.pop(API_KEY_VARIABLE)
    try:
        os.environ.update({name: to_system_text(value) for name, value in changed.items()})
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update(previous)
