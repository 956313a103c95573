"""Steps, findings and runs: what is derived from exchanges and events, as the JSON API returns it.

None always means unknown. It is never written as 0.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault
from playhead.schemas.routing import Attempt, StepRoute
from playhead.schemas.settings import AttentionKind

Status = Literal["running", "clean", "recovered", "degraded", "incomplete", "failed"]
Class = Literal["retryable", "strategy", "fatal", "advice"]
BranchEnd = Literal["finished", "cancelled", "failed", "open"]

TRIAL_TAG = "playhead.trial"  # on the runs of an experiment, whose failures are expected
EXPERIMENT_TAG = "experiment"  # holds its id


class Usage(Struct, frozen=True):
    """Input and output are totals: cached tokens are inside the one, reasoning tokens inside the other."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class RequestedCall(Struct, frozen=True):
    id: str | None
    name: str
    arguments: Any


class ToolUse(Struct, frozen=True, kw_only=True):
    name: str
    arguments: Any = None
    result: str | None = None
    seen: Literal["history", "mcp", "http", "hook"] = "history"
    exchanges: tuple[str, ...] = ()  # the ids of those that carried it
    call_id: str | None = None
    state: Literal["returned", "unanswered", "answer"] = "returned"
    guess: bool = False  # that it failed is read from the result's text, and no flag says so


class Placement(Struct, frozen=True):
    """Where a step belongs. Chosen once, before any of the step is stored."""

    run: str
    parent: str | None = None
    retry_of: str | None = None
    linked_by: str | None = None
    spawned_by: str | None = None


class Step(Struct, frozen=True, kw_only=True):
    id: str
    run: str
    n: int = 0  # its place in the run, given when the run is put together
    kind: Literal["model", "tool", "http"]
    parent: str | None = None
    retry_of: str | None = None
    spawned_by: str | None = None  # the tool step that started this sub-agent
    linked_by: str | None = None
    module: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    started_at: datetime
    upstream: str | None = None
    method: str | None = None
    path: str | None = None
    rpc: str | None = None  # the MCP method
    in_flight: bool = False
    gap_ms: float | None = None  # since the step that it continues or repeats had ended
    latency_ms: float | None = None
    first_token_ms: float | None = None
    status: int | None = None
    error: Fault | None = None
    cancelled: bool = False  # its client left because a sibling had finished or it died, so this is no failure
    redacted: bool = False
    replayed: bool = False
    mocked: bool = False
    api: Api | None = None
    model: str | None = None
    requested_model: str | None = None
    version: str | None = None  # of its system prompt and tools
    handoff: tuple[Literal["prompt", "tools"], ...] = ()  # what is not as in its parent
    streamed: bool = False
    task: str | None = None  # the first user message, on a step that opens a conversation
    text: str = ""
    reasoning: str = ""
    refusal: str | None = None
    finish_reason: str | None = None
    tool_calls: tuple[RequestedCall, ...] = ()
    tool: ToolUse | None = None
    usage: Usage = Usage()
    cost_usd: float | None = None
    cost_at_least_usd: float | None = None  # the part that is known, of a cost that is not
    route: StepRoute | None = None
    attempts: tuple[Attempt, ...] = ()
    hints: tuple[str, ...] = ()

    @property
    def is_billed(self) -> bool:
        """A call that the provider refused used no tokens. One that was cut or left may have."""
        return (self.kind == "model" or self.model is not None) and (self.status or 0) < 300

    @property
    def placement(self) -> Placement:
        return Placement(self.run, self.parent, self.retry_of, self.linked_by, self.spawned_by)

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.latency_ms or 0)


def steps_by_id(steps: Iterable[Step]) -> dict[str, Step]:
    """A tool step is also known by the ids of its exchanges."""
    return {id: step for step in steps for id in (step.id, *(step.tool.exchanges if step.tool else ()))}


