"""Figures over many runs, and the versions of prompts and tools, as the JSON API returns them."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from playhead.schemas.messages import Tool
from playhead.schemas.runs import Finding, KnownTotals, RunPage, RunSummary

MAX_MALFORMED_RATE = 0.05  # a tool with a higher rate is flagged
MAX_SERIES = 4  # how many groups one chart tells apart

Origin = Literal["real", "experiment", "replay", "judge", "simulator"]
"""Who made a run: an agent at its real work, or one of Playhead's features."""


class PassRate(Struct, frozen=True):
    """How many of a group's runs passed their scores. A run counts once, however many calls it has in the group."""

    passed: int = 0
    """The runs that passed."""
    scored: int = 0
    """The runs that passed or failed. Runs without a verdict are left out."""
    rate: float | None = None
    """`passed` divided by `scored`. Null if no run has a verdict."""


class RunStats(Struct, frozen=True):
    """The number of runs with each status."""

    tag: str | None
    """The value of the tag that `by` names. Null without `by`, and for runs that lack the tag."""
    runs: int
    """The number of runs."""
    statuses: dict[str, int]
    """The number of runs with each status."""
    pass_rate: PassRate
    """How many of the runs passed."""


class CauseStats(Struct, frozen=True):
    """The runs whose causes have the same signature."""

    tag: str | None
    """The value of the tag that `by` names."""
    runs: int
    """The number of runs."""
    first_seen: datetime
    """When the first of them began."""
    last_seen: datetime
    """When the latest of them began."""
    latest_run: str
    """The id of the latest run."""
    cause: Finding
    """The cause of the latest run."""


class ToolStats(Struct, frozen=True):
    """Figures for one tool. A rate is null if its denominator is 0."""

    tag: str | None
    """The value of the tag that `by` names."""
    name: str
    """The tool's name."""
    calls: int
    """The number of calls."""
    malformed: int
    """The calls that had bad arguments, or were made although the tool was not offered."""
    returned: int
    """The calls that returned a result."""
    failed: int
    """The results that were errors."""
    recovered: int
    """The errors that their run recovered from."""
    malformed_rate: float | None
    """`malformed` divided by `calls`."""
    failed_rate: float | None
    """`failed` divided by `returned`."""
    recovered_rate: float | None
    """`recovered` divided by `failed`."""
    flagged: bool
    """Whether more than 5% of the calls were malformed."""


class GateStats(Struct, frozen=True):
    """Figures for one gate."""

    tag: str | None
    """The value of the tag that `by` names."""
    name: str
    """The gate's name."""
    checks: int
    """The number of checks."""
    passed: int
    """The checks that passed."""
    pass_rate: float | None
    """`passed` divided by `checks`."""


class CallFigures(Struct, frozen=True, kw_only=True):
    """Figures for a group of model calls. Calls that a limit or a stop refused are not counted."""

    tag: str | None
    """The value of the tag that `by` names. A call's own tag takes precedence over its run's."""
    calls: int
    """The number of calls."""
    errors: int
    """The calls that failed. Abandoned calls are not among them."""
    abandoned: int
    """The calls that the client left, after a timeout or on purpose, and those that a stop cancelled."""
    success_rate: float | None
    """The share of the calls that got a complete response. Null if there are no calls."""
    median_ms: float | None
    """The median latency of the successful calls, in milliseconds."""
    p95_ms: float | None
    """The 95th percentile of that latency."""
    p99_ms: float | None
    """The 99th percentile of that latency."""
    input_tokens: int | None
    """The total input tokens. Null if any call's count is not known."""
    output_tokens: int | None
    """The total output tokens. Null if any call's count is not known."""
    cost_usd: float | None
    """The total cost in US dollars. Null if any call's cost is not known."""
    at_least: KnownTotals
    """The sums of the figures that are known."""
    pass_rate: PassRate
    """How many of the runs that made these calls passed."""


class CallStats(CallFigures, frozen=True, kw_only=True):
    """Figures for the calls of one model or one module."""

    name: str | None
    """The name of the model or module. Null for calls without a module, which are grouped by `version`. When a
    response only extends the requested model name, such as with a date, the row has the requested name, so that errors
    and successes share it."""
    version: str | None = None
    """The version of the prompt and tools, for calls without a module."""
    title: str | None = None
    """The start of that version's prompt."""


class RouteStats(CallFigures, frozen=True, kw_only=True):
    """Figures for one route, as its callers saw it. A call's latency includes its retries."""

    route: str
    """The route's name."""
    retried: int
    """The calls that needed more than one attempt."""
    fallbacks: int
    """The calls whose last attempt went to a different target than their first."""


class TargetStats(CallFigures, frozen=True, kw_only=True):
    """Figures for one target of a route. Each attempt counts as a call.

    A run counts in the pass rate only if the target got the last attempt of one of its calls.
    """

    route: str
    """The route's name."""
    target: str
    """The target's name."""


class Stats(Struct, frozen=True):
    """Figures over all runs except replays.

    Trials count only if the tag `experiment` selects them, and judges' runs only if the tag `playhead.judge` does.
    """

    by: str | None
    """The key of the tag by which every list is split."""
    runs: list[RunStats]
    """One row for each value of that tag."""
    causes: list[CauseStats]
    """One row for each signature of a cause."""
    tools: list[ToolStats]
    """One row for each tool."""
    gates: list[GateStats]
    """One row for each gate."""
    models: list[CallStats]
    """One row for each model."""
    modules: list[CallStats]
    """One row for each module."""
    routes: list[RouteStats]
    """One row for each route."""
    targets: list[TargetStats]
    """One row for each target of each route."""
    shortened: list[str]
    """The names of the lists that have more rows than `limit`. Such a list holds its largest rows."""


