"""Tries a route's candidates until one of them answers, an error is not retryable, or the attempts run out.

- A timeout, a connection error or a retryable status is retried, as `RetrySchedule` says.
- An account with no credit, `x-should-retry: false` or a full queue moves on to the next candidate at once.
- A translated attempt whose model refuses an optional field is made again without that field.
- Any other error goes to the client.
- A stream is held back until its first content, so that an early error event can be retried and can become a real
  status. Once the client has content, nothing is retried, but a later error still counts against the target.
- When the attempts run out, the client gets the last error with `x-should-retry: false`, so that its SDK does not
  start over.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.proxy import asgi
from playhead.proxy.addressing import build_candidate_request, without_headers
from playhead.proxy.transports.base import (
    BufferedResponse,
    DeclinedError,
    ManagedResponse,
    PreparedCall,
    ResponseStream,
    Transport,
    TruncatedError,
    UnreachableError,
)
from playhead.proxy.transports.concurrency import ConcurrencyLimiter, Release, elapsed_ms, record_attempt
from playhead.proxy.transports.retries import HealthRecord, RetrySchedule, parse_retry_after
from playhead.schemas.exchange import Fault, Headers, get_header
from playhead.schemas.messages import Api
from playhead.schemas.routing import Attempt, AttemptError, Candidate, RequestChange
from playhead.wire.encoding import Decoder, UndecodableError
from playhead.wire.errors import ErrorCode, classify_error, is_retryable, parse_error_response
from playhead.wire.neutral import RequestChanges
from playhead.wire.responses import EarlyError, StreamState, contains_error, probe_response

_DEFAULT_TIMEOUT_SECONDS = 600.0  # The same as the SDKs'.
_HOLD_SECONDS = 3.0
_ERROR_BODY_SECONDS = 5.0
_MAX_HELD_BYTES = 2**20
_MAX_RECORDED_ERROR_BYTES = 2**16
_MAX_RECORDED_CHANGES = 100
_KEPT_TAIL_BYTES = 4096
_EVENT_START = re.compile(rb"(?:^|(?<=\n\n)|(?<=\n\r\n))(?:event|data):")
_NO_ATTEMPTS_LEFT = Fault(
    "timeout", "the route's attempts were spent while the client's earlier tries waited. Try again later."
)


class AttemptFailure(Struct, frozen=True):
    """How one attempt failed."""

    status: int
    fault: Fault
    body: bytes | None = None
    """None if the upstream gave no response, and the status is Playhead's own."""
    headers: Headers = ()
    is_encoded: bool = False
    """Whether the body could not be decoded, and so still has its content-encoding."""

    @property
    def retry_after(self) -> float | None:
        return parse_retry_after(self.headers, self.body or b"")

    @property
    def is_lasting(self) -> bool:
        """Whether another try at the same target would fail in the same way."""
        if get_header(self.headers, "x-should-retry") == "false":
            return True
        return self.fault.kind == "queue_full" or classify_error(self.fault) is ErrorCode.NO_CREDIT

    @property
    def description(self) -> str:
        if self.body is None:
            return self.fault.kind
        return str(self.status)

    def to_attempt_error(self) -> AttemptError:
        body = None
        if self.body:
            body = self.body[:_MAX_RECORDED_ERROR_BYTES].decode("utf-8", "replace")
        return AttemptError(self.fault.kind, self.fault.message, body)

    def to_response(self) -> ResponseStream:
        """Return the client's response, which tells its SDK not to retry. Raises `DeclinedError` if the upstream gave
        no response.
        """
        if self.body is None:
            raise DeclinedError(self.status, self.fault)
        outdated = ["content-length", "x-should-retry"]
        if not self.is_encoded:
            outdated.append("content-encoding")
        headers = [(name.encode("latin-1"), value.encode()) for name, value in without_headers(self.headers, outdated)]
        headers += [(b"content-length", b"%d" % len(self.body)), asgi.NO_RETRY]
        return BufferedResponse(self.status, headers, self.body)


