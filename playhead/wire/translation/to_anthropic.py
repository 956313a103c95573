"""Writes Anthropic's Messages API."""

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
from playhead.wire.providers.base import ModelRequest, OutgoingResponse, RequestChanges, Writer, present
from playhead.wire.translation.history import (
    SYSTEM_AS_USER,
    arguments_object,
    asking_for_json,
    by_speaker,
    split_system,
)
from playhead.wire.translation.json_schemas import as_object, for_anthropic
from playhead.wire.values import Json, as_text

_UNSIGNED = "playhead"  # the signature of what another provider's model thought

_ENDINGS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "filter": "refusal"}
_DELTAS = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}


def _items(messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
    turns = ((is_assistant, _blocks(parts, changes)) for is_assistant, parts in by_speaker(messages, changes))
    return [{"role": "assistant" if own else "user", "content": blocks} for own, blocks in turns if blocks]


def _blocks(parts: Sequence[Part], changes: RequestChanges) -> list[Json]:
    return [block for part in parts if (block := _block(part, changes))]


def _block(part: Part, changes: RequestChanges) -> Json | None:
    match part:
        case TextPart(said) | RefusalPart(said) if said.strip():
            return {"type": "text", "text": said}
        case ThinkingPart():
            return {"type": "thinking", "thinking": part.text, "signature": part.signature or _UNSIGNED}
        case ToolCallPart():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_object(part, changes)}
        case ToolResultPart():
            content = _blocks([TextPart(part.text), *part.media], changes) if part.media else part.text
            return present(
                type="tool_result", tool_use_id=part.call_id, content=content, is_error=part.is_error or None
            )
        case MediaPart():
            return _attachment(part, changes)
        case OtherPart():
            return dict(part.value)
    return None


def _attachment(media: MediaPart, changes: RequestChanges) -> Json | None:
    is_image = media.media_type.startswith("image")
    if not (is_image or media.media_type in ("application/pdf", "file", "document")):
        changes.dropped(f"an attachment ({media.media_type[:100]}) that Anthropic's API cannot carry")
        return None
    inline = {"type": "base64", "media_type": media.media_type.replace("jpg", "jpeg"), "data": media.data}
    return {
        "type": "image" if is_image else "document",
        "source": inline if media.data else {"type": "url", "url": media.url},
    }


def _request(ask: ModelRequest, changes: RequestChanges) -> Json:
    system, messages = split_system(ask.messages)
    schema = ask.format and ask.format.schema
    if ask.format and not schema:
        changes.adapted("JSON is asked for in the system prompt, since Anthropic has no JSON mode without a schema")
        system = asking_for_json(system)
    if ask.strict_tools:
        changes.dropped("strict on tools, since Anthropic allows other schemas with it")
    items = _items(messages, changes)
    if items and items[-1]["role"] == "assistant" and "text" in (last := items[-1]["content"][-1]):
        last["text"] = last["text"].rstrip()  # it refuses to go on from a space
    if system and not items:
        changes.adapted(SYSTEM_AS_USER)
        system, items = "", [{"role": "user", "content": system}]
    tools = [
        present(name=tool.name, description=tool.description or None, input_schema=as_object(tool.parameters, changes))
        for tool in ask.tools
    ]
    return present(
        system=system or None,
        messages=items,
        tools=tools or None,
        tool_choice=_choice(ask),
        output_config={"format": {"type": "json_schema", "schema": for_anthropic(schema, changes)}} if schema else None,
        stream=ask.streams or None,
    )


def _choice(ask: ModelRequest) -> Json | None:
    kind = "tool" if ask.forced else "any" if ask.choice == "required" else ask.choice
    one_by_one = ask.parallel is False and kind != "none"
    choice = present(type=kind or "auto", name=ask.forced, disable_parallel_tool_use=one_by_one or None)
    return choice if kind or one_by_one else None


def _reply(answer: OutgoingResponse) -> Json:
    reply, usage = answer.reply, answer.reply.usage
    cached = (usage.cached_tokens or 0) + (usage.cache_write_tokens or 0)
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": _blocks(reply.message.parts, RequestChanges()),
        "stop_reason": "refusal" if answer.refuses else answer.reason_in(_ENDINGS),
        "stop_sequence": None,
        "usage": present(
            input_tokens=usage.input_tokens and max(0, usage.input_tokens - cached),
            output_tokens=usage.output_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            cache_creation_input_tokens=usage.cache_write_tokens,
            output_tokens_details=present(thinking_tokens=usage.reasoning_tokens) or None,
        ),
    }


def _events(answer: OutgoingResponse) -> Iterator[Json]:
    whole = _reply(answer)
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    for index, block in enumerate(whole["content"]):
        deltas = [{"type": kind, name: block[name]} for name, kind in _DELTAS.items() if name in block]
        if "input" in block:
            deltas.append({"type": "input_json_delta", "partial_json": as_text(block["input"])})
        empty = {name: type(block[name])() for name in (*_DELTAS, "input") if name in block}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
    yield {"type": "message_stop"}


WRITER = Writer(history_field="messages", items=_items, request=_request, reply=_reply, events=_events)
