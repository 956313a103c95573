"""Writes Chat Completions."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas.exchange import Headers
from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.providers.openai_common import parse_json_format, take_tool_options
from playhead.wire.translation.base import Translation, hash_name
from playhead.wire.translation.history import (
    FOREIGN_SIGNATURES,
    FOREIGN_THINKING,
    GEMINI_PLACEHOLDER,
    SIGNATURE_REPLACED,
    media_url,
)
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import Json, as_dicts, as_list, drop_nulls, find_media, to_text, without_keys

_NEWER_LIMIT_FIELD = "max_completion_tokens"
LIMIT_FIELDS = ("max_tokens", _NEWER_LIMIT_FIELD)
"""This API's two names for the output limit. Some models accept only one of them."""

_FINISH_REASONS = {"stop": "stop", "calls": "tool_calls", "length": "length", "filter": "content_filter"}
_THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_DELTA_FIELDS = {TextPart: "content", ThinkingPart: "reasoning_content", RefusalPart: "refusal"}
_MAX_STOP_SEQUENCES = 4
_REASONING_MODEL = re.compile(r"o\d|gpt-(?:[5-9]|\d\d(?!-turbo))")
_MISTRAL_MODEL = re.compile(r"(?:open-)?(?:mi|ma|code|dev|pix|mini|magi)[sx]?tral")
_MISTRAL_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


class OpenAIChatStreamWriter(StreamWriter):
    """Writes a Chat Completions stream."""

    def __init__(self, translation: Translation, opening: OutgoingResponse) -> None:
        super().__init__(translation, opening)
        self._envelope = _write_envelope(opening, "chat.completion.chunk")
        self._call_index = -1

    def start(self) -> Iterator[Json]:
        yield self._write_chunk({"role": "assistant", "content": ""})

    def open_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        if isinstance(part, ToolCallPart):
            self._call_index += 1
            yield self._write_call_chunk(_write_call(part, self.opening.text_tools))

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterator[Json]:
        if not isinstance(part, ToolCallPart):
            yield self._write_chunk({_DELTA_FIELDS[type(part)]: fragment})
        elif part.name in self.opening.text_tools:
            yield self._write_call_chunk({"custom": {"input": fragment}})
        else:
            yield self._write_call_chunk({"function": {"arguments": fragment}})

    def finish(self, outgoing: OutgoingResponse) -> Iterator[Json]:
        yield self._write_chunk({}, outgoing.finish_reason_in(_FINISH_REASONS))
        if usage := _write_usage(outgoing.response.usage):
            yield self._envelope | {"choices": [], "usage": usage}

    def _write_call_chunk(self, call: Json) -> Json:
        return self._write_chunk({"tool_calls": [{"index": self._call_index, **call}]})

    def _write_chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


class OpenAIChatTranslation(Translation):
    """Writes requests and responses of Chat Completions."""

    json_mode_needs_prompt = True
    essential_fields = ("n", "logprobs", "modalities", "audio", "web_search_options", "data_sources", "functions")
    stream_writer_class = OpenAIChatStreamWriter
    history_field = "messages"
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "max_tokens": "max_tokens",
        "stop": "stop",
        "seed": "seed",
        "presence_penalty": "presence_penalty",
        "frequency_penalty": "frequency_penalty",
        "reasoning_effort": "reasoning_effort",
    }
    call_id_pattern = ".{1,40}"
    stream_trailer = b"data: [DONE]\n\n"

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        # Every stream is written with its usage, and the proxy hides the usage from a client that did not ask for it.
        body.pop("stream_options", None)
        json_format = parse_json_format(body.pop("response_format", None))
        return replace(take_tool_options(request, body), json_format=json_format)

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        body = drop_nulls(
            messages=self.write_items(request.messages, changes),
            tools=_write_tools(request, changes) or None,
            tool_choice=_write_tool_choice(request),
            parallel_tool_calls=request.parallel_calls,
            response_format=_write_format(request.json_format),
        )
        if request.streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items = []
        for message in messages:
            if message.role == "assistant":
                items.append(_write_assistant_message(message))
            elif message.role == "tool":
                items += _write_tool_results(message, changes)
            else:
                items.append({"role": message.role, "content": _write_content(message.parts, changes)})
        return items

    def write_continuation(self, body: Json, messages: Sequence[Message]) -> list[Json]:
        if "functions" not in body:
            return super().write_continuation(body, messages)
        items = []
        for message in messages:
            items += self._write_legacy_items(message)
        return items

    def _write_legacy_items(self, message: Message) -> list[Json]:
        """Write a message for a request with `functions`, where a turn has one call at most and no call has an id."""
        if message.role == "tool":
            return [{"role": "function", "name": result.name, "content": result.text} for result in message.results]
        [item] = self.write_items([message], RequestChanges())
        if calls := item.pop("tool_calls", None):
            item["function_call"] = calls[0]["function"]
        return [item]

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        if any(map(item.get, _THINKING_FIELDS)):
            changes.dropped(FOREIGN_THINKING)
        kept = without_keys(item, *_THINKING_FIELDS, "extra_content")
        calls = as_dicts(item.get("tool_calls"))
        if not calls:
            return kept
        unsigned_calls = [without_keys(call, "extra_content") for call in calls]
        if model.removeprefix("models/").startswith("gemini"):
            changes.adapted(SIGNATURE_REPLACED)
            unsigned_calls[0] |= _write_signature(GEMINI_PLACEHOLDER)
        elif unsigned_calls != calls:
            changes.dropped(FOREIGN_SIGNATURES)
        return kept | {"tool_calls": unsigned_calls}

    def _take_parameter(self, body: Json, name: str) -> Any:
        value = super()._take_parameter(body, name)
        if name == "max_tokens":
            return body.pop(_NEWER_LIMIT_FIELD, None) or value
        return value

    def _find_parameter(self, body: Json, name: str) -> str | None:
        if name == "max_tokens" and body.get(_NEWER_LIMIT_FIELD) is not None:
            return _NEWER_LIMIT_FIELD
        return super()._find_parameter(body, name)

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        body = super().fit_request(body, model, headers, changes)
        name = model.rpartition("/")[2]
        if _REASONING_MODEL.match(name) and "max_tokens" in body:
            rename_limit(body, "max_tokens", changes)
        if name.startswith("gpt-") and len(as_list(body.get("stop"))) > _MAX_STOP_SEQUENCES:
            changes.lost(f"the stop sequences after the first {_MAX_STOP_SEQUENCES}, which is all that OpenAI takes")
            body["stop"] = body["stop"][:_MAX_STOP_SEQUENCES]
        return body

    def fit_call_id(self, call_id: str, model: str) -> str:
        if not _MISTRAL_MODEL.match(model):
            return super().fit_call_id(call_id, model)
        if _MISTRAL_CALL_ID.fullmatch(call_id):
            return call_id
        return hash_name(call_id)[:9]

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        choice = {
            "index": 0,
            "message": _write_assistant_message(outgoing.response.message, outgoing.text_tools),
            "finish_reason": outgoing.finish_reason_in(_FINISH_REASONS),
        }
        usage = _write_usage(outgoing.response.usage)
        return _write_envelope(outgoing, "chat.completion") | drop_nulls(choices=[choice], usage=usage)