@dataclass(frozen=True, kw_only=True)
class AttemptCall:
    """A call as it goes to one candidate. A subclass translates what comes back."""

    call: PreparedCall
    api: Api
    """The API in which it is sent."""
    changes: RequestChanges = field(default_factory=RequestChanges)

    @staticmethod
    def in_callers_api(call: PreparedCall, api: Api, plain_body: bytes, candidate: Candidate) -> "AttemptCall":
        """Address a call to a candidate, changing only its model and its limit on output."""
        named_upstream = call.outgoing.upstream
        outgoing = build_candidate_request(call.settings, named_upstream, api, call.request, plain_body, candidate)
        return AttemptCall(call=replace(call, outgoing=outgoing, responder=None), api=api)

    def list_changes(self) -> tuple[RequestChange, ...]:
        return tuple(self.changes)[:_MAX_RECORDED_CHANGES]

    def learn_from(self, failure: AttemptFailure) -> bool:
        """Take note of a failure. Returns whether the next attempt at this candidate will avoid its cause."""
        return False

    def present_failure(self, failure: AttemptFailure) -> AttemptFailure:
        """Return a failure as the client should get it."""
        return failure

    async def present_response(self, response: ResponseStream, on_new_changes: Callable[[], None]) -> ResponseStream:
        """Return a response as the client should get it. `on_new_changes` is called if that adds to `changes`."""
        return response


class CandidateHealth(NamedTuple):
    """The two records of a candidate's health."""

    shared: HealthRecord
    for_key: HealthRecord
    """The health for the API key in use. One caller's rate limit or lack of credit does not affect other callers."""


@dataclass(kw_only=True)
class AttemptRunner:
    """Makes the attempts of one call, and journals each as it begins."""

    is_stream: bool
    schedule: RetrySchedule
    upstream: Transport
    slots: ConcurrencyLimiter
    build_call: Callable[[Candidate], Awaitable[AttemptCall]]
    health_of: Callable[[Candidate], CandidateHealth]

    async def run(self) -> ResponseStream:
        failure = AttemptFailure(504, _NO_ATTEMPTS_LEFT)
        index = 0
        while candidate := self.schedule.candidate:
            waiting_since = time.perf_counter()
            if self.schedule.wait_seconds:
                await asyncio.sleep(self.schedule.wait_seconds)
            attempt_call = await self.build_call(candidate)
            outcome = await self._attempt(index, candidate, attempt_call, waiting_since)
            if not isinstance(outcome, AttemptFailure):
                return outcome
            failure = attempt_call.present_failure(outcome)
            index += 1
            if attempt_call.learn_from(outcome):
                continue
            if not is_retryable(outcome.status, outcome.headers):
                break
            self._record_failure(candidate, outcome)
        return failure.to_response()

    async def _attempt(
        self, index: int, candidate: Candidate, attempt_call: AttemptCall, waiting_since: float
    ) -> ResponseStream | AttemptFailure:
        call = attempt_call.call
        attempt = Attempt(
            target=candidate.target,
            upstream=candidate.upstream,
            model=candidate.model,
            api=candidate.api,
            changes=attempt_call.list_changes(),
        )

        name = call.outgoing.upstream
        try:
            release = await self.slots.acquire(name, call.settings.config.upstreams[name], self.schedule.seconds_left)
        except DeclinedError as error:
            queue_full = AttemptFailure(error.status, error.fault)
            attempt = replace(attempt, wait_ms=elapsed_ms(waiting_since), error=queue_full.to_attempt_error())
            record_attempt(call, index, attempt)
            return queue_full

        attempt = replace(attempt, wait_ms=elapsed_ms(waiting_since))
        record_attempt(call, index, attempt)
        health = self.health_of(candidate)
        health.shared.record_try(self.is_stream)
        running = _RunningAttempt(self, health.shared, release)
        try:
            failure = await running.send(call, attempt_call.api)
        except BaseException:
            running.close()
            self.schedule.record_failure()  # The client may retry, and then gets what is left of the schedule.
            raise

        def record_new_changes() -> None:
            record_attempt(call, index, replace(attempt, changes=attempt_call.list_changes()))

        if failure is None:
            health.for_key.clear_failures()
            return await attempt_call.present_response(running.accept(), record_new_changes)
        running.close()
        latency_ms = elapsed_ms(running.started_at)
        attempt = replace(attempt, status=running.status, error=failure.to_attempt_error(), latency_ms=latency_ms)
        record_attempt(call, index, attempt)
        return failure

    def _record_failure(self, candidate: Candidate, failure: AttemptFailure) -> None:
        health = self.health_of(candidate)
        record = health.for_key if failure.status == 429 else health.shared
        rest_seconds = self.schedule.route.rest_seconds
        retry_after = failure.retry_after

        if failure.is_lasting:
            self.schedule.skip_candidate()
        else:
            if retry_after and rest_seconds and self.schedule.is_too_long(retry_after):
                record.record_retry_after(retry_after)
            self.schedule.record_failure(retry_after)
        if failure.fault.kind != "queue_full":
            record.record_failure(failure.description, rest_seconds)