class VersionText(Struct, frozen=True):
    """The content of a version: a system prompt and the tools that were offered with it."""

    system: str
    """The system prompt."""
    tools: tuple[Tool, ...]
    """The tool definitions."""


class Window(Struct, frozen=True):
    """A span of time that is divided into equal slots. A series over the window has one entry for each slot."""

    start: datetime
    """When the first slot begins."""
    slot_seconds: int
    """The length of a slot, in seconds."""
    slots: int
    """The number of slots."""

    def slot_start(self, slot: int) -> datetime:
        return self.start + timedelta(seconds=slot * self.slot_seconds)


class Group(Struct, frozen=True):
    """The model calls that share a model, a module or a tag's value."""

    name: str | None
    """That model, module or value. Null for the total, and for the calls that have no such module or tag."""
    figures: CallFigures
    """The figures over the whole window."""
    series: list[CallFigures | None]
    """The figures for each slot, with null for a slot without calls. Empty unless the group is among the first
    four by calls, tokens, cost, error rate or latency."""


class Spending(Struct, frozen=True):
    """The model calls that one of Playhead's own features made. Responses from a tape are not among them."""

    origin: Origin
    """The feature."""
    figures: CallFigures
    """The figures over the whole window."""


class Overview(Struct, frozen=True):
    """Traffic, errors, latency, tokens and cost over time."""

    window: Window
    """The span of time that is covered."""
    by: str
    """How the calls are grouped: `model`, `module` or `tag:KEY`."""
    splits: list[str]
    """The values that `by` can take."""
    statuses: dict[str, int]
    """The number of runs with each status, among those that began in the window or made one of the calls."""
    total: Group
    """The figures for all calls."""
    groups: list[Group]
    """The groups that have a series, and then those with the most calls, up to 50 in all. The most calls come first."""
    shortened: bool
    """Whether there are more groups."""
    other_spending: list[Spending] = []
    """What experiments, replays, judges and simulators spent. It is not part of `total`."""


class RecentChange(Struct, frozen=True):
    """A version or a routing policy that had just come into use when a failure first appeared. It may be the cause."""

    kind: Literal["version", "policy"]
    """Whether it is a version of a prompt and tools, or a routing policy."""
    id: str
    """The id of the version or policy."""
    name: str
    """A version's modules or title, or the start of a policy's id."""
    first_seen: datetime
    """When it came into use."""
    changes: tuple[str, ...] = ()
    """What differs from the previous version."""


class Failure(Struct, frozen=True):
    """The runs whose causes have the same signature, with their trend."""

    signature: str
    """The signature of the cause."""
    cause: Finding
    """The cause of the latest run."""
    runs: int
    """The number of such runs in the window."""
    trend: list[int]
    """The number of such runs in each slot of the window."""
    first_seen: datetime
    """When the first such run began, which may be before the window."""
    last_seen: datetime
    """When the latest such run began."""
    first_run: str
    """The id of the first run."""
    latest_run: str
    """The id of the latest run."""
    new: list[RecentChange]
    """The versions and policies of the first run that had just come into use."""


class Failures(Struct, frozen=True):
    """The runs that need a person, and the most frequent causes of failure."""

    window: Window
    """The span of time that is covered."""
    runs: int
    """The number of runs in the window, whether or not they failed."""
    attention: list[RunSummary]
    """Up to 20 runs that need a person, including those that began before the window."""
    more_attention: bool
    """Whether more runs need a person."""
    failures: list[Failure]
    """The most frequent causes, up to 100."""
    shortened: bool
    """Whether there are more causes."""


class Reason(Struct, frozen=True):
    """One reason why a route chose or ruled out a target. Reasons that differ only in numbers are counted together."""

    route: str
    """The route's name."""
    target: str | None
    """The target that the calls finally went to, or the candidate that was ruled out."""
    reason: str
    """The reason, as it was worded for the latest call."""
    calls: int
    """The number of calls with this reason."""
    latest_run: str
    """The run of the latest call."""
    latest_step: str
    """The step of the latest call."""


class RunTotals(Struct, frozen=True, kw_only=True):
    """Figures for a group of runs."""

    runs: int
    """The number of runs."""
    cost_usd: float | None
    """The total cost in US dollars. Null if any run's cost is not known."""
    at_least: KnownTotals
    """The sums of the figures that are known."""
    pass_rate: PassRate
    """How many of the runs passed."""
    first_seen: datetime
    """When the first run began."""
    last_seen: datetime
    """When any of the runs was last active."""


class RunList(RunPage, frozen=True):
    """One page of the list of runs, with the figures of the whole list."""

    total: RunTotals | None
    """The figures of the matching runs on all pages. Null if no run matches, and for a search that has several pages,
    because a search stops when its page is full."""


class UserStats(RunTotals, frozen=True, kw_only=True):
    """Figures for the runs of one user."""

    user: str
    """The user's id."""
    sessions: int
    """The number of sessions."""


class UserPage(Struct, frozen=True):
    """One page of users."""

    users: list[UserStats]
    """The users, in the requested order."""
    next: str | None
    """The cursor of the next page. Null on the last page."""


class SessionStats(RunTotals, frozen=True, kw_only=True):
    """Figures for the runs of one session."""

    session: str
    """The session's id."""
    users: list[str]
    """The users of its runs, up to 20."""
    title: str
    """The title of its first run."""


class SessionPage(Struct, frozen=True):
    """One page of sessions."""

    sessions: list[SessionStats]
    """The sessions, in the requested order."""
    next: str | None
    """The cursor of the next page. Null on the last page."""
