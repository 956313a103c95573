"""Figures over time, groups of failures and the reasons of routes, as the JSON API returns them."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from playhead.schemas.runs import Finding, RunSummary
from playhead.schemas.stats import CallFigures


class Window(Struct, frozen=True):
    """A span of time in equal slots. A list that goes with it has one entry for each."""

    start: datetime
    slot_seconds: int
    slots: int

    def start_of(self, slot: int) -> datetime:
        return self.start + timedelta(seconds=slot * self.slot_seconds)


class Group(Struct, frozen=True):
    name: str | None  # None for the calls that have no such module or tag
    figures: CallFigures
    series: list[CallFigures | None]  # only the largest groups have one; None is a slot with no call


class Overview(Struct, frozen=True):
    window: Window
    by: str
    splits: list[str]  # the values that `by` can take
    statuses: dict[str, int]  # of the runs
    total: Group
    groups: list[Group]
    shortened: bool


class RecentChange(Struct, frozen=True):
    """What had just come into use when a failure was first seen. That is a lead, and no proof."""

    kind: Literal["version", "policy"]
    id: str
    name: str
    first_seen: datetime
    changes: tuple[str, ...] = ()


class Failure(Struct, frozen=True):
    signature: str
    cause: Finding  # of the latest run
    runs: int  # in the window
    trend: list[int]
    first_seen: datetime  # in the window or before it
    last_seen: datetime
    first_run: str
    latest_run: str
    new: list[RecentChange]


class Failures(Struct, frozen=True):
    window: Window
    runs: int  # in the window, failed or not
    attention: list[RunSummary]
    more_attention: bool
    failures: list[Failure]
    shortened: bool


class Reason(Struct, frozen=True):
    """Reasons that differ only in their figures are counted together, under the latest."""

    route: str
    target: str | None  # where the calls went in the end, or the candidate that was ruled out
    reason: str
    calls: int
    latest_run: str
    latest_step: str
