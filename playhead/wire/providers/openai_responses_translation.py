"""Writes OpenAI's Responses API."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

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
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.options import find_output_limit
from playhead.wire.providers.openai_common import parse_json_format, parse_tool, take_tool_options
from playhead.wire.translation.base import Translation
from playhead.wire.translation.history import FOREIGN_THINKING, media_url, split_system
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, as_dict, as_dicts, as_str, drop_nulls, pop_path, to_text, without_keys

_MIN_OUTPUT_LIMIT = 16
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "filter": "content_filter"}
_TRANSLATED_ITEM_ID = re.compile(r"(?:rs|fc|msg)_[0-9a-f]{16}_\d+")


class _ProseEvents(NamedTuple):
    """The names that the stream uses for one kind of text."""

    list_field: str
    part_event: str
    text_event: str
    text_field: str


_PROSE_EVENTS = {
    TextPart: _ProseEvents("content", "content_part", "output_text", "text"),
    RefusalPart: _ProseEvents("content", "content_part", "refusal", "refusal"),
    ThinkingPart: _ProseEvents("summary", "reasoning_summary_part", "reasoning_summary_text", "text"),
}


class OpenAIResponsesStreamWriter(StreamWriter):
    """Writes a Responses stream, with one item for each part."""

    def __init__(self, translation: Translation, opening: OutgoingResponse) -> None:
        super().__init__(translation, opening)
        self._sequence_number = -1
        self._finished_items: list[Json] = []
        self._item: Json = {}
        self._fragments: list[str] = []

    def start(self) -> Iterator[Json]:
        document = self.translation.write_response(self.opening)
        document |= {"status": "in_progress", "incomplete_details": None, "usage": None}
        yield self._write_event("created", response=document)
        yield self._write_event("in_progress", response=document)

    def open_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        self._item = _write_output_item(self.opening, index, part)
        self._fragments = []
        announced = self._item | {"status": "in_progress"}
        if isinstance(part, ToolCallPart):
            yield self._write_event("output_item.added", output_index=index, item=announced)
            return
        names = _PROSE_EVENTS[type(part)]
        yield self._write_event("output_item.added", output_index=index, item=announced | {names.list_field: []})
        yield self._write_part_event(f"{names.part_event}.added", names, part=self._item[names.list_field][0])

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterator[Json]:
        if isinstance(part, ToolCallPart):
            self._fragments.append(fragment)
            yield self._write_item_event(f"{self._item['type']}_{self._arguments_field}.delta", delta=fragment)
        else:
            names = _PROSE_EVENTS[type(part)]
            yield self._write_part_event(f"{names.text_event}.delta", names, delta=fragment)

    def close_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        item = _write_output_item(self.opening, index, part)
        if isinstance(part, ToolCallPart):
            arguments = {self._arguments_field: "".join(self._fragments)}  # the very text that the deltas had
            item |= arguments
            yield self._write_item_event(f"{item['type']}_{self._arguments_field}.done", name=part.name, **arguments)
        else:
            names = _PROSE_EVENTS[type(part)]
            yield self._write_part_event(f"{names.text_event}.done", names, **{names.text_field: part.text})
            yield self._write_part_event(f"{names.part_event}.done", names, part=item[names.list_field][0])
        yield self._write_event("output_item.done", output_index=index, item=item)
        self._finished_items.append(item)

    def finish(self, outgoing: OutgoingResponse) -> Iterator[Json]:
        document = self.translation.write_response(outgoing)
        document["output"] = self._finished_items
        yield self._write_event(document["status"], response=document)

    @property
    def _arguments_field(self) -> str:
        return "input" if self._item["type"] == "custom_tool_call" else "arguments"

    def _write_part_event(self, kind: str, names: _ProseEvents, /, **fields: object) -> Json:
        fields[f"{names.list_field}_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._write_item_event(kind, **fields)

    def _write_item_event(self, kind: str, /, **fields: object) -> Json:
        return self._write_event(kind, output_index=len(self._finished_items), item_id=self._item["id"], **fields)

    def _write_event(self, kind: str, /, **fields: object) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}


class OpenAIResponsesTranslation(Translation):
    """Writes requests and responses of the Responses API."""

    json_mode_needs_prompt = True
    essential_fields = ("background", "top_logprobs")
    stream_writer_class = OpenAIResponsesStreamWriter
    history_field = "input"
    system_fields = ("instructions",)
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        return replace(
            take_tool_options(_with_additional_tools(request), body),
            json_format=parse_json_format(pop_path(body, "text.format")),
            wants_thinking="reasoning_effort" in request.parameters or bool(body.get("reasoning")),
        )

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        system, messages = split_system(request.messages)
        tools = [_write_tool(tool, tool.name in request.strict_tools, changes) for tool in request.tools]
        return drop_nulls(
            instructions=system or None,
            input=self.write_items(messages, changes),
            tools=tools or None,
            tool_choice=_write_tool_choice(request),
            parallel_tool_calls=request.parallel_calls,
            text=_write_text_options(request.json_format),
            store=False,
            stream=request.streams or None,
        )

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            if message.role in ("assistant", "tool"):
                items += filter(None, (_write_input_item(part, changes) for part in message.parts))
            else:
                items.append({"role": message.role, "content": _write_content(message.parts, changes)})
        return items

    def write_continuation(self, body: Json, messages: Sequence[Message]) -> list[Json]:
        """Write messages as the items that continue `body`. The calls and results of custom tools, which take plain
        text, have item types of their own.
        """
        items = super().write_continuation(body, messages)
        custom_tools = [tool.get("name") for tool in as_dicts(body.get("tools")) if tool.get("type") == "custom"]
        custom_call_ids = {item["call_id"] for item in items if "name" in item and item["name"] in custom_tools}
        return [_to_custom_item(item) if item.get("call_id") in custom_call_ids else item for item in items]

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        """Drop another model's reasoning items and item ids. The API refuses an item that has an id but lacks the
        reasoning that led to it.
        """
        if item.get("type") == "reasoning":
            changes.dropped(FOREIGN_THINKING)
            return None
        if item.get("type") in ("function_call", "custom_tool_call"):
            return without_keys(item, "id")
        if "id" in item and item.get("role") == "assistant":
            return _write_assistant_text(self.parse_history(item)[0].text)
        return item

    def is_translated_item(self, item: Json) -> bool:
        return bool(_TRANSLATED_ITEM_ID.fullmatch(as_str(item.get("id"))))

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        body = super().fit_request(body, model, headers, changes)
        limit = find_output_limit(body)
        if limit and limit < _MIN_OUTPUT_LIMIT:
            changes.adapted(f"max_output_tokens is raised to {_MIN_OUTPUT_LIMIT}, the least that this API takes")
            body["max_output_tokens"] = _MIN_OUTPUT_LIMIT
        return body

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        response = outgoing.response
        document: Json = {
            "id": f"resp_{response.id}",
            "object": "response",
            "created_at": outgoing.created,
            "model": response.model,
            "status": "completed",
            "incomplete_details": None,
            "output": list(_write_output(outgoing)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": _write_usage(response.usage),
        }
        if outgoing.stop_reason not in ("stop", "calls"):
            document["status"] = "incomplete"
            document["incomplete_details"] = {"reason": outgoing.finish_reason_in(_INCOMPLETE_REASONS)}
        return document


def _with_additional_tools(request: ModelRequest) -> ModelRequest:
    """Move the tools that items of the history offer to the request's own tools. Codex offers its tools that way."""
    tools = {(tool.namespace, tool.name): tool for tool in request.tools}
    messages = []
    for message in request.messages:
        match message.parts:
            case [OtherPart("additional_tools", item)]:
                for definition in as_dicts(as_dict(item).get("tools")):
                    tools |= {(tool.namespace, tool.name): tool for tool in parse_tool(definition)}
            case _:
                messages.append(message)
    return replace(request, messages=tuple(messages), tools=tuple(tools.values()))


