"""The versions of prompts and tools, and how each did against the one before it, as the JSON API returns them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from playhead.schemas.messages import Tool
from playhead.schemas.stats import PassRate

MeasureName = Literal["failure_rate", "pass_rate", "tool_error_rate", "malformed_rate", "cost_usd", "latency_ms"]
VersionVerdict = Literal["worse", "maybe_worse", "better", "unclear", "unknown"]


class MeasuredValue(Struct, frozen=True, kw_only=True):
    """A rate or a mean for one version."""

    value: float | None
    """`total` divided by `count`. Null if `count` is 0."""
    interval: tuple[float, float] | None
    """The 95% interval of `value`."""
    total: float
    """For a rate, the runs or calls that it counts. For a mean, the sum."""
    count: int
    """The runs or calls that were measured."""
    runs: int
    """The runs that they belong to."""
    unknown: int = 0
    """The runs or calls that are left out, because their figure is not known."""


class VersionMeasure(Struct, frozen=True, kw_only=True):
    """One figure, before and after a version replaced another."""

    name: MeasureName
    """`failure_rate` is the runs that failed, were degraded or were incomplete, of those that have ended. `pass_rate`
    is the runs that passed, of those with a verdict. `tool_error_rate` is the tool results that were errors, and
    `malformed_rate` the tool calls that were malformed. `cost_usd` is the mean cost of a run that has ended, and
    `latency_ms` the mean latency of the version's successful model calls."""
    before: MeasuredValue | None
    """The figure for the previous version. Null if there is none."""
    after: MeasuredValue
    """The figure for this version."""
    difference: tuple[float, float] | None = None
    """The 95% interval of `after` minus `before`. Null unless both have a value."""
    verdict: VersionVerdict = "unknown"
    """`worse` or `better` if the runs establish that. `maybe_worse` if the figure is much worse, but there are too
    few runs to rule out chance. Otherwise `unclear`, or `unknown` if a side has no value."""


class Version(Struct, frozen=True, kw_only=True):
    """A version of a system prompt and its tools, and how it was used."""

    id: str
    """The version's id."""
    title: str
    """The start of the prompt."""
    modules: list[str]
    """The modules that used it, up to 20."""
    first_seen: datetime
    """When it was first used."""
    last_seen: datetime
    """When it was last used."""
    first_step: str
    """The first step that used it."""
    deployed: bool = True
    """Whether a real run has used it. If only replays, trials or judges have, the times and `first_step` are theirs."""
    calls: int = 0
    """The number of calls that used it in real runs, including requests for an MCP server's tools."""
    model_calls: int = 0
    """The model calls among them that have ended, except those that a limit or a stop refused."""
    runs: int = 0
    """The number of real runs that used it."""
    previous: str | None = None
    """The id of the version that it replaced, or would replace if it were deployed."""
    guess: bool = False
    """Whether `previous` was chosen by similarity, because no module label connects the two."""
    changes: tuple[str, ...] = ()
    """What differs from the previous version."""
    pass_rate: PassRate = PassRate()
    """How many of the real runs that used it passed."""
    measures: tuple[VersionMeasure, ...] = ()
    """Its figures, beside those of the previous version."""
    verdict: VersionVerdict = "unknown"
    """The first of `worse`, `maybe_worse`, `better`, `unclear` and `unknown` that any of its measures has."""


class VersionDetail(Version, frozen=True, kw_only=True):
    """A version with its content and its differences from the previous one."""

    diff: str
    """A diff against the previous version. Empty if there is none."""
    system: str
    """The system prompt."""
    tools: tuple[Tool, ...]
    """The tool definitions."""


class VersionList(Struct, frozen=True):
    """One page of prompt versions."""

    versions: list[Version]
    """The versions, newest first."""
    next: str | None
    """The cursor of the next page. Null on the last page."""
