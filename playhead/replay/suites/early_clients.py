"""Leads a client that was made before its test, as at import, to the test's proxy.

Such a client has its provider's address already. The providers' SDKs all send through httpx, so that is wrapped.
"""

import functools
from collections.abc import Mapping
from typing import Any

from playhead.client.on_import import on_import


class EarlyClients:
    def __init__(self) -> None:
        self._routes: list[tuple[str, str]] = []
        on_import("httpx", self._wrap)
        on_import("httpx2", self._wrap)

    def reroute(self, routes: Mapping[str, str]) -> None:
        """`routes` has a URL on the proxy for each real base URL. With none, requests go where they are addressed."""
        pairs = ((real.rstrip("/"), proxied.rstrip("/")) for real, proxied in routes.items())
        self._routes = sorted(pairs, key=lambda pair: -len(pair[0]))

    def _rerouted(self, module: Any, request: Any) -> Any:
        url = str(request.url)
        for real, proxied in self._routes:
            if url.startswith(real) and url[len(real) :][:1] in ("", "/", "?"):
                address = module.URL(proxied + url[len(real) :])
                headers = request.headers.copy()
                headers.update({"host": address.netloc.decode(), "connection": "close"})
                more = {"headers": headers, "stream": request.stream, "extensions": request.extensions}
                return module.Request(request.method, address, **more)
        return None

    def _wrap(self, module: Any) -> None:
        """A rerouted request gets a transport of its own, since the client's may lead to a company's proxy."""
        send, send_async = module.HTTPTransport.handle_request, module.AsyncHTTPTransport.handle_async_request

        @functools.wraps(send)
        def send_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._rerouted(module, request):
                return module.HTTPTransport(verify=False).handle_request(rerouted)
            return send(transport, request)

        @functools.wraps(send_async)
        async def send_async_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._rerouted(module, request):
                return await module.AsyncHTTPTransport(verify=False).handle_async_request(rerouted)
            return await send_async(transport, request)

        module.HTTPTransport.handle_request = send_rerouted
        module.AsyncHTTPTransport.handle_async_request = send_async_rerouted
