"""Reads and writes the form in which a model call is stored when it came as an OpenTelemetry span.

No server speaks this API. Its messages are those of OpenTelemetry's GenAI conventions:

    request   {"model", "messages": [{"role", "parts"}], "tools": [{"name", "parameters"}], "temperature", ...}
    response  {"id", "model", "output": [{"role", "parts"}], "finish_reason", "usage": {"input_tokens", ...}}

The tool choice and the output format are written as in Chat Completions.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from playhead.schemas.messages import (
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.steps import Usage
from playhead.wire.errors import parse_error
from playhead.wire.neutral import ModelRequest, ModelResponse, OutgoingResponse, RequestChanges
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.openai_common import parse_json_format, parse_role, parse_tool, take_tool_options
from playhead.wire.translation.base import PARAMETERS, Translation
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    build_other_part,
    drop_nulls,
    first_count,
    optional_str,
    parse_arguments,
    parse_media_url,
    to_text,
)

CHAT_PATH = "/_span/chat"
EMBEDDINGS_PATH = "/_span/embed"

_FINISH_REASONS = {"stop": "stop", "calls": "tool_call", "length": "length", "filter": "content_filter"}


def _parse_message(value: Any) -> list[Message]:
    message = as_dict(value)
    if not message:
        return []
    parts = [part for part in map(_parse_part, as_dicts(message.get("parts"))) if part]
    # Some instrumentations put tool results in a user's message, even together with the user's own words.
    results = tuple(part for part in parts if isinstance(part, ToolResultPart))
    others = tuple(part for part in parts if not isinstance(part, ToolResultPart))
    role = message.get("role")
    if not results:
        return [Message(parse_role("assistant" if role == "model" else role), others)]
    if not others:
        return [Message("tool", results)]
    return [Message("tool", results), Message("user", others)]


def _parse_part(part: Json) -> Part | None:
    text = as_str(part.get("content"))
    media_type = as_str(part.get("mime_type")) or as_str(part.get("modality")) or "file"
    match part.get("type"):
        case "text":
            return TextPart(text) if text else None
        case "reasoning" | "thinking":
            return ThinkingPart(text)
        case "refusal":
            return RefusalPart(text)
        case "tool_call":
            arguments = parse_arguments(part.get("arguments"))
            return ToolCallPart(optional_str(part.get("id")), as_str(part.get("name")), arguments)
        case "tool_call_response":
            result = to_text(part.get("response", part.get("result")))
            is_error = part.get("is_error") is True
            return ToolResultPart(optional_str(part.get("id")), result, optional_str(part.get("name")), is_error)
        case "blob" if text:
            return MediaPart(media_type, data=text)
        case "uri":
            return parse_media_url(media_type, part.get("uri"))
    return build_other_part(part)


def _write_message(message: Message) -> Json:
    return {"role": message.role, "parts": [_write_part(part) for part in message.parts]}


def _write_part(part: Part) -> Any:
    match part:
        case TextPart():
            return {"type": "text", "content": part.text}
        case ThinkingPart():
            return {"type": "reasoning", "content": part.text}
        case RefusalPart():
            return {"type": "refusal", "content": part.text}
        case ToolCallPart():
            return drop_nulls(type="tool_call", id=part.id, name=part.name, arguments=part.arguments)
        case ToolResultPart():
            result = drop_nulls(type="tool_call_response", id=part.call_id, name=part.name, response=part.text)
            return result | drop_nulls(is_error=part.is_error or None)
        case MediaPart(data=None):
            return {"type": "uri", "mime_type": part.media_type, "uri": part.url}
        case MediaPart():
            return {"type": "blob", "mime_type": part.media_type, "content": part.data}
        case OtherPart():
            return part.value


class OtelTranslation(Translation):
    """Lets a replay continue a conversation that came as spans. Each request is then translated for its model."""

    history_field = "messages"
    parameter_paths: ClassVar[dict[str, str]] = {name: name for name in PARAMETERS}

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        json_format = parse_json_format(body.pop("response_format", None))
        return replace(take_tool_options(request, body), json_format=json_format)

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        tools = [
            drop_nulls(name=tool.name, description=tool.description, parameters=tool.parameters)
            for tool in request.tools
        ]
        return drop_nulls(messages=self.write_items(request.messages, changes), tools=tools or None)

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        return [_write_message(message) for message in messages]

    def write_user_text(self, text: str) -> Json:
        return _write_message(Message("user", (TextPart(text),)))

    def add_system_prompt(self, body: Json, system: str) -> Json:
        return self.with_history(
            body, [_write_message(Message("system", (TextPart(system),))), *self.get_history(body)]
        )

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        response = outgoing.response
        return drop_nulls(
            id=response.id,
            model=response.model,
            output=[_write_message(response.message)],
            finish_reason=outgoing.finish_reason_in(_FINISH_REASONS),
            usage=drop_nulls(**asdict(response.usage)),
        )


class OtelProvider(Provider):
    """A model's turn, as a span reports it."""

    name = "otel"
    is_callable = False
    path_suffixes: ClassVar[tuple[str, ...]] = (CHAT_PATH,)
    prompt_fields: ClassVar[dict[str, ItemParser]] = {"messages": _parse_message, "tools": parse_tool}
    output_field = "output"
    translation_class: ClassVar[type[Translation] | None] = OtelTranslation

    def parse_response(self, document: Json) -> ModelResponse:
        parts: list[Part] = []
        for choice in as_dicts(document.get("output"))[:1]:
            for message in _parse_message(choice):
                parts += message.parts
        usage = as_dict(document.get("usage"))
        return ModelResponse(
            id=optional_str(document.get("id")),
            model=optional_str(document.get("model")),
            message=Message("assistant", tuple(parts)),
            finish_reason=optional_str(document.get("finish_reason")),
            usage=Usage(**{name: first_count(usage.get(name)) for name in Usage.__struct_fields__}),
            error=parse_error(document),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        return self.parse_response(events[-1] if events else {})

    def has_output(self, event: Json) -> bool:
        return bool(event.get("output"))


class OtelEmbeddingsProvider(OtelProvider):
    """A call for embeddings, as a span reports it. The vectors are not kept."""

    name = "otel-embeddings"
    is_embedding = True
    path_suffixes = (EMBEDDINGS_PATH,)
    otel_operation = "embeddings"
    translation_class = None
