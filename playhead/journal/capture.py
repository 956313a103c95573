"""Turns one call into scrubbed journal entries while it passes through Playhead.

Calls that are not HTTP are recorded as exchanges too. A `STDIO` exchange has one line from an MCP client as its
request, and the lines that the server wrote for it as its response. A `HOOK` exchange has a hooked function's call as
its request, and the outcome as its response (see `client/call_body.py`).
"""

import re
import time
from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from playhead.journal.entries import AttemptEntry, EndEntry, RequestEntry, ResponseEntry, Sink
from playhead.journal.scrub import Scrubber, is_plain_http
from playhead.schemas.exchange import STDIO, Exchange, Fault, Headers, Request, Response, get_header
from playhead.schemas.headers import EXIT
from playhead.schemas.routing import Attempt
from playhead.wire.encoding import Decoder, UndecodableError, decode_request
from playhead.wire.mcp import SESSION_HEADER

_JSON_START = re.compile(rb"\s*[\[{]")
_MAX_MARKER_BYTES = 32  # How far back a terminal marker can begin in the previous chunk.
_SLOW_TO_REDACT_BYTES = 2**20
_MAX_TERMINAL_EVENTS = 4  # Some servers mark every event, and the recorder parses the response again for each entry.
_MAX_ARRIVALS = 2000  # Chunk arrival times are used to time the first token.

_ABANDONED = Fault("abandoned", "the client cancelled the request, or left, before the server had answered")