def _write_input_item(part: Part, changes: RequestChanges) -> Json | None:
    """Write a part as an input item. The item gets no id, since the provider would look the id up among its stored
    items.
    """
    match part:
        case TextPart(text) | RefusalPart(text):
            return _write_assistant_text(text)
        case ThinkingPart() if part.signature:
            return {"type": "reasoning", "summary": [], "encrypted_content": part.signature}
        case ToolCallPart():
            return _write_call(part)
        case ToolResultPart():
            return _write_tool_result(part, changes)
        case OtherPart():
            return dict(part.value)
    return None


def _write_assistant_text(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _write_call(call: ToolCallPart) -> Json:
    item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": to_text(call.arguments)}
    return item | drop_nulls(namespace=call.namespace)


def _write_tool_result(result: ToolResultPart, changes: RequestChanges) -> Json:
    parts: list[Part] = list(result.media)
    if result.text:
        parts.insert(0, TextPart(result.text))
    return {"type": "function_call_output", "call_id": result.call_id, "output": _write_content(parts, changes)}


def _to_custom_item(item: Json) -> Json:
    """Turn the call or the result of a function into the matching item for a custom tool."""
    renamed = {"input" if name == "arguments" else name: value for name, value in item.items()}
    return renamed | {"type": item["type"].replace("function", "custom_tool")}


def _write_content(parts: Sequence[Part], changes: RequestChanges) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], TextPart):
        return parts[0].text
    return list(filter(None, (_write_block(part, changes) for part in parts))) or ""


