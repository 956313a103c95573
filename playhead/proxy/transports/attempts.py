"""Tries a route's candidates until one answers, one refuses for good, or the budget is spent.

Reads the start of an upstream's reply, far enough to tell an answer from a failure.

How each target has done lately, in this process.

One budget of attempts for a call: which candidate is next, and after what wait.
"""

import asyncio
import contextlib
import email.utils
import math
import random
import re
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.formatting import duration
from playhead.journal.capture import Capture
from playhead.proxy import asgi
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import (
    NO_RETRY,
    BufferedResponse,
    DeclinedError,
    ManagedResponse,
    ResponseStream,
    Transport,
    TruncatedError,
    UnreachableError,
    UpstreamRequest,
    unreachable,
)
from playhead.proxy.transports.concurrency import ConcurrencyLimiter, Release
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault, Headers, header
from playhead.schemas.routing import Attempt, AttemptError, Candidate, TargetHealth
from playhead.schemas.settings import Route
from playhead.wire.encoding import Decoder, UndecodableError
from playhead.wire.errors import NO_CREDIT, error_of_status, is_retryable
from playhead.wire.responses import EarlyError, StreamState, holds_an_error, judge_opening

_LONGEST_BACKOFF = 8.0
_LONGEST_WAIT_BEFORE_A_FALLBACK, _LONGEST_WAIT = 10.0, 60.0
_JITTER = 0.25
_NUMBER = re.compile(r"[0-9]{1,12}(?:\.[0-9]{1,20})?")
_GOOGLE_DELAY = re.compile(rb'"retryDelay"\s*:\s*"([0-9]{1,9}(?:\.[0-9]{1,20})?)s"')


def asked_wait(headers: Headers, body: bytes) -> float | None:
    """In seconds. Gemini says it in the body."""
    if _NUMBER.fullmatch(milliseconds := (header(headers, "retry-after-ms") or "").strip()):
        return float(milliseconds) / 1000
    if _NUMBER.fullmatch(said := (header(headers, "retry-after") or "").strip()):
        return float(said)
    if date := email.utils.parsedate_tz(said):
        try:
            return max(0.0, email.utils.mktime_tz((*date[:9], date[9] or 0)) - time.time())
        except (OverflowError, ValueError):
            return None
    return float(found[1]) if (found := _GOOGLE_DELAY.search(body)) else None


@dataclass
class RetrySchedule:
    route: Route
    order: Sequence[Candidate]
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._deadline = self.clock() + self.route.deadline_seconds
        self._place = self._failures = 0
        self._not_before = 0.0

    @property
    def seconds_left(self) -> float:
        return self._deadline - self.clock()

    @property
    def candidate(self) -> Candidate | None:
        """None once it is spent."""
        return self.order[self._place] if self._place < len(self.order) and self.seconds_left > 0 else None

    @property
    def wait(self) -> float:
        return max(0.0, self._not_before - self.clock())

    def failed(self, asked: float | None = None) -> bool:
        """`asked` is the wait that the upstream asked for. Returns whether that was too long to give."""
        self._failures += 1
        backoff = min(self.route.backoff_seconds * 2 ** (self._failures - 1), _LONGEST_BACKOFF)
        # Never less than was asked for, and spread out, so that calls which failed together do not return together.
        wait = backoff * random.uniform(1 - _JITTER, 1 + _JITTER) if asked is None else asked
        wait += 0 if asked is None else random.uniform(0, _JITTER * min(asked, 1))
        most = _LONGEST_WAIT_BEFORE_A_FALLBACK if self._place + 1 < len(self.order) else _LONGEST_WAIT
        is_too_long = asked is not None and asked > most
        if self._failures > self.route.retries or is_too_long or wait >= self.seconds_left:
            self.move_on()
        else:
            self._not_before = self.clock() + wait
        return is_too_long

    def move_on(self) -> None:
        self._place, self._failures, self._not_before = self._place + 1, 0, 0.0


_FAILURES_TO_REST = 3

_RECENT_CALLS, _RECENT_SECONDS = 9, 300
_LONGEST_ASKED_REST = 300.0

_Latencies = deque[tuple[float, float]]  # when, and milliseconds


