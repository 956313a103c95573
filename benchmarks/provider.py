"""The model provider of the benchmarks. Its argument is the port to listen on.

Two request headers control a stream. `x-pause-ms` is the time between events, and `x-open-streams` is how many streams
must be open before any goes past its first event.
"""

import asyncio
import json
import sys
from typing import Any

from benchmarks.bare import read_body, run_server
from benchmarks.conversations import build_response, corpus, stream_events


class Provider:
    """An ASGI app that responds to the requests from `conversations`."""

    def __init__(self) -> None:
        self._all_open: asyncio.Barrier | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request = await read_body(receive)
        response = build_response(request)
        if b'"stream_options"' in request:
            await self._stream(stream_events(response), dict(scope["headers"]), send)
            return
        body = json.dumps(response, indent=2).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, events: list[bytes], headers: dict[bytes, bytes], send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        pause = float(headers.get(b"x-pause-ms", 0)) / 1000
        for index, event in enumerate(events):
            await send({"type": "http.response.body", "body": event, "more_body": True})
            if index == 0 and b"x-open-streams" in headers:
                await self._wait_for_streams(int(headers[b"x-open-streams"]))
            if pause:
                await asyncio.sleep(pause)
        await send({"type": "http.response.body"})

    async def _wait_for_streams(self, count: int) -> None:
        if self._all_open is None:
            self._all_open = asyncio.Barrier(count)
        await self._all_open.wait()


if __name__ == "__main__":
    corpus()  # load it now, so that the first request is not slow
    run_server(Provider(), int(sys.argv[1]))