def _write_block(part: Part, changes: RequestChanges) -> Json | None:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    if not isinstance(part, MediaPart):
        return None
    if part.media_type.startswith("image"):
        return {"type": "input_image", "image_url": media_url(part), "detail": "auto"}
    if part.url and not part.media_type.startswith(("audio", "video")):
        return {"type": "input_file", "file_url": part.url}
    if part.media_type.endswith("/pdf"):
        return {"type": "input_file", "filename": "document.pdf", "file_data": media_url(part)}
    changes.lost(f"an attachment ({part.media_type[:100]}) that the Responses API cannot carry")
    return None


def _write_tool(tool: Tool, is_strict: bool, changes: RequestChanges) -> Json:
    return drop_nulls(
        type="function",
        name=tool.name,
        description=tool.description or None,
        parameters=to_object_schema(tool.parameters, changes),
        strict=is_strict,  # Only this API defaults `strict` to true.
    )


def _write_tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_tool:
        return {"type": "function", "name": request.forced_tool}
    return request.tool_choice


def _write_text_options(json_format: JsonFormat | None) -> Json | None:
    if json_format is None:
        return None
    if not json_format.schema:
        return {"format": {"type": "json_object"}}
    details = {"name": json_format.name, "schema": json_format.schema, "strict": json_format.strict}
    return {"format": {"type": "json_schema", **details}}


def _write_output(outgoing: OutgoingResponse) -> Iterator[Json]:
    for index, part in enumerate(outgoing.response.message.parts):
        if isinstance(part, OutputPart):
            yield _write_output_item(outgoing, index, part)


def _write_output_item(outgoing: OutgoingResponse, index: int, part: OutputPart) -> Json:
    item_id = f"{outgoing.response.id}_{index}"
    match part:
        case ThinkingPart(text):
            return {"id": f"rs_{item_id}", "type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
        case ToolCallPart():
            call = _write_call(part)
            if part.name in outgoing.text_tools:
                call = _to_custom_item(call)
            return {"id": f"fc_{item_id}", **call, "status": "completed"}
        case TextPart(text):
            return _write_output_message(item_id, {"type": "output_text", "text": text, "annotations": []})
        case RefusalPart(text):
            return _write_output_message(item_id, {"type": "refusal", "refusal": text})


def _write_output_message(item_id: str, block: Json) -> Json:
    return {"id": f"msg_{item_id}", "type": "message", "role": "assistant", "content": [block], "status": "completed"}


def _write_usage(usage: Usage) -> Json | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": usage.cache_write_tokens or 0,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
