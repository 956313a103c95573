"""Writes Chat Completions."""

from collections.abc import Iterator, Sequence

from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.wire.providers.base import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges, Writer, present
from playhead.wire.translation.history import address_of
from playhead.wire.translation.json_schemas import as_object
from playhead.wire.values import Json, as_text

_ENDINGS = {"stop": "stop", "calls": "tool_calls", "length": "length", "filter": "content_filter"}


def _items(messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
    written: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            said = _said(message)
            written.append(said if message.calls else said | {"content": message.text})
        elif message.role == "tool":
            written += ({"role": "tool", "tool_call_id": one.call_id, "content": one.text} for one in message.results)
            if attached := [media for result in message.results for media in result.media]:
                changes.adapted("what is attached to a tool's result follows it in a user's message")
                written.append({"role": "user", "content": _content(attached, changes)})
        else:
            written.append({"role": message.role, "content": _content(message.parts, changes)})
    return written


def _content(parts: Sequence[Part], changes: RequestChanges) -> str | list[Json]:
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)  # many servers take no list
    return [block for part in parts if (block := _block(part, changes))] or ""


def _block(part: Part, changes: RequestChanges) -> Json | None:
    if not isinstance(part, MediaPart):
        return {"type": "text", "text": part.text} if isinstance(part, TextPart) else None
    kind, _, format = part.media_type.replace("mpeg", "mp3").partition("/")
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": address_of(part)}}
    if part.data and kind == "audio" and format in ("wav", "mp3"):
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": format}}
    if part.data and format == "pdf":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": address_of(part)}}
    changes.dropped(f"an attachment ({part.media_type[:100]}) that Chat Completions cannot carry")
    return None


def _said(message: Message, text_tools: frozenset[str] = frozenset()) -> Json:
    thought, refusal = (
        "".join(p.text for p in message.parts if isinstance(p, kind)) for kind in (ThinkingPart, RefusalPart)
    )
    calls = [_call(call, text_tools) for call in message.calls]
    more = present(reasoning_content=thought or None, refusal=refusal or None, tool_calls=calls or None)
    return {"role": "assistant", "content": message.text or (None if calls else ""), **more}


def _call(call: ToolCallPart, text_tools: frozenset[str]) -> Json:
    if call.name in text_tools:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": as_text(call.arguments)}}
    signed = {"extra_content": {"google": {"thought_signature": call.signature}}} if call.signature else {}
    function = {"name": call.name, "arguments": as_text(call.arguments)}
    return {"id": call.id, "type": "function", "function": function, **signed}


def _request(ask: ModelRequest, changes: RequestChanges) -> Json:
    functions = (
        present(
            name=tool.name,
            description=tool.description or None,
            parameters=as_object(tool.parameters, changes),
            strict=tool.name in ask.strict_tools or None,
        )
        for tool in ask.tools
    )
    return present(
        messages=_items(ask.messages, changes),
        tools=[{"type": "function", "function": function} for function in functions] or None,
        tool_choice={"type": "function", "function": {"name": ask.forced}} if ask.forced else ask.choice,
        parallel_tool_calls=ask.parallel,
        response_format=ask.format and _format(ask.format),
        stream=ask.streams or None,
        stream_options={"include_usage": True} if ask.streams else None,
    )


def _format(format: JsonFormat) -> Json:
    if not format.schema:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": {"name": format.name, "schema": format.schema, "strict": format.strict},
    }


def _usage(answer: OutgoingResponse) -> Json | None:
    usage = answer.reply.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    sent = present(cached_tokens=usage.cached_tokens, cache_write_tokens=usage.cache_write_tokens)
    return present(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        prompt_tokens_details=sent or None,
        completion_tokens_details=present(reasoning_tokens=usage.reasoning_tokens) or None,
    )


def _head(answer: OutgoingResponse, kind: str) -> Json:
    return {"id": f"chatcmpl-{answer.reply.id}", "object": kind, "created": answer.created, "model": answer.reply.model}


def _reply(answer: OutgoingResponse) -> Json:
    message = _said(answer.reply.message, answer.text_tools)
    choice = {"index": 0, "message": message, "finish_reason": answer.reason_in(_ENDINGS)}
    return _head(answer, "chat.completion") | present(choices=[choice], usage=_usage(answer))


def _events(answer: OutgoingResponse) -> Iterator[Json]:
    head, said = _head(answer, "chat.completion.chunk"), _said(answer.reply.message, answer.text_tools)
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += ({name: said[name]} for name in ("reasoning_content", "content", "refusal") if said.get(name))
    deltas += ({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(said.get("tool_calls", ())))
    for delta in (*deltas, {}):
        finish = None if delta else answer.reason_in(_ENDINGS)
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    if usage := _usage(answer):
        yield head | {"choices": [], "usage": usage}


WRITER = Writer(history_field="messages", items=_items, request=_request, reply=_reply, events=_events)
