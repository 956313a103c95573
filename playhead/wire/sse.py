"""Server-sent events, with no limit on an event's size."""

import re
from collections.abc import Iterator

from msgspec import Struct

_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
_BOM = b"\xef\xbb\xbf"
_ID = re.compile(rb"(?:^|[\r\n])id:([^\r\n]+)")
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data:|event:|id:|retry:|:)")


class SseEvent(Struct, frozen=True):
    name: str
    data: bytes
    end: int = 0  # the offset just past its last line, which tells when it arrived


class Splitter:
    """Splits a stream into the bytes of whole events, wherever its chunks were cut."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        searched = max(0, len(self._held) - 3)
        self._held += chunk
        blocks, at = [], 0
        for blank in _BLANK_LINE.finditer(self._held, searched):
            blocks.append(bytes(self._held[at : blank.end()]))
            at = blank.end()
        del self._held[:at]
        return blocks

    def rest(self) -> bytes:
        return bytes(self._held)


def is_sse(body: bytes) -> bool:
    return bool(_START.match(body))


def read_events(body: bytes) -> Iterator[SseEvent]:
    """The events of a whole stream. One that the end cut short is included; its reader decides if it is usable."""
    at = len(_BOM) if body.startswith(_BOM) else 0
    for end, resume in _boundaries(body):
        if event := parse_event(body[at:end], end):
            yield event
        at = resume


def event_ids(body: bytes) -> list[str]:
    return [id.strip().decode("utf-8", "replace") for id in _ID.findall(body)] if is_sse(body) else []


def _boundaries(body: bytes) -> Iterator[tuple[int, int]]:
    if b"\r" in body:
        yield from (blank.span() for blank in _BLANK_LINE.finditer(body))
    else:  # several times faster than the pattern, and the usual case
        end = -2
        while (end := body.find(b"\n\n", end + 2)) >= 0:
            yield end, end + 2
    yield len(body), len(body)


def parse_event(block: bytes, end: int = 0) -> SseEvent | None:
    name, data = b"", []
    for line in block.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    if not data and block.lstrip().startswith(b"{"):  # Gemini ends a stream that fails with a bare JSON error
        data = [block]
    return SseEvent(name.decode("utf-8", "replace"), b"\n".join(data), end) if data else None
