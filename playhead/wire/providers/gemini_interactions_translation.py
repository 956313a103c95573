"""Writes Gemini's Interactions API."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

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
from playhead.wire.options import interaction_json_format, interaction_tool_choice
from playhead.wire.translation.base import TOOL_CHOICES, Translation
from playhead.wire.translation.history import (
    FOREIGN_THINKING,
    GEMINI_PLACEHOLDER,
    SIGNATURE_REPLACED,
    SYSTEM_AS_USER,
    arguments_as_object,
    split_system,
)
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, as_dict, drop_nulls, pop_path, without_keys

_STATUSES = {"stop": "completed", "calls": "requires_action", "length": "incomplete"}
_MODES = {"auto": "auto", "none": "none", "required": "any"}
_CONTENT_BLOCKS = ("text", "image", "audio", "video", "document")


class InteractionStreamWriter(StreamWriter):
    """Writes each part as one step."""

    def start(self) -> Iterable[Json]:
        interaction = _write_head(self.opening) | {"status": "in_progress"}
        return [{"event_type": "interaction.created", "interaction": interaction}]

    def open_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        step: Json = {"type": "model_output"}
        if isinstance(part, ToolCallPart):
            step = {"type": "function_call", "id": part.id, "name": part.name, "arguments": {}}
        elif isinstance(part, ThinkingPart):
            step = {"type": "thought"}
        return [{"event_type": "step.start", "index": index, "step": step}]

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterable[Json]:
        delta = _write_text(fragment)
        if isinstance(part, ToolCallPart):
            delta = {"type": "arguments_delta", "arguments": fragment}
        elif isinstance(part, ThinkingPart):
            delta = {"type": "thought_summary", "content": delta}
        return [{"event_type": "step.delta", "index": index, "delta": delta}]

    def close_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        return [{"event_type": "step.stop", "index": index}]

    def finish(self, outgoing: OutgoingResponse) -> Iterable[Json]:
        interaction = without_keys(self.translation.write_response(outgoing), "steps")
        return [{"event_type": "interaction.completed", "interaction": interaction}]


class GeminiInteractionsTranslation(Translation):
    """Writes requests and responses of the Interactions API."""

    essential_fields = (
        *("agent", "background", "environment", "cached_content", "previous_interaction_id", "continuation_token"),
        *("response_format", "response_modalities"),
    )
    history_field = "input"
    system_fields = ("system_instruction",)
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "generation_config.temperature",
        "top_p": "generation_config.top_p",
        "max_tokens": "generation_config.max_output_tokens",
        "stop": "generation_config.stop_sequences",
        "seed": "generation_config.seed",
        "reasoning_effort": "generation_config.thinking_level",
    }
    stream_trailer = b"event: done\ndata: [DONE]\n\n"
    stream_writer_class = InteractionStreamWriter

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        mode, allowed = interaction_tool_choice(body)
        request = replace(request, tool_choice=TOOL_CHOICES.get(mode))
        if mode == "any" and len(allowed) == 1:
            request = replace(request, forced_tool=allowed[0])
        if request.forced_tool or not allowed:  # Any other list of tools stays, and is reported as dropped.
            pop_path(body, "generation_config.tool_choice")

        if json_format := interaction_json_format(body):
            del body["response_format"]
            request = replace(request, json_format=JsonFormat(as_dict(json_format.get("schema")) or None))
        return replace(request, wants_thinking=pop_path(body, "generation_config.thinking_summaries") == "auto")

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        system, messages = split_system(request.messages)
        if not messages:
            changes.adapted(SYSTEM_AS_USER)
            system, messages = "", [Message("user", (TextPart(system),))]
        if request.parallel_calls is False:
            changes.dropped("the limit of one tool call at a time, which Gemini does not have")
        return drop_nulls(
            system_instruction=system or None,
            input=self.write_items(messages, changes),
            tools=[_write_tool(tool, changes) for tool in request.tools] or None,
            generation_config=drop_nulls(tool_choice=_write_tool_choice(request)) or None,
            response_format=_write_format(request.json_format),
            store=False,
            stream=request.streams or None,
        )

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        steps: list[Json] = []
        for message in messages:
            if message.role in ("assistant", "tool"):
                steps += [_write_step(part, changes) for part in message.parts]
                continue
            if message.role == "system":
                changes.adapted("a system message within the history is sent as the user's")
            steps.append({"type": "user_input", "content": _write_content(message.parts)})
        return steps

    def write_user_text(self, text: str) -> Json:
        return {"type": "user_input", "content": [_write_text(text)]}

    def get_history(self, body: Json) -> list[Any]:
        """Return the input as steps. Blocks of content mean one step of the user's, and may not be mixed with steps."""
        history = super().get_history(body)
        if history and all(as_dict(item).get("type") in _CONTENT_BLOCKS for item in history):
            return [{"type": "user_input", "content": history}]
        return history

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        if item.get("type") != "thought":
            return item
        changes.dropped(FOREIGN_THINKING)
        return None

    def is_translated_item(self, item: Json) -> bool:
        return item.get("type") == "thought" and not item.get("signature")

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        """Put a thought before the calls of each turn that has none, since Gemini 3 demands a signature there."""
        if re.search(r"gemini-[12]\.", model):
            return dict(body)
        history = []
        has_signature = False
        for step in self.get_history(body):
            kind = as_dict(step).get("type")
            if kind == "function_call" and not has_signature:
                changes.adapted(SIGNATURE_REPLACED)
                history.append({"type": "thought", "signature": GEMINI_PLACEHOLDER})
            if kind in ("thought", "function_call"):
                has_signature = True
            elif kind in ("user_input", "function_result"):
                has_signature = False
            history.append(step)
        if history == self.get_history(body):
            return dict(body)
        return self.with_history(body, history)

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        return _write_head(outgoing) | drop_nulls(
            status=_STATUSES.get(outgoing.stop_reason, "incomplete"),
            steps=self.write_items([outgoing.response.message], RequestChanges()),
            usage=_write_usage(outgoing.response.usage),
        )

    def encode_event(self, event: Json) -> bytes:
        return b"event: %b\n" % event["event_type"].encode() + super().encode_event(event)


