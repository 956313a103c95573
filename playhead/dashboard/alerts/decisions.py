"""Decides when an alert fires and when it clears. Nothing here does I/O.

An alert fires at once, but clears only after it has stayed calm for a while, so that it does not flap. A lack of
evidence never clears it.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from playhead.schemas.alerts import AlertNotice, AlertSettings, NoticeState

_LONGEST_HOLD = timedelta(minutes=20)
_WELL_BELOW = 0.8  # of the threshold


class Level(enum.Enum):
    """Where a metric stands against its threshold."""

    ABOVE = enum.auto()
    BELOW = enum.auto()
    NO_DATA = enum.auto()
    """There was too little traffic to go by."""
    UNKNOWN = enum.auto()
    """The metric may well be above its threshold, but cannot be measured."""


@dataclass(frozen=True)
class Measurement:
    """One evaluation of an alert's metric."""

    level: Level
    message: str
    value: float | None = None
    path: str | None = None
    """The dashboard's list of what was measured."""
    subjects: frozenset[str] = frozenset()
    """Keys for the causes or budgets that are above the threshold. Each of them is reported once."""


@dataclass(frozen=True)
class ReportedState:
    """What an alert's notices have said so far."""

    state: NoticeState = "cleared"
    subjects: frozenset[str] = frozenset()
    """The subjects that were reported since the alert last cleared."""
    past_subjects: frozenset[str] = frozenset()
    """Those that were reported before that."""

    @classmethod
    def from_notices(cls, oldest_first: Iterable[AlertNotice]) -> Self:
        reported = cls()
        for notice in oldest_first:
            if notice.state == "cleared":
                reported = cls(past_subjects=reported.past_subjects | reported.subjects)
            else:
                reported = replace(reported, state=notice.state, subjects=reported.subjects.union(notice.subjects))
        return reported


class AlertChange(NamedTuple):
    """A notice that is due, and the measurement behind it."""

    state: NoticeState
    measurement: Measurement


class ChangeDetector:
    """Follows one alert's measurements. It remembers only how long a calm has lasted, which a restart may forget."""

    def __init__(self, alert: AlertSettings) -> None:
        self._alert = alert
        self._calm_since: datetime | None = None
        self._last_below: Measurement | None = None

    def observe(self, measurement: Measurement, reported: ReportedState, time: datetime) -> AlertChange | None:
        """Take the next measurement, and return the notice that is due, if any."""
        if measurement.level in (Level.ABOVE, Level.UNKNOWN) or reported.state == "cleared":
            self._calm_since = None
            self._last_below = None
            return self._fire_if_news(measurement, reported)

        is_first_below = measurement.level is Level.BELOW and not self._last_below
        if self._calm_since is None or is_first_below:
            self._calm_since = time
        if measurement.level is Level.BELOW:
            self._last_below = measurement
        if time - self._calm_since < self._hold():
            return None
        return self._end(measurement, reported)

    def _fire_if_news(self, measurement: Measurement, reported: ReportedState) -> AlertChange | None:
        if measurement.level is not Level.ABOVE:
            return None
        new_subjects = measurement.subjects - reported.subjects
        if reported.state == "firing" and not new_subjects:
            return None
        return AlertChange("firing", replace(measurement, subjects=new_subjects))

    def _hold(self) -> timedelta:
        """Return how long a calm must last. A value close to the threshold may cross it again, so it takes longer."""
        hold = min(self._alert.duration, _LONGEST_HOLD)
        below = self._last_below
        if below and (below.value or 0) > self._alert.threshold * _WELL_BELOW:
            return hold
        return hold / 4

    def _end(self, measurement: Measurement, reported: ReportedState) -> AlertChange | None:
        below = self._last_below
        if measurement.level is Level.BELOW:
            return AlertChange("cleared", measurement)
        if below:
            message = f"{measurement.message} Before traffic fell off, it was under the threshold: {below.message}"
            return AlertChange("cleared", replace(below, message=message))
        if reported.state == "firing":
            message = f"{measurement.message} Playhead cannot tell whether the problem is over."
            return AlertChange("unknown", replace(measurement, message=message))
        return None