class _RunningAttempt:
    """One attempt, from the moment that it has a slot to the end of its response."""

    def __init__(self, runner: AttemptRunner, health: HealthRecord, release: Release) -> None:
        self.started_at = time.perf_counter()
        self.status: int | None = None
        self._runner = runner
        self._schedule = runner.schedule
        self._health = health
        self._release = release
        self._probe: ResponseProbe | None = None
        self._first_content_ms: float | None = None
        self._is_accepted = False

    async def send(self, call: PreparedCall, api: Api) -> AttemptFailure | None:
        """Send the call. Returns None if its response is fit for the client."""
        route_timeout = self._schedule.route.timeout_seconds or _DEFAULT_TIMEOUT_SECONDS
        seconds = min(route_timeout, self._schedule.seconds_left)
        try:
            async with asyncio.timeout(seconds):
                response = ManagedResponse(await self._runner.upstream.send(call), self._on_close)
                self.status = response.status
                probe = self._probe = ResponseProbe(response, api)
                if response.status == 200:
                    response.read_timeout = self._seconds_left_for_first_content
                    return await self._wait_for_content(probe)
        except UnreachableError as error:
            return AttemptFailure(502, error.to_fault(call.outgoing))
        except TruncatedError as error:
            message = f"'{call.outgoing.upstream}' gave no content: {error}. Try again."
            return AttemptFailure(502, Fault("unreachable", message))
        except TimeoutError:
            return self._timeout_failure(call.outgoing.upstream, seconds)

        if response.status >= 400:
            return await probe.read_error()
        return None

    def accept(self) -> ResponseStream:
        """Return the response for the client. The target's health is updated once the client has read it."""
        assert self._probe
        self._is_accepted = True
        return self._probe.response

    def close(self) -> None:
        if self._probe:
            self._probe.response.close()
        else:
            self._release()

    def _seconds_left_for_first_content(self) -> float | None:
        """Return the seconds until the route's deadline, when a stream with no content is cut. None once it has
        content.
        """
        if self._probe and self._probe.is_undecided:
            return self._schedule.seconds_left
        return None

    async def _wait_for_content(self, probe: "ResponseProbe") -> AttemptFailure | None:
        """Hold the response back until its first content. Without `timeout_seconds`, a stream waits 3 s at most."""
        route = self._schedule.route
        hold_seconds = None
        if self._runner.is_stream and not route.timeout_seconds:
            can_try_again = route.retries or len(self._schedule.candidates) > 1
            if not can_try_again:
                return None
            hold_seconds = _HOLD_SECONDS

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(hold_seconds):
                failure = await probe.read_until_content()
                self._first_content_ms = elapsed_ms(self.started_at)
                return failure
        return None

    def _timeout_failure(self, upstream: str, seconds: float) -> AttemptFailure:
        setting = "deadline_seconds" if self._schedule.seconds_left < 0.01 else "timeout_seconds"
        message = (
            f"'{upstream}' gave no content in {seconds:.3g} s. "
            f"If it needs longer, raise {setting} on the route '{self._schedule.route.name}'."
        )
        return AttemptFailure(504, Fault("timeout", message))

    def _on_close(self, response: ManagedResponse) -> None:
        self._release()
        if not self._is_accepted:
            return
        assert self._probe
        rest_seconds = self._schedule.route.rest_seconds
        if response.was_cut:
            self._health.record_failure("a cut response", rest_seconds)
        elif response.status == 200 and self._probe.ended_in_error:
            self._health.record_failure("an error event", rest_seconds)
        elif response.status < 300 and (self._first_content_ms or response.has_ended):
            latency_ms = self._first_content_ms or elapsed_ms(self.started_at)
            self._health.record_success(self._runner.is_stream, latency_ms)


