"""Exchanges and events: the frozen facts from which everything else is derived."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from playhead.schemas.marks import PLACEHOLDER_KEY as PLACEHOLDER_KEY
from playhead.schemas.marks import REDACTED as REDACTED
from playhead.schemas.routing import Attempt, Decision
from playhead.schemas.settings import Limits, Price, Rules

Headers = tuple[tuple[str, str], ...]
Moment = Annotated[datetime, Meta(tz=True)]

LONGEST_ID = 200
STDIO, HOOK = "STDIO", "HOOK"  # in the place of a method: a line to an MCP server, and a call of a hooked function
LEFT = ("abandoned", "interrupted")  # the faults that say nothing of the upstream
HALTS = ("limit", "stopped")  # those of a call that was refused or cancelled for its run's sake
WAY_ON = "To let it go on: "  # in the message of one, between the cause and the advice
OWN_REPLIES = (*HALTS, "unreachable", "timeout", "queue_full", "no_candidate")  # the error reply is Playhead's


def new_id() -> str:
    """Random throughout, so that a few leading characters are enough to name a run."""
    return secrets.token_hex(8)


def now() -> datetime:
    return datetime.now(UTC)


def header(headers: Headers, name: str) -> str | None:
    return next((value for key, value in headers if key == name), None)


def run_id_problem(run: str) -> str | None:
    """Why this text cannot be a run's id, if it cannot."""
    if run == "last":
        return "'last' is reserved for the newest run"
    if not 0 < len(run) <= LONGEST_ID or not run.isprintable():
        return f"a run's id is 1 to {LONGEST_ID} printable characters"
    if not run.strip("."):
        return "a run's id needs more than dots"
    return None


class Labels(Struct, frozen=True, omit_defaults=True):
    run: str | None = None
    module: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    reason: str | None = None  # why the agent chose this model


class Request(Struct, frozen=True, omit_defaults=True):
    method: str
    path: str  # what followed the upstream's name, with the query
    headers: Headers = ()  # names in lower case
    body: bytes = b""
    encoded: bool = False  # the body still has its content-encoding, because it could not be decoded
    key_checksum: str = ""  # of a model call's key, to tell one caller from another
    url_checksum: str = ""  # of what was removed from the URL and may have been no credential, such as ?key=alice


class Response(Struct, frozen=True, omit_defaults=True):
    status: Annotated[int, Meta(ge=100, le=999)]
    headers: Headers = ()
    body: bytes = b""
    encoded: bool = False
    clipped: bool = False  # the client got more than the size limit lets the record keep


class Fault(Struct, frozen=True):
    kind: str
    message: str


class Exchange(Struct, frozen=True, omit_defaults=True):
    """One request and its reply. A 500 is a response; `fault` is for what went wrong beneath HTTP."""

    id: str
    started_at: Moment
    upstream: str  # the one that the caller named
    url: str  # that upstream's base URL
    request: Request  # as the caller sent it
    labels: Labels = Labels()
    response: Response | None = None
    fault: Fault | None = None  # stream_cut, or one of LEFT or OWN_REPLIES
    latency_ms: float | None = None
    first_token_ms: float | None = None
    arrivals: tuple[tuple[int, float], ...] = ()  # of an MCP server's own stream: bytes and milliseconds so far
    redacted: bool = False  # a credential was replaced in a body
    usage_added: bool = False  # the proxy asked for the usage chunk, and the client never saw it
    replayed: bool = False  # a recording or a mock answered, so nothing was paid
    mocked: bool = False
    swapped: bool = False  # a replay sent it to the model of its attempt
    prices: dict[str, Price] = field(default_factory=dict)  # [prices] as the proxy had them
    rules: Rules | None = None  # and [findings] and [tools]
    limits: Limits | None = None  # those that it counted towards
    refused: bool = False  # for its run's sake, before anything was sent
    decision: Decision | None = None  # if the proxy had routes
    attempts: tuple[Attempt, ...] = ()  # none are noted for a call that went straight to its upstream
    sent_to: str | None = None  # the base URL of the last of them

    @property
    def in_flight(self) -> bool:
        return self.response is None and self.fault is None

    @property
    def is_declined(self) -> bool:
        """Whether the reply is an error of Playhead's own."""
        return bool(self.fault and self.fault.kind in OWN_REPLIES and self.response and self.response.status >= 400)


class Event(Struct, frozen=True):
    """Any other fact. `data` is open, so that kinds this version does not know are kept."""

    id: str
    time: Moment
    run: str | None
    kind: str
    data: dict[str, Any]
