"""The typed content of each kind of event, and the bodies that a hook posts to the proxy."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, Headers, Request, Response
from playhead.schemas.why import Explanation

MAX_NAME_LENGTH = 200
MAX_NOTE_LENGTH = 10_000
MAX_POST_BYTES = 2**20

TRIAL_VARIABLES = ("PLAYHEAD_TASK", "PLAYHEAD_SEED", "PLAYHEAD_VARIANT", "PLAYHEAD_TRIAL")

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
ScoreSource = Literal["person", "evaluator", "check"]
NoteText = Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)]

_Body = TypeVar("_Body", bound=Struct)


class EventData(Struct, frozen=True, omit_defaults=True):
    """The base class for the content of an event. Each subclass names its kind of event in `KIND`."""

    KIND: ClassVar[str]

    @classmethod
    def from_event(cls, event: Event) -> Self | None:
        """Return the event's content, or None if the event is of another kind.

        Invalid content, which an edit to a tape can cause, also gives None. The event itself is still kept.
        """
        if event.kind != cls.KIND:
            return None
        try:
            return msgspec.convert(event.data, cls)
        except msgspec.ValidationError:
            return None

    @classmethod
    def find_latest(cls, events: Iterable[Event]) -> Self | None:
        """Return the content of the latest valid event of this kind, if there is one."""
        for event in sorted(events, key=lambda event: event.time, reverse=True):
            if content := cls.from_event(event):
                return content
        return None

    def as_event(self, run: str | None, time: datetime, id: str | None = None) -> Event:
        """Wrap this content in an event.

        The default id is derived from the run, the kind and the time, so recording the event twice stores it once.
        """
        id = id or hashlib.sha256(f"{run} {self.KIND} {time.isoformat()}".encode()).hexdigest()[:16]
        return Event(id, time, run, self.KIND, msgspec.to_builtins(self))


def sign_event(event: Event, author: str) -> Event:
    """Return an event with the name of the key or the person that caused it.

    The name is no field of the event's content, so that no posted body can set it.
    """
    return replace(event, data={**event.data, "by": author})


def get_author(event: Event) -> str | None:
    """Return the name with which an event was signed, if it was."""
    author = event.data.get("by")
    return author if isinstance(author, str) else None


class Started(EventData, frozen=True):
    """A command has started under `playhead run` or `playhead replay`."""

    KIND: ClassVar[str] = "start"

    command: list[str]
    """The command and its arguments. Empty for a replay without an agent."""
    tags: dict[str, str] = field(default_factory=dict)
    """The run's tags."""
    variables: dict[str, str] = field(default_factory=dict)
    """The name of the upstream for each environment variable that was given with `--via`."""
    keys: list[str] = field(default_factory=list)
    """The names of the API key variables that were set."""
    dotenv_keys: list[str] = field(default_factory=list)
    """The names of the API key variables in a `.env` file, which the command may not have loaded."""
    replay_of: str | None = None
    """The id of the run that this one replays."""
    trial: dict[str, str] = field(default_factory=dict)
    """The environment variables that describe an experiment's trial. A replay sets them again."""
    inherited_tags: dict[str, str] = field(default_factory=dict)
    """The tags of the run that this one replays. They are used only to match routes."""

    @property
    def route_tags(self) -> dict[str, str]:
        """The tags that routes are matched against."""
        return self.inherited_tags | self.tags


class Exited(EventData, frozen=True):
    """The command of a run has ended."""

    KIND: ClassVar[str] = "exit"

    code: int | None
    """The exit code, which is 128 + N after signal N. Null if Playhead was killed before the command ended."""
    stderr: str = ""
    """The end of the command's standard error."""


class Checked(EventData, frozen=True):
    """The result of a gate: a check that the agent's own code made on a step."""

    KIND: ClassVar[str] = "check"

    name: Name
    """The gate's name."""
    ok: bool
    """Whether the check passed."""
    evidence: str = ""
    """What the check found."""
    step: str | None = None
    """The id of the step that was checked."""


