"""Splits a streamed response into events: server-sent events of any size, JSON lines, a JSON array, or AWS's frames.

The format is recognised by the bytes, because servers send the wrong content type.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.wire import frames
from playhead.wire.errors import excerpt, parse_error
from playhead.wire.values import Json

MALFORMED_EVENT: Json = {"playhead": "malformed"}
"""Stands for an event that starts like a JSON object but is not one."""

_BOM = b"\xef\xbb\xbf"
_DONE = b"[DONE]"
_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
_ID_LINE = re.compile(rb"(?:^|[\r\n])id:([^\r\n]+)")
_SSE_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data:|event:|id:|retry:|:)")
_ARRAY_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_OBJECT_START = re.compile(rb"\s*\{")
_LINE = re.compile(rb"[^\r\n]+")
_NEXT_ARRAY_ELEMENT = re.compile(r"[\s,]*+(?=\{)")


class SseEvent(Struct, frozen=True):
    """One server-sent event, not yet parsed as JSON."""

    name: str
    data: bytes
    end: int = 0
    """The offset just past its last line, which tells when it arrived."""


class JsonEvent(Struct, frozen=True):
    """One event of a model's stream."""

    document: Json | None
    """None stands for `[DONE]`."""
    end: int
    """The offset just past the event."""


class SseSplitter:
    """Cuts a stream into the bytes of whole events, wherever its chunks happen to end."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the events that this chunk completes, each with its blank line."""
        # A blank line has up to four bytes, so one may have begun in the last three.
        search_from = max(0, len(self._buffer) - 3)
        self._buffer += chunk
        events = []
        start = 0
        for blank_line in _BLANK_LINE.finditer(self._buffer, search_from):
            events.append(bytes(self._buffer[start : blank_line.end()]))
            start = blank_line.end()
        del self._buffer[:start]
        return events

    def rest(self) -> bytes:
        """Return the bytes of the event that is still incomplete."""
        return bytes(self._buffer)


class LineSplitter:
    """Cuts a stream into whole lines, wherever its chunks happen to end."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that this chunk completes, each with its line break."""
        ended, line_break, unended = chunk.rpartition(b"\n")
        if not line_break:
            self._buffer += chunk
            return []
        lines = bytes(self._buffer + ended).split(b"\n")
        self._buffer = bytearray(unended)
        return [line + b"\n" for line in lines]


def is_json_lines(body: bytes) -> bool:
    """Whether a body is several JSON objects, one on each line. No single document has two objects in a row."""
    line_end = body.find(b"\n")
    if line_end < 0 or not body.startswith(b"{"):
        return False
    return body.endswith((b"}", b"}\r"), 0, line_end) and bool(_OBJECT_START.match(body, line_end))


def is_sse(body: bytes) -> bool:
    return bool(_SSE_START.match(body))


def is_stream(body: bytes) -> bool:
    """Whether a body is a stream in any format."""
    return is_sse(body) or bool(_ARRAY_START.match(body)) or frames.is_framed(body) or is_json_lines(body)


def without_partial_line(body: bytes) -> bytes:
    """Cut the start of a stream after its last whole line, since half a line of an error would be read as a different
    error. The formats that have no lines are returned as they are.
    """
    if _ARRAY_START.match(body) or frames.is_framed(body):
        return body
    last_line_end = max(body.rfind(b"\n"), body.rfind(b"\r"))
    return body[: last_line_end + 1]


def iter_sse_events(body: bytes) -> Iterator[SseEvent]:
    """Yield the events of a stream. A last event that was cut short is included, and the caller decides whether to use
    it.
    """
    start = len(_BOM) if body.startswith(_BOM) else 0
    for end, next_start in _find_blank_lines(body):
        if event := parse_sse_event(body[start:end], end):
            yield event
        start = next_start


def _find_blank_lines(body: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each blank line. The end of the body counts as a blank line."""
    if b"\r" in body:
        for blank_line in _BLANK_LINE.finditer(body):
            yield blank_line.span()
    else:  # This is the usual case, and `find` is several times faster than the pattern.
        position = body.find(b"\n\n")
        while position >= 0:
            yield position, position + 2
            position = body.find(b"\n\n", position + 2)
    yield len(body), len(body)


def parse_sse_event(block: bytes, end: int = 0) -> SseEvent | None:
    """Parse the lines of one event. The result is None if it has no data, as with a comment."""
    name = b""
    data_lines = []
    for line in block.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    if not data_lines and block.lstrip().startswith(b"{"):  # Gemini ends a failed stream with a bare JSON error.
        data_lines = [block]
    if not data_lines:
        return None
    return SseEvent(name.decode("utf-8", "replace"), b"\n".join(data_lines), end)


def find_event_ids(body: bytes) -> list[str]:
    """List the `id:` fields of a stream of server-sent events."""
    if not is_sse(body):
        return []
    return [event_id.strip().decode("utf-8", "replace") for event_id in _ID_LINE.findall(body)]


def iter_json_events(body: bytes) -> Iterator[JsonEvent]:
    """Yield the events of a model's stream, in any format, as JSON objects."""
    if frames.is_framed(body):
        for frame in frames.iter_frames(body):
            yield JsonEvent(frames.parse_frame(frame) or MALFORMED_EVENT, frame.end)
        return
    if array_start := _ARRAY_START.match(body):
        yield from _iter_array_elements(body, array_start.end())
        return
    if is_json_lines(body):
        yield from iter_json_lines(body)
        return
    for event in iter_sse_events(body):
        for data, value in _split_documents(event.data):
            if data.strip() == _DONE:
                yield JsonEvent(None, event.end)
            elif (document := _build_document(event.name, data, value)) is not None:
                yield JsonEvent(document, event.end)


def iter_json_lines(body: bytes) -> Iterator[JsonEvent]:
    """Yield the events of a stream that has one JSON object on each line."""
    for line in _LINE.finditer(body):
        document = _build_document("", line[0], jsontext.loads_or_none(line[0]))
        if document is not None:
            yield JsonEvent(document, line.end())


def _split_documents(data: bytes) -> list[tuple[bytes, Any]]:
    """Return each document in an event's data, as bytes and as a parsed value.

    Some servers put no blank line between events, which makes them the lines of a single event.
    """
    if data.strip() == _DONE:
        return [(data, None)]
    value = jsontext.loads_or_none(data)
    if value is not None:
        return [(data, value)]
    return [(line, jsontext.loads_or_none(line)) for line in data.split(b"\n")]


def _build_document(event_name: str, data: bytes, value: Any) -> Json | None:
    """Turn an event into an object that shows its type or its error. Text such as "ping" gives None."""
    is_object = isinstance(value, dict)
    if event_name == "error" and not (is_object and parse_error(value)):
        return {"error": value or excerpt(data) or "an error event"}
    if not is_object:
        return MALFORMED_EVENT if data.startswith(b"{") else None
    document: Json = value
    if event_name and "type" not in document:
        return document | {"type": event_name}
    return document


def _iter_array_elements(body: bytes, offset: int) -> Iterator[JsonEvent]:
    """Yield the objects of an array that may be cut anywhere. Gemini streams this way without `alt=sse`."""
    source = body[offset:].decode("utf-8", "surrogateescape")
    decoder = json.JSONDecoder()
    position = 0
    while separator := _NEXT_ARRAY_ELEMENT.match(source, position):
        try:
            element, end = decoder.raw_decode(source, separator.end())
        except (ValueError, RecursionError):
            return
        offset += len(source[position:end].encode("utf-8", "surrogateescape"))
        position = end
        yield JsonEvent(element, offset)