class Capture:
    """Records one call. Call `open`, then `start` and `feed` as the response arrives, and then `close`.

    `limit` caps the recorded copy of a body, in bytes. `terminal` matches the event of a stream at which a client may
    stop reading, such as `[DONE]`. The response is written to the sink before the client gets that event. `began` is
    the call's start by `time.perf_counter`, if that was earlier than now.
    """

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
        self.is_closed = False
        self._sink = sink
        self._scrubber = scrubber
        self._redacts = scrubber.redactor is not None
        self._limit = limit
        self._began = began or time.perf_counter()
        self._is_plain_http = False

        self._head: Response | None = None  # the response without its body
        self._body = bytearray()
        self._decoder: Decoder | None = None
        self._encoded_body = bytearray()  # kept in case decoding fails
        self._arrival_sizes = array("Q")  # the body's size after each chunk
        self._arrival_times = array("d")

        self._terminal = terminal
        self._marker_end: int | None = None  # of a terminal marker whose line has not ended yet
        self._terminal_events = 0
        self._journaled_bytes = 0  # how much of the body is in the journal
        self._scrubbed_bytes = 0  # the length of that part in the journal, after scrubbing

    @property
    def is_slow(self) -> bool:
        """Whether redacting takes long enough that the caller should use a thread."""
        redactor = self._scrubber.redactor
        if redactor is None:
            return False
        return redactor.is_slow or len(self._body) > _SLOW_TO_REDACT_BYTES

    @property
    def has_terminal_event(self) -> bool:
        """Whether the stream's terminal event has arrived."""
        return self._journaled_bytes > 0

    def open(self, exchange: Exchange) -> None:
        """Write the request."""
        request = decode_request(exchange.request, self._limit)
        self._is_plain_http = is_plain_http(request)
        self._sink.append(RequestEntry(self._scrubber.scrub_exchange(replace(exchange, request=request))))

    def record_attempt(self, index: int, attempt: Attempt, url: str, usage_added: bool) -> None:
        """Write an attempt to send the call to `url`. Writing the same `index` again replaces it."""
        url = self._scrubber.scrub_url(url)
        self._sink.append(AttemptEntry(self.id, index, self._scrubber.scrub_attempt(attempt), url, usage_added))

    def learn_secrets(self, secrets: Iterable[str]) -> None:
        """Keep out of the record the credentials that were added to the call after it was opened."""
        self._scrubber.learn(secrets)

    def start(self, status: int, headers: Headers) -> None:
        """Note the response's status and headers."""
        self._head = Response(status, headers)
        if encoding := get_header(headers, "content-encoding"):
            self._decoder = Decoder(encoding, self._limit)

    def feed(self, chunk: bytes, last: bool = False) -> None:
        """Add a chunk of the response. Call this before the client gets the chunk, so that a terminal event reaches the
        journal first.
        """
        if self._decoder:
            chunk = self._decode(self._decoder, chunk)
        chunk_start = len(self._body)
        self._body += chunk
        size = len(self._body)
        if size > self._limit:
            del self._body[self._limit :]
            self._update_head(clipped=True)
        if len(self._arrival_sizes) < _MAX_ARRIVALS:
            self._arrival_sizes.append(size)
            self._arrival_times.append(time.perf_counter())
        if self._terminal and not last:
            self._watch_for_terminal_event(self._terminal, chunk_start)

    def close(self, fault: Fault | None = None, latency_ms: float | None = None, refused: bool = False) -> None:
        """End the call. Later calls of this method do nothing. Pass `latency_ms` if you timed the call yourself."""
        if self.is_closed:
            return
        self.is_closed = True
        has_nothing_to_add = self.has_terminal_event and not fault and self._journaled_bytes == len(self._body)
        if has_nothing_to_add:
            self._sink.append(EndEntry(self.id))
        else:
            self._write_response(len(self._body), fault, final=True, latency_ms=latency_ms, refused=refused)

    def _decode(self, decoder: Decoder, chunk: bytes) -> bytes:
        """Decompress a chunk. If that fails or the body is too large, start over with the bytes as they came."""
        self._encoded_body += chunk
        try:
            if len(self._encoded_body) <= self._limit:
                return decoder.feed(chunk)
        except UndecodableError:
            pass
        self._update_head(encoded=True)
        self._decoder = None
        self._terminal = None
        self._body = bytearray()
        self._journaled_bytes = 0
        self._scrubbed_bytes = 0
        return bytes(self._encoded_body)

    def _update_head(self, **changes: bool) -> None:
        if self._head:
            self._head = replace(self._head, **changes)

    def _watch_for_terminal_event(self, terminal: re.Pattern[bytes], chunk_start: int) -> None:
        if self._marker_end is None:
            marker = terminal.search(self._body, max(self._journaled_bytes, chunk_start - _MAX_MARKER_BYTES))
            if not marker:
                return
            if _JSON_START.match(self._body):  # This is not SSE, so the client reads to the last byte.
                self._terminal = None
                return
            self._marker_end = marker.end()

        # Write only whole lines, so that no credential is split across two entries.
        end = self._end_of_last_line(max(self._marker_end, chunk_start))
        if not end:
            return
        self._marker_end = None
        self._write_response(end, None, final=False)
        self._terminal_events += 1
        if self._terminal_events == _MAX_TERMINAL_EVENTS:
            self._terminal = None

    def _end_of_last_line(self, start: int) -> int:
        """Return the offset after the last line break from `start` on, or 0 if there is none."""
        if self._body.endswith(b"[DONE]"):  # Clients stop here without waiting for the line break.
            return len(self._body)
        return max(self._body.rfind(b"\n", start), self._body.rfind(b"\r", start)) + 1

    def _write_response(
        self, end: int, fault: Fault | None, final: bool, latency_ms: float | None = None, refused: bool = False
    ) -> None:
        """Write the part of the body up to `end` that is not in the journal yet."""
        if self._redacts:  # A pattern can match across events, so the whole body is written again.
            self._journaled_bytes = 0
            self._scrubbed_bytes = 0
        new_bytes = bytes(memoryview(self._body)[self._journaled_bytes : end])
        offset = self._scrubbed_bytes
        response = None
        if self._head:
            response = self._scrubber.scrub_response(replace(self._head, body=new_bytes), self._is_plain_http)
            self._scrubbed_bytes += len(response.body)
        if latency_ms is None:
            latency_ms = self._elapsed_ms(time.perf_counter())
        entry = ResponseEntry(
            id=self.id,
            latency_ms=latency_ms,
            response=response,
            offset=offset,
            arrivals=tuple(zip(self._arrival_sizes, map(self._elapsed_ms, self._arrival_times), strict=True)),
            fault=self._scrubber.scrub_fault(fault),
            redacted=response is not None and response.body != new_bytes,
            final=final,
            refused=refused,
        )
        self._journaled_bytes = end
        del self._arrival_sizes[:]
        del self._arrival_times[:]
        self._sink.append(entry)

    def _elapsed_ms(self, moment: float) -> float:
        """Return the time since the call began, cut to whole microseconds."""
        return int((moment - self._began) * 10**6) / 1000


def stdio_request(session: str, line: bytes) -> Request:
    """Build the request of a `STDIO` exchange. A message that the server initiates is recorded as the response to an
    empty line.
    """
    return Request(STDIO, "", ((SESSION_HEADER, session),), line)


def close_stdio_call(capture: Capture, lines: bytes, is_abandoned: bool, exit_code: int | None) -> None:
    """Record the server's lines and end a `STDIO` exchange. `exit_code` is set if the server exited first."""
    headers: Headers = ()
    fault = None
    if exit_code is not None:
        headers = ((EXIT, str(exit_code)),)
        fault = Fault("stream_cut", f"the server exited with {exit_code} before it had answered")
    if is_abandoned:
        fault = _ABANDONED
    capture.start(200, headers)
    capture.feed(lines, last=True)
    capture.close(fault)
