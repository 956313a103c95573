"""Reads the start of an upstream's reply, far enough to tell an answer from a failure."""

import asyncio
import contextlib
import re

from msgspec import Struct

from playhead.proxy import asgi
from playhead.proxy.answers import BufferedResponse, ManagedResponse
from playhead.proxy.routing.budget import asked_wait
from playhead.proxy.source import NO_RETRY, DeclinedError, ResponseStream, TruncatedError
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault, Headers, header
from playhead.wire.encoding import Decoder, UndecodableError
from playhead.wire.errors import NO_CREDIT, error_of_status
from playhead.wire.openings import EarlyError, StreamState, judge_opening
from playhead.wire.replies import holds_an_error

_MOST_HELD = 2**20
_KEPT_END = 4096
_EVENT = re.compile(rb"(?:^|(?<=\n\n)|(?<=\n\r\n))(?:event|data):")
_ERROR_BODY_SECONDS = 5.0
_NOT_PASSED_ON = (b"content-length", b"content-encoding", NO_RETRY[0])


class AttemptFailure(Struct, frozen=True):
    status: int
    fault: Fault
    body: bytes | None = None  # None if the upstream said nothing, and the status is Playhead's
    headers: Headers = ()
    is_encoded: bool = False

    @property
    def asked_wait(self) -> float | None:
        return asked_wait(self.headers, self.body or b"")

    @property
    def is_lasting(self) -> bool:
        """Another try at the same target would fare no better."""
        says_so = header(self.headers, "x-should-retry") == "false"
        return says_so or self.fault.kind == "queue_full" or self.fault.message.startswith(NO_CREDIT)

    def as_answer(self) -> ResponseStream:
        """For the client, whose SDK must not spend a second budget."""
        if self.body is None:
            raise DeclinedError(self.status, self.fault)
        given = [(name.encode("latin-1"), value.encode()) for name, value in self.headers]
        kept = [
            pair
            for pair in given
            if pair[0] not in _NOT_PASSED_ON or (self.is_encoded and pair[0] == b"content-encoding")
        ]
        return BufferedResponse(self.status, [*kept, (b"content-length", b"%d" % len(self.body)), NO_RETRY], self.body)


class ResponseProbe:
    """Watches a reply's bytes. It goes on once the client has them, for the deadline and for the target's health."""

    def __init__(self, answer: ManagedResponse, api: Api) -> None:
        self._answer = answer
        self._api = api
        self._headers = asgi.decoded(asgi.end_to_end(answer.headers))
        self._decoder: Decoder | None = Decoder(header(self._headers, "content-encoding") or "", 8 * _MOST_HELD)
        self._plain = bytearray()  # all of it until content begins, and then its end
        self._judged = 0  # the events before this offset said nothing
        self._verdict: StreamState | EarlyError = StreamState.UNDECIDED
        answer.observe = self._take

    @property
    def is_undecided(self) -> bool:
        return self._verdict is StreamState.UNDECIDED

    @property
    def ended_in_an_error(self) -> bool:
        if self._verdict is not StreamState.CONTENT:
            return not self.is_undecided
        events = _EVENT.search(self._plain) if b"error" in self._plain else None
        return events is not None and holds_an_error(bytes(self._plain[events.start() :]))

    async def error(self) -> AttemptFailure:
        """For a reply with an error's status, which counts even if the body stalls or breaks."""
        with contextlib.suppress(TruncatedError, TimeoutError):
            async with asyncio.timeout(_ERROR_BODY_SECONDS):
                while self._has_more():
                    await self._answer.read_ahead()
        status, body = self._answer.status, bytes(self._plain if self._decoder else self._answer.ahead)
        return AttemptFailure(
            status, error_of_status(status, bytes(self._plain)), body, self._headers, not self._decoder
        )

    async def early_failure(self) -> AttemptFailure | None:
        """None once content has begun, or more has come than is held. Raises CutError."""
        while self.is_undecided and self._has_more():
            await self._answer.read_ahead()
        if (verdict := self._verdict) is StreamState.CUT:
            raise TruncatedError("the stream ended before any content")
        if not isinstance(verdict, EarlyError):
            return None
        headers = (*(pair for pair in self._headers if pair[0] != "content-type"), ("content-type", "application/json"))
        return AttemptFailure(verdict.status, verdict.fault, verdict.body, headers)

    def _has_more(self) -> bool:
        return not self._answer.has_ended and len(self._answer.ahead) <= _MOST_HELD

    def _take(self, chunk: bytes) -> None:
        try:
            self._plain += self._decoder.feed(chunk) if self._decoder else b""
        except UndecodableError:
            self._decoder, self._verdict = None, StreamState.CONTENT
        if self._answer.status != 200:
            return
        if not self.is_undecided or len(self._plain) > _MOST_HELD:
            self._verdict = StreamState.CONTENT if self.is_undecided else self._verdict
            del self._plain[:-_KEPT_END]
            return
        start = 0 if self._answer.has_ended else self._judged
        self._verdict = judge_opening(self._api, bytes(self._plain[start:]), self._answer.has_ended)
        self._judged = max(
            (found.start() for found in _EVENT.finditer(self._plain, self._judged)), default=self._judged
        )
