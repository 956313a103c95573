"""Judges the start of a reply with status 200: whether content has begun, or an error has come ahead of any.

Asks a Chat Completions stream for its usage on the client's behalf, and hides the chunk that this adds.

Reads a reply's body. JSON and SSE are told apart by the bytes, because content types lie.
"""

import enum
import json
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault
from playhead.wire.errors import NO_CREDIT, codes_of, error_in, excerpt, is_overflow
from playhead.wire.providers.base import ModelResponse
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.sse import Splitter, is_sse, parse_event, read_events
from playhead.wire.values import Json, as_text, obj, objects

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


def asking_for_usage(body: bytes) -> bytes | None:
    """The request with the option added, or None if it does not stream or already has it."""
    request = obj(jsontext.loads_or_none(body))
    options = obj(request.get("stream_options"))
    if request.get("stream") is not True or options.get("include_usage"):
        return None
    if "stream_options" not in request:  # every other byte stays as it was
        return body.rstrip()[:-1] + b',"stream_options":{"include_usage":true}}'
    return jsontext.dumps(request | {"stream_options": options | {"include_usage": True}})


class UsageHider:
    """A client that never asked for usage may take `choices[0]` of every chunk, and that chunk has none."""

    def __init__(self) -> None:
        self._splitter = Splitter()

    def feed(self, chunk: bytes) -> bytes:
        return b"".join(block for block in self._splitter.feed(chunk) if not _is_only_usage(block))

    def rest(self) -> bytes:
        return self._splitter.rest()


def _is_only_usage(block: bytes) -> bool:
    event = parse_event(block) if b'"prompt_tokens"' in block else None
    chunk = obj(event and jsontext.loads_or_none(event.data))
    return bool(chunk.get("usage")) and not chunk.get("choices") and not chunk.get("error")


# By the words of an error's type and code, the status with which its provider would have sent it.
_STATUSES = (
    (f"rate_?limit|resource_exhausted|{NO_CREDIT}", 429),
    ("overloaded|unavailable", 503),
    ("timeout|deadline", 504),
    ("authenticat|api_key", 401),
    ("billing", 402),
    ("permission", 403),
    ("not_found", 404),
    ("too_large", 413),
    ("invalid|bad_?request|context_length|content_?(?:filter|policy)|inspection", 400),
)
_ANTHROPIC_OVERLOADED = 529


class StreamState(enum.Enum):
    UNDECIDED = enum.auto()
    CONTENT = enum.auto()
    CUT = enum.auto()


class EarlyError(Struct, frozen=True):
    """An error event, as the reply that it would have been before the stream began."""

    fault: Fault
    status: int
    body: bytes


def judge_opening(api: Api, body: bytes, is_whole: bool) -> StreamState | EarlyError:
    if not is_stream(body):
        if not is_whole:
            return StreamState.UNDECIDED
        document = obj(jsontext.loads_or_none(body))
        place = error_place(document)
        return _early(api, place) if place and not read_reply(api, body).message.parts else StreamState.CONTENT
    if not is_whole and not body.lstrip().startswith(b"["):  # half a line of an error would read as another error
        body = body[: max(body.rfind(b"\n"), body.rfind(b"\r")) + 1]
    dialect = DIALECTS[api]
    for event, _ in events_in(body):
        if event is None or dialect.has_token(event):
            return StreamState.CONTENT
        if place := error_place(event):
            return _early(api, place)
    if is_whole:
        return StreamState.CONTENT if read_reply(api, body).complete else StreamState.CUT
    return StreamState.CONTENT if dialect.terminal and dialect.terminal.search(body) else StreamState.UNDECIDED


def _early(api: Api, place: Json) -> EarlyError:
    fault, said = error_in(place), place.get("error") or place
    assert fault
    error = obj(said) or {"message": fault.message}
    numbers = (as_text(error.get(name)) for name in ("code", "status", "status_code"))
    status = next((int(one) for one in numbers if re.fullmatch(r"[45][0-9][0-9]", one)), None)
    words = codes_of(error)
    status = status or next((known for signs, known in _STATUSES if re.search(signs, words)), None)
    status = status or (400 if is_overflow(fault) else 502)
    if api != "anthropic":
        return EarlyError(fault, status, jsontext.dumps({"error": error}))
    status = _ANTHROPIC_OVERLOADED if "overloaded" in words else status
    return EarlyError(fault, status, jsontext.dumps({"type": "error", "error": error}))
