"""Writes Ollama's chat and generate APIs."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.messages import (
    MediaPart,
    Message,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.translation.base import Translation
from playhead.wire.translation.history import FOREIGN_THINKING, arguments_as_object, split_system
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, as_dict, as_str, drop_nulls, without_keys

_DONE_REASONS = {"stop": "stop", "calls": "stop", "length": "length"}
_THINKING_LEVELS = {"none": False, "minimal": "low", "xhigh": "high"}


class OllamaStreamWriter(StreamWriter):
    """Writes text as it comes. A tool call is held until it is whole, since the API has no pieces of a call."""

    translation: "OllamaTranslation"

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterable[Json]:
        if isinstance(part, ToolCallPart):
            return ()
        return [self.translation.write_line(self.opening, [replace(part, text=fragment)])]

    def close_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        if not isinstance(part, ToolCallPart):
            return ()
        return [self.translation.write_line(self.opening, [part])]

    def finish(self, outgoing: OutgoingResponse) -> Iterable[Json]:
        return [self.translation.write_line(outgoing, []) | _write_ending(outgoing)]


class OllamaTranslation(Translation):
    """What chat and generate have in common: their options, and the lines of their responses."""

    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "options.temperature",
        "top_p": "options.top_p",
        "top_k": "options.top_k",
        "max_tokens": "options.num_predict",
        "stop": "options.stop",
        "seed": "options.seed",
        "presence_penalty": "options.presence_penalty",
        "frequency_penalty": "options.frequency_penalty",
        "reasoning_effort": "think",
    }
    essential_fields = ("logprobs", "context", "suffix", "raw", "template")
    stream_content_type = "application/x-ndjson"
    stream_writer_class = OllamaStreamWriter

    def _take_parameter(self, body: Json, name: str) -> Any:
        if name == "reasoning_effort" and not as_str(body.get("think")):
            return None  # It is true or false, which `take_options` reads.
        value = super()._take_parameter(body, name)
        if name == "max_tokens" and isinstance(value, int) and value < 0:
            return None  # This means that there is no limit.
        return value

    def set_parameter(self, body: Json, name: str, value: Any, changes: RequestChanges) -> None:
        if name == "reasoning_effort" and as_str(value) in _THINKING_LEVELS:
            changes.adapted(f"the reasoning effort {value} is sent as the nearest level that Ollama has")
            value = _THINKING_LEVELS[value]
        super().set_parameter(body, name, value, changes)

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        body.pop("keep_alive", None)  # It has no effect on the answer.
        for name in ("raw", "suffix", "template"):  # Clients send these even when they are not set.
            if not body.get(name):
                body.pop(name, None)
        if body.get("think") is False:
            del body["think"]
            request = replace(request, wants_thinking=False)
        output_format = body.pop("format", None)
        if not output_format:
            return request
        return replace(request, json_format=JsonFormat(as_dict(output_format) or None))

    def encode_event(self, event: Json) -> bytes:
        return jsontext.dumps(event) + b"\n"

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        return self.write_line(outgoing, outgoing.response.message.parts) | _write_ending(outgoing)

    def write_line(self, outgoing: OutgoingResponse, parts: Sequence[Part]) -> Json:
        """Write some of a response's output as a line that does not end the stream."""
        created = datetime.fromtimestamp(outgoing.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = _write_message("assistant", parts, RequestChanges())
        return {"model": outgoing.response.model, "created_at": created, **self.wrap_output(message), "done": False}

    def wrap_output(self, message: Json) -> Json:
        """Return the fields of a response that hold the model's message."""
        return {"message": message}


class OllamaChatTranslation(OllamaTranslation):
    """Writes requests and responses of `/api/chat`."""

    history_field = "messages"

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        tools = [_write_tool(tool, changes) for tool in request.tools]
        if request.tool_choice == "none":
            changes.adapted("the tools are left out, since Ollama has no other way to forbid a call")
            tools = []
        elif request.tool_choice == "required" or request.forced_tool:
            changes.lost("the demand for a tool call, which Ollama does not have")
        if request.parallel_calls is False:
            changes.dropped("the limit of one tool call at a time, which Ollama does not have")
        return drop_nulls(
            messages=self.write_items(request.messages, changes),
            tools=tools or None,
            format=_write_format(request.json_format),
            stream=request.streams,
        )

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items = []
        for message in messages:
            if message.results:
                items += [_write_result(result, changes) for result in message.results]
            else:
                items.append(_write_message(message.role, message.parts, changes))
        return items

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        if not item.get("thinking"):
            return item
        changes.dropped(FOREIGN_THINKING)
        return without_keys(item, "thinking")


class OllamaGenerateTranslation(OllamaTranslation):
    """Writes requests and responses of `/api/generate`, whose whole history is one prompt."""

    history_field = "prompt"
    system_fields = ("system",)

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        system, messages = split_system(request.messages)
        if request.tools:
            changes.lost("the tools, which Ollama's generate does not have")
        if any(message.role != "user" for message in messages):
            changes.adapted("the texts of the conversation are joined into one prompt")
        items = self.write_items(messages, changes)
        images = [image for item in items for image in item.get("images", ())]
        body = drop_nulls(system=system or None, images=images or None, format=_write_format(request.json_format))
        return self.with_history(body | {"stream": request.streams}, items)

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        return [_write_message(message.role, message.parts, changes) for message in messages]

    def parse_history(self, items: Any) -> list[Message]:
        return super().parse_history(_join_texts(items if isinstance(items, list) else [items]))

    def with_history(self, body: Json, history: Sequence[Any]) -> Json:
        return body | {"prompt": _join_texts(history)}

    def wrap_output(self, message: Json) -> Json:
        return drop_nulls(response=message["content"], thinking=message.get("thinking"))


def _join_texts(items: Sequence[Any]) -> str:
    texts = (as_str(item) or as_str(as_dict(item).get("content")) for item in items)
    return "\n\n".join(filter(None, texts))


def _write_message(role: str, parts: Sequence[Part], changes: RequestChanges) -> Json:
    calls = [_write_call(part, changes) for part in parts if isinstance(part, ToolCallPart)]
    # A model writes one text in pieces, but each part from anyone else stands alone, such as a question and a document.
    separator = "" if role == "assistant" else "\n\n"
    return drop_nulls(
        role=role,
        content=separator.join(part.text for part in parts if isinstance(part, TextPart | RefusalPart)),
        thinking="".join(part.text for part in parts if isinstance(part, ThinkingPart)) or None,
        images=_write_images(parts, changes) or None,
        tool_calls=calls or None,
    )


def _write_images(parts: Sequence[Part], changes: RequestChanges) -> list[str]:
    images = []
    for part in parts:
        if not isinstance(part, MediaPart):
            continue
        if part.data and part.media_type.startswith("image"):
            images.append(part.data)
        else:
            changes.lost(f"an attachment ({part.media_type[:100]}), since Ollama takes only inline images")
    return images


def _write_call(call: ToolCallPart, changes: RequestChanges) -> Json:
    return drop_nulls(id=call.id, function={"name": call.name, "arguments": arguments_as_object(call, changes)})


def _write_result(result: ToolResultPart, changes: RequestChanges) -> Json:
    message = _write_message("tool", [TextPart(result.text), *result.media], changes)
    return message | drop_nulls(tool_name=result.name, tool_call_id=result.call_id)


def _write_tool(tool: Tool, changes: RequestChanges) -> Json:
    parameters = to_object_schema(tool.parameters, changes)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _write_format(json_format: JsonFormat | None) -> Json | str | None:
    if json_format is None:
        return None
    return json_format.schema or "json"


def _write_ending(outgoing: OutgoingResponse) -> Json:
    usage = outgoing.response.usage
    return drop_nulls(
        done=True,
        done_reason=outgoing.finish_reason_in(_DONE_REASONS),
        prompt_eval_count=usage.input_tokens,
        prompt_eval_cached_count=usage.cached_tokens,
        eval_count=usage.output_tokens,
    )
