"""The writer of each API, and a reply as the bytes that its caller asked for."""

from typing import Literal

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.wire.providers.base import OutgoingResponse, Writer
from playhead.wire.providers.registry import streams_by_path
from playhead.wire.translation import to_anthropic, to_chat, to_gemini, to_responses
from playhead.wire.values import Json

Framing = Literal["json", "sse", "array"]

WRITERS: dict[Api, Writer] = {
    "openai-chat": to_chat.WRITER,
    "openai-responses": to_responses.WRITER,
    "anthropic": to_anthropic.WRITER,
    "gemini": to_gemini.WRITER,
}


def framing_of(api: Api, request: Request, body: Json) -> Framing:
    if api == "gemini" and streams_by_path(request):
        return "sse" if "alt=sse" in request.path.partition("?")[2] else "array"
    return "sse" if body.get("stream") is True or streams_by_path(request) else "json"


def content_type(framing: Framing) -> str:
    return "text/event-stream" if framing == "sse" else "application/json"


def write_reply(api: Api, answer: OutgoingResponse, framing: Framing) -> bytes:
    writer = WRITERS[api]
    if framing != "sse":
        return jsontext.dumps(writer.reply(answer) if framing == "json" else list(writer.events(answer)))
    events = (
        (b"event: %b\n" % event["type"].encode() if "type" in event else b"") + b"data: %b\n\n" % jsontext.dumps(event)
        for event in writer.events(answer)
    )
    return b"".join(events) + b"data: [DONE]\n\n" * (api == "openai-chat")
