"""One budget of attempts for a call: which candidate is next, and after what wait."""

import email.utils
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from playhead.schemas.exchange import Headers, header
from playhead.schemas.policy import Route
from playhead.schemas.routing import Candidate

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
