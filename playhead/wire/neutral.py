"""Requests and responses in a form that is the same for every API.

Providers parse into these types, and translations write from them. The messages inside are in `schemas.messages`.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas.exchange import Fault
from playhead.schemas.messages import Message, RefusalPart, Tool
from playhead.schemas.routing import RequestChange
from playhead.schemas.steps import Usage
from playhead.wire.values import Json, sum_known

_DEFAULT_TERMS = ("standard", "default", "auto", "unspecified", "global", "not_available")
_MAX_MERGE_DEPTH = 3


class ExtraUsage(Struct, frozen=True):
    """Tokens that are billed separately from the response's own, such as those of a compaction or an advisor."""

    model: str | None
    """None means the model of the response."""
    usage: Usage
    units: dict[str, int] = field(default_factory=dict)


class Billing(Struct, frozen=True):
    """The details that decide a response's price. Units and terms have the names that the price list gives them."""

    units: dict[str, int] = field(default_factory=dict)
    """Counts with a price of their own, such as audio tokens and web searches."""
    terms: dict[str, str] = field(default_factory=dict)
    """Conditions that differ from the default, such as the service tier."""
    extras: tuple[ExtraUsage, ...] = ()
    """Tokens that are billed separately. The response's usage already includes them."""
    unpriced: tuple[str, ...] = ()
    """Descriptions of whatever else was billed but has no count to price it by."""
    charged_usd: float | None = None
    """The amount that the provider itself reports."""


def build_units(**counts: int | None) -> dict[str, int]:
    """Keep the counts that are known and not zero."""
    return {unit: count for unit, count in counts.items() if count}


def build_terms(**terms: str | None) -> dict[str, str]:
    """Keep the terms that are set to something other than a default."""
    return {name: value for name, value in terms.items() if value and value not in _DEFAULT_TERMS}


def sum_usages(usages: Iterable[Usage]) -> Usage:
    """Add up each count. A count stays unknown if none of the usages has it."""
    usages = list(usages)
    totals = {}
    for name in Usage.__struct_fields__:
        totals[name] = sum_known(*(getattr(usage, name) for usage in usages))
    return Usage(**totals)


def merge_usage(earlier: Json, later: Json, depth: int = _MAX_MERGE_DEPTH) -> Json:
    """Update a stream's usage with the usage in one more event.

    Some servers fill the counts that an event lacks with 0 or null, so those never overwrite a real count.
    """
    merged = dict(earlier)
    for name, value in later.items():
        known = earlier.get(name)
        if depth > 0 and isinstance(known, dict) and isinstance(value, dict):
            merged[name] = merge_usage(known, value, depth - 1)
        elif value or (value is not None and not known):
            merged[name] = value
    return merged


ToolChoice = Literal["auto", "none", "required"]
StopReason = Literal["stop", "calls", "length", "filter", "failed"]


class Prompt(Struct, frozen=True):
    """What analysis needs to know of a request. Translation needs more, and uses `ModelRequest`."""

    model: str | None = None
    messages: tuple[Message, ...] = ()
    """System text is a message too, and comes first."""
    tools: tuple[Tool, ...] = ()
    continues: str | None = None
    """The id of an earlier response, whose history the provider keeps."""
    conversation: str | None = None
    """The id of a conversation that the provider keeps."""
    user: str | None = None
    """The end user, if the request names one."""
    session: str | None = None
    """The session, if the request names one."""
    max_output_tokens: int | None = None
    needs_a_tool: bool = False
    """The model must call some tool, and may not answer with text alone."""
    forces_a_tool: bool = False
    """The model must call one particular tool."""
    hidden_tools: bool = False
    """The provider may know of tools that the request does not list."""
    by_piece: dict[bytes, Sequence[Message | Tool]] = field(default_factory=dict)
    """What each piece of the body was parsed into, by the piece's hash."""

    @property
    def task(self) -> str | None:
        """The first user message that has any text."""
        for message in self.messages:
            if message.role == "user" and message.text.strip():
                return message.text
        return None


class Finish(enum.Enum):
    """What a finish reason says about a response."""

    WHOLE = enum.auto()
    PENDING = enum.auto()
    """The provider is still working on it."""
    TRUNCATED = enum.auto()
    FILTERED = enum.auto()
    FAILED = enum.auto()


