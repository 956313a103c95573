"""What translation passes around: a request and a reply in neutral terms, and what was changed on the way.

What a reader of one API provides, and what it returns.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas.exchange import Fault
from playhead.schemas.messages import Message, RefusalPart, Tool
from playhead.schemas.runs import Usage
from playhead.wire.billing import Billing
from playhead.wire.finish_reasons import Finish, finish_of
from playhead.wire.values import Json

ItemReader = Callable[[Any], Sequence[Message | Tool]]


class Prompt(Struct, frozen=True):
    """A request, read. System text is a message too, and comes first."""

    model: str | None = None
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    continues: str | None = None  # the id of a reply whose history the provider keeps
    conversation: str | None = None
    user: str | None = None  # the end user, where the request names one
    most_output: int | None = None  # tokens
    needs_a_tool: bool = False  # the model may not reply in words alone
    forces_a_tool: bool = False  # the model has no choice but to call one particular tool
    hidden_tools: bool = False  # the provider may know of tools that the request does not list
    by_piece: dict[bytes, Sequence[Message | Tool]] = field(default_factory=dict)

    @property
    def task(self) -> str | None:
        """The first user message."""
        texts = (message.text for message in self.messages if message.role == "user")
        return next((text for text in texts if text.strip()), None)


class ModelResponse(Struct, frozen=True):
    id: str | None = None
    model: str | None = None
    message: Message = Message("assistant", ())
    finish_reason: str | None = None
    unfinished_because: str | None = None  # where the finish reason says only that it is incomplete
    usage: Usage = Usage()
    billing: Billing = Billing()
    conversation: str | None = None
    error: Fault | None = None
    streamed: bool = False
    in_background: bool = False  # the client may fetch it again by its id
    complete: bool = True  # false for a stream that lacks its terminal event

    @property
    def ending(self) -> str:
        return self.unfinished_because or self.finish_reason or ""

    @property
    def finish(self) -> Finish:
        return finish_of(self.ending)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    fields: Mapping[str, ItemReader]  # a reader for each value, or list element, of the request's prompt fields
    answer_field: str  # a reply that lacks it is not a reply of this API
    read_reply: Callable[[Json], ModelResponse]
    read_stream: Callable[[list[Json]], ModelResponse]
    has_token: Callable[[Json], bool]  # whether a stream's event carries output
    terminal: re.Pattern[bytes] | None  # marks the event after which a client may stop reading


Choice = Literal["auto", "none", "required"]
Ending = Literal["stop", "calls", "length", "filter", "failed"]


class RequestChange(Struct, frozen=True):
    kind: Literal["adapted", "dropped"]
    what: str


class RequestChanges:
    """Each is listed once, however often it is made."""

    def __init__(self) -> None:
        self._made: dict[RequestChange, None] = {}

    def __iter__(self) -> Iterator[RequestChange]:
        return iter(self._made)

    def adapted(self, what: str) -> None:
        self._made[RequestChange("adapted", what)] = None

    def dropped(self, what: str) -> None:
        self._made[RequestChange("dropped", what)] = None


class JsonFormat(Struct, frozen=True):
    """Without a schema, any JSON object will do."""

    schema: Json | None = None
    name: str = "response"
    strict: bool = False


class ModelRequest(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    strict_tools: frozenset[str] = frozenset()
    choice: Choice | None = None
    forced: str | None = None  # the tool that must be called
    forced_namespace: str | None = None
    parallel: bool | None = None
    format: JsonFormat | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # under the names of `parameters.py`
    streams: bool = False
    wants_thinking: bool = True


class OutgoingResponse(Struct, frozen=True):
    """A reply that is ready to be written: `reply` has an id, and so has each of its calls."""

    reply: ModelResponse
    ending: Ending
    created: int = 0
    text_tools: frozenset[str] = frozenset()

    def reason_in(self, reasons: Mapping[str, str]) -> str:
        """Its finish reason in an API's words. If that API has none for a failure, it keeps its own."""
        return reasons.get(self.ending) or self.reply.ending

    @property
    def refuses(self) -> bool:
        return any(isinstance(part, RefusalPart) for part in self.reply.message.parts)


@dataclass(frozen=True, kw_only=True)
class Writer:
    history_field: str
    items: Callable[[Sequence[Message], RequestChanges], list[Json]]  # elements of that field
    request: Callable[[ModelRequest, RequestChanges], Json]  # without the model and the parameters
    reply: Callable[[OutgoingResponse], Json]
    events: Callable[[OutgoingResponse], Iterator[Json]]


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
