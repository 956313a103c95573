"""The model of the benchmarks, on the port that is its argument.

Two headers pace a stream: `x-pause-ms` between events, and `x-crowd`, how many must be open before any goes on.
"""

import asyncio
import json
import sys
from typing import Any

import uvicorn

from benchmarks.conversations import answer_to, events_of, library


class Provider:
    def __init__(self) -> None:
        self._crowd: asyncio.Barrier | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request, goes_on = b"", True
        while goes_on:
            message = await receive()
            request, goes_on = request + message["body"], message["more_body"]
        answer = answer_to(request)
        if b'"stream_options"' in request:
            await self._stream(events_of(answer), dict(scope["headers"]), send)
            return
        body = json.dumps(answer, indent=2).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, events: list[bytes], asked: dict[bytes, bytes], send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        pause = float(asked.get(b"x-pause-ms", 0)) / 1000
        for place, event in enumerate(events):
            await send({"type": "http.response.body", "body": event, "more_body": True})
            if place == 0 and b"x-crowd" in asked:
                self._crowd = self._crowd or asyncio.Barrier(int(asked[b"x-crowd"]))
                await self._crowd.wait()
            if pause:
                await asyncio.sleep(pause)
        await send({"type": "http.response.body"})


if __name__ == "__main__":
    library()
    uvicorn.run(
        Provider(), port=int(sys.argv[1]), lifespan="off", log_level="error", timeout_keep_alive=600, backlog=4096
    )
