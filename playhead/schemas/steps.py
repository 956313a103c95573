"""The steps of a run, as the JSON API returns them. All are derived from exchanges.

A figure that is not known is None, never 0.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas.exchange import Fault
from playhead.schemas.messages import Api
from playhead.schemas.routing import Attempt, StepRoute


class Usage(Struct, frozen=True):
    """Token counts, as the provider reported them. A count that is not known is null."""

    input_tokens: int | None = None
    """All input tokens, including cache reads and cache writes."""
    output_tokens: int | None = None
    """All output tokens, including reasoning."""
    cached_tokens: int | None = None
    """The input tokens that were read from the prompt cache."""
    cache_write_tokens: int | None = None
    """The input tokens that were written to the prompt cache."""
    reasoning_tokens: int | None = None
    """The output tokens that were spent on reasoning."""


class RequestedCall(Struct, frozen=True):
    """A tool call that a model asked the client to run."""

    id: str | None
    """The call's id, if the API gives one."""
    name: str
    """The tool's name."""
    arguments: Any
    """The parsed arguments, or their text if they are not JSON."""


class ToolUse(Struct, frozen=True, kw_only=True):
    """The call and the result of a tool step."""

    name: str
    """The tool's name."""
    arguments: Any = None
    """The call's arguments."""
    result: str | None = None
    """The whole result. Null if there is none."""
    seen: Literal["history", "mcp", "http", "hook", "span"] = "history"
    """Where Playhead saw the call: in the `history` of model calls, in `mcp` or `http` traffic, through a `hook`, or
    in an OpenTelemetry `span`."""
    exchanges: tuple[str, ...] = ()
    """The ids of the exchanges that carried the call, if the tool's own traffic was recorded."""
    call_id: str | None = None
    """The id that the model gave the call."""
    reported_in: str | None = None
    """The id of the step whose request told the model the result."""
    state: Literal["returned", "unanswered", "answer", "ending"] = "returned"
    """Whether the call `returned`, is `unanswered`, or needs no result: it is the model's final `answer`, or an
    `ending` such as a transfer to a person."""
    guess: bool = False
    """Whether the step's error is inferred from the result's text, because nothing flagged it as an error."""


class Placement(Struct, frozen=True):
    """A step's run and its links to earlier steps. It is chosen once, before any part of the step is stored."""

    run: str
    parent: str | None = None
    retry_of: str | None = None
    linked_by: str | None = None
    spawned_by: str | None = None


