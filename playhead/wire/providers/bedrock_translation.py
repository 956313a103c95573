"""Writes Amazon Bedrock's Converse API, and Claude's own bodies as Bedrock's InvokeModel takes them.

A request from another API is always written for Converse, which every model on Bedrock accepts.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers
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
from playhead.wire import frames
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.providers.anthropic_translation import AnthropicTranslation, to_anthropic_schema
from playhead.wire.translation.base import TOOL_CHOICES, Framing, Translation, hash_name
from playhead.wire.translation.history import (
    FOREIGN_THINKING,
    SYSTEM_AS_USER,
    arguments_as_object,
    group_by_speaker,
    json_instruction,
    split_system,
)
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    drop_nulls,
    first_count,
    optional_str,
    pop_path,
    sum_known,
    to_text,
    without_keys,
)

VERSION_FIELD = "anthropic_version"
"""The field that Claude's own body must have, and that a Converse body does not have."""
MODEL_ID = re.compile(r"(?:[a-z-]+\.)?(?P<maker>[a-z]+(?:21)?)\.[a-z][\w.:-]*")
"""The id of a model, such as `amazon.nova-pro-v1:0`. That of an inference profile starts with a place, as in `eu.`."""

_STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "filter": "content_filtered"}
_IMAGE_FORMATS = ("png", "jpeg", "gif", "webp")
_EMPTY_RESULT = "(an empty result)"
_CLAUDE_FIELDS = ("thinking", "anthropic_beta", "output_config", "top_k")


def find_model_id(name: str) -> str | None:
    """Return the id in a model's name or ARN. It is None if the name hides the model, as an application's profile or a
    provisioned model does.
    """
    resource = name.rpartition("/")[2]
    return resource if MODEL_ID.fullmatch(resource) else None


def may_be_made_by(name: str, *makers: str) -> bool:
    """Whether a model is from one of these makers, or has a name that does not tell."""
    model = MODEL_ID.fullmatch(name.rpartition("/")[2])
    return model is None or model["maker"] in makers


class InvokeTranslation(AnthropicTranslation):
    """Edits and answers Claude's own requests. They differ from Anthropic's only in how they are sent."""

    stream_content_type = frames.CONTENT_TYPE

    def suits(self, model: str) -> bool:
        return may_be_made_by(model, "anthropic")

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        body.pop(VERSION_FIELD, None)
        return super().take_options(request, body)

    def encode_event(self, event: Json) -> bytes:
        return frames.encode_event(frames.CHUNK, jsontext.dumps(event))