def rename_limit(body: Json, old_name: str, changes: RequestChanges) -> None:
    """Move the output limit, in place, from one of the `LIMIT_FIELDS` to the other."""
    [new_name] = (name for name in LIMIT_FIELDS if name != old_name)
    changes.adapted(f"{old_name} is sent as {new_name}")
    body[new_name] = body.pop(old_name)


def _write_assistant_message(message: Message, text_tools: frozenset[str] = frozenset()) -> Json:
    thinking = "".join(part.text for part in message.parts if isinstance(part, ThinkingPart))
    refusal = "".join(part.text for part in message.parts if isinstance(part, RefusalPart))
    calls = [_write_call(call, text_tools) for call in message.calls]
    content = None if calls and not message.text else message.text
    optional = drop_nulls(reasoning_content=thinking or None, refusal=refusal or None, tool_calls=calls or None)
    return {"role": "assistant", "content": content, **optional}


def _write_call(call: ToolCallPart, text_tools: frozenset[str]) -> Json:
    arguments = to_text(call.arguments)
    if call.name in text_tools:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": arguments}}
    written: Json = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    if call.signature:
        written |= _write_signature(call.signature)
    return written


def _write_signature(signature: str) -> Json:
    return {"extra_content": {"google": {"thought_signature": signature}}}


def _write_tool_results(message: Message, changes: RequestChanges) -> list[Json]:
    items: list[Json] = [
        {"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in message.results
    ]
    if attachments := find_media([message]):
        changes.adapted("what is attached to a tool's result follows it in a user's message")
        items.append({"role": "user", "content": _write_content(attachments, changes)})
    return items


def _write_content(parts: Sequence[Part], changes: RequestChanges) -> str | list[Json]:
    """Write a message's content. Plain text becomes a string, since many servers do not accept a list of blocks."""
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)
    return list(filter(None, (_write_block(part, changes) for part in parts))) or ""


def _write_block(part: Part, changes: RequestChanges) -> Json | None:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if not isinstance(part, MediaPart):
        return None
    kind, _, subtype = part.media_type.replace("mpeg", "mp3").partition("/")
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": media_url(part)}}
    if part.data and kind == "audio" and subtype in ("wav", "mp3"):
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": subtype}}
    if part.data and subtype == "pdf":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": media_url(part)}}
    changes.lost(f"an attachment ({part.media_type[:100]}) that Chat Completions cannot carry")
    return None


def _write_tools(request: ModelRequest, changes: RequestChanges) -> list[Json]:
    tools = []
    for tool in request.tools:
        function = drop_nulls(
            name=tool.name,
            description=tool.description or None,
            parameters=to_object_schema(tool.parameters, changes),
        )
        if tool.name in request.strict_tools:
            function["strict"] = True
        tools.append({"type": "function", "function": function})
    return tools


def _write_tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_tool:
        return {"type": "function", "function": {"name": request.forced_tool}}
    return request.tool_choice


def _write_format(json_format: JsonFormat | None) -> Json | None:
    if json_format is None:
        return None
    if not json_format.schema:
        return {"type": "json_object"}
    details = {"name": json_format.name, "schema": json_format.schema, "strict": json_format.strict}
    return {"type": "json_schema", "json_schema": details}


def _write_envelope(outgoing: OutgoingResponse, object_type: str) -> Json:
    response = outgoing.response
    return {
        "id": f"chatcmpl-{response.id}",
        "object": object_type,
        "created": outgoing.created,
        "model": response.model,
    }


def _write_usage(usage: Usage) -> Json | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    input_details = drop_nulls(cached_tokens=usage.cached_tokens, cache_write_tokens=usage.cache_write_tokens)
    output_details = drop_nulls(reasoning_tokens=usage.reasoning_tokens)
    return drop_nulls(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        prompt_tokens_details=input_details or None,
        completion_tokens_details=output_details or None,
    )
