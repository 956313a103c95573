"""How each target has done lately, in this process."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from playhead.analysis.wording import duration
from playhead.schemas.routing import TargetHealth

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
