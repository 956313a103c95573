"""Decides when a routed call is tried again, and when a target that keeps failing gets a cooldown (a "rest")."""

import email.utils
import math
import random
import re
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from playhead.analysis.formatting import format_duration
from playhead.schemas.exchange import Headers, get_header
from playhead.schemas.routing import Candidate, TargetHealth
from playhead.schemas.settings import Route

Clock = Callable[[], float]

_MAX_BACKOFF_SECONDS = 8.0
_JITTER = 0.25
_MAX_RETRY_AFTER_WITH_FALLBACK = 10.0
_MAX_RETRY_AFTER = 60.0
_FAILURES_BEFORE_REST = 3
_MAX_REQUESTED_REST_SECONDS = 300.0
_RECENT_CALLS = 9
_RECENT_SECONDS = 300
_NUMBER = re.compile(r"[0-9]{1,12}(?:\.[0-9]{1,20})?")
_RETRY_DELAY_IN_BODY = re.compile(rb'"retryDelay"\s*:\s*"([0-9]{1,9}(?:\.[0-9]{1,20})?)s"')


def parse_retry_after(headers: Headers, body: bytes) -> float | None:
    """Return the seconds that an error response asks the client to wait. Google's APIs say that in the body."""
    milliseconds = (get_header(headers, "retry-after-ms") or "").strip()
    if _NUMBER.fullmatch(milliseconds):
        return float(milliseconds) / 1000

    retry_after = (get_header(headers, "retry-after") or "").strip()
    if _NUMBER.fullmatch(retry_after):
        return float(retry_after)

    date = email.utils.parsedate_tz(retry_after)
    if date:
        utc_offset = date[9] or 0
        try:
            return max(0.0, email.utils.mktime_tz((*date[:9], utc_offset)) - time.time())
        except (OverflowError, ValueError):
            return None

    delay = _RETRY_DELAY_IN_BODY.search(body)
    if delay:
        return float(delay[1])
    return None


class RetrySchedule:
    """The attempts that one call has left: which candidate is next, and after what wait.

    A candidate is retried `route.retries` times before the next one is tried. The wait starts at `backoff_seconds`,
    doubles up to 8 seconds, and varies by a quarter. A `retry-after` is obeyed up to 10 seconds if a fallback is left,
    and up to 60 seconds otherwise.
    """

    def __init__(self, route: Route, candidates: Sequence[Candidate], clock: Clock = time.monotonic) -> None:
        self.route = route
        self.candidates = candidates
        self._clock = clock
        self._deadline = clock() + route.deadline_seconds
        self._index = 0
        self._failures = 0
        self._next_attempt_at = 0.0

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._clock()

    @property
    def candidate(self) -> Candidate | None:
        """The candidate to try next, or None when the attempts or the time have run out."""
        if self._index >= len(self.candidates) or self.seconds_left <= 0:
            return None
        return self.candidates[self._index]

    @property
    def wait_seconds(self) -> float:
        return max(0.0, self._next_attempt_at - self._clock())

    def is_too_long(self, retry_after: float | None) -> bool:
        """Whether the current candidate's `retry-after` is longer than the schedule will wait."""
        if retry_after is None:
            return False
        has_fallback = self._index + 1 < len(self.candidates)
        if has_fallback:
            return retry_after > _MAX_RETRY_AFTER_WITH_FALLBACK
        return retry_after > _MAX_RETRY_AFTER

    def record_failure(self, retry_after: float | None = None) -> None:
        """Schedule a retry of the current candidate, or move on to the next."""
        self._failures += 1
        wait = self._choose_wait(retry_after)
        if self._failures > self.route.retries or self.is_too_long(retry_after) or wait >= self.seconds_left:
            self.skip_candidate()
        else:
            self._next_attempt_at = self._clock() + wait

    def skip_candidate(self) -> None:
        self._index += 1
        self._failures = 0
        self._next_attempt_at = 0.0

    def _choose_wait(self, retry_after: float | None) -> float:
        """Return the wait before the next attempt, with jitter so that calls that failed together do not retry
        together.
        """
        if retry_after is not None:
            return retry_after + random.uniform(0, _JITTER * min(retry_after, 1))
        backoff = min(self.route.backoff_seconds * 2.0 ** (self._failures - 1), _MAX_BACKOFF_SECONDS)
        return backoff * random.uniform(1 - _JITTER, 1 + _JITTER)


class _LatencySample(NamedTuple):
    """How long one successful call took."""

    measured_at: float
    latency_ms: float


class HealthRecord:
    """How one model on one upstream has done lately, in this process.

    After three failures in a row the target rests, which means that routes prefer other candidates. Latencies are kept
    apart for streams and plain calls, since a stream's latency is the time to its first content.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._failures_in_a_row = 0
        self._rests_until = -math.inf
        self._rest_reason = ""
        # The key of these two is whether the calls were streams.
        self._latencies: defaultdict[bool, deque[_LatencySample]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))
        self._last_tried_at = {False: -math.inf, True: -math.inf}

    def snapshot(self, is_stream: bool) -> TargetHealth:
        now = self._clock()
        resting = None
        if self._rests_until > now:
            resting = (
                f"{self._rest_reason}, so it rests for another {format_duration((self._rests_until - now) * 1000)}"
            )

        samples = self._latencies[is_stream]
        recent = [sample.latency_ms for sample in samples if now - sample.measured_at <= _RECENT_SECONDS]
        if recent:
            return TargetHealth(resting, round(statistics.median(recent), 1))
        was_tried = now - self._last_tried_at[is_stream] <= _RECENT_SECONDS
        return TargetHealth(resting, None, was_tried)

    def record_try(self, is_stream: bool) -> None:
        self._last_tried_at[is_stream] = self._clock()

    def record_success(self, is_stream: bool, latency_ms: float) -> None:
        self.clear_failures()
        self._latencies[is_stream].append(_LatencySample(self._clock(), latency_ms))

    def clear_failures(self) -> None:
        self._failures_in_a_row = 0
        self._rests_until = -math.inf

    def record_failure(self, description: str, rest_seconds: float) -> None:
        """Count a failure. A rest does not reset the count, so a target that is still down rests again after one more
        failure.
        """
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_BEFORE_REST:
            self._rest(rest_seconds, f"it failed {self._failures_in_a_row} times in a row, last with {description}")

    def record_retry_after(self, seconds: float) -> None:
        """Rest the target for as long as it has asked, up to five minutes."""
        self._rest(
            min(seconds, _MAX_REQUESTED_REST_SECONDS), f"it asked for a wait of {format_duration(seconds * 1000)}"
        )

    def _rest(self, seconds: float, reason: str) -> None:
        until = self._clock() + seconds
        if until > self._rests_until:
            self._rests_until = until
            self._rest_reason = reason
