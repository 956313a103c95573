"""Tries a route's candidates until one answers, one refuses for good, or the budget is spent."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.proxy.answers import ManagedResponse, unreachable
from playhead.proxy.routing.budget import RetrySchedule
from playhead.proxy.routing.health import HealthRecord
from playhead.proxy.routing.opening import AttemptFailure, ResponseProbe
from playhead.proxy.settings import Settings
from playhead.proxy.slots import ConcurrencyLimiter, Release
from playhead.proxy.source import (
    DeclinedError,
    ResponseStream,
    Transport,
    TruncatedError,
    UnreachableError,
    UpstreamRequest,
)
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault
from playhead.schemas.routing import Attempt, AttemptError, Candidate
from playhead.wire.errors import is_retryable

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