def numbers_by_id(steps: Iterable[Step]) -> dict[str, int]:
    return {id: step.n for id, step in steps_by_id(steps).items()}


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    class_: Class = field(name="class")
    step: str | None = None
    tool: str | None = None
    gate: str | None = None
    target: str | None = None  # of a route, for an attempt that failed
    recovered: bool = False
    recovered_by: str | None = None  # the step that succeeded
    guess: bool = False
    message: str
    evidence: str = ""
    signature: str = ""  # the same for the same failure in any run
    cost_usd: float | None = None  # what it wasted


class PathLink(Struct, frozen=True):
    role: Literal["cause", "retry", "fallback", "echo", "end"]
    step: str | None
    text: str


class Branch(Struct, frozen=True):
    step: str  # its first
    end: BranchEnd


class FanOut(Struct, frozen=True):
    branches: tuple[Branch, ...]
    finished: int


class Gate(Struct, frozen=True):
    name: str
    ok: bool
    evidence: str
    step: str | None
    time: datetime


class Score(Struct, frozen=True):
    name: str
    ok: bool
    note: str
    value: float | None
    time: datetime


class Attention(Struct, frozen=True):
    """Why a run needs a person."""

    kind: AttentionKind
    message: str
    step: str | None
    since: datetime


class Resolution(Struct, frozen=True):
    note: str
    resumed: bool
    time: datetime
    attention: Attention | None  # what it settled


class Stop(Struct, frozen=True):
    note: str
    time: datetime


class KnownTotals(Struct, frozen=True):
    """The sums over the calls whose figures are known, for when a run's totals are not."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0


class RunSummary(Struct, frozen=True, kw_only=True):
    id: str
    title: str
    status: Status
    started_at: datetime
    duration_ms: float
    tags: dict[str, str] = field(default_factory=dict)
    labelled: bool = False  # a label or `playhead run` named it
    command: list[str] | None = None
    replay_of: str | None = None
    exit_code: int | None = None
    cause: Finding | None = None
    passed: bool | None = None  # by its scores
    attention: Attention | None = None
    stopped: bool = False  # its calls are refused, by a person's order or at a limit
    resolved_at: datetime | None = None
    step_count: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    models: tuple[str, ...] = ()
    usage: Usage = Usage()
    cost_usd: float | None = None
    at_least: KnownTotals = KnownTotals()
    quiet_at: datetime | None = None  # when it stops waiting for its open tool calls
    hints: tuple[str, ...] = ()

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.duration_ms)

    @property
    def experiment(self) -> str | None:
        """The id of the one that it is a trial of."""
        return self.tags.get(EXPERIMENT_TAG) if TRIAL_TAG in self.tags else None

    def waits(self, now: datetime) -> bool:
        return self.quiet_at is not None and now < self.quiet_at

    def as_of(self, now: datetime) -> Self:
        """A summary is made as it will stand once the run is quiet, since nothing wakes the recorder then."""
        if not self.waits(now):
            return self
        is_early = self.cause is not None and self.cause.kind == "unanswered_call" and self.status == "incomplete"
        return replace(self, status="running", cause=None if is_early else self.cause)


class Run(RunSummary, frozen=True, kw_only=True):
    findings: tuple[Finding, ...] = ()
    error_path: tuple[PathLink, ...] = ()
    fan_outs: tuple[FanOut, ...] = ()
    gates: tuple[Gate, ...] = ()
    scores: tuple[Score, ...] = ()
    resolutions: tuple[Resolution, ...] = ()
    stop: Stop | None = None  # a person's order, while it holds
    steps: tuple[Step, ...] = ()

    def summary(self) -> RunSummary:
        return RunSummary(**{name: getattr(self, name) for name in RunSummary.__struct_fields__})

    @property
    def numbers(self) -> dict[str, int]:
        return numbers_by_id(self.steps)


class RunPage(Struct, frozen=True):
    runs: list[RunSummary]
    next: str | None
