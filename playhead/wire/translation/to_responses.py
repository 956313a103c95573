"""Writes OpenAI's Responses API."""

from collections.abc import Iterator, Sequence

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
from playhead.wire.providers.base import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges, Writer, present
from playhead.wire.translation.history import address_of, split_system
from playhead.wire.translation.json_schemas import as_object
from playhead.wire.values import Json, as_text

_UNFINISHED = {"length": "max_output_tokens", "filter": "content_filter"}


def _items(messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
    written: list[Json] = []
    for message in messages:
        if message.role in ("assistant", "tool"):
            written += (item for part in message.parts if (item := _item(part, changes)))
        else:
            written.append({"role": message.role, "content": _content(message.parts, changes)})
    return written


def _item(part: Part, changes: RequestChanges) -> Json | None:
    """No item gets an id, since a provider would look that up among the items that it has stored."""
    match part:
        case TextPart(said) | RefusalPart(said):
            return {"type": "message", "role": "assistant", "content": said}
        case ThinkingPart() if part.signature:
            return {"type": "reasoning", "summary": [], "encrypted_content": part.signature}
        case ToolCallPart():
            return _call(part)
        case ToolResultPart():
            output = _content([*[TextPart(part.text)] * bool(part.text), *part.media], changes)
            return {"type": "function_call_output", "call_id": part.call_id, "output": output}
        case OtherPart():
            return dict(part.value)
    return None


def _call(call: ToolCallPart, is_text: bool = False) -> Json:
    kind, field = ("custom_tool_call", "input") if is_text else ("function_call", "arguments")
    written = {"type": kind, "call_id": call.id, "name": call.name, field: as_text(call.arguments)}
    return written | present(namespace=call.namespace)


def _content(parts: Sequence[Part], changes: RequestChanges) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], TextPart):
        return parts[0].text
    return [block for part in parts if (block := _block(part, changes))] or ""


def _block(part: Part, changes: RequestChanges) -> Json | None:
    if not isinstance(part, MediaPart):
        return {"type": "input_text", "text": part.text} if isinstance(part, TextPart) else None
    if part.media_type.startswith("image"):
        return {"type": "input_image", "image_url": address_of(part), "detail": "auto"}
    if part.url and not part.media_type.startswith(("audio", "video")):
        return {"type": "input_file", "file_url": part.url}
    if part.media_type.endswith("/pdf"):
        return {"type": "input_file", "filename": "document.pdf", "file_data": address_of(part)}
    changes.dropped(f"an attachment ({part.media_type[:100]}) that the Responses API cannot carry")
    return None


def _request(ask: ModelRequest, changes: RequestChanges) -> Json:
    system, messages = split_system(ask.messages)
    tools = [
        present(
            type="function",
            name=tool.name,
            description=tool.description or None,
            parameters=as_object(tool.parameters, changes),
            strict=tool.name in ask.strict_tools,  # this API alone takes silence for true
        )
        for tool in ask.tools
    ]
    return present(
        instructions=system or None,
        input=_items(messages, changes),
        tools=tools or None,
        tool_choice={"type": "function", "name": ask.forced} if ask.forced else ask.choice,
        parallel_tool_calls=ask.parallel,
        text=ask.format and {"format": _format(ask.format)},
        store=False,
        stream=ask.streams or None,
    )


def _format(format: JsonFormat) -> Json:
    if not format.schema:
        return {"type": "json_object"}
    return {"type": "json_schema", "name": format.name, "schema": format.schema, "strict": format.strict}


def _output(answer: OutgoingResponse) -> Iterator[Json]:
    for index, part in enumerate(answer.reply.message.parts):
        id, done = f"{answer.reply.id}_{index}", {"status": "completed"}
        if isinstance(part, ThinkingPart):
            yield {"id": f"rs_{id}", "type": "reasoning", "summary": [{"type": "summary_text", "text": part.text}]}
        elif isinstance(part, ToolCallPart):
            yield {"id": f"fc_{id}", **_call(part, part.name in answer.text_tools), **done}
        elif isinstance(part, TextPart | RefusalPart):
            said = {"type": "output_text", "text": part.text, "annotations": []}
            content = said if isinstance(part, TextPart) else {"type": "refusal", "refusal": part.text}
            yield {"id": f"msg_{id}", "type": "message", "role": "assistant", "content": [content], **done}


def _usage(answer: OutgoingResponse) -> Json | None:
    usage = answer.reply.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    sent = {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": usage.cache_write_tokens or 0}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": sent,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def _reply(answer: OutgoingResponse) -> Json:
    why = None if answer.ending in ("stop", "calls") else answer.reason_in(_UNFINISHED)
    return {
        "id": f"resp_{answer.reply.id}",
        "object": "response",
        "created_at": answer.created,
        "model": answer.reply.model,
        "status": "incomplete" if why else "completed",
        "incomplete_details": why and {"reason": why},
        "output": list(_output(answer)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _usage(answer),
    }


def _events(answer: OutgoingResponse) -> Iterator[Json]:
    whole = _reply(answer)
    begun: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index}
        empty = {name: type(item[name])() for name in ("content", "summary", "arguments", "input") if name in item}
        events.append(("output_item.added", at | {"item": item | empty}))
        events += ((kind, at | {"item_id": item["id"]} | event) for kind, event in _within(item))
        events.append(("output_item.done", at | {"item": item}))
    events.append((whole["status"], {"response": whole}))
    return ({"type": f"response.{kind}", "sequence_number": at, **event} for at, (kind, event) in enumerate(events))


def _within(item: Json) -> Iterator[tuple[str, Json]]:
    if "call_id" in item:
        field = "arguments" if "arguments" in item else "input"
        yield f"{item['type']}_{field}.delta", {"delta": item[field]}
        yield f"{item['type']}_{field}.done", {field: item[field], "name": item["name"]}
        return
    [part] = item.get("content") or item["summary"]
    field, is_thought = "refusal" if "refusal" in part else "text", "summary" in item
    holder, kind = (
        ("reasoning_summary_part", "reasoning_summary_text") if is_thought else ("content_part", part["type"])
    )
    at: Json = {"summary_index" if is_thought else "content_index": 0}
    more = {"logprobs": list[Json]()} if kind == "output_text" else {}
    yield f"{holder}.added", at | {"part": part | {field: ""}}
    yield f"{kind}.delta", at | {"delta": part[field]} | more
    yield f"{kind}.done", at | {field: part[field]} | more
    yield f"{holder}.done", at | {"part": part}


WRITER = Writer(history_field="input", items=_items, request=_request, reply=_reply, events=_events)