# One table serves all APIs, because gateways pass one provider's reasons through another's format.
_WHOLE_REASONS = (
    *("stop", "tool_calls", "function_call", "completed"),  # OpenAI, and Gemini's STOP
    *("end_turn", "stop_sequence", "tool_use", "pause_turn", "compaction"),  # Anthropic
    "requires_action",  # Gemini's Interactions API, after a tool call
    *("eos", "eos_token", "end", "complete", "normal", "tool_call"),  # servers that imitate OpenAI
)
_PENDING_REASONS = ("queued", "in_progress")
_TRUNCATED_REASONS = (
    *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    *("max_messages", "reasoning_deadline_exceeded", "server_timeout", "continuation", "requires_continuation"),
)
_FILTERED_REASONS = (
    *("refusal", "content_filter", "content_filtered", "guardrail_intervened", "sensitive"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "jailbreak", "model_armor", "escalation"),
    *("image_safety", "image_recitation", "image_prohibited_content", "pup_limited_disabled"),
)
_FAILED_REASONS = (
    *("error", "failed", "cancelled", "incomplete", "steered", "schema_enforcement_failed", "budget_exceeded"),
    *("language", "other", "image_other", "no_image", "malformed_function_call", "malformed_response"),
    *("unexpected_tool_call", "too_many_tool_calls", "missing_thought_signature", "blocked_reason_unspecified"),
)
FINISH_BY_REASON = {
    **dict.fromkeys(_WHOLE_REASONS, Finish.WHOLE),
    **dict.fromkeys(_PENDING_REASONS, Finish.PENDING),
    **dict.fromkeys(_TRUNCATED_REASONS, Finish.TRUNCATED),
    **dict.fromkeys(_FILTERED_REASONS, Finish.FILTERED),
    **dict.fromkeys(_FAILED_REASONS, Finish.FAILED),
}


def classify_finish(reason: str | None) -> Finish:
    """Classify a finish reason. An unknown reason counts as a failure."""
    if not reason:  # Some servers give no reason for a complete response.
        return Finish.WHOLE
    return FINISH_BY_REASON.get(reason.lower(), Finish.FAILED)


class ModelResponse(Struct, frozen=True):
    """A model's response, whether it came as one document or as a stream."""

    id: str | None = None
    model: str | None = None
    message: Message = Message("assistant", ())
    finish_reason: str | None = None
    """The finish reason, exactly as the provider gave it."""
    incomplete_reason: str | None = None
    """Why the response is incomplete, when the finish reason says only "incomplete"."""
    usage: Usage = Usage()
    """Input includes cache reads and writes, and output includes reasoning."""
    billing: Billing = Billing()
    conversation: str | None = None
    error: Fault | None = None
    streamed: bool = False
    in_background: bool = False
    """Whether this is a background response, which the client may fetch again by its id."""
    complete: bool = True
    """False for a stream that lacks its terminal event."""

    @property
    def ending(self) -> str:
        """The most specific reason that the provider gave for stopping. Empty if it gave none."""
        return self.incomplete_reason or self.finish_reason or ""

    @property
    def finish(self) -> Finish:
        return classify_finish(self.ending)

    @property
    def has_malformed_call(self) -> bool:
        """Whether the model ended on a tool call that the provider could not parse."""
        return self.ending in ("MALFORMED_FUNCTION_CALL", "malformed_tool_use")


class JsonFormat(Struct, frozen=True):
    """A request for output in JSON. Without a schema, any object will do."""

    schema: Json | None = None
    name: str = "response"
    strict: bool = False


class ModelRequest(Struct, frozen=True, kw_only=True):
    """Everything in a request that can be carried over to another API."""

    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    strict_tools: frozenset[str] = frozenset()
    """The names of the tools whose arguments must fit their schema exactly."""
    tool_choice: ToolChoice | None = None
    forced_tool: str | None = None
    """The tool that the model must call."""
    forced_namespace: str | None = None
    parallel_calls: bool | None = None
    json_format: JsonFormat | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    """Sampling parameters, under the names in `translation.base.PARAMETERS`."""
    streams: bool = False
    wants_thinking: bool = True


class OutgoingResponse(Struct, frozen=True):
    """A response that is ready to be written in some API. The response and each of its tool calls have an id."""

    response: ModelResponse
    stop_reason: StopReason
    created: int = 0
    """A Unix time."""
    text_tools: frozenset[str] = frozenset()
    """The names of the tools whose input is plain text."""

    @property
    def is_refusal(self) -> bool:
        return any(isinstance(part, RefusalPart) for part in self.response.message.parts)

    def finish_reason_in(self, api_reasons: Mapping[str, str]) -> str:
        """Return an API's name for the stop reason. If the API has no such name, return the original reason."""
        return api_reasons.get(self.stop_reason) or self.response.ending


class RequestChanges:
    """Collects the changes made to requests. Each is listed once, however often it is made."""

    def __init__(self) -> None:
        self._changes: dict[RequestChange, None] = {}
        self.losses: dict[str, None] = {}
        """What was dropped although the answer depends on it, as an ordered set."""

    def __iter__(self) -> Iterator[RequestChange]:
        return iter(self._changes)

    def copy(self) -> "RequestChanges":
        copied = RequestChanges()
        copied._changes = dict(self._changes)
        copied.losses = dict(self.losses)
        return copied

    def adapted(self, what: str) -> None:
        """Note that something was sent in another form."""
        self._changes[RequestChange("adapted", what)] = None

    def dropped(self, what: str) -> None:
        """Note that something was left out."""
        self._changes[RequestChange("dropped", what)] = None

    def lost(self, what: str) -> None:
        """Note that something was left out on which the answer depends. A route does not send such a request."""
        self.dropped(what)
        self.losses[what] = None
