"""Figures over time, groups of failures and the reasons of routes, as the JSON API returns them.

Figures over many runs, and the versions of prompts and tools, as the JSON API returns them.

`tag` is the value of the tag that the figures are split by. A rate is None where its denominator is 0.
"""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from playhead.schemas.messages import Tool
from playhead.schemas.runs import Finding, KnownTotals, RunSummary

MALFORMED_LIMIT = 0.05


class RunStats(Struct, frozen=True):
    tag: str | None
    runs: int
    statuses: dict[str, int]


class CauseStats(Struct, frozen=True):
    tag: str | None
    runs: int
    first_seen: datetime
    last_seen: datetime
    latest_run: str
    cause: Finding  # that run's


class ToolStats(Struct, frozen=True):
    tag: str | None
    name: str
    calls: int
    malformed: int
    returned: int
    failed: int
    recovered: int
    malformed_rate: float | None  # of its calls
    failed_rate: float | None  # of those that returned
    recovered_rate: float | None  # of those that failed
    flagged: bool


class GateStats(Struct, frozen=True):
    tag: str | None
    name: str
    checks: int
    passed: int
    pass_rate: float | None


class CallFigures(Struct, frozen=True, kw_only=True):
    tag: str | None
    calls: int
    errors: int
    abandoned: int  # the client left, by a timeout or on purpose, or the run was stopped
    success_rate: float | None  # of its calls, those with a whole answer
    median_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    at_least: KnownTotals


class CallStats(CallFigures, frozen=True, kw_only=True):
    """Of a model, or of a module."""

    name: str | None  # None for unlabelled steps, which are grouped by their version
    version: str | None = None
    title: str | None = None


class RouteStats(CallFigures, frozen=True, kw_only=True):
    """As the caller saw it: a call's latency includes its retries."""

    route: str
    retried: int
    fallbacks: int


class TargetStats(CallFigures, frozen=True, kw_only=True):
    """Each attempt counts as a call."""

    route: str
    target: str


class Stats(Struct, frozen=True):
    by: str | None
    runs: list[RunStats]
    causes: list[CauseStats]
    tools: list[ToolStats]
    gates: list[GateStats]
    models: list[CallStats]
    modules: list[CallStats]
    routes: list[RouteStats]
    targets: list[TargetStats]
    shortened: list[str]  # the lists that have more rows than the limit


class VersionText(Struct, frozen=True):
    system: str
    tools: tuple[Tool, ...]


class Version(Struct, frozen=True, kw_only=True):
    id: str
    title: str
    modules: list[str]
    first_seen: datetime
    last_seen: datetime
    first_step: str
    calls: int
    previous: str | None = None
    guess: bool = False  # `previous` was chosen by likeness, since no module label ties the two
    changes: tuple[str, ...] = ()


class VersionDetail(Version, frozen=True, kw_only=True):
    diff: str
    system: str
    tools: tuple[Tool, ...]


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