class ConverseStreamWriter(StreamWriter):
    """Writes the events of ConverseStream. Only a tool call has an event for its start."""

    def start(self) -> Iterable[Json]:
        return [{"messageStart": {"role": "assistant"}}]

    def open_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        if isinstance(part, ToolCallPart):
            start = {"toolUse": {"toolUseId": part.id, "name": part.name}}
            yield {"contentBlockStart": {"contentBlockIndex": index, "start": start}}

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterable[Json]:
        delta: Json = {"text": fragment}
        if isinstance(part, ToolCallPart):
            delta = {"toolUse": {"input": fragment}}
        elif isinstance(part, ThinkingPart):
            delta = {"reasoningContent": delta}
        return [{"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}]

    def close_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        return [{"contentBlockStop": {"contentBlockIndex": index}}]

    def finish(self, outgoing: OutgoingResponse) -> Iterable[Json]:
        document = self.translation.write_response(outgoing)
        yield {"messageStop": {"stopReason": document["stopReason"]}}
        yield {"metadata": without_keys(document, "output", "stopReason")}


class ConverseTranslation(Translation):
    """Writes requests and responses of Converse and ConverseStream."""

    history_field = "messages"
    system_fields = ("system",)
    essential_fields = ("guardrailConfig", "promptVariables")
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "inferenceConfig.temperature",
        "top_p": "inferenceConfig.topP",
        "max_tokens": "inferenceConfig.maxTokens",
        "stop": "inferenceConfig.stopSequences",
    }
    call_id_pattern = r"[A-Za-z0-9_-]{1,64}"
    stream_content_type = frames.CONTENT_TYPE
    stream_writer_class = ConverseStreamWriter

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        tool_config = as_dict(body.get("toolConfig"))
        specs = [as_dict(tool.get("toolSpec")) for tool in as_dicts(tool_config.get("tools"))]
        choice = as_dict(tool_config.get("toolChoice"))
        text_format = as_dict(pop_path(body, "outputConfig.textFormat"))
        if definition := as_dict(as_dict(text_format.get("structure")).get("jsonSchema")):
            schema = as_dict(jsontext.loads_or_none(as_str(definition.get("schema"))))
            name = as_str(definition.get("name")) or "response"
            request = replace(request, json_format=JsonFormat(schema or None, name))
        thinking = as_dict(as_dict(body.get("additionalModelRequestFields")).get("thinking"))
        return replace(
            request,
            strict_tools=frozenset(as_str(spec.get("name")) for spec in specs if spec.get("strict") is True),
            tool_choice=TOOL_CHOICES.get(next(iter(choice), "")),
            forced_tool=optional_str(as_dict(choice.get("tool")).get("name")),
            wants_thinking=thinking.get("type") not in (None, "disabled"),
        )

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        system, messages = split_system(request.messages)
        if request.json_format and not request.json_format.schema:
            changes.adapted("JSON is asked for in the system prompt, since Bedrock has no JSON mode without a schema")
            system = f"{system}\n\n{json_instruction()}".lstrip()
        if not request.tools:
            messages = [_with_tool_traffic_as_text(message, changes) for message in messages]
        items = self.write_items(messages, changes)
        if system and not items:
            changes.adapted(SYSTEM_AS_USER)
            items = [self.write_user_text(system)]
            system = ""
        if items and items[0]["role"] != "user":
            changes.adapted("a user's message is put before the assistant's first, as Bedrock requires")
            items.insert(0, self.write_user_text("."))
        return drop_nulls(
            system=[{"text": system}] if system else None,
            messages=items,
            toolConfig=_write_tool_config(request, changes),
            outputConfig=_write_output_config(request.json_format, changes),
        )

    def request_path(self, framing: Framing) -> str:
        return "/model/MODEL/converse" if framing == "json" else "/model/MODEL/converse-stream"

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items = []
        for turn in group_by_speaker(messages, changes):
            if blocks := _write_blocks(turn.parts, changes):
                items.append({"role": turn.role, "content": blocks})
        return items

    def write_user_text(self, text: str) -> Json:
        return {"role": "user", "content": [{"text": text}]}

    def add_system_prompt(self, body: Json, system: str) -> Json:
        return body | {"system": [{"text": system}]}

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        blocks = as_dicts(item.get("content"))
        kept = [block for block in blocks if "reasoningContent" not in block]
        if kept == blocks:
            return item
        changes.dropped(FOREIGN_THINKING)
        return item | {"content": kept} if kept else None

    def is_translated_item(self, item: Json) -> bool:
        parts = [part for message in self.parse_history(item) for part in message.parts]
        return any(isinstance(part, ThinkingPart) and not part.signature for part in parts)

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        body = super().fit_request(body, model, headers, changes)
        if not may_be_made_by(model, "anthropic", "amazon"):
            body = _map_blocks(body, lambda block: _for_basic_model(block, changes))
        if not may_be_made_by(model, "anthropic"):
            for name in _CLAUDE_FIELDS:
                if name in as_dict(body.get("additionalModelRequestFields")):
                    pop_path(body, f"additionalModelRequestFields.{name}")
                    changes.dropped(f"additionalModelRequestFields.{name}, which is for Claude")
        temperature = as_dict(body.get("inferenceConfig")).get("temperature", 0)
        if first_count(temperature) and temperature > 1:
            changes.adapted("temperature is lowered to 1, the most that Bedrock takes")
            self.set_parameter(body, "temperature", 1, changes)
        return body

    def fit_call_ids(self, body: Json, model: str, changes: RequestChanges) -> Json:
        def fit(block: Json) -> Json:
            for kind in block.keys() & {"toolUse", "toolResult"}:
                fields = as_dict(block[kind])
                call_id = self.fit_call_id(as_str(fields.get("toolUseId")), model)
                if call_id != fields.get("toolUseId"):
                    changes.adapted("the ids of tool calls are rewritten in a form that the model's API takes")
                    return block | {kind: fields | {"toolUseId": call_id}}
            return block

        return _map_blocks(body, fit)

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        content = _write_blocks(outgoing.response.message.parts, RequestChanges())
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "content_filtered" if outgoing.is_refusal else outgoing.finish_reason_in(_STOP_REASONS),
            "usage": _write_usage(outgoing.response.usage),
            "metrics": {"latencyMs": 0},  # Clients such as LangChain require it.
        }

    def encode_event(self, event: Json) -> bytes:
        [(event_type, fields)] = event.items()
        return frames.encode_event(event_type, jsontext.dumps(fields))


def _map_blocks(body: Json, change: Callable[[Json], Json | None]) -> Json:
    """Copy a body with each block of its system prompt, messages and tools changed. None removes a block."""

    def change_field(holder: Json, name: str) -> Json:
        if name not in holder:
            return dict(holder)
        return holder | {name: list(filter(None, map(change, as_dicts(holder[name]))))}

    body = change_field(body, "system")
    if "messages" in body:
        body["messages"] = [change_field(item, "content") for item in as_dicts(body["messages"])]
    if "toolConfig" in body:
        body["toolConfig"] = change_field(as_dict(body["toolConfig"]), "tools")
    return body


