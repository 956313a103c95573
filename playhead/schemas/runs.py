"""Steps, findings and runs: what is derived from exchanges and events, as the JSON API returns it.

None always means unknown. It is never written as 0.
"""

from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas.exchange import Fault

Api = Literal["openai-chat", "openai-responses", "anthropic", "gemini", "openai-embeddings"]
Status = Literal["running", "clean", "recovered", "degraded", "incomplete", "failed"]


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


class ToolOutcome(Struct, frozen=True):
    """How a tool call ended, as the next request tells the model."""

    id: str | None
    name: str | None  # None when the history is kept by the provider
    error: str | None = None  # the start of the result, if the tool failed
    guess: bool = False  # the failure is read from the result's text, and no flag says so


class Placement(Struct, frozen=True):
    """Where a step belongs. Chosen once, before any of the step is stored."""

    run: str
    parent: str | None = None
    retry_of: str | None = None
    linked_by: str | None = None


class Step(Struct, frozen=True, kw_only=True):
    id: str
    run: str
    n: int = 0  # its place in the run, given when the run is put together
    kind: Literal["model", "tool", "http"]
    parent: str | None = None
    retry_of: str | None = None
    linked_by: str | None = None
    module: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    started_at: datetime
    upstream: str
    method: str
    path: str
    in_flight: bool = False
    latency_ms: float | None = None
    first_token_ms: float | None = None
    status: int | None = None
    error: Fault | None = None
    redacted: bool = False
    replayed: bool = False
    api: Api | None = None
    model: str | None = None
    streamed: bool = False
    task: str | None = None  # the first user message, on a step that opens a conversation
    tool_results: tuple[ToolOutcome, ...] = ()  # those that are new in this request
    text: str = ""
    reasoning: str = ""
    refusal: str | None = None
    finish_reason: str | None = None
    tool_calls: tuple[RequestedCall, ...] = ()
    usage: Usage = Usage()
    cost_usd: float | None = None
    hints: tuple[str, ...] = ()

    @property
    def placement(self) -> Placement:
        return Placement(self.run, self.parent, self.retry_of, self.linked_by)


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    class_: Literal["retryable", "strategy", "fatal", "advice"] = field(name="class")
    step: str | None = None
    tool: str | None = None
    recovered: bool = False
    guess: bool = False
    message: str
    evidence: str = ""


class Floor(Struct, frozen=True):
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
    command: list[str] | None = None
    replay_of: str | None = None
    exit_code: int | None = None
    cause: Finding | None = None
    step_count: int = 0
    model_calls: int = 0
    models: tuple[str, ...] = ()
    usage: Usage = Usage()
    cost_usd: float | None = None
    at_least: Floor = Floor()
    quiet_at: datetime | None = None  # when a run that waits on a tool call turns from running to incomplete
    hints: tuple[str, ...] = ()

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.duration_ms)


class Run(RunSummary, frozen=True, kw_only=True):
    findings: tuple[Finding, ...] = ()
    steps: tuple[Step, ...] = ()

    def summary(self) -> RunSummary:
        return RunSummary(**{name: getattr(self, name) for name in RunSummary.__struct_fields__})


class RunPage(Struct, frozen=True):
    runs: list[RunSummary]
    next: str | None
