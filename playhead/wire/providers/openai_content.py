"""Reads the usage of OpenAI's APIs, and of the many providers that imitate them with fields of their own.

The content blocks and tool definitions that Chat Completions and Responses share.
"""

from typing import Any, Literal

from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, Role, TextPart, ThinkingPart, Tool
from playhead.schemas.runs import Usage
from playhead.wire.billing import Billing, terms_of, units_of
from playhead.wire.values import Json, count, media_at, obj, objects, other, result_of, shallow, text, word

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}
_TOOL_KINDS: dict[str, Literal["function", "text", "built_in"]] = {"function": "function", "custom": "text"}


def role_of(value: Any) -> Role:
    return _ROLES.get(text(value), "user")


def read_content(content: Any) -> list[Part]:
    if content is None or isinstance(content, str):
        return [TextPart(content)] if content else []
    return [_read_block(block) for block in (content if isinstance(content, list) else [content])]


def _read_block(value: Any) -> Part:
    block = obj(value)
    match block.get("type"):
        case "text" | "input_text" | "output_text":
            return TextPart(text(block.get("text")))
        case "refusal":
            return RefusalPart(text(block.get("refusal")))
        case "thinking":  # Mistral's, whose text is a list of blocks
            return ThinkingPart(_joined_text(block.get("thinking")))
        case "image_url" | "input_image":
            image = block.get("image_url")
            return media_at("image", obj(image).get("url") or image or block.get("file_id"))
        case "input_audio":
            audio = obj(block.get("input_audio"))
            return MediaPart(f"audio/{text(audio.get('format'))}", data=word(audio.get("data")))
        case "file" | "input_file":
            file = obj(block.get("file")) or block
            return media_at("file", file.get("file_data") or file.get("file_url") or file.get("file_id"))
    return TextPart(value) if isinstance(value, str) else other(value)


def _joined_text(content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    return "".join(text(block) or text(obj(block).get("text")) for block in blocks)


def read_result(call_id: Any, content: Any, name: Any = None, is_error: bool = False) -> Message:
    return Message("tool", (result_of(call_id, read_content(content), name, is_error),))


def read_tool(value: Any) -> list[Tool]:
    tool = obj(value)
    if tool.get("type") == "namespace":
        members = (read for member in objects(shallow(tool.get("tools"))) for read in read_tool(member))
        return [replace(member, namespace=word(tool.get("name"))) for member in members]
    inner = obj(tool.get("function")) or obj(tool.get("custom")) or tool
    name, kind = text(inner.get("name")) or text(tool.get("type")), text(tool.get("type")) or "function"
    description, parameters = text(inner.get("description")), shallow(inner.get("parameters"))
    deferred = tool.get("defer_loading") is True
    return [Tool(name, description, parameters, _TOOL_KINDS.get(kind, "built_in"), deferred)] if name else []


_TICKS_PER_DOLLAR = 1e10  # xAI's unit


def read_usage(usage: Json, model: str | None = None) -> Usage:
    sent, made = _details(usage)
    input_tokens = count(usage.get("prompt_tokens"), usage.get("input_tokens"))
    output_tokens = count(usage.get("completion_tokens"), usage.get("output_tokens"))
    reasoning = count(*(place.get(name) for place in (made, usage) for name in ("reasoning_tokens", "thinking_tokens")))
    if input_tokens is not None and output_tokens is not None:
        uncounted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        # Only the total shows that xAI counts reasoning beside the output, and that Gemini does not list it at all.
        if uncounted > 0 and (uncounted == reasoning or (not reasoning and "gemini" in (model or ""))):
            output_tokens += uncounted
            reasoning = uncounted
    cached = (usage.get(name) for name in ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"))
    written = (place.get("cache_creation_input_tokens") for place in (sent, usage))
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=count(sent.get("cached_tokens"), *cached),
        cache_write_tokens=count(sent.get("cache_write_tokens"), *written),
        reasoning_tokens=reasoning,
    )


def _read_units(usage: Json) -> dict[str, int]:
    sent, made = _details(usage)
    cached = obj(sent.get("cached_tokens_details"))
    return units_of(
        input_audio_tokens=count(sent.get("audio_tokens")),
        input_image_tokens=count(sent.get("image_tokens")),
        cache_audio_read_tokens=count(cached.get("audio_tokens")),
        cache_image_read_tokens=count(cached.get("image_tokens")),
        output_audio_tokens=count(made.get("audio_tokens")),
        output_image_tokens=count(made.get("image_tokens")),
    )


def image_units(usage: Json) -> dict[str, int]:
    """For a model that makes images. All its output is an image, unless the usage says otherwise."""
    return units_of(output_image_tokens=count(usage.get("output_tokens"))) | _read_units(usage)


def read_billing(usage: Json, service_tier: object) -> Billing:
    tier = text(service_tier)
    is_usual = tier in ("on_demand", "scale")  # Groq's usual tier, and capacity that is paid for in advance
    terms = {} if is_usual else terms_of(service_tier=word(tier))
    has_a_long_cache = count(obj(_details(usage)[0].get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    unpriced = ("the extra price of a 12-hour cache",) if has_a_long_cache else ()
    return Billing(_read_units(usage), terms, unpriced=unpriced, charged_usd=_charged(usage))


def _details(usage: Json) -> tuple[Json, Json]:
    sent = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage.get("input_token_details")
    return obj(sent), obj(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))


def _charged(usage: Json) -> float | None:
    """The bill that OpenRouter, xAI or Perplexity sends. With the caller's own key, OpenRouter's is only its fee."""
    if usage.get("is_byok") is False and count(usage.get("cost")) is not None:
        return float(usage["cost"])
    if ticks := count(usage.get("cost_in_usd_ticks")):
        return ticks / _TICKS_PER_DOLLAR
    dollars = obj(usage.get("cost")).get("total_cost")
    return float(dollars) if dollars and count(dollars) is not None else None
