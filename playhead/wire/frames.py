"""Reads and writes AWS's binary event streams, in which Bedrock sends a streamed response.

A stream is a series of frames. A frame has a prelude (its length, the length of its headers and a checksum of those
two), its headers, a payload and a checksum of everything before. This module needs no botocore, so that a tape can be
read and replayed anywhere.
"""

import base64
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.wire.errors import excerpt
from playhead.wire.values import Json, as_str, load_object

CONTENT_TYPE = "application/vnd.amazon.eventstream"
CHUNK = "chunk"
"""The type of an event that only wraps a model's own event, in base64."""

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_BYTES_TYPE = 6
_STRING_TYPE = 7
# The size of a header's value, for the types that do not state it: booleans, integers, a time and a UUID.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_WRAPPED_EVENT = re.compile(rb'"bytes"\s*:\s*"((?:[A-Za-z0-9+/]|\\/)*+)')
_LINE_BREAK = re.compile(rb"[\r\n]")


class StreamFrame(Struct, frozen=True):
    """One frame of a stream."""

    headers: dict[str, str]
    """The headers whose values are strings."""
    payload: bytes
    start: int
    end: int
    is_intact: bool
    """Whether the frame is whole and its checksum is right."""

    @property
    def is_chunk(self) -> bool:
        return self.headers.get(":event-type") == CHUNK

    @property
    def content(self) -> bytes:
        """The payload, or the event that a chunk wraps. A chunk that was cut short is read as far as it goes."""
        if not self.is_chunk:
            return self.payload
        wrapped = _WRAPPED_EVENT.search(self.payload)
        if not wrapped:
            return self.payload
        digits = wrapped[1].replace(b"\\", b"")
        if len(digits) % 4 == 1:  # One digit is less than a byte.
            digits = digits[:-1]
        return base64.b64decode(digits + b"==")


class FrameSplitter:
    """Cuts a stream into the bytes of whole frames, wherever its chunks happen to end."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the frames that this chunk completes."""
        self._buffer += chunk
        frames = []
        while (length := _read_length(self._buffer, 0)) and length <= len(self._buffer):
            frames.append(bytes(self._buffer[:length]))
            del self._buffer[:length]
        return frames


def is_framed(body: bytes) -> bool:
    """Whether a body starts with a frame."""
    return _read_length(body, 0) is not None


def iter_frames(body: bytes) -> Iterator[StreamFrame]:
    """Yield a stream's frames, which together cover all its bytes. What is cut short or damaged is not intact."""
    start = 0
    while start < len(body):
        length = _read_length(body, start)
        if length is None:
            yield StreamFrame({}, body[start:], start, len(body), is_intact=False)
            return
        data = body[start : start + length]
        payload_start = _PRELUDE.size + _PRELUDE.unpack_from(data)[1]
        payload_end = length - _CHECKSUM_BYTES
        headers = _parse_headers(data[_PRELUDE.size : payload_start])
        is_intact = data[payload_end:] == _checksum(data[:payload_end])
        yield StreamFrame(headers, data[payload_start:payload_end], start, start + len(data), is_intact)
        start += length


def parse_frame(frame: StreamFrame) -> Json | None:
    """Return a frame's event, or None if it cannot be read.

    As in AWS's SDKs, an event is an object whose one key is its type. A chunk gives the event that it wraps, and an
    exception gives an object with an `error`.
    """
    if not frame.is_intact:
        return None
    headers = frame.headers
    if error_type := headers.get(":exception-type") or headers.get(":error-code"):
        fields = load_object(frame.payload)
        message = as_str(fields.get("message") or fields.get("Message")) or headers.get(":error-message")
        return {"error": {"type": error_type, "message": message or excerpt(frame.payload) or error_type}}
    document = jsontext.loads_or_none(frame.content or b"{}")
    if not isinstance(document, dict):
        return None
    if frame.is_chunk:
        return document
    return {headers.get(":event-type", ""): document}


def encode_event(event_type: str, content: bytes) -> bytes:
    """Write an event as a frame. For a `CHUNK`, `content` is the event to wrap."""
    headers = {":event-type": event_type, ":content-type": "application/json", ":message-type": "event"}
    return _encode_frame(headers, content)


def encode_exception(exception_type: str, content: bytes) -> bytes:
    """Write the frame with which a stream fails."""
    headers = {":exception-type": exception_type, ":content-type": "application/json", ":message-type": "exception"}
    return _encode_frame(headers, content)


def edit_as_sse(body: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """Apply to a stream of frames an edit that was made for server-sent events, such as a redaction.

    An edit of the frames' own bytes would break their checksums, and would miss what a chunk wraps. A frame that the
    edit does not change keeps its bytes. One that it changes is written again, or left out if it was not intact.
    """
    frames = list(iter_frames(body))
    events = [b"data: " + _LINE_BREAK.sub(b" ", frame.content) for frame in frames]
    edited_events = edit(b"\n\n".join(events)).split(b"\n\n")
    if len(edited_events) != len(events):  # The edit has replaced text across the end of an event.
        edited_events = list(map(edit, events))

    parts = []
    for frame, event, edited in zip(frames, events, edited_events, strict=True):
        if edited == event:
            parts.append(body[frame.start : frame.end])
        elif frame.is_intact:
            parts.append(_encode_frame(frame.headers, edited.removeprefix(b"data: ")))
    return b"".join(parts)


def _read_length(body: bytes | bytearray, start: int) -> int | None:
    """Return the length of the frame at `start`, or None if no valid prelude is there."""
    if len(body) - start < _PRELUDE.size:
        return None
    length, headers_length, checksum = _PRELUDE.unpack_from(body, start)
    if length < _PRELUDE.size + headers_length + _CHECKSUM_BYTES or checksum != zlib.crc32(body[start : start + 8]):
        return None
    return int(length)


def _parse_headers(data: bytes) -> dict[str, str]:
    """Read a frame's headers. Each is the length of its name, its name, the type of its value, and its value."""
    headers = {}
    position = 0
    while position < len(data):
        name_end = position + 1 + data[position]
        if name_end >= len(data):
            break
        name = data[position + 1 : name_end].decode("utf-8", "replace")
        value_type = data[name_end]
        value_start = name_end + 1
        if value_type in (_BYTES_TYPE, _STRING_TYPE):
            size = int.from_bytes(data[value_start : value_start + 2])
            value_start += 2
        else:
            size = _VALUE_SIZES.get(value_type, len(data))
        position = value_start + size
        if value_type == _STRING_TYPE:
            headers[name] = data[value_start:position].decode("utf-8", "ignore")
    return headers


def _encode_frame(headers: Mapping[str, str], content: bytes) -> bytes:
    payload = content
    if headers.get(":event-type") == CHUNK:
        payload = b'{"bytes":"%b"}' % base64.b64encode(content)
    encoded_headers = b"".join(_encode_header(name.encode(), value.encode()) for name, value in headers.items())
    length = _PRELUDE.size + len(encoded_headers) + len(payload) + _CHECKSUM_BYTES
    lengths = struct.pack(">II", length, len(encoded_headers))
    frame = lengths + _checksum(lengths) + encoded_headers + payload
    return frame + _checksum(frame)


def _encode_header(name: bytes, value: bytes) -> bytes:
    name = name[:255]
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING_TYPE, len(value)) + value


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
