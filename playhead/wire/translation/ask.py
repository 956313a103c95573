"""What translation passes around: a request and a reply in neutral terms, and what was changed on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas.messages import Message, RefusalPart, Tool
from playhead.wire.dialect import ModelResponse
from playhead.wire.values import Json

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
