"""What Playhead keeps of an OpenTelemetry span that it has received.

Every span becomes an event of its run. A model's or a tool's span also becomes an exchange, unless Playhead has seen
the same call already.
"""

import hashlib
from collections.abc import Iterable
from datetime import timedelta
from typing import ClassVar, Literal

from msgspec import Struct

from playhead.schemas.events import EventData
from playhead.schemas.exchange import AwareDatetime, Event
from playhead.schemas.projects import run_id_in

SpanKind = Literal["model", "tool", "retrieval", "agent", "other"]

UNKNOWN_ARGUMENTS = "(not in the span)"
"""Stands in for the arguments of a tool whose span has no content."""
NO_CONTENT = "no-content"
"""The value of `UNCHECKED_TAG` on a model call whose span lacks its messages, or some of them."""
NO_CONTENT_HINT = (
    "A model's span came without its messages, so Playhead could not check what was said. Set "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only in the agent. If only long conversations lack them, "
    "raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT or OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
)


class CallDigest(Struct, frozen=True, omit_defaults=True):
    """The facts by which two reports of one call are recognized. Whatever a report does not say is empty."""

    names: tuple[str, ...]
    """The tool's name, or the model's names in the request and the response."""
    id: str = ""
    """A digest of the id of the model's response, or of the tool call."""
    asked: str = ""
    """A digest of the user's last message, or of the tool's arguments."""
    answer: str = ""
    """A digest of what came back."""
    input_tokens: int | None = None
    """The input tokens."""
    output_tokens: int | None = None
    """The output tokens."""
    has_failed: bool = False
    """Whether the call ended with an error."""


class Span(EventData, frozen=True, kw_only=True):
    """A span that was received over OTLP. Attributes that are not listed here are not kept."""

    KIND: ClassVar[str] = "span"

    trace: str
    """The id of its trace, in hex."""
    id: str
    """The span's id, in hex."""
    parent: str | None = None
    """The id of its parent span."""
    name: str
    """The span's name."""
    kind: SpanKind
    """A call to a `model` or a `tool`, a `retrieval`, a part of an `agent` such as a chain, or any `other` work."""
    scope: str = ""
    """The instrumentation that made it."""
    started_at: AwareDatetime
    """When it began."""
    duration_ms: float
    """How long it lasted, in milliseconds."""
    error: str | None = None
    """What went wrong, if the span failed."""
    query: str | None = None
    """What a retrieval searched for."""
    documents: tuple[str, ...] = ()
    """What a retrieval found."""
    user: str | None = None
    """The end user that it names."""
    session: str | None = None
    """The session that it names."""
    step: str | None = None
    """For a model's or a tool's span, the id of the exchange that records the call."""
    call: CallDigest | None = None
    """For a model's or a tool's span, the facts by which another report of the call is recognized."""

    @property
    def ended_at(self) -> AwareDatetime:
        return self.started_at + timedelta(milliseconds=self.duration_ms)

    @property
    def key(self) -> str:
        """An id that no span of another trace has. It is also the id of the span's event."""
        return f"{self.trace}-{self.id}"

    def own_step(self, project: str) -> str:
        """Return the id of the exchange that is made from this span. Two projects may send the same span."""
        return hashlib.sha256(run_id_in(project, self.key).encode()).hexdigest()[:16]

    def to_event(self, run: str, is_correction: bool = False) -> Event:
        """Wrap the span in an event. Events never change, so a correction is a second event whose id sorts later."""
        suffix = "+" if is_correction else ""
        return self.as_event(run, self.started_at, self.key + suffix)


def read_spans(events: Iterable[Event]) -> list[Span]:
    """Return the spans among some events, each in its latest form, in the order in which they began."""
    spans = {}
    for event in sorted(events, key=lambda event: event.id):
        if span := Span.from_event(event):
            spans[span.key] = span
    return sorted(spans.values(), key=lambda span: (span.started_at, -span.duration_ms))
