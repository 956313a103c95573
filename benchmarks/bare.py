"""The baseline: a relay on Playhead's server and client that records nothing. Its arguments are a port and a URL."""

import sys
from typing import Any

import aiohttp
import uvicorn

_OF_ONE_HOP = (b"host", b"connection", b"keep-alive", b"transfer-encoding")


class BareRelay:
    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        )
        chunks, goes_on = [], True
        while goes_on:
            message = await receive()
            chunks.append(message["body"])
            goes_on = message["more_body"]
        asked = {name.decode(): value.decode() for name, value in scope["headers"] if name not in _OF_ONE_HOP}
        async with self._session.post(self._upstream + scope["path"], data=b"".join(chunks), headers=asked) as answer:
            told = [pair for pair in answer.raw_headers if pair[0].lower() not in _OF_ONE_HOP]
            await send({"type": "http.response.start", "status": answer.status, "headers": told})
            while not answer.content.at_eof():
                await send({"type": "http.response.body", "body": await answer.content.readany(), "more_body": True})
        await send({"type": "http.response.body"})


if __name__ == "__main__":
    relay = BareRelay(sys.argv[2])
    uvicorn.run(relay, port=int(sys.argv[1]), lifespan="off", log_level="error", timeout_keep_alive=600, backlog=4096)
