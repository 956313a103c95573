"""Writes Anthropic's Messages API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas.exchange import Headers, get_header
from playhead.schemas.messages import (
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.steps import Usage
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.translation.base import SAMPLING_PARAMETERS, TOOL_CHOICES, Translation
from playhead.wire.translation.history import (
    FOREIGN_THINKING,
    SYSTEM_AS_USER,
    arguments_as_object,
    group_by_speaker,
    json_instruction,
    split_system,
)
from playhead.wire.translation.json_schemas import SchemaMerger, map_subschemas, to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    drop_nulls,
    first_count,
    optional_str,
    pop_path,
)

VERSION_HEADER = "anthropic-version"
DEFAULT_VERSION = "2023-06-01"
"""The version of the API that accepts sampling parameters."""
UNKNOWN_USAGE = {"input_tokens": 0, "output_tokens": 0}
"""The usage with which a translated stream opens. Clients require numbers there, and the real ones come last."""

_FIRST_VERSION_WITHOUT_SAMPLING = "2026-10-21"
_DEFAULT_OUTPUT_LIMIT = 8192
_PLACEHOLDER_SIGNATURE = "playhead"  # for the thinking of another provider's model
_STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "filter": "refusal"}
_UNSUPPORTED_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
)
_SUPPORTED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")


class AnthropicStreamWriter(StreamWriter):
    """Writes a Messages stream.

    A text block opens only once it has more than whitespace, since Anthropic refuses a blank block in a history.
    """

    def __init__(self, translation: Translation, opening: OutgoingResponse) -> None:
        super().__init__(translation, opening)
        self._index = 0
        self._is_open = False
        self._held: list[str] = []

    def start(self) -> Iterator[Json]:
        message = self.translation.write_response(self.opening)
        yield {"type": "message_start", "message": message | {"stop_reason": None, "usage": UNKNOWN_USAGE}}

    def open_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        self._held = []
        if isinstance(part, ToolCallPart):
            yield self._open_block({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
        elif isinstance(part, ThinkingPart):
            yield self._open_block({"type": "thinking", "thinking": "", "signature": ""})

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterator[Json]:
        if isinstance(part, ToolCallPart):
            yield self._write_delta(type="input_json_delta", partial_json=fragment)
        elif isinstance(part, ThinkingPart):
            yield self._write_delta(type="thinking_delta", thinking=fragment)
        elif self._is_open:
            yield self._write_delta(type="text_delta", text=fragment)
        elif fragment.strip():
            yield self._open_block({"type": "text", "text": ""})
            yield self._write_delta(type="text_delta", text="".join(self._held) + fragment)
        else:
            self._held.append(fragment)

    def close_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        if not self._is_open:
            return
        if isinstance(part, ThinkingPart):
            yield self._write_delta(type="signature_delta", signature=part.signature or _PLACEHOLDER_SIGNATURE)
        yield {"type": "content_block_stop", "index": self._index}
        self._is_open = False
        self._index += 1

    def write_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        if isinstance(part, ToolCallPart):
            part = replace(part, arguments=as_dict(part.arguments))
        return super().write_part(index, part)

    def finish(self, outgoing: OutgoingResponse) -> Iterator[Json]:
        message = self.translation.write_response(outgoing)
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _open_block(self, block: Json) -> Json:
        self._is_open = True
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _write_delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


class AnthropicTranslation(Translation):
    """Writes requests and responses of the Messages API."""

    essential_fields = ("mcp_servers", "container", "thread")
    stream_writer_class = AnthropicStreamWriter
    history_field = "messages"
    system_fields = ("system",)
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "top_k": "top_k",
        "max_tokens": "max_tokens",
        "stop": "stop_sequences",
    }
    call_id_pattern = r"[A-Za-z0-9_-]+"

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        choice = as_dict(body.pop("tool_choice", None))
        if choice.get("disable_parallel_tool_use"):
            request = replace(request, parallel_calls=False)
        if output_format := as_dict(pop_path(body, "output_config.format") or body.pop("output_format", None)):
            request = replace(request, json_format=JsonFormat(as_dict(output_format.get("schema")) or None))
        return replace(
            request,
            tool_choice=TOOL_CHOICES.get(as_str(choice.get("type"))),
            forced_tool=optional_str(choice.get("name")),
            wants_thinking=as_dict(body.get("thinking")).get("type") not in (None, "disabled"),
        )

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        system, messages = split_system(request.messages)
        if request.json_format and not request.json_format.schema:
            changes.adapted("JSON is asked for in the system prompt, since Anthropic has no JSON mode without a schema")
            system = f"{system}\n\n{json_instruction()}".lstrip()
        if request.strict_tools:
            changes.dropped("strict on tools, since Anthropic allows other schemas with it")
        items = self.write_items(messages, changes)
        _trim_prefill(items)
        if system and not items:
            changes.adapted(SYSTEM_AS_USER)
            items = [self.write_user_text(system)]
            system = ""
        return drop_nulls(
            system=system or None,
            messages=items,
            tools=[_write_tool(tool, changes) for tool in request.tools] or None,
            tool_choice=_write_tool_choice(request),
            output_config=_write_output_config(request.json_format, changes),
            stream=request.streams or None,
        )

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items = []
        for turn in group_by_speaker(messages, changes):
            if blocks := _write_blocks(turn.parts, changes):
                items.append({"role": turn.role, "content": blocks})
        return items

    def add_system_prompt(self, body: Json, system: str) -> Json:
        # These blocks have no prompt, but may hold Claude Code's attribution.
        if blocks := as_list(body.get("system")):
            return body | {"system": [*blocks, {"type": "text", "text": system}]}
        return super().add_system_prompt(body, system)

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        blocks = as_dicts(item.get("content"))
        kept = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking")]
        if kept == blocks:
            return item
        changes.dropped(FOREIGN_THINKING)
        return item | {"content": kept} if kept else None

    def is_translated_item(self, item: Json) -> bool:
        return any(block.get("signature") == _PLACEHOLDER_SIGNATURE for block in as_dicts(item.get("content")))

    def headers_for_parameters(
        self, headers: Headers, parameters: Mapping[str, Any], changes: RequestChanges
    ) -> Headers:
        sets_sampling = any(parameters.get(name) is not None for name in SAMPLING_PARAMETERS)
        if not sets_sampling or _find_version(headers) < _FIRST_VERSION_WITHOUT_SAMPLING:
            return headers
        changes.adapted(f"Anthropic's API is called in version {DEFAULT_VERSION}, which has sampling")
        return tuple((dict(headers) | {VERSION_HEADER: DEFAULT_VERSION}).items())

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        body = super().fit_request(body, model, headers, changes)
        if body.get("max_tokens") is None:
            changes.adapted(f"max_tokens is set to {_DEFAULT_OUTPUT_LIMIT:,}, since Anthropic requires one")
            body["max_tokens"] = _DEFAULT_OUTPUT_LIMIT

        version = _find_version(headers)
        if version >= _FIRST_VERSION_WITHOUT_SAMPLING:
            for name in SAMPLING_PARAMETERS:
                if body.pop(name, None) is not None:
                    changes.dropped(f"{name}, which Anthropic's API no longer takes in version {version[:20]}")

        stops = as_list(body.get("stop_sequences"))
        visible_stops = [stop for stop in stops if as_str(stop).strip()]
        if visible_stops != stops:
            changes.dropped("a stop sequence that is only whitespace, which Anthropic refuses")
            self.set_parameter(body, "stop", visible_stops or None, changes)

        if first_count(body.get("temperature")) and body["temperature"] > 1:
            changes.adapted("temperature is lowered to 1, the most that Anthropic takes")
            body["temperature"] = 1
        return body

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        response = outgoing.response
        return {
            "id": f"msg_{response.id}",
            "type": "message",
            "role": "assistant",
            "model": response.model,
            "content": _write_blocks(response.message.parts, RequestChanges()),
            "stop_reason": "refusal" if outgoing.is_refusal else outgoing.finish_reason_in(_STOP_REASONS),
            "stop_sequence": None,
            "usage": _write_usage(response.usage),
        }


def _find_version(headers: Headers) -> str:
    """Return the version that a request names. Versions are dates, so they can be compared as strings."""
    return get_header(headers, VERSION_HEADER) or ""


def _trim_prefill(items: list[Json]) -> None:
    """Strip trailing whitespace from a final assistant message, because Anthropic refuses to continue such text."""
    if not items or items[-1]["role"] != "assistant":
        return
    last_block = items[-1]["content"][-1]
    if "text" in last_block:
        last_block["text"] = last_block["text"].rstrip()


def _write_blocks(parts: Sequence[Part], changes: RequestChanges) -> list[Json]:
    return list(filter(None, (_write_block(part, changes) for part in parts)))


def _write_block(part: Part, changes: RequestChanges) -> Json | None:
    match part:
        case TextPart(text) | RefusalPart(text) if text.strip():
            return {"type": "text", "text": text}
        case ThinkingPart():
            return {"type": "thinking", "thinking": part.text, "signature": part.signature or _PLACEHOLDER_SIGNATURE}
        case ToolCallPart():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_as_object(part, changes)}
        case ToolResultPart():
            return _write_tool_result(part, changes)
        case MediaPart():
            return _write_attachment(part, changes)
        case OtherPart():
            return dict(part.value)
    return None


def _write_tool_result(result: ToolResultPart, changes: RequestChanges) -> Json:
    content: str | list[Json] = result.text
    if result.media:
        content = _write_blocks([TextPart(result.text), *result.media], changes)
    return drop_nulls(type="tool_result", tool_use_id=result.call_id, content=content, is_error=result.is_error or None)


def _write_attachment(media: MediaPart, changes: RequestChanges) -> Json | None:
    if media.media_type.startswith("image"):
        block_type = "image"
    elif media.media_type in ("application/pdf", "file", "document"):
        block_type = "document"
    else:
        changes.lost(f"an attachment ({media.media_type[:100]}) that Anthropic's API cannot carry")
        return None
    if not media.data:
        return {"type": block_type, "source": {"type": "url", "url": media.url}}
    source = {"type": "base64", "media_type": media.media_type.replace("jpg", "jpeg"), "data": media.data}
    return {"type": block_type, "source": source}


def _write_tool(tool: Tool, changes: RequestChanges) -> Json:
    schema = to_object_schema(tool.parameters, changes)
    return drop_nulls(name=tool.name, description=tool.description or None, input_schema=schema)


def _write_tool_choice(request: ModelRequest) -> Json | None:
    choice: Json
    if request.forced_tool:
        choice = {"type": "tool", "name": request.forced_tool}
    elif request.tool_choice == "required":
        choice = {"type": "any"}
    elif request.tool_choice or request.parallel_calls is False:
        choice = {"type": request.tool_choice or "auto"}
    else:
        return None
    if request.parallel_calls is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _write_output_config(json_format: JsonFormat | None, changes: RequestChanges) -> Json | None:
    if json_format is None or not json_format.schema:
        return None
    return {"format": {"type": "json_schema", "schema": to_anthropic_schema(json_format.schema, changes)}}


def _write_usage(usage: Usage) -> Json:
    """Write a usage in Anthropic's format, where `input_tokens` leaves out what was read from the cache or written to
    it.
    """
    uncached_tokens = usage.input_tokens
    if uncached_tokens is not None:
        uncached_tokens = max(0, uncached_tokens - (usage.cached_tokens or 0) - (usage.cache_write_tokens or 0))
    return drop_nulls(
        input_tokens=uncached_tokens,
        output_tokens=usage.output_tokens,
        cache_read_input_tokens=usage.cached_tokens,
        cache_creation_input_tokens=usage.cache_write_tokens,
        output_tokens_details=drop_nulls(thinking_tokens=usage.reasoning_tokens) or None,
    )


def to_anthropic_schema(root: Json, changes: RequestChanges) -> Any:
    """Rewrite the schema of an answer for Anthropic, which takes only closed objects and few constraints."""
    merger = SchemaMerger(root)

    def convert(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if len(as_dicts(schema.get("allOf"))) > 1:  # If each part forbade extra keys, no value would fit all.
            changes.adapted("allOf in the answer's schema is merged into one object, for Anthropic")
            schema = merger.merge(schema)
        converted = map_subschemas(schema, convert)
        _restrict_keywords(converted, changes)
        return converted

    return convert(root)


def _restrict_keywords(schema: Json, changes: RequestChanges) -> None:
    """Change the keywords of one schema in place. The schemas inside it are not touched."""
    if "format" in schema and schema["format"] not in _SUPPORTED_FORMATS:
        changes.dropped(f"the format {as_str(schema.pop('format'))[:100]} in a schema, which Anthropic does not take")
    if "oneOf" in schema:
        changes.adapted("oneOf in the answer's schema became anyOf, for Anthropic")
        schema["anyOf"] = schema.pop("oneOf")
    if isinstance(schema.get("additionalProperties"), dict):
        changes.dropped("the free keys of an object in the answer's schema, which Anthropic cannot be asked for")

    unsupported = list(_UNSUPPORTED_KEYWORDS)
    if schema.get("minItems") not in (0, 1):
        unsupported.append("minItems")
    for keyword in unsupported:
        if keyword in schema:
            del schema[keyword]
            changes.dropped(f"{keyword} in the answer's schema, which Anthropic does not take")

    is_object = schema.get("type") == "object" or "properties" in schema
    if is_object and schema.get("additionalProperties") is not False:
        changes.adapted("the objects of the answer's schema allow no further properties, as Anthropic requires")
        schema["additionalProperties"] = False
