"""The two events that frame a command under `run` or `replay`.

The event that holds a routing policy's text. Steps have only its version.

What a hook posts to the proxy, before a tool runs and after. docs/tools.md describes it.

The event that keeps an MCP handshake which was made before a run began.

The events by which a run passes to a person, and back.

The typed content of an event, and the two kinds that judge a run: a gate's result and a score.
"""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, Headers, Request, Response

LONGEST_NAME = 200
LONGEST_NOTE = 10_000
LARGEST_POST = 2**20

Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
NoteText = Annotated[str, Meta(max_length=LONGEST_NOTE)]


class EventData(Struct, frozen=True, omit_defaults=True):
    KIND: ClassVar[str]

    @classmethod
    def of(cls, event: Event) -> Self | None:
        """None for another kind, and for what an edit to a tape has spoilt. The event itself is still kept."""
        try:
            return msgspec.convert(event.data, cls) if event.kind == cls.KIND else None
        except msgspec.ValidationError:
            return None

    @classmethod
    def among(cls, events: Iterable[Event]) -> Self | None:
        """The latest one, if there is any."""
        latest_first = sorted(events, key=lambda event: event.time, reverse=True)
        return next(filter(None, map(cls.of, latest_first)), None)

    def as_event(self, run: str | None, time: datetime, id: str | None = None) -> Event:
        """Without an id, one follows from its run and time, so that noting it twice changes nothing."""
        id = id or hashlib.sha256(f"{run} {self.KIND} {time.isoformat()}".encode()).hexdigest()[:16]
        return Event(id, time, run, self.KIND, msgspec.to_builtins(self))


class Checked(EventData, frozen=True):
    """What an agent's own code found when it checked a step."""

    KIND: ClassVar[str] = "check"

    name: Name
    ok: bool
    evidence: str = ""
    step: str | None = None


class Scored(EventData, frozen=True):
    """A person's or a checker's verdict on a run. A later one of the same name takes its place."""

    KIND: ClassVar[str] = "score"

    ok: bool
    name: Name = "default"
    note: NoteText = ""
    value: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None


_Data = TypeVar("_Data", bound=Struct)


def read_posted(body: bytes, kind: type[_Data]) -> _Data:
    """Unlike a stored event, it may have no unknown field: that is a typo, whose value would be lost."""
    fields, noun = kind.__struct_fields__, getattr(kind, "KIND", "body")
    advice = f"Send a JSON object with {', '.join(fields)}."
    if not isinstance(given := jsontext.loads_or_none(body), dict):
        raise PlayheadError(f"the body is not a JSON object. {advice}")
    if unknown := [key[:40] for key in given if key not in fields]:
        raise PlayheadError(f"'{unknown[0]}' is not a field of a {noun}. {advice}")
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the {noun} cannot be used. {error}.") from None


class HandedOff(EventData, frozen=True):
    """The agent asks for a person."""

    KIND: ClassVar[str] = "handoff"

    reason: Annotated[str, Meta(min_length=1)]
    step: str | None = None


class Stopped(EventData, frozen=True):
    """A person has ordered the run's calls to be refused."""

    KIND: ClassVar[str] = "stop"

    note: NoteText = ""


class Resolved(EventData, frozen=True):
    """A person has seen to the run."""

    KIND: ClassVar[str] = "resolution"

    note: Annotated[str, Meta(min_length=1, max_length=LONGEST_NOTE)]
    resume: bool = False  # a stop is lifted, and the limits count from zero


class Handshake(EventData, frozen=True):
    """A service connects once for many runs. This brings that exchange to a tape, without making it a step."""

    KIND: ClassVar[str] = "handshake"

    upstream: str
    url: str
    method: str
    path: str
    request: str
    headers: Headers
    response: str

    @classmethod
    def made_of(cls, exchange: Exchange, response: Response) -> Self:
        request = exchange.request
        sent, said = (body.decode("utf-8", "replace") for body in (request.body, response.body))
        return cls(exchange.upstream, exchange.url, request.method, request.path, sent, response.headers, said)

    def as_exchange(self, event: Event) -> Exchange:
        request = Request(self.method, self.path, (), self.request.encode())
        response = Response(200, self.headers, self.response.encode())
        return Exchange(event.id, event.time, self.upstream, self.url, request, response=response)


class HookRequest(Struct, frozen=True):
    KIND: ClassVar[str] = "tool call"

    name: Name
    arguments: Any = None
    uncompared: tuple[str, ...] = ()  # the arguments of which the hook could send only the type
    objects: Any = None  # the plain data of `self`, and of the arguments that are objects
    unstable: Any = None  # the attributes that have changed while hooked functions ran, each with a digest
    ignored: tuple[str, ...] = ()  # the parameters and attributes that the hook has left out


class HookedError(Struct, frozen=True):
    message: str
    type: str = ""
    traceback: str = ""


class HookedOutcome(Struct, frozen=True):
    KIND: ClassVar[str] = "tool's outcome"

    result: Any = None
    error: HookedError | None = None
    duration_ms: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    restore: Any = None  # what the hook needs to make the value again; it is the hook's own business


class RestoreFailure(Struct, frozen=True):
    """In a replay: the hook could not make the value or the exception of what the tape has."""

    KIND: ClassVar[str] = "complaint"

    unusable: str


class PolicyText(EventData, frozen=True):
    KIND: ClassVar[str] = "policy"

    version: str
    text: str

    def for_day_of(self, moment: datetime) -> Event:
        """Every proxy makes the same event on one day. So the store has it once, and a day can expire whole."""
        midnight = moment.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        return self.as_event(None, midnight, self.version)


class PolicyUse(Struct, frozen=True, kw_only=True):
    id: str
    first_seen: datetime
    last_seen: datetime
    calls: int
    text: str | None


TRIAL_VARIABLES = ("PLAYHEAD_TASK", "PLAYHEAD_SEED", "PLAYHEAD_VARIANT", "PLAYHEAD_TRIAL")


class Started(EventData, frozen=True):
    KIND: ClassVar[str] = "start"

    command: list[str]  # empty for a replay with no agent
    tags: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # the upstream's name for each --via variable
    keys: list[str] = field(default_factory=list)  # the names of the key variables that were set
    dotenv_keys: list[str] = field(default_factory=list)  # and of those in a .env file, which it may not have loaded
    replay_of: str | None = None
    trial: dict[str, str] = field(default_factory=dict)  # those of TRIAL_VARIABLES, which a replay sets again
    inherited_tags: dict[str, str] = field(default_factory=dict)  # of the run that it replays; they only choose routes

    @property
    def route_tags(self) -> dict[str, str]:
        return self.inherited_tags | self.tags


class Exited(EventData, frozen=True):
    KIND: ClassVar[str] = "exit"

    code: int | None  # 128 + N after signal N; None when Playhead itself was killed first
    stderr: str = ""
