"""Exchanges and events: the immutable records from which steps, runs and everything else are derived."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from playhead.schemas.projects import DEFAULT_PROJECT, without_project
from playhead.schemas.routing import Attempt, Decision
from playhead.schemas.settings import Limits, Price, Rules

Headers = tuple[tuple[str, str], ...]
AwareDatetime = Annotated[datetime, Meta(tz=True)]

MAX_ID_LENGTH = 200

STDIO = "STDIO"
"""The `method` of a request that is a line sent to an MCP server over stdio."""

HOOK = "HOOK"
"""The `method` of a request that is a call of a hooked function."""

ABORT_FAULTS = ("abandoned", "interrupted")
"""The fault kinds of a call that ended because the client left or Playhead stopped. The upstream is not to blame."""

HALT_FAULTS = ("limit", "stopped", "budget")
"""The fault kinds of a call that was refused or cancelled at a run's limit, at a stop or at a budget."""

PROXY_FAULTS = (*HALT_FAULTS, "unreachable", "timeout", "queue_full", "no_candidate")
"""The fault kinds for which Playhead writes the error response itself."""

RESUME_ADVICE_PREFIX = "To let it go on: "
"""Separates the cause from the advice in the message of a halt fault. Stored messages contain these words."""


class Labels(Struct, frozen=True, omit_defaults=True):
    """What the agent says about a call, through headers or its base URL."""

    run: str | None = None
    """The id of the run that the call belongs to."""
    module: str | None = None
    """The part of the agent that made the call."""
    tags: dict[str, str] = field(default_factory=dict)
    """Keys and values to filter and group by."""
    reason: str | None = None
    """Why the agent chose this model."""
    user: str | None = None
    """The end user whom the agent is serving."""
    session: str | None = None
    """The session, such as a chat, that the call's run is part of."""
    project: str = DEFAULT_PROJECT
    """The project of the caller's key. The proxy sets it, and no header can."""
    key: str | None = None
    """The name of the Playhead key that made the call. The proxy sets it, and no header can."""


class Request(Struct, frozen=True, omit_defaults=True):
    """A recorded request."""

    method: str
    """The HTTP method, or `STDIO` or `HOOK` for a call that did not come over HTTP."""
    path: str
    """The part of the URL after the upstream's name, including the query."""
    headers: Headers = ()
    """Pairs of a lower-case name and a value."""
    body: bytes = b""
    """The body, with its content-encoding removed."""
    encoded: bool = False
    """Whether the body still has its content-encoding, because it could not be decoded."""
    key_checksum: str = ""
    """A checksum of a model call's API key, which tells one caller from another."""
    url_checksum: str = ""
    """A checksum of the values that were removed from the URL but may not be credentials, such as `?key=alice`."""


class Response(Struct, frozen=True, omit_defaults=True):
    """A recorded response."""

    status: Annotated[int, Meta(ge=100, le=999)]
    """The HTTP status."""
    headers: Headers = ()
    """Pairs of a lower-case name and a value."""
    body: bytes = b""
    """The body, with its content-encoding removed."""
    encoded: bool = False
    """Whether the body still has its content-encoding, because it could not be decoded."""
    clipped: bool = False
    """Whether the recorded body was cut at the size limit. The client received all of it."""


class Fault(Struct, frozen=True):
    """What went wrong with a call."""

    kind: str
    """One of `provider_error`, `rate_limited`, `unreachable`, `unreadable`, `stream_cut`, `abandoned` (the client
    left), `interrupted` (Playhead stopped) or `tool_error`. Playhead's own errors are `timeout`, `no_candidate`,
    `queue_full`, `limit`, `budget` and `stopped`."""
    message: str
    """A description of the error."""