class Step(Struct, frozen=True, kw_only=True):
    """One call in a run: to a model, to a tool, or to any other HTTP service."""

    id: str
    """The step's id."""
    run: str
    """The id of its run."""
    n: int = 0
    """Its number in the run, counting from 1 in order of arrival. It is assigned when the run is assembled."""
    kind: Literal["model", "tool", "http"]
    """`model` for a call to an API that Playhead reads, `tool` for a tool call, and `http` for anything else."""
    parent: str | None = None
    """The model step that this step continues, or that asked for this tool call."""
    retry_of: str | None = None
    """The step that this step repeats."""
    spawned_by: str | None = None
    """The tool step that started this sub-agent."""
    linked_by: str | None = None
    """The rule that linked the step to an earlier one: `retry`, `state`, `handoff` (an agent transfer), `history`,
    `call_id`, `compaction`, `reply`, `argument`, `call` or `server`. Without such a link, it is what chose the run: a
    `label`, a `session` header or a `trace` header."""
    module: str | None = None
    """The step's module label."""
    tags: dict[str, str] = field(default_factory=dict)
    """The step's own tags."""
    user: str | None = None
    """The end user that the call names, in a label or in a field of its request."""
    session: str | None = None
    """The session that the call names, in a label or in a field of its request."""
    started_at: datetime
    """When the call began."""
    upstream: str | None = None
    """The upstream of the last attempt."""
    method: str | None = None
    """The HTTP method, or `STDIO` or `HOOK` for a call that did not come over HTTP."""
    path: str | None = None
    """The path that the caller requested."""
    rpc: str | None = None
    """The MCP method, for MCP traffic."""
    in_flight: bool = False
    """Whether the call has not ended yet."""
    gap_ms: float | None = None
    """The milliseconds since the end of the step that this step continues or repeats."""
    latency_ms: float | None = None
    """The milliseconds from the request's last byte to the response's last byte, or until a late result arrived."""
    first_token_ms: float | None = None
    """The milliseconds until the first text, reasoning or tool call arrived. Without streaming, it is the time until
    the whole body arrived.
    """
    status: int | None = None
    """The HTTP status of the response."""
    error: Fault | None = None
    """What went wrong, if anything did."""
    cancelled: bool = False
    """Whether the client left because a parallel call had finished or its process died. That is not a failure."""
    redacted: bool = False
    """Whether a secret was removed from a body."""
    replayed: bool = False
    """Whether a tape or a mock responded."""
    mocked: bool = False
    """Whether a mock responded."""
    simulated: bool = False
    """Whether a model made up the step's tool result, or the user's turn that the step responds to."""
    from_span: bool = False
    """Whether the step was rebuilt from an OpenTelemetry span, so that Playhead does not have its exact bytes."""
    api: Api | None = None
    """The API of a model call, such as `openai-chat`, `anthropic` or `bedrock`. It is `otel` for a span."""
    model: str | None = None
    """The model, as the response names it."""
    requested_model: str | None = None
    """The model, as the request names it."""
    version: str | None = None
    """The version of its system prompt and tools."""
    handoff: tuple[Literal["prompt", "tools"], ...] = ()
    """Which of `prompt` and `tools` differ from the parent step's. A difference marks an agent transfer."""
    streamed: bool = False
    """Whether the response was a stream."""
    task: str | None = None
    """The first user message, on a step that opens a conversation."""
    text: str = ""
    """The text of the response's first choice."""
    reasoning: str = ""
    """The reasoning of the response's first choice."""
    refusal: str | None = None
    """The refusal of the response's first choice."""
    finish_reason: str | None = None
    """The finish reason, as the response names it. For the Responses API, this is the response's `status`."""
    tool_calls: tuple[RequestedCall, ...] = ()
    """The tool calls that the client must run."""
    tool: ToolUse | None = None
    """The call and its result, on a tool step."""
    usage: Usage = Usage()
    """The token counts."""
    cost_usd: float | None = None
    """The cost in US dollars. Null if any part of it is not known, and 0 for a replayed step."""
    cost_at_least_usd: float | None = None
    """The known part of the cost, when `cost_usd` is null."""
    route: StepRoute | None = None
    """How the call was routed. Every model step has this."""
    attempts: tuple[Attempt, ...] = ()
    """Each try at an upstream. An unrouted call has one, and a refused or replayed call has none."""
    hints: tuple[str, ...] = ()
    """How to get a figure that is missing."""

    @property
    def is_billed(self) -> bool:
        """Whether the call may have used tokens. A cut or abandoned call counts; a rejected call does not."""
        uses_a_model = self.kind == "model" or self.model is not None
        was_rejected = self.status is not None and self.status >= 300
        return uses_a_model and not was_rejected

    @property
    def placement(self) -> Placement:
        return Placement(self.run, self.parent, self.retry_of, self.linked_by, self.spawned_by)

    @property
    def ended_at(self) -> datetime:
        """When the call ended, or when it began if its latency is not known."""
        return self.started_at + timedelta(milliseconds=self.latency_ms or 0)


def steps_by_id(steps: Iterable[Step]) -> dict[str, Step]:
    """Index steps by id. A tool step is also indexed by the ids of the exchanges that carried it."""
    index = {}
    for step in steps:
        index[step.id] = step
        if step.tool:
            index.update(dict.fromkeys(step.tool.exchanges, step))
    return index


def numbers_by_id(steps: Iterable[Step]) -> dict[str, int]:
    """Map each id that `steps_by_id` knows to the step's number in its run."""
    return {step_id: step.n for step_id, step in steps_by_id(steps).items()}