class Scored(EventData, frozen=True):
    """A score for a run, or for one of its steps. It has a verdict, a value or both."""

    KIND: ClassVar[str] = "score"

    ok: bool | None = None
    """Whether the run or the step passed. Null for a score that is only a value."""
    name: Name = "default"
    """The score's name. A person's score for the whole run overrules an evaluator's score of the same name."""
    note: NoteText = ""
    """The reason for the verdict."""
    value: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None
    """A number, such as a rating."""
    step: str | None = None
    """The id of the step that a person is scoring, or of the step that an evaluator points to."""
    source: ScoreSource = "person"
    """Who gave the score."""
    quotes: tuple[str, ...] = ()
    """The passages of the run on which a judge based its verdict."""
    unsure: bool = False
    """Whether the evaluator doubts its own verdict, so that a person should review the run."""


class ScoreRemoved(EventData, frozen=True):
    """A person has removed the score with this name, source and step."""

    KIND: ClassVar[str] = "score_removed"

    name: Name = "default"
    """The score's name."""
    step: str | None = None
    """The step, for a person's score of one step."""
    source: ScoreSource = "person"
    """Who gave the score."""


class Explained(EventData, frozen=True):
    """An answer to why a run failed that was paid for: a proof by replay, or a judge's opinion."""

    KIND: ClassVar[str] = "explanation"

    explanation: Explanation
    """The answer."""
    step_count: int
    """How many steps the run had. The answer no longer counts once the run has gone on."""

    @classmethod
    def from_answer(cls, explanation: Explanation, step_count: int) -> Self:
        """Prepare an answer for storing. Its contrast is left out, since that quotes runs which may be deleted."""
        evidence = tuple(fact for fact in explanation.evidence if fact.basis != "contrast")
        return cls(replace(explanation, evidence=evidence), step_count)


class HandedOff(EventData, frozen=True):
    """The agent asks for a person to take over its run."""

    KIND: ClassVar[str] = "handoff"

    reason: Annotated[str, Meta(min_length=1)]
    """Why the run needs a person."""
    step: str | None = None
    """The id of the step that the handoff is about."""


class Stopped(EventData, frozen=True):
    """A person has stopped a run, so that Playhead refuses its calls."""

    KIND: ClassVar[str] = "stop"

    note: NoteText = ""
    """Why the run was stopped. The error that the agent receives quotes it."""


class Resolved(EventData, frozen=True):
    """A person has dealt with a run that needed attention."""

    KIND: ClassVar[str] = "resolution"

    note: Annotated[str, Meta(min_length=1, max_length=MAX_NOTE_LENGTH)]
    """What the person did."""
    resume: bool = False
    """Whether to lift a stop and let the run's limits count from zero again."""


class LoggedOut(EventData, frozen=True):
    """Someone has logged out of a dashboard on a shared store. The event has no run, and its id is the login's."""

    KIND: ClassVar[str] = "logout"


class Handshake(EventData, frozen=True):
    """An MCP handshake or tool list that was exchanged before the run began.

    A long-lived agent connects to its MCP servers once for many runs, but a replay needs that exchange too. This event
    puts it on the run's tape without making it a step.
    """

    KIND: ClassVar[str] = "handshake"

    upstream: str
    url: str
    method: str
    path: str
    request: str
    """The request's body."""
    headers: Headers
    """The response's headers."""
    response: str
    """The response's body."""

    @classmethod
    def from_exchange(cls, exchange: Exchange, response: Response) -> Self:
        return cls(
            upstream=exchange.upstream,
            url=exchange.url,
            method=exchange.request.method,
            path=exchange.request.path,
            request=exchange.request.body.decode("utf-8", "replace"),
            headers=response.headers,
            response=response.body.decode("utf-8", "replace"),
        )

    def as_exchange(self, event: Event) -> Exchange:
        """Rebuild the exchange, with the id and the time of the event that holds it."""
        request = Request(self.method, self.path, body=self.request.encode())
        response = Response(200, self.headers, self.response.encode())
        return Exchange(event.id, event.time, self.upstream, self.url, request, response=response)