class Exchange(Struct, frozen=True, omit_defaults=True):
    """One request and its response, as raw bytes with their timing.

    An HTTP error such as a 500 is a response. `fault` is for failures beneath HTTP and for Playhead's own errors.
    """

    id: str
    """The exchange's id, which is also the id of the step that is read from it."""
    started_at: AwareDatetime
    """When the request arrived."""
    upstream: str
    """The upstream that the caller named."""
    url: str
    """That upstream's base URL."""
    request: Request
    """The request as the caller sent it, before any routing."""
    labels: Labels = Labels()
    """The labels that the agent gave the call."""
    response: Response | None = None
    """The response as the caller received it. Null if there is none yet, or none arrived."""
    fault: Fault | None = None
    """A cut stream, an aborted call or an error of Playhead's own."""
    latency_ms: float | None = None
    """The milliseconds from the request's last byte to the response's last byte."""
    first_token_ms: float | None = None
    """The milliseconds until the first content arrived."""
    arrivals: tuple[tuple[int, float], ...] = ()
    """For a stream that an MCP server keeps open: the bytes received and the milliseconds elapsed at each chunk."""
    redacted: bool = False
    """Whether a credential was replaced in either body."""
    usage_added: bool = False
    """Whether the proxy asked for the stream's usage chunk and hid it from the client."""
    replayed: bool = False
    """Whether a recording or a mock responded, so that the call cost nothing."""
    mocked: bool = False
    """Whether a mock or a simulator responded."""
    simulated: bool = False
    """Whether a simulator made up the response to this tool call."""
    simulated_results: tuple[int, ...] = ()
    """Which of the tool results that are new in this model call's request a simulator made up. Each number is the
    position of a tool call in the response before, counted from 0."""
    simulated_user: bool = False
    """Whether a simulator made up the user's message that is new in this model call's request."""
    swapped: bool = False
    """Whether a replay sent the call to another model, which `attempts` names."""
    prices: dict[str, Price] = field(default_factory=dict)
    """The proxy's `[prices]` settings at the time."""
    rules: Rules | None = None
    """The proxy's `[findings]` and `[tools]` settings at the time."""
    limits: Limits | None = None
    """The limits that the call counted towards."""
    budgeted: bool = False
    """Whether the proxy counted the call towards the budgets."""
    refused: bool = False
    """Whether the call was refused before anything was sent, at a stop, a run's limit or a budget."""
    decision: Decision | None = None
    """The routing decision. Null if the proxy had no routes."""
    attempts: tuple[Attempt, ...] = ()
    """Each try at an upstream. Empty for a call that went straight to the upstream that it named."""
    sent_to: str | None = None
    """The base URL of the last attempt."""
    from_span: bool = False
    """Whether the call was rebuilt from an OpenTelemetry span, so that its bodies are not the bytes that were sent."""

    @property
    def in_flight(self) -> bool:
        """Whether the call has not ended yet."""
        return self.response is None and self.fault is None

    @property
    def has_simulated_text(self) -> bool:
        """Whether a simulator made up the response, or anything that is new in the request."""
        return self.simulated or self.simulated_user or bool(self.simulated_results)

    @property
    def has_proxy_error(self) -> bool:
        """Whether the response is an error that Playhead wrote, and not one from the upstream."""
        if self.fault is None or self.response is None:
            return False
        return self.fault.kind in PROXY_FAULTS and self.response.status >= 400


class Event(Struct, frozen=True):
    """Any recorded fact other than an exchange, such as a score or a command's exit."""

    id: str
    """The event's id."""
    time: AwareDatetime
    """When it happened."""
    run: str | None
    """The run that it belongs to. Null for an event that belongs to none, such as a routing policy."""
    kind: str
    """The kind of event, which says how to read `data`."""
    data: dict[str, Any]
    """The content. It is untyped, so that events of kinds that this version does not know are kept."""


def new_id() -> str:
    """Return a new id. Every character is random, so a short prefix is enough to name a run."""
    return secrets.token_hex(8)


def now() -> datetime:
    return datetime.now(UTC)


def get_header(headers: Headers, name: str) -> str | None:
    """Return the first value of a header. `name` must be in lower case."""
    for key, value in headers:
        if key == name:
            return value
    return None


def find_run_id_problem(run_id: str) -> str | None:
    """Return why this text cannot be a run's id, or None if it can."""
    label = without_project(run_id)
    if label == "last":
        return "'last' is reserved for the newest run"
    if not 0 < len(label) <= MAX_ID_LENGTH or not label.isprintable():
        return f"a run's id must be 1 to {MAX_ID_LENGTH} printable characters"
    if not label.strip("."):
        return "a run's id cannot consist only of dots"
    return None