class ResponseProbe:
    """Reads the start of a response, far enough to tell content from an error.

    It goes on watching while the client reads the rest, to see whether the response ends in an error.
    """

    def __init__(self, response: ManagedResponse, api: Api) -> None:
        self.response = response
        self._api = api
        self._headers = asgi.decode_headers(asgi.end_to_end_headers(response.headers))
        encoding = get_header(self._headers, "content-encoding") or ""
        self._decoder: Decoder | None = Decoder(encoding, 8 * _MAX_HELD_BYTES)  # None once decoding has failed.
        self._decoded = bytearray()  # All of the body until content begins. From then on, only its end.
        self._checked_up_to = 0  # The events before this offset had neither content nor an error.
        self._state: StreamState | EarlyError = StreamState.UNDECIDED
        response.on_chunk = self._on_chunk

    @property
    def is_undecided(self) -> bool:
        return self._state is StreamState.UNDECIDED

    @property
    def ended_in_error(self) -> bool:
        if self._state is not StreamState.CONTENT:
            return not self.is_undecided
        if b"error" not in self._decoded:
            return False
        first_event = _EVENT_START.search(self._decoded)
        return first_event is not None and contains_error(bytes(self._decoded[first_event.start() :]))

    async def read_error(self) -> AttemptFailure:
        """Read a response that has an error status. It counts as that error even if its body stalls or breaks."""
        with contextlib.suppress(TruncatedError, TimeoutError):
            async with asyncio.timeout(_ERROR_BODY_SECONDS):
                while self._can_read_ahead():
                    await self.response.read_ahead()
        status = self.response.status
        fault = parse_error_response(status, bytes(self._decoded))
        if self._decoder:
            return AttemptFailure(status, fault, bytes(self._decoded), self._headers)
        return AttemptFailure(status, fault, bytes(self.response.buffered), self._headers, is_encoded=True)

    async def read_until_content(self) -> AttemptFailure | None:
        """Return the error that a 200 response opens with, or None once content begins. Raises `TruncatedError`."""
        while self.is_undecided and self._can_read_ahead():
            await self.response.read_ahead()
        state = self._state
        if state is StreamState.CUT:
            raise TruncatedError("the stream ended before any content")
        if not isinstance(state, EarlyError):
            return None
        headers = (*without_headers(self._headers, ["content-type"]), ("content-type", "application/json"))
        return AttemptFailure(state.status, state.fault, state.body, headers)

    def _can_read_ahead(self) -> bool:
        return not self.response.has_ended and len(self.response.buffered) <= _MAX_HELD_BYTES

    def _on_chunk(self, chunk: bytes) -> None:
        self._decode(chunk)
        if self.response.status != 200:
            return
        if self.is_undecided and len(self._decoded) > _MAX_HELD_BYTES:
            self._state = StreamState.CONTENT
        if self.is_undecided:
            self._check_new_events()
        else:
            del self._decoded[:-_KEPT_TAIL_BYTES]

    def _decode(self, chunk: bytes) -> None:
        if not self._decoder:
            return
        try:
            self._decoded += self._decoder.feed(chunk)
        except UndecodableError:
            self._decoder = None
            self._state = StreamState.CONTENT

    def _check_new_events(self) -> None:
        has_ended = self.response.has_ended
        start = 0 if has_ended else self._checked_up_to
        self._state = probe_response(self._api, bytes(self._decoded[start:]), has_ended)
        for event in _EVENT_START.finditer(self._decoded, self._checked_up_to):
            self._checked_up_to = event.start()
