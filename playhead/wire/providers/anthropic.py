"""Anthropic's Messages API."""

import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, Part, Role, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.runs import Usage
from playhead.wire.billing import Billing, ExtraUsage, sum_of, terms_of, units_of, updated_usage
from playhead.wire.errors import error_in
from playhead.wire.providers.base import Dialect, ModelResponse
from playhead.wire.values import Json, arguments, count, obj, objects, other, result_of, shallow, text, total, word

ATTRIBUTION = "x-anthropic-billing-header:"  # Claude Code's, with a hash that changes on every request

_ROLES: dict[str, Role] = {"assistant": "assistant", "system": "system"}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json", "content", "encrypted_content")
_MOST_ITERATIONS = 1000


def _read_system(value: Any) -> list[Message]:
    parts = [
        TextPart(after_attribution(part.text)) if isinstance(part, TextPart) else part for part in _read_content(value)
    ]
    said = tuple(part for part in parts if part != TextPart(""))
    return [Message("system", said)] if said else []


def after_attribution(system: str) -> str:
    return system.partition("\n")[2] if system.startswith(ATTRIBUTION) else system


def _read_message(value: Any) -> list[Message]:
    message = obj(value)
    role = _ROLES.get(text(message.get("role")), "user")
    return [Message(role, _read_content(message.get("content")))] if message else []


def _read_tool(value: Any) -> list[Tool]:
    tool = obj(value)
    name = text(tool.get("name")) or text(tool.get("type"))
    description, parameters = text(tool.get("description")), shallow(tool.get("input_schema"))
    is_built_in, deferred = tool.get("type") not in (None, "custom"), tool.get("defer_loading") is True
    return [Tool(name, description, parameters, "built_in" if is_built_in else "function", deferred)] if name else []


def _read_content(content: Any) -> tuple[Part, ...]:
    if content is None or isinstance(content, str):
        return (TextPart(content),) if content else ()
    return tuple(map(_read_block, content if isinstance(content, list) else [content]))


def _read_block(value: Any) -> Part:
    block = obj(value)
    match kind := block.get("type"):
        case "text":
            return TextPart(text(block.get("text")))
        case "thinking" | "redacted_thinking":
            return ThinkingPart(text(block.get("thinking")), word(block.get("signature")) or word(block.get("data")))
        case "tool_use":
            return ToolCallPart(word(block.get("id")), text(block.get("name")), arguments(block.get("input")))
        case "tool_result":
            parts = _read_content(shallow(block.get("content")))
            has_failed = block.get("is_error") is True or block.get("status") == "failed"
            return result_of(block.get("tool_use_id"), parts, is_error=has_failed)
        case "image" | "document":
            source = obj(block.get("source"))
            if source.get("type") == "text":
                return TextPart(text(source.get("data")))
            address = word(source.get("url")) or word(source.get("file_id"))
            return MediaPart(text(source.get("media_type")) or kind, address, word(source.get("data")))
    return other(value)


def _read_reply(document: Json) -> ModelResponse:
    usage, billing = _read_spending(obj(document.get("usage")))
    return ModelResponse(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=Message("assistant", _read_content(document.get("content"))),
        finish_reason=word(document.get("stop_reason")),
        usage=usage,
        billing=billing,
        error=error_in(document),
    )


def _read_spending(usage: Json) -> tuple[Usage, Billing]:
    own = _read_usage(usage)
    iterations = _extra_iterations(usage)
    # A model that declines before its first token is billed only for some reasons.
    declined = [one for one in iterations if one.get("type") == "message" and not one.get("output_tokens")]
    extras = tuple(
        ExtraUsage(word(one.get("model")), _read_usage(one), _read_units(one))
        for one in iterations
        if one not in declined
    )
    billing = Billing(
        units=_read_units(usage),
        terms=terms_of(
            speed=word(usage.get("speed")),
            inference_geo=word(usage.get("inference_geo")),
            processing="batch" if usage.get("service_tier") == "batch" else None,
        ),
        extras=extras,
        unpriced=("an attempt that was declined, which may be billed",) if declined else (),
    )
    has_both_counts = own.input_tokens is not None and own.output_tokens is not None
    return sum_of([own, *(extra.usage for extra in extras)]) if has_both_counts else own, billing


