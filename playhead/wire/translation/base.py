"""The interface for writing and editing the requests and responses of one API."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, Request
from playhead.schemas.messages import Message
from playhead.wire.neutral import ModelRequest, OutgoingResponse, RequestChanges, ToolChoice
from playhead.wire.providers.base import Provider
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, as_dict, as_list, pop_path, set_path

Framing = Literal["json", "sse", "array"]
"""How a response is sent: as one document, as the API's own stream (usually server-sent events), or as a JSON array
of events."""

SAMPLING_PARAMETERS = ("temperature", "top_p", "top_k")
PARAMETERS = (
    *SAMPLING_PARAMETERS,
    *("max_tokens", "stop", "seed", "presence_penalty", "frequency_penalty", "reasoning_effort"),
)
"""The parameters that `--set` and a translation spell in each API's own way."""
ESSENTIAL_PARAMETERS = ("stop",)
"""The parameters without which a caller would get another kind of answer."""

TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "required": "required", "any": "required"}
"""The neutral tool choice for each word that APIs use."""

_CALL_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id")
_CALL_TYPES = ("function", "custom", "tool_use")  # In an object of these types, `id` is the id of a call.


class Translation(ABC):
    """Writes one API. A replay needs this to edit a request, to send it to another model or to make up a response.

    A subclass must set `history_field` and implement the abstract methods. A method that takes `changes` records in
    `changes` whatever it has to adapt or drop. Methods that return a body leave their argument as it was.
    """

    def __init__(self, provider: Provider) -> None:
        self.provider = provider

    # Whole requests

    json_mode_needs_prompt: ClassVar[bool] = False
    """Whether JSON output without a schema is refused unless the prompt mentions JSON."""

    essential_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that no other API has, and without which the caller would get another kind of answer."""

    def suits(self, model: str) -> bool:
        """Whether a model accepts requests in this form. One that does not needs a translation within its API."""
        return True

    def normalize(self, body: Json) -> Json:
        """Copy a body, with one spelling for the fields that the API accepts in several."""
        return dict(body)

    @abstractmethod
    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        """Add the tool choice, the output format and similar options to a request, and remove them from `body`.

        Whatever stays in `body` is reported as dropped.
        """

    @abstractmethod
    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        """Write a request's body, without its model and its parameters."""

    def request_path(self, framing: Framing) -> str:
        """Return the path for a translated request. `Provider.retarget_path` later puts the model into it."""
        return self.provider.path_suffixes[0]

    # The history

    history_field: ClassVar[str]
    """The prompt field that holds the conversation. Its elements are called items."""
    system_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that hold system text outside the history."""

    @abstractmethod
    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        """Write messages as items of the history."""

    def write_continuation(self, body: Json, messages: Sequence[Message]) -> list[Json]:
        """Write a model's output in this API, and the results of its calls, as history items to append to `body`."""
        return self.write_items(messages, RequestChanges())

    def write_user_text(self, text: str) -> Json:
        """Write a text as a user message. This is what a history given as a plain string means."""
        return {"role": "user", "content": text}

    def parse_history(self, items: Any) -> list[Message]:
        """Parse one item of the history, or a list of them."""
        return [item for item in self.provider.parse_field(self.history_field, items) if isinstance(item, Message)]

    def get_history(self, body: Json) -> list[Any]:
        """Return a body's history as a new list of items, even if the body has a single item or a string."""
        history = body.get(self.history_field)
        if isinstance(history, str):
            return [self.write_user_text(history)]
        if isinstance(history, dict):
            return [history]
        return list(as_list(history))

    def with_history(self, body: Json, history: Sequence[Any]) -> Json:
        return body | {self.history_field: list(history)}

    def add_system_prompt(self, body: Json, system: str) -> Json:
        """Add a system prompt to a body that does not have one yet."""
        if self.system_fields:
            return body | {self.system_fields[0]: system}
        return self.with_history(body, [{"role": "system", "content": system}, *self.get_history(body)])

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        """Remove from another model's item whatever `model` would refuse. None means that the whole item must go."""
        return item

    def is_translated_item(self, item: Json) -> bool:
        """Whether a history item comes from a translated response, and has something that this API's maker refuses."""
        return False

    # Parameters

    parameter_paths: ClassVar[Mapping[str, str]] = {}
    """The dotted path of each of the `PARAMETERS` that the API has."""

    def take_parameters(self, body: Json) -> dict[str, Any]:
        """Remove the `PARAMETERS` from a body, and return those that were set."""
        parameters = {}
        for name in self.parameter_paths:
            value = _normalize_parameter(name, self._take_parameter(body, name))
            if value not in (None, []):
                parameters[name] = value
        return parameters

    def _take_parameter(self, body: Json, name: str) -> Any:
        return pop_path(body, self.parameter_paths[name])

    def set_parameter(self, body: Json, name: str, value: Any, changes: RequestChanges) -> None:
        """Set a parameter in a normalized body, or remove it if `value` is None.

        A name that is not one of the `PARAMETERS` is a dotted path into the body, such as `thinking.type`.
        """
        path = self._find_parameter(body, name)
        if not path:
            if value is not None:
                note = changes.lost if name in ESSENTIAL_PARAMETERS else changes.dropped
                note(f"{name}, which {self.provider.name} does not have")
        elif value is None:
            pop_path(body, path)
        else:
            set_path(body, path, _normalize_parameter(name, value))

    def _find_parameter(self, body: Json, name: str) -> str | None:
        if name in PARAMETERS:
            return self.parameter_paths.get(name)
        return name

    def headers_for_parameters(
        self, headers: Headers, parameters: Mapping[str, Any], changes: RequestChanges
    ) -> Headers:
        """Change a request's headers, if the API would otherwise refuse parameters that the user has set."""
        return headers

    # What a model is known to accept

    call_id_pattern: ClassVar[str] = ".{1,64}"
    """The ids of tool calls that the API accepts."""

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        """Adapt a body to what `model` is known to accept. The `edits` module handles restrictions that only the
        model's errors reveal.
        """
        return self.fit_call_ids(body, model, changes)

    def fit_call_ids(self, body: Json, model: str, changes: RequestChanges) -> Json:
        """Copy a body, with call ids that `model` accepts."""

        def fit_id(call_id: str) -> str:
            fitted = self.fit_call_id(call_id, model)
            if fitted != call_id:
                changes.adapted("the ids of tool calls are rewritten in a form that the model's API takes")
            return fitted

        history = self.get_history(body)
        fitted_history = _map_call_ids(history, fit_id, is_nested=False)
        if fitted_history == history:
            return dict(body)
        return self.with_history(body, fitted_history)

    def fit_call_id(self, call_id: str, model: str) -> str:
        """Return an id that the API accepts. The same id always gives the same result, so calls and results stay
        paired.
        """
        if re.fullmatch(self.call_id_pattern, call_id):
            return call_id
        return f"call_{hash_name(call_id)[:24]}"

    # Responses

    stream_trailer: ClassVar[bytes] = b""
    """What follows the last event of a complete stream."""
    ends_with_connection: ClassVar[bool] = False
    """Whether a stream may go on after an event with a finish reason, so that it must be read until it is closed."""
    stream_content_type: ClassVar[str] = "text/event-stream"
    stream_writer_class: ClassVar[type[StreamWriter]] = StreamWriter

    @abstractmethod
    def write_response(self, outgoing: OutgoingResponse) -> Json:
        """Write a response as one document."""

    def write_events(self, outgoing: OutgoingResponse) -> Iterator[Json]:
        """Write a whole response as the events of a stream."""
        opening = replace(outgoing, response=replace(outgoing.response, message=Message("assistant", ())))
        writer = self.stream_writer_class(self, opening)
        yield from writer.start()
        parts = [part for part in outgoing.response.message.parts if isinstance(part, OutputPart)]
        for index, part in enumerate(parts):
            yield from writer.write_part(index, part)
        yield from writer.finish(outgoing)

    def encode_event(self, event: Json) -> bytes:
        """Write one event of a stream as bytes. The default is a server-sent event."""
        data = b"data: %b\n\n" % jsontext.dumps(event)
        if "type" in event:
            return b"event: %b\n" % event["type"].encode() + data
        return data

    def content_type(self, framing: Framing) -> str:
        return self.stream_content_type if framing == "sse" else "application/json"

    def detect_framing(self, request: Request, body: Json) -> Framing:
        """Tell how a request wants its response to be sent."""
        if self.provider.asks_for_stream(request, body):
            return "sse"
        return "json"

    def encode_response(self, outgoing: OutgoingResponse, framing: Framing) -> bytes:
        """Write a response as the bytes that go to the client."""
        if framing == "json":
            return jsontext.dumps(self.write_response(outgoing))
        if framing == "array":
            return jsontext.dumps(list(self.write_events(outgoing)))
        return b"".join(map(self.encode_event, self.write_events(outgoing))) + self.stream_trailer


def hash_name(name: str) -> str:
    """Hash an id or a name, to derive a replacement that a stricter API accepts."""
    return hashlib.sha256(jsontext.replace_surrogates(name).encode()).hexdigest()


def _normalize_parameter(name: str, value: Any) -> Any:
    """Wrap a single stop sequence in a list, because only some APIs accept a bare string."""
    if name == "stop" and isinstance(value, str):
        return [value]
    return value


def _map_call_ids(value: Any, change: Callable[[str], str], is_nested: bool) -> Any:
    """Change the call ids in items, and in their blocks and calls. Anything deeper is the user's own data."""
    if isinstance(value, list):
        return [_map_call_ids(element, change, is_nested) for element in value]
    item = as_dict(value)
    id_fields = list(_CALL_ID_FIELDS)
    if item.get("type") in _CALL_TYPES:
        id_fields.append("id")
    changed = {name: change(item[name]) for name in id_fields if isinstance(item.get(name), str)}
    if not is_nested:
        for name in item.keys() & {"content", "tool_calls"}:
            changed[name] = _map_call_ids(item[name], change, is_nested=True)
    return item | changed if changed else value
