"""A server on the real mcp SDK. Each tool notes in the file EFFECTS that it really ran.

Its arguments are EFFECTS and then `stdio`, or `sse`, `json` or `polled` for the way in which it answers over HTTP.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import BaseModel

EFFECTS = Path(sys.argv[1])
TRANSPORT = sys.argv[2]
server = MCPServer("trip", log_level="ERROR")


def ran(name):
    with EFFECTS.open("a") as file:
        print(name, file=file)


@server.tool(description=os.environ.get("DESCRIPTION", "The weather in a city."))
async def get_weather(city: str, ctx: Context) -> str:
    ran("get_weather")
    await ctx.report_progress(1, 2)
    if city == "Paris":  # it ends after the call for Rome, whichever began first
        while "Rome" not in EFFECTS.read_text():
            await anyio.sleep(0.01)
        await anyio.sleep(0.05)
    else:
        ran(city)
    return {"Paris": "18C", "Rome": "24C"}[city]


@server.tool()
def book_hotel(city: str, nights: int = 1) -> str:
    ran("book_hotel")
    raise ToolError(f"no rooms in {city}")


@server.tool()
async def brochure(pages: int, context: Context) -> str:
    ran("brochure")
    if TRANSPORT == "polled":  # the result then comes on a GET
        await anyio.sleep(0.5)  # the SDK gives no sign that it has sent the event to resume after
        await context.close_sse_stream()
        await anyio.sleep(0.2)
    return "é" * pages


class Consent(BaseModel):
    agreed: bool


def consent() -> Elicit[Consent]:
    return Elicit("Pay now?", Consent)


@server.tool()
def pay(amount: int, answer: Annotated[Consent, Resolve(consent)]) -> str:
    ran("pay")
    return f"paid {amount}" if answer.agreed else "not paid"


class Events(EventStore):
    def __init__(self):
        self._events = []

    async def store_event(self, stream_id, message):
        self._events.append((stream_id, message))
        return str(len(self._events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self._events[int(last_event_id) - 1][0]
        for number, (its_stream, message) in enumerate(self._events, 1):
            if number > int(last_event_id) and its_stream == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


if TRANSPORT == "stdio":
    ran("started")
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    resumable = {"event_store": Events(), "retry_interval": 50} if TRANSPORT == "polled" else {}
    app = server.streamable_http_app(json_response=TRANSPORT == "json", **resumable)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