def _extra_iterations(usage: Json) -> list[Json]:
    """The iterations that the outer counts leave out: compactions, advisors, and the attempts before a fallback."""
    iterations = objects(usage.get("iterations"))[:_MOST_ITERATIONS]
    fallback = next((one for one in iterations if one.get("type") == "fallback_message"), None)

    def is_counted_already(iteration: Json) -> bool:
        if iteration.get("type") not in ("message", "fallback_message"):
            return False
        return not fallback or iteration.get("model") == fallback.get("model")

    return [one for one in iterations if not is_counted_already(one)]


def _read_usage(usage: Json) -> Usage:
    read, written = count(usage.get("cache_read_input_tokens")), count(usage.get("cache_creation_input_tokens"))
    return Usage(
        input_tokens=total(count(usage.get("input_tokens")), read, written),
        output_tokens=count(usage.get("output_tokens")),
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count(obj(usage.get("output_tokens_details")).get("thinking_tokens")),
    )


def _read_units(usage: Json) -> dict[str, int]:
    return units_of(
        cache_write_1h_tokens=count(obj(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        web_searches=count(obj(usage.get("server_tool_use")).get("web_search_requests")),
    )


def _read_stream(events: list[Json]) -> ModelResponse:
    message: Json = {}
    usage: Json = {}
    blocks: dict[int | None, Json] = {}
    deltas: defaultdict[tuple[int | None, str], list[str]] = defaultdict(list)
    error, complete = None, False
    for event in events:
        index, delta = count(event.get("index")), obj(event.get("delta"))
        match event.get("type"):
            case "message_start":
                message |= obj(event.get("message"))
                usage |= obj(message.get("usage"))
            case "content_block_start":
                blocks[index] = dict(obj(event.get("content_block")))
            case "content_block_delta":
                for name in _DELTA_FIELDS:
                    if fragment := text(delta.get(name)):
                        deltas[index, name].append(fragment)
            case "message_delta":
                message |= {name: value for name, value in delta.items() if value is not None}
                usage = _closing_usage(usage, obj(event.get("usage")))
            case "message_stop":
                complete = True
            case _:
                error = error or error_in(event)
    for (index, name), fragments in deltas.items():
        block = blocks.setdefault(index, {"type": name})
        if name == "partial_json":
            block["input"] = arguments("".join(fragments))
        else:
            block[name] = text(block.get(name)) + "".join(fragments)
    if not message.get("stop_reason") and not complete:
        usage.pop("output_tokens", None)  # the opening's count is a placeholder, not what was generated
    content = [*objects(message.get("content")), *blocks.values()]
    return replace(_read_reply(message | {"content": content, "usage": usage}), error=error, complete=complete)


def _closing_usage(opening: Json, closing: Json) -> Json:
    """A closing 0 is no count, unless the event has moved the input's tokens to the cache."""
    usage = updated_usage(opening, closing)
    before, now = _read_usage(opening), _read_usage(closing)
    was_uncached = not (before.cached_tokens or before.cache_write_tokens)
    if closing.get("input_tokens") == 0 and was_uncached and (now.input_tokens or 0) >= (before.input_tokens or 0):
        usage["input_tokens"] = 0
    return usage


def _has_token(event: Json) -> bool:
    delta, block = obj(event.get("delta")), obj(event.get("content_block"))
    return any(delta.get(name) for name in _DELTA_FIELDS) or bool(block.get("name") or block.get("text"))


DIALECT = Dialect(
    fields={"system": _read_system, "messages": _read_message, "tools": _read_tool},
    answer_field="content",
    read_reply=_read_reply,
    read_stream=_read_stream,
    has_token=_has_token,
    terminal=re.compile(rb'"message_stop"'),
)
