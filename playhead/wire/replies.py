"""Reads a reply's body. JSON and SSE are told apart by the bytes, because content types lie."""

import json
import re
from collections.abc import Iterator

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault
from playhead.wire.apis import DIALECTS
from playhead.wire.dialect import ModelResponse
from playhead.wire.errors import error_in, excerpt
from playhead.wire.sse import is_sse, read_events
from playhead.wire.values import Json, obj, objects

_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_BETWEEN_ELEMENTS = re.compile(r"[\s,]*")
_MALFORMED: Json = {"playhead": "malformed"}


def is_stream(body: bytes) -> bool:
    return is_sse(body) or bool(_ARRAY.match(body))


def read_reply(api: Api, body: bytes) -> ModelResponse:
    dialect = DIALECTS[api]
    if is_stream(body):
        events = [event for event, _ in events_in(body)]
        documents = [event for event in events if event is not None]
        reply = dialect.read_stream(documents)
        reply = replace(reply, streamed=True, complete=reply.complete or None in events)
        if not reply.error and _MALFORMED in events[:-1]:  # the last may only have been cut short
            return replace(reply, error=Fault("provider_error", "an event of the stream is not valid JSON"))
    elif isinstance(document := jsontext.loads_or_none(body), dict):
        reply, documents = dialect.read_reply(document), [document]
    else:
        return ModelResponse(
            error=Fault("unreadable", f"the reply is not a JSON object: {excerpt(body)[:200] or '(empty)'}")
        )
    is_explained = reply.error or reply.message.parts or reply.finish_reason or not reply.complete
    if is_explained or any(document.get(dialect.answer_field) for document in documents):
        return reply
    return replace(reply, error=Fault("provider_error", f"the reply holds no answer: {excerpt(body)[:500]}"))


def holds_an_error(body: bytes) -> bool:
    """Whether a reply of any API, or some events of its stream, report an error in spite of their status."""
    documents = [event for event, _ in events_in(body)] if is_stream(body) else [jsontext.loads_or_none(body)]
    return any(map(_is_error, map(obj, documents)))


def _is_error(document: Json) -> bool:
    return document.get("status") == "error" or error_place(document) is not None


def error_place(document: Json) -> Json | None:
    """The part of a reply or an event that holds an error."""
    places = (document, obj(document.get("response")), obj(document.get("result")), *objects(document.get("choices")))
    return next(filter(error_in, places), None)


def first_token_offset(api: Api, body: bytes) -> int | None:
    """How many bytes of a reply a client needs before it has any output to show."""
    if not is_stream(body):
        return len(body) or None
    has_token = DIALECTS[api].has_token
    return next((end for event, end in events_in(body) if event is not None and has_token(event)), None)


def events_in(body: bytes) -> Iterator[tuple[Json | None, int]]:
    """Each event's JSON with the offset of its end. None stands for `[DONE]`."""
    if opening := _ARRAY.match(body):
        yield from _elements(body, opening.end())
        return
    for event in read_events(body):
        value = jsontext.loads_or_none(event.data) if event.data.strip() != b"[DONE]" else None
        # Some servers put no blank line between events, which makes them the lines of one.
        for data in [event.data] if value is not None else event.data.split(b"\n"):
            document = value if value is not None else jsontext.loads_or_none(data)
            if data.strip() == b"[DONE]":
                yield None, event.end
            elif event.name == "error" and not (isinstance(document, dict) and error_in(document)):
                yield {"error": document or excerpt(data) or "an error event"}, event.end
            elif isinstance(document, dict):
                yield document if "type" in document or not event.name else document | {"type": event.name}, event.end
            elif data.startswith(b"{"):  # other text, such as "ping", keeps a connection alive
                yield _MALFORMED, event.end


def _elements(body: bytes, start: int) -> Iterator[tuple[Json, int]]:
    """Gemini without `alt=sse` streams one JSON array, which may be cut anywhere."""
    source, decoder = body[start:].decode("utf-8", "surrogateescape"), json.JSONDecoder()
    at, offset = 0, start
    while (between := _BETWEEN_ELEMENTS.match(source, at)) and source.startswith("{", between.end()):
        try:
            element, end = decoder.raw_decode(source, between.end())
        except (ValueError, RecursionError):
            return
        offset += len(source[at:end].encode("utf-8", "surrogateescape"))
        at = end
        yield element, offset