def _write_head(outgoing: OutgoingResponse) -> Json:
    created = datetime.fromtimestamp(outgoing.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    response = outgoing.response
    return {"id": response.id, "object": "interaction", "model": response.model, "created": created, "updated": created}


def _write_step(part: Part, changes: RequestChanges) -> Json:
    match part:
        case ThinkingPart(text, signature):
            summary = [_write_text(text)] if text else None
            return drop_nulls(type="thought", summary=summary, signature=signature)
        case ToolCallPart():
            arguments = arguments_as_object(part, changes)
            return {"type": "function_call", "id": part.id, "name": part.name, "arguments": arguments}
        case ToolResultPart():
            return _write_result(part)
        case OtherPart():
            return dict(as_dict(part.value))
    return {"type": "model_output", "content": _write_content([part])}


def _write_result(result: ToolResultPart) -> Json:
    return drop_nulls(
        type="function_result",
        call_id=result.call_id,
        name=result.name,
        result=_write_content([TextPart(result.text), *result.media]),
        is_error=result.is_error or None,
    )


def _write_content(parts: Sequence[Part]) -> list[Json]:
    blocks = []
    for part in parts:
        if isinstance(part, TextPart | RefusalPart):
            blocks.append(_write_text(part.text))
        elif isinstance(part, MediaPart):
            blocks.append(_write_media(part))
    return blocks


def _write_text(text: str) -> Json:
    return {"type": "text", "text": text}


def _write_media(media: MediaPart) -> Json:
    kind, _, subtype = media.media_type.partition("/")
    if kind not in ("image", "audio", "video"):
        kind = "document"
    mime_type = media.media_type if subtype else None
    return drop_nulls(type=kind, mime_type=mime_type, uri=media.url, data=media.data)


def _write_tool(tool: Tool, changes: RequestChanges) -> Json:
    parameters = to_object_schema(tool.parameters, changes)
    return drop_nulls(type="function", name=tool.name, description=tool.description or None, parameters=parameters)


def _write_tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_tool:
        return {"allowed_tools": {"mode": "any", "tools": [request.forced_tool]}}
    return _MODES.get(request.tool_choice or "")


def _write_format(json_format: JsonFormat | None) -> Json | None:
    if json_format is None:
        return None
    return drop_nulls(type="text", mime_type="application/json", schema=json_format.schema)


def _write_usage(usage: Usage) -> Json | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    thinking_tokens = min(usage.reasoning_tokens or 0, usage.output_tokens)
    return {
        "total_input_tokens": usage.input_tokens,
        "total_cached_tokens": usage.cached_tokens or 0,
        "total_output_tokens": usage.output_tokens - thinking_tokens,
        "total_thought_tokens": thinking_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