class PolicyText(EventData, frozen=True):
    """The text of a routing policy. Steps record only the policy's version."""

    KIND: ClassVar[str] = "policy"

    version: str
    text: str

    def as_daily_event(self, time: datetime) -> Event:
        """Return the event that records this policy for the UTC day of `time`.

        Every proxy builds the same event on the same day. The store therefore holds it once per day, and old days can
        expire without losing the text of a policy that is still in use.
        """
        midnight = time.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        return self.as_event(None, midnight, self.version)


class PolicyUse(Struct, frozen=True, kw_only=True):
    """A version of the routing policy, and when it was used."""

    id: str
    """The policy's version."""
    first_seen: datetime
    """When it first decided a call."""
    last_seen: datetime
    """When it last decided a call."""
    calls: int
    """How many calls it decided."""
    text: str | None
    """The policy's text. Null if the store does not have it."""


# The bodies that clients post. They are not events: `KIND` only names them in error messages.


class NewScore(Struct, frozen=True):
    """A person's score for a run, or for one of its steps. It needs `ok`, `value` or both."""

    KIND: ClassVar[str] = "score"

    ok: bool | None = None
    """Whether the run or the step passed. Leave it out to give only a value."""
    name: Name = "default"
    """The score's name. To overrule an evaluator, give its name and `ok`, and no `step`."""
    note: NoteText = ""
    """The reason for the score."""
    value: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None
    """A number, such as a rating."""
    step: str | None = None
    """The id of one of the run's steps, to score only that step."""

    def as_scored(self) -> Scored:
        """Return the content of the score's event. Raises `PlayheadError` if the score says nothing."""
        if self.ok is None and self.value is None:
            raise PlayheadError("a score needs a verdict or a value. Give `ok`, `value` or both.")
        return Scored(self.ok, self.name, self.note, self.value, self.step)


class HookRequest(Struct, frozen=True):
    """What a hook posts before its tool runs."""

    KIND: ClassVar[str] = "tool call"

    name: Name
    """The tool's name."""
    arguments: Any = None
    """The call's arguments."""
    uncompared: tuple[str, ...] = ()
    """The arguments of which the hook could send only the type, so that a replay cannot compare them."""
    objects: Any = None
    """The plain data of `self` and of the arguments that are objects."""
    unstable: Any = None
    """The attributes that changed while hooked functions ran, each with a digest of its value."""
    ignored: tuple[str, ...] = ()
    """The parameters and attributes that the hook left out."""


class HookedError(Struct, frozen=True):
    """An exception that a hooked tool raised."""

    message: str
    """The exception's message."""
    type: str = ""
    """The name of its class."""
    traceback: str = ""
    """Its traceback."""


class HookedOutcome(Struct, frozen=True):
    """What a hook posts after its tool has run."""

    KIND: ClassVar[str] = "tool's outcome"

    result: Any = None
    """The value that the tool returned."""
    error: HookedError | None = None
    """The exception that the tool raised instead."""
    duration_ms: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    """How long the tool ran, in milliseconds."""
    restore: Any = None
    """What the hook needs to rebuild the value in a replay. The proxy does not interpret it."""


class RestoreFailure(Struct, frozen=True):
    """What a hook posts in a replay when it cannot rebuild the recorded value or exception."""

    KIND: ClassVar[str] = "complaint"

    unusable: str
    """Why the recorded outcome cannot be used."""


def parse_posted_body(body: bytes, struct_type: type[_Body]) -> _Body:
    """Parse a JSON body that a client posted, or raise PlayheadError. A null value counts as a missing field.

    Unlike a stored event, a posted body may not have unknown fields. Such a field is a typo whose value would be lost.
    """
    field_names = struct_type.__struct_fields__
    noun = getattr(struct_type, "KIND", "body")
    advice = f"Send a JSON object with {', '.join(field_names)}."

    posted = jsontext.loads_or_none(body)
    if not isinstance(posted, dict):
        raise PlayheadError(f"the body is not a JSON object. {advice}")
    for key in posted:
        if key not in field_names:
            raise PlayheadError(f"'{key[:40]}' is not a field of a {noun}. {advice}")

    values = {key: value for key, value in posted.items() if value is not None}
    try:
        return msgspec.convert(values, struct_type)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the {noun} is not valid. {error}.") from None