@dataclass
class HealthRecord:
    """Of one model on one upstream. Streams are kept apart, since their latency is that of their first content."""

    clock: Callable[[], float] = time.monotonic
    _failures: int = 0
    _rests_until: float = -math.inf
    _why: str = ""
    _latencies: dict[bool, _Latencies] = field(default_factory=dict)
    _tried_at: dict[bool, float] = field(default_factory=dict)

    def standing(self, streams: bool) -> TargetHealth:
        now = self.clock()
        recent = [ms for at, ms in self._latencies.get(streams, ()) if now - at <= _RECENT_SECONDS]
        left = self._rests_until - now
        resting = f"{self._why}, so it rests for another {duration(left * 1000)}" if left > 0 else None
        was_tried = not recent and now - self._tried_at.get(streams, -math.inf) <= _RECENT_SECONDS
        return TargetHealth(resting, round(statistics.median(recent), 1) if recent else None, was_tried)

    def tried(self, streams: bool) -> None:
        self._tried_at[streams] = self.clock()

    def was_let_in(self) -> None:
        self._failures, self._rests_until = 0, -math.inf

    def answered(self, streams: bool, latency_ms: float) -> None:
        self.was_let_in()
        self._latencies.setdefault(streams, deque(maxlen=_RECENT_CALLS)).append((self.clock(), latency_ms))

    def failed(self, what: str, rest_seconds: float) -> None:
        """The count outlasts a rest, so a target that is still down rests again after one failure."""
        self._failures += 1
        if self._failures >= _FAILURES_TO_REST:
            self._rest(rest_seconds, f"it failed {self._failures} times in a row, last with {what}")

    def asked_to_wait(self, seconds: float) -> None:
        self._rest(min(seconds, _LONGEST_ASKED_REST), f"it asked for a wait of {duration(seconds * 1000)}")

    def _rest(self, seconds: float, why: str) -> None:
        if (until := self.clock() + seconds) > self._rests_until:
            self._rests_until, self._why = until, why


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


_TIMEOUT_SECONDS = 600.0  # as the SDKs have it
_HOLD_SECONDS = 3.0
_LONGEST_QUOTED = 2**16
_SPENT = Fault("timeout", "the route's attempts were spent while the client's earlier tries waited. Try again later.")


@dataclass(kw_only=True)
class Attempts:
    """The attempts of one call."""

    api: Api
    streams: bool
    budget: RetrySchedule
    settings: Settings
    source: Transport
    slots: ConcurrencyLimiter
    capture: Capture
    address: Callable[[Candidate], Awaitable[UpstreamRequest]]
    record_of: Callable[[Candidate], HealthRecord]
    own_record_of: Callable[[Candidate], HealthRecord]  # for the key that it is called with

    async def answer(self) -> ResponseStream:
        failure, index = AttemptFailure(504, _SPENT), 0
        while candidate := self.budget.candidate:
            since = time.perf_counter()
            if wait := self.budget.wait:
                await asyncio.sleep(wait)
            outcome = await self._attempt(index, candidate, await self.address(candidate), since)
            if not isinstance(outcome, AttemptFailure):
                return outcome
            failure, index = outcome, index + 1
            if not is_retryable(failure.status, failure.headers):
                break
            self._count(candidate, failure)
        return failure.as_answer()

    def _count(self, candidate: Candidate, failure: AttemptFailure) -> None:
        # One caller's rate limit or empty account says nothing of how the target will treat the next.
        record = (self.own_record_of if failure.status == 429 else self.record_of)(candidate)
        rest, asked = self.budget.route.rest_seconds, failure.asked_wait
        if failure.is_lasting:
            self.budget.move_on()
        elif self.budget.failed(asked) and asked and rest:
            record.asked_to_wait(asked)
        if failure.fault.kind != "queue_full":
            record.failed(failure.fault.kind if failure.body is None else str(failure.status), rest)

    async def _attempt(
        self, index: int, candidate: Candidate, call: UpstreamRequest, since: float
    ) -> ResponseStream | AttemptFailure:
        attempt = Attempt(target=candidate.target, upstream=candidate.upstream, model=candidate.model)
        upstream = self.settings.config.upstreams[call.upstream]
        try:
            release = await self.slots.take(call.upstream, upstream, self.budget.seconds_left)
        except DeclinedError as error:
            attempt = replace(attempt, wait_ms=_ms_since(since), error=AttemptError("queue_full", error.fault.message))
            self.capture.attempt(index, attempt, call.url, call.usage_added)
            return AttemptFailure(error.status, error.fault)
        attempt, began = replace(attempt, wait_ms=_ms_since(since)), time.perf_counter()
        self.capture.attempt(index, attempt, call.url, call.usage_added)
        self.record_of(candidate).tried(self.streams)
        sending = _Sending(self, self.record_of(candidate), release)
        try:
            if (failure := await sending.send(call)) is None:
                self.own_record_of(candidate).was_let_in()
                return sending.handed_over()
        except BaseException:
            sending.close()
            self.budget.failed()  # the client may come back for the rest of the budget
            raise
        sending.close()
        body = failure.body and failure.body[:_LONGEST_QUOTED].decode("utf-8", "replace")
        found = AttemptError(failure.fault.kind, failure.fault.message, body or None)
        attempt = replace(attempt, status=sending.status, error=found, latency_ms=_ms_since(began))
        self.capture.attempt(index, attempt, call.url, call.usage_added)
        return failure


