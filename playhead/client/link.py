"""One request to the proxy's own routes. It goes past any HTTP_PROXY, and past whatever instruments HTTP libraries."""

import contextlib
import http.client
import json
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from playhead.schemas import own_headers


class ProxyConnection:
    """`seconds` bounds each wait for the proxy."""

    def __init__(self, url: str, seconds: float | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("PLAYHEAD_URL is not a URL. Set it like http://127.0.0.1:7410")
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connect(parts.hostname, parts.port, timeout=seconds)
        self._root = f"{parts.path.rstrip('/')}/_playhead/"

    def connect(self) -> None:
        self._connection.connect()

    def post(self, route: str, body: bytes, headers: Mapping[str, str] | None = None) -> http.client.HTTPResponse:
        given = {"content-type": "application/json", own_headers.TOKEN: os.environ.get("PLAYHEAD_TOKEN", "").strip()}
        sent = {name: value.encode() for name, value in {**given, **(headers or {})}.items() if value}
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the body is sent
            self._connection.request("POST", self._root + route, body, sent)
        return self._connection.getresponse()

    def interrupt(self) -> None:
        """Ends a wait in another thread."""
        with contextlib.suppress(OSError):
            if sock := self._connection.sock:
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def refusal(response: http.client.HTTPResponse) -> ValueError:
    said = response.read(1000).decode("utf-8", "replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        said = json.loads(said)["error"]["message"].removeprefix("playhead: ")
    return ValueError(f"{response.status}, {said}")


def tell(url: str, seconds: float, route: str, body: bytes, headers: Mapping[str, str] | None = None) -> None:
    with contextlib.closing(ProxyConnection(url, seconds)) as link:
        if (response := link.post(route, body, headers)).status != 204:
            raise refusal(response)