def _for_basic_model(block: Json, changes: RequestChanges) -> Json | None:
    """Remove what Bedrock offers only for Claude and Nova."""
    if "cachePoint" in block:
        changes.dropped("the cache points, which the model does not take")
        return None
    block = dict(block)
    if pop_path(block, "toolResult.status") == "error":
        changes.dropped("the mark on a tool's result that it is an error, which the model does not take")
    return block


def _with_tool_traffic_as_text(message: Message, changes: RequestChanges) -> Message:
    """Turn calls and results into text, since Bedrock refuses them in a request that offers no tools."""
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolCallPart):
            parts.append(TextPart(f"I called {part.name} with {to_text(part.arguments)}."))
        elif isinstance(part, ToolResultPart):
            parts += [TextPart(f"{part.name} returned: {part.text}"), *part.media]
        else:
            parts.append(part)
    if message.calls or message.results:
        changes.adapted("earlier tool calls are sent as text, since the request offers no tools")
    return Message(message.role, tuple(parts))


def _write_blocks(parts: Sequence[Part], changes: RequestChanges) -> list[Json]:
    return list(filter(None, (_write_block(part, changes) for part in parts)))


def _write_block(part: Part, changes: RequestChanges) -> Json | None:
    match part:
        case TextPart(text) | RefusalPart(text) if text.strip():
            return {"text": text}
        case ThinkingPart("", signature) if signature:
            return {"reasoningContent": {"redactedContent": signature}}
        case ThinkingPart(text, signature) if text:
            return {"reasoningContent": {"reasoningText": drop_nulls(text=text, signature=signature)}}
        case ToolCallPart():
            return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments_as_object(part, changes)}}
        case ToolResultPart():
            content = _write_blocks([TextPart(part.text), *part.media], changes) or [{"text": _EMPTY_RESULT}]
            status = "error" if part.is_error else None
            return {"toolResult": drop_nulls(toolUseId=part.call_id, content=content, status=status)}
        case MediaPart():
            return _write_attachment(part, changes)
        case OtherPart():
            return dict(part.value)
    return None


def _write_attachment(media: MediaPart, changes: RequestChanges) -> Json | None:
    if not media.data:
        changes.lost("an attachment that is given by a URL, which Bedrock does not fetch")
        return None
    source = {"bytes": media.data}
    kind, _, file_format = media.media_type.replace("jpg", "jpeg").partition("/")
    if kind == "image" and file_format in _IMAGE_FORMATS:
        return {"image": {"format": file_format, "source": source}}
    if file_format == "pdf":  # Each document of a request must have its own name.
        return {"document": {"format": "pdf", "name": f"document-{hash_name(media.data)[:8]}", "source": source}}
    changes.lost(f"an attachment ({media.media_type[:100]}) that Playhead cannot write for Bedrock")
    return None


def _write_tool_config(request: ModelRequest, changes: RequestChanges) -> Json | None:
    if not request.tools:
        return None
    if request.strict_tools:
        changes.dropped("strict on tools, which only some of Bedrock's models take")
    if request.parallel_calls is False:
        changes.dropped("the ban on parallel tool calls, which Bedrock does not have")
    choice: Json | None = None
    if request.forced_tool:
        choice = {"tool": {"name": request.forced_tool}}
    elif request.tool_choice == "required":
        choice = {"any": {}}
    elif request.tool_choice == "none":
        changes.lost("the tool choice `none`, which Bedrock does not have")
    return drop_nulls(tools=[_write_tool(tool, changes) for tool in request.tools], toolChoice=choice)


def _write_tool(tool: Tool, changes: RequestChanges) -> Json:
    schema = {"json": to_object_schema(tool.parameters, changes)}
    return {"toolSpec": drop_nulls(name=tool.name, description=tool.description or None, inputSchema=schema)}


def _write_output_config(json_format: JsonFormat | None, changes: RequestChanges) -> Json | None:
    if json_format is None or not json_format.schema:
        return None
    definition = {"name": json_format.name, "schema": to_text(to_anthropic_schema(json_format.schema, changes))}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": definition}}}


def _write_usage(usage: Usage) -> Json:
    """Write a usage. `inputTokens` leaves out what was read from the cache or written to it."""
    uncached_tokens = usage.input_tokens
    if uncached_tokens is not None:
        uncached_tokens = max(0, uncached_tokens - (usage.cached_tokens or 0) - (usage.cache_write_tokens or 0))
    return drop_nulls(
        inputTokens=uncached_tokens,
        outputTokens=usage.output_tokens,
        totalTokens=sum_known(usage.input_tokens, usage.output_tokens),
        cacheReadInputTokens=usage.cached_tokens,
        cacheWriteInputTokens=usage.cache_write_tokens,
    )
