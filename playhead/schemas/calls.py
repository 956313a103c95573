"""The list of calls, as the JSON API returns it."""

from datetime import datetime

from msgspec import Struct

from playhead.schemas.stats import CallFigures
from playhead.schemas.steps import Usage


class ListedCall(Struct, frozen=True, kw_only=True):
    """A call to a model or a tool, one attempt of a routed call, or one check of a gate."""

    run: str
    """The id of its run. Empty for a check that belongs to no run."""
    run_title: str = ""
    """The title of its run."""
    in_replay: bool = False
    """Whether its run is a replay, which has the same title as its original."""
    step: str | None
    """The id of its step. Null for a check that names no step."""
    started_at: datetime
    """When the call began. All attempts of a call have the same time."""
    name: str
    """The name of the model, the tool, the attempt's target or the gate."""
    text: str
    """The start of the model's response, the tool call with its arguments, or what the check found."""
    outcome: str
    """How it ended: `ok`, `error` or `abandoned` for a model call or an attempt, and `passed` or `failed` for a check.
    A tool call has `recovered`, `failed`, `malformed`, `returned` or `no_result`, whichever applies first."""
    error: str | None = None
    """What went wrong, if anything did."""
    latency_ms: float | None = None
    """How long it took, in milliseconds."""
    usage: Usage = Usage()
    """The token counts of a model call."""
    cost_usd: float | None = None
    """The cost of a model call, in US dollars."""


class CallList(Struct, frozen=True):
    """One page of the list of calls, with the figures of the whole list."""

    calls: list[ListedCall]
    """The calls, in the requested order."""
    next: str | None
    """The `cursor` of the next page. Null on the last page."""
    count: int
    """The number of matching calls on all pages."""
    total: CallFigures | None = None
    """Their errors, latency, tokens and cost. Null for tool calls and checks."""
    shortened: bool = False
    """Whether a search found more than 1,000 runs. The list then covers only the newest 1,000."""
