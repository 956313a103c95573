"""The interface between Playhead and one model API."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, Request
from playhead.schemas.messages import Api, Message, Tool
from playhead.wire import options, paths, streams
from playhead.wire.deltas import DeltaReader, EventSplitter
from playhead.wire.neutral import ModelResponse, Prompt
from playhead.wire.values import Json, optional_str, wrap_in_list

if TYPE_CHECKING:
    from playhead.wire.translation.base import Translation

ItemParser = Callable[[Any], Sequence[Message | Tool]]
"""Parses one element of a prompt field, such as one message or one tool definition. It accepts any JSON value."""


class Provider(ABC):
    """Everything that Playhead knows about one model API. No code outside this folder tests an API's name.

    A subclass must set `name`, `path_suffixes`, `prompt_fields` and `output_field`, and implement `parse_response`,
    `parse_stream` and `has_output`. That is enough to record, analyse and replay its calls. All other members have
    defaults that suit an API in OpenAI's style.
    """

    name: ClassVar[Api]
    """The name that settings use and that steps store."""
    upstream: ClassVar[str | None] = None
    """The built-in upstream that belongs to the API's maker."""
    is_embedding: ClassVar[bool] = False
    """Whether the API returns vectors. Such calls have no output tokens, and are not turns of a conversation."""
    is_callable: ClassVar[bool] = True
    """Whether any server speaks the API. If none does, its calls are translated whenever they are sent."""

    # Recognising and addressing calls

    path_suffixes: ClassVar[tuple[str, ...]]
    """The endings of this API's paths. The first ending is used when a call goes to another upstream."""
    key_header: ClassVar[str] = "authorization"
    """The header for the API key. In `authorization`, the key follows `Bearer`."""
    default_headers: ClassVar[Headers] = ()
    """The headers that every request must have."""
    protocol_headers: ClassVar[tuple[str, ...]] = ()
    """The headers that change how the provider reads a body, and so must be sent with the body."""
    essential_headers: ClassVar[tuple[str, ...]] = ()
    """The headers on which the answer depends, and which a translation cannot carry."""
    has_model_in_body: ClassVar[bool] = True

    def matches(self, request: Request, path: str) -> bool:
        """Whether a POST request is a call of this API. `path` is its `paths.bare_path`."""
        return path.endswith(self.path_suffixes)

    def complete_url(self, address: str) -> str:
        """Turn the address of this API's server into a URL, if its clients accept a shorter form."""
        return address

    def is_offered_at(self, base_url: str) -> bool:
        """Whether this API can be reached under a base URL that leads to its maker's server."""
        return True

    def model_in_path(self, request: Request) -> str | None:
        return paths.model_in_path(request)

    def retarget_path(self, path: str, model: str, other_base_url: str | None) -> str:
        """Rewrite a path so that it calls another model.

        `other_base_url` is set if the call goes to an upstream that the caller did not name. The prefixes of the
        caller's path do not apply to that upstream, so the path is rebuilt.
        """
        if other_base_url is None:
            return paths.replace_model(path, model)
        endpoint, _, query = path.partition("?")
        base_path = urlsplit(other_base_url).path.rstrip("/")
        return paths.add_portable_query(self.build_endpoint(base_path, endpoint, model), query)

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        """Build the path to append to a base URL that ends in `base_path`. `original` is the caller's path."""
        if base_path:
            return self.path_suffixes[0]
        return paths.version_prefix(original) + self.path_suffixes[0]

    # Reading requests

    prompt_fields: ClassVar[Mapping[str, ItemParser]]
    """The top-level fields that hold messages or tools, each with its parser. System text comes first."""
    option_fields: ClassVar[frozenset[str]] = options.PROMPT_OPTION_FIELDS
    """The other top-level fields that `build_prompt` is given."""
    flags_tool_errors: ClassVar[bool] = False
    """Whether a tool result has a field that marks it as an error."""
    credential_marker: ClassVar[bytes | None] = None
    """A byte string that marks a body that may hold credentials for other services. A body without the marker is not
    searched.
    """

    def parse_field(self, name: str, value: Any) -> list[Message | Tool]:
        """Parse the value of a prompt field, which may be one item or a list of them."""
        return parse_items(self.prompt_fields[name], value)

    def build_prompt(
        self, request: Request, fields: Json, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Prompt:
        """Combine a request's parsed messages and tools with its `option_fields`."""
        user, session = options.find_user_and_session(fields)
        return Prompt(
            model=optional_str(fields.get("model")) or self.model_in_path(request),
            messages=messages,
            tools=tools,
            continues=optional_str(fields.get("previous_response_id")) or options.find_previous_message_id(fields),
            conversation=options.find_conversation_id(fields),
            user=user,
            session=session,
            max_output_tokens=options.find_output_limit(fields),
            needs_a_tool=options.requires_tool_call(fields),
            forces_a_tool=options.forces_one_tool(fields, len(tools)),
            hidden_tools=options.has_hidden_tools(fields),
        )

    def asks_for_stream(self, request: Request, fields: Json) -> bool:
        """Whether a request wants its response as a stream. `fields` has the body's `stream`."""
        return fields.get("stream") is True or paths.streams_by_path(request)

    def without_volatile_fields(self, body: Json) -> Json:
        """Remove whatever clients change on every request, so that a replay can match the request. `body` may be
        modified.
        """
        return body

    # Reading responses

    output_field: ClassVar[str]
    """A top-level field that this API's responses have. A response with no output and without this field is treated as
    an error.
    """
    terminal_pattern: ClassVar[re.Pattern[bytes] | None] = None
    """Marks the event after which a client may stop reading a stream."""
    delta_reader_class: ClassVar[type[DeltaReader]] = DeltaReader
    """Reads a stream's output as it arrives, so that it can be translated without waiting for its end."""

    @abstractmethod
    def parse_response(self, document: Json) -> ModelResponse:
        """Parse a response that was not streamed."""

    @abstractmethod
    def parse_stream(self, events: list[Json]) -> ModelResponse:
        """Assemble a response from the events of a stream, which may have been cut anywhere."""

    @abstractmethod
    def has_output(self, event: Json) -> bool:
        """Whether a stream event carries output. The first such event gives the time to the first token."""

    def is_stream(self, body: bytes) -> bool:
        return streams.is_stream(body)

    def iter_events(self, body: bytes) -> Iterator[streams.JsonEvent]:
        """Split a stream into events. The default reads server-sent events and JSON arrays."""
        return streams.iter_json_events(body)

    def create_splitter(self) -> EventSplitter:
        """Return an object that cuts this API's stream into whole events as it arrives."""
        return streams.SseSplitter()

    # Usage, prices and telemetry

    price_list_id: ClassVar[str | None] = "openai"
    """The maker's id in genai-prices. Its prices apply if the upstream's host has no prices of its own.

    It is None for a server that users run themselves, where a model's name says nothing about its price.
    """
    model_pattern: ClassVar[re.Pattern[str] | None] = None
    """The form of the maker's model names, if nobody else uses it. Its prices then apply to such a name in any API."""
    has_explicit_cache: ClassVar[bool] = False
    """Whether the provider caches only what a request marks for caching, and reports how many tokens it cached."""
    streams_usage_on_request: ClassVar[bool] = False
    """Whether a stream reports its usage only if the request asks for that."""
    otel_operation: ClassVar[str] = "chat"
    """OpenTelemetry's `gen_ai.operation.name`."""
    otel_api_type: ClassVar[str | None] = None
    """OpenTelemetry's `openai.api.type`."""

    def list_billed_models(self, reported: str | None, requested: str | None) -> tuple[str, ...]:
        """List the names under which to look for a call's price, the most exact first."""
        return tuple(filter(None, [reported, requested]))

    def omits_stream_usage(self, body: Json) -> bool:
        """Whether a request asks for a stream that will not report its usage."""
        return False

    def with_stream_usage(self, body: Json) -> Json:
        """Copy a request, and make it ask for the usage of its stream."""
        return body

    def request_stream_usage(self, body: bytes) -> bytes | None:
        """Like `with_stream_usage`, but keep the other bytes if possible. Returns None if no change is needed."""
        return None

    # History that the provider keeps

    keeps_history: ClassVar[bool] = False
    """Whether a request can name an earlier response in place of repeating the history."""
    stores_every_response: ClassVar[bool] = False
    """Whether the provider keeps a response without being asked to. A client fetches it with `/ID` after the path."""
    continuation_field: ClassVar[str] = "previous_response_id"
    """The field that names the earlier response, for messages to the user."""
    inherited_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that the provider keeps along with the history."""

    def may_store_response(self, request_body: bytes) -> bool:
        """Whether a later request may be able to continue from this request's response."""
        return self.stores_every_response

    def find_history_id(self, body: Json) -> str | None:
        """Return the id of the response or conversation that a request continues."""
        return None

    def describe_unrecorded_context(self, body: Json) -> str | None:
        """Describe any context that the request relies on and that no recording can hold."""
        return None

    # Writing errors

    def error_body(self, status: int, code: str, message: str) -> bytes:
        """Write an error of Playhead's own in the shape that this API's SDKs show to their users."""
        return jsontext.dumps(self.build_error(status, code, f"playhead: {message}"))

    def build_error(self, status: int, code: str, message: str) -> Json:
        return {"error": {"message": message, "type": error_type(status), "param": None, "code": code}}

    def error_event(self, error_body: bytes) -> bytes:
        """Wrap an `error_body` in the event with which this API's streams fail."""
        return b"data: %b\n\n" % error_body

    def error_as_response(self, status: int, error: Json) -> tuple[int, Json]:
        """Return the status and body that a stream's error would have had, if it had come before the stream began."""
        return status, {"error": error}

    # Writing requests and responses

    translation_class: ClassVar["type[Translation] | None"] = None
    """The class that writes this API. Without such a class, calls can be replayed, but not edited or sent to another
    model.
    """

    @functools.cached_property
    def translation(self) -> "Translation | None":
        if self.translation_class is None:
            return None
        return self.translation_class(self)

    def translation_for(self, body: Json) -> "Translation | None":
        """Return the translation that edits this request and writes its response. An API that has several forms of
        request tells them apart here.
        """
        return self.translation


def parse_items(parse_item: ItemParser, value: Any) -> list[Message | Tool]:
    """Apply a parser to one item, or to each item of a list."""
    items: list[Message | Tool] = []
    for element in wrap_in_list(value):
        items.extend(parse_item(element))
    return items


def error_type(status: int) -> str:
    """Name the kind of an error as OpenAI and Anthropic do."""
    return "api_error" if status >= 500 else "invalid_request_error"