class _Sending:
    """One attempt, from its slot to the end of its reply."""

    def __init__(self, attempts: Attempts, record: HealthRecord, release: Release) -> None:
        self.status: int | None = None
        self._attempts = attempts
        self._record = record
        self._release = release
        self._began = time.perf_counter()
        self._answer: ManagedResponse | None = None
        self._start: ResponseProbe | None = None
        self._content_ms: float | None = None
        self._is_handed_over = False

    async def send(self, call: UpstreamRequest) -> AttemptFailure | None:
        budget = self._attempts.budget
        seconds = min(budget.route.timeout_seconds or _TIMEOUT_SECONDS, budget.seconds_left)
        try:
            async with asyncio.timeout(seconds):
                answer = self._answer = ManagedResponse(await self._attempts.source.answer(call), self._closed)
                self.status = answer.status
                start = self._start = ResponseProbe(answer, self._attempts.api)
                if answer.status == 200:
                    answer.patience = lambda: budget.seconds_left if start.is_undecided else None
                    return await self._hold(start)
        except UnreachableError as error:
            return AttemptFailure(502, unreachable(call, error))
        except TruncatedError as error:
            return AttemptFailure(502, Fault("unreachable", f"'{call.upstream}' gave no content: {error}. Try again."))
        except TimeoutError:
            setting = "deadline_seconds" if budget.seconds_left < 0.01 else "timeout_seconds"
            advice = f"If it needs longer, raise {setting} on the route '{budget.route.name}'."
            return AttemptFailure(
                504, Fault("timeout", f"'{call.upstream}' gave no content in {seconds:.3g} s. {advice}")
            )
        return await start.error() if answer.status >= 400 else None

    async def _hold(self, start: ResponseProbe) -> AttemptFailure | None:
        """A stream is held briefly, unless the route says how long its first content may take."""
        budget, streams = self._attempts.budget, self._attempts.streams
        if len(budget.order) == 1 and not budget.route.retries and not budget.route.timeout_seconds and streams:
            return None  # nothing could be done about a failure
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HOLD_SECONDS if streams and not budget.route.timeout_seconds else None):
                failure = await start.early_failure()
                self._content_ms = _ms_since(self._began)
                return failure
        return None

    def handed_over(self) -> ResponseStream:
        assert self._answer
        self._is_handed_over = True
        return self._answer

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        else:
            self._release()

    def _closed(self, answer: ManagedResponse) -> None:
        self._release()
        if not self._is_handed_over:
            return
        if answer.was_cut or (answer.status == 200 and self._start and self._start.ended_in_an_error):
            self._record.failed(
                "a cut reply" if answer.was_cut else "an error event", self._attempts.budget.route.rest_seconds
            )
        elif answer.status < 300 and (self._content_ms or answer.has_ended):
            self._record.answered(self._attempts.streams, self._content_ms or _ms_since(self._began))


def _ms_since(moment: float) -> float:
    return round((time.perf_counter() - moment) * 1000, 3)
