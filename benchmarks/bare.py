"""The baseline: a relay that uses the same server and client libraries as Playhead, but records nothing.

Its arguments are the port to listen on and the URL to forward to.
"""

import sys
from typing import Any

import aiohttp
import uvicorn

_HOP_HEADERS = (b"host", b"connection", b"keep-alive", b"transfer-encoding")


class BareRelay:
    """An ASGI app that forwards each request and streams the response back."""

    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._session is None:  # a session needs the running event loop
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
            )
        body = await read_body(receive)
        headers = {name.decode(): value.decode() for name, value in scope["headers"] if name not in _HOP_HEADERS}
        async with self._session.post(self._upstream + scope["path"], data=body, headers=headers) as response:
            kept = [(name, value) for name, value in response.raw_headers if name.lower() not in _HOP_HEADERS]
            await send({"type": "http.response.start", "status": response.status, "headers": kept})
            while not response.content.at_eof():
                await send({"type": "http.response.body", "body": await response.content.readany(), "more_body": True})
        await send({"type": "http.response.body"})


async def read_body(receive: Any) -> bytes:
    """Read the whole body of an ASGI request."""
    chunks = []
    while True:
        message = await receive()
        chunks.append(message["body"])
        if not message["more_body"]:
            return b"".join(chunks)


def run_server(app: Any, port: int) -> None:
    """Serve an ASGI app until the process is stopped."""
    uvicorn.run(app, port=port, lifespan="off", log_level="error", timeout_keep_alive=600, backlog=4096)


if __name__ == "__main__":
    run_server(BareRelay(sys.argv[2]), int(sys.argv[1]))
