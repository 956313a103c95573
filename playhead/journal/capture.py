"""How a line to an MCP server, and the lines that came back for it, make an exchange.

Turns one call, as it passes, into scrubbed journal entries.
"""

import re
import time
from array import array

from msgspec.structs import replace

from playhead.journal.entries import AttemptEntry, EndEntry, RequestEntry, ResponseEntry, Sink
from playhead.journal.scrub import Scrubber, is_data
from playhead.schemas.exchange import STDIO, Exchange, Fault, Headers, Request, Response, get_header
from playhead.schemas.headers import EXIT
from playhead.schemas.routing import Attempt
from playhead.wire.encoding import Decoder, UndecodableError, decoded_request
from playhead.wire.mcp import SESSION_HEADER

_JSON_START = re.compile(rb"\s*[\[{]")
_LONGEST_MARKER = 32
_SLOW_TO_REDACT = 2**20
_MOST_TERMINAL_EVENTS = 4  # some servers mark every event, and the recorder reads the reply anew for each
_MOST_ARRIVALS = 2000  # they serve only to time the first token


class Capture:
    """`limit` caps the recorded copy of a body. `terminal` marks the event at which a client may stop reading."""

    def __init__(
        self,
        sink: Sink,
        scrubber: Scrubber,
        id: str,
        limit: int,
        terminal: re.Pattern[bytes] | None = None,
        began: float | None = None,
    ) -> None:
        self.id = id
        self._sink = sink
        self._scrubber = scrubber
        self._limit = limit
        self._terminal = terminal
        self._began = began or time.perf_counter()
        self._head: Response | None = None
        self._body = bytearray()
        self._decoder: Decoder | None = None
        self._undecoded = bytearray()
        self._sizes, self._times = array("Q"), array("d")  # of the body at each chunk, and when that came
        self._marker_at: int | None = None  # of a terminal marker whose line has not ended yet
        self._terminal_events = 0
        self._taken = 0  # bytes of the body already in the journal
        self._written = 0  # their length there, which scrubbing may have changed
        self._is_data = False
        self.is_closed = False
        self._redacts = scrubber.redactor is not None

    @property
    def is_slow(self) -> bool:
        """Whether writing takes long enough to want a thread."""
        if not (redactor := self._scrubber.redactor):
            return False
        return redactor.is_slow or len(self._body) > _SLOW_TO_REDACT

    @property
    def answered(self) -> bool:
        """Whether the terminal event has passed."""
        return self._taken > 0

    def open(self, exchange: Exchange) -> None:
        request = decoded_request(exchange.request, self._limit)
        self._is_data = is_data(request)
        self._sink.append(RequestEntry(self._scrubber.exchange(replace(exchange, request=request))))

    def attempt(self, index: int, attempt: Attempt, url: str, usage_added: bool) -> None:
        url = self._scrubber.url(url)
        self._sink.append(AttemptEntry(self.id, index, self._scrubber.attempt(attempt), url, usage_added))

    def start(self, status: int, headers: Headers) -> None:
        self._head = Response(status, headers)
        if encoding := get_header(headers, "content-encoding"):
            self._decoder = Decoder(encoding, self._limit)

    def feed(self, chunk: bytes, last: bool = False) -> None:
        """Call it before the client gets the chunk: a terminal event is in the journal when this returns."""
        before = len(self._body)
        if self._decoder:
            chunk = self._decode(self._decoder, chunk)
            before = min(before, len(self._body))
        self._body += chunk
        size = len(self._body)
        if size > self._limit:
            del self._body[self._limit :]
            self._head = self._head and replace(self._head, clipped=True)
        if len(self._sizes) < _MOST_ARRIVALS:
            self._sizes.append(size)
            self._times.append(time.perf_counter())
        if last or not self._terminal:
            return
        if self._marker_at is None:
            found = self._terminal.search(self._body, max(self._taken, before - _LONGEST_MARKER))
            if not found:
                return
            if _JSON_START.match(self._body):  # no SSE, so the client reads to the last byte
                self._terminal = None
                return
            self._marker_at = found.end()
        self._write_terminal_event(max(self._marker_at, before))

    def close(self, fault: Fault | None = None, latency_ms: float | None = None, refused: bool = False) -> None:
        """Only the first call counts. `latency_ms` is given by a caller that timed the call itself."""
        if self.is_closed:
            return
        self.is_closed = True
        if self.answered and not fault and self._taken == len(self._body):
            self._sink.append(EndEntry(self.id))
        else:
            self._write(len(self._body), fault, final=True, latency_ms=latency_ms, refused=refused)

    def _decode(self, decoder: Decoder, chunk: bytes) -> bytes:
        self._undecoded += chunk
        try:
            if len(self._undecoded) <= self._limit:
                return decoder.feed(chunk)
        except UndecodableError:
            pass
        self._head = self._head and replace(self._head, encoded=True)
        self._decoder = self._terminal = None
        self._body, self._taken, self._written = bytearray(), 0, 0
        return bytes(self._undecoded)

    def _write_terminal_event(self, start: int) -> None:
        """Writes up to a line's end, so that no credential can lie across two entries."""
        end = max(self._body.rfind(b"\n", start), self._body.rfind(b"\r", start)) + 1
        if self._body.endswith(b"[DONE]"):
            end = len(self._body)
        if end:
            self._marker_at = None
            self._write(end, None, final=False)
            self._terminal_events += 1
            if self._terminal_events == _MOST_TERMINAL_EVENTS:
                self._terminal = None

    def _write(
        self, end: int, fault: Fault | None, final: bool, latency_ms: float | None = None, refused: bool = False
    ) -> None:
        if self._redacts:  # a match may lie across events
            self._taken = self._written = 0
        new = bytes(memoryview(self._body)[self._taken : end])
        response = self._head and self._scrubber.response(replace(self._head, body=new), self._is_data)
        entry = ResponseEntry(
            id=self.id,
            latency_ms=self._ms(time.perf_counter()) if latency_ms is None else latency_ms,
            response=response,
            offset=self._written,
            arrivals=tuple(zip(self._sizes, map(self._ms, self._times), strict=True)),
            fault=fault and replace(fault, message=self._scrubber.text(fault.message, True)),
            redacted=response is not None and response.body != new,
            final=final,
            refused=refused,
        )
        self._taken = end
        del self._sizes[:], self._times[:]
        self._written += len(response.body) if response else 0
        self._sink.append(entry)

    def _ms(self, at: float) -> float:
        return int((at - self._began) * 10**6) / 1000


_LEFT = Fault("abandoned", "the client cancelled the request, or left, before the server had answered")


def line_request(session: str, line: bytes) -> Request:
    """What a server writes unasked is the reply to an empty line."""
    return Request(STDIO, "", ((SESSION_HEADER, session),), line)


def end_line(capture: Capture, lines: bytes, is_left: bool, exit_code: int | None) -> None:
    """`exit_code` is the server's, if it ended before it had answered."""
    capture.start(200, () if exit_code is None else ((EXIT, str(exit_code)),))
    capture.feed(lines, last=True)
    died = Fault("stream_cut", f"the server exited with {exit_code} before it had answered")
    capture.close(_LEFT if is_left else None if exit_code is None else died)
