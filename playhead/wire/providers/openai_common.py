"""What Chat Completions and the Responses API share: content blocks, tool definitions, tool options and usage.

Many providers imitate these APIs and add fields of their own. Those are read here too.
"""

from typing import Any

from msgspec.structs import replace

from playhead.schemas.messages import (
    MediaPart,
    Message,
    Part,
    RefusalPart,
    Role,
    TextPart,
    ThinkingPart,
    Tool,
    ToolKind,
)
from playhead.schemas.steps import Usage
from playhead.wire.neutral import Billing, JsonFormat, ModelRequest, build_terms, build_units
from playhead.wire.translation.base import TOOL_CHOICES
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    build_other_part,
    build_tool_result,
    first_count,
    limit_depth,
    optional_str,
    parse_media_url,
    wrap_in_list,
)

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}
_TOOL_KINDS: dict[str, ToolKind] = {"function": "function", "custom": "text"}
_STANDARD_TIERS = ("on_demand", "scale")  # Groq's usual tier, and capacity that is paid for in advance
_XAI_TICKS_PER_DOLLAR = 1e10


def parse_role(value: Any) -> Role:
    return _ROLES.get(as_str(value), "user")


def parse_content(content: Any) -> list[Part]:
    """Parse a message's content, which is a string, a block or a list of blocks."""
    if content is None or content == "":
        return []
    if isinstance(content, str):
        return [TextPart(content)]
    return [_parse_block(block) for block in wrap_in_list(content)]


def _parse_block(value: Any) -> Part:
    if isinstance(value, str):
        return TextPart(value)
    block = as_dict(value)
    match block.get("type"):
        case "text" | "input_text" | "output_text":
            return TextPart(as_str(block.get("text")))
        case "refusal":
            return RefusalPart(as_str(block.get("refusal")))
        case "thinking":  # Mistral sends this, with its text as a list of blocks.
            texts = (
                as_str(inner) or as_str(as_dict(inner).get("text")) for inner in wrap_in_list(block.get("thinking"))
            )
            return ThinkingPart("".join(texts))
        case "image_url" | "input_image":
            image = block.get("image_url")
            return parse_media_url("image", as_dict(image).get("url") or image or block.get("file_id"))
        case "input_audio":
            audio = as_dict(block.get("input_audio"))
            return MediaPart(f"audio/{as_str(audio.get('format'))}", data=optional_str(audio.get("data")))
        case "file" | "input_file":
            file = as_dict(block.get("file")) or block
            return parse_media_url("file", file.get("file_data") or file.get("file_url") or file.get("file_id"))
    return build_other_part(value)


def parse_tool_result(call_id: Any, content: Any, name: Any = None, is_error: bool = False) -> Message:
    return Message("tool", (build_tool_result(call_id, parse_content(content), name, is_error),))


def parse_tool(value: Any) -> list[Tool]:
    """Parse a tool definition. For a namespace, return all the tools in it."""
    entry = as_dict(value)
    entry_type = as_str(entry.get("type"))
    if entry_type == "namespace":
        return _parse_namespace(entry)
    definition = as_dict(entry.get("function")) or as_dict(entry.get("custom")) or entry
    name = as_str(definition.get("name")) or entry_type
    if not name:
        return []
    tool = Tool(
        name=name,
        description=as_str(definition.get("description")),
        parameters=limit_depth(definition.get("parameters")),
        kind=_TOOL_KINDS.get(entry_type or "function", "built_in"),
        deferred=entry.get("defer_loading") is True,
    )
    return [tool]


def _parse_namespace(entry: Json) -> list[Tool]:
    tools = []
    for member in as_dicts(limit_depth(entry.get("tools"))):
        tools += parse_tool(member)
    return [replace(tool, namespace=optional_str(entry.get("name"))) for tool in tools]


def take_tool_options(request: ModelRequest, body: Json) -> ModelRequest:
    """Move the tool choice and the setting for parallel calls from a body into a request."""
    choice = body.pop("tool_choice", None) or body.pop("function_call", None)
    details = as_dict(choice)
    function = as_dict(details.get("function")) or details
    return replace(
        request,
        tool_choice=TOOL_CHOICES.get(as_str(choice) or as_str(details.get("mode"))),
        forced_tool=optional_str(function.get("name")),
        forced_namespace=optional_str(details.get("namespace")),
        parallel_calls=body.pop("parallel_tool_calls", None),
    )


def parse_json_format(value: Any) -> JsonFormat | None:
    """Parse a response format. The result is None if it does not ask for JSON."""
    format = as_dict(value)
    if not as_str(format.get("type")).startswith("json"):
        return None
    details = as_dict(format.get("json_schema")) or format
    return JsonFormat(
        schema=as_dict(details.get("schema")) or None,
        name=as_str(details.get("name")) or "response",
        strict=details.get("strict") is True,
    )


def parse_usage(reported: Json, model: str = "") -> Usage:
    input_details = _input_details(reported)
    output_details = _output_details(reported)
    input_tokens = first_count(reported.get("prompt_tokens"), reported.get("input_tokens"))
    output_tokens = first_count(reported.get("completion_tokens"), reported.get("output_tokens"))
    reasoning_tokens = first_count(
        output_details.get("reasoning_tokens"),
        output_details.get("thinking_tokens"),
        reported.get("reasoning_tokens"),
        reported.get("thinking_tokens"),
    )
    if input_tokens is not None and output_tokens is not None:
        # xAI leaves reasoning out of the output count, and Gemini does not report reasoning at all. Only the total
        # reveals those tokens.
        uncounted = (first_count(reported.get("total_tokens")) or 0) - input_tokens - output_tokens
        is_unlisted = not reasoning_tokens and "gemini" in model
        if uncounted > 0 and (uncounted == reasoning_tokens or is_unlisted):
            output_tokens += uncounted
            reasoning_tokens = uncounted
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=first_count(
            input_details.get("cached_tokens"),
            reported.get("prompt_cache_hit_tokens"),
            reported.get("cached_tokens"),
            reported.get("num_cached_tokens"),
        ),
        cache_write_tokens=first_count(
            input_details.get("cache_write_tokens"),
            input_details.get("cache_creation_input_tokens"),
            reported.get("cache_creation_input_tokens"),
        ),
        reasoning_tokens=reasoning_tokens,
    )


def parse_billing(reported: Json, service_tier: object) -> Billing:
    """Read the details of the price from a response's usage and its service tier."""
    terms = {}
    if service_tier not in _STANDARD_TIERS:
        terms = build_terms(service_tier=optional_str(service_tier))
    unpriced: tuple[str, ...] = ()
    cache_writes = as_dict(_input_details(reported).get("cache_write_tokens_details"))
    if first_count(cache_writes.get("ttl_12h_tokens")):
        unpriced = ("the extra price of a 12-hour cache",)
    return Billing(_parse_units(reported), terms, unpriced=unpriced, charged_usd=_parse_charge(reported))


def parse_image_units(reported: Json) -> dict[str, int]:
    """Read the usage of a model that makes images. All its output is an image, unless the usage says otherwise."""
    return build_units(output_image_tokens=first_count(reported.get("output_tokens"))) | _parse_units(reported)


def _parse_units(reported: Json) -> dict[str, int]:
    input_details = _input_details(reported)
    output_details = _output_details(reported)
    cache_details = as_dict(input_details.get("cached_tokens_details"))
    return build_units(
        input_audio_tokens=first_count(input_details.get("audio_tokens")),
        input_image_tokens=first_count(input_details.get("image_tokens")),
        cache_audio_read_tokens=first_count(cache_details.get("audio_tokens")),
        cache_image_read_tokens=first_count(cache_details.get("image_tokens")),
        output_audio_tokens=first_count(output_details.get("audio_tokens")),
        output_image_tokens=first_count(output_details.get("image_tokens")),
    )


def _input_details(reported: Json) -> Json:
    return as_dict(
        reported.get("prompt_tokens_details")
        or reported.get("input_tokens_details")
        or reported.get("input_token_details")
    )


def _output_details(reported: Json) -> Json:
    return as_dict(reported.get("completion_tokens_details") or reported.get("output_tokens_details"))


def _parse_charge(reported: Json) -> float | None:
    """Read the dollars that OpenRouter, xAI or Perplexity says it charged."""
    # With the caller's own key (BYOK), OpenRouter's figure is only its fee.
    if reported.get("is_byok") is False and first_count(reported.get("cost")) is not None:
        return float(reported["cost"])
    if ticks := first_count(reported.get("cost_in_usd_ticks")):
        return ticks / _XAI_TICKS_PER_DOLLAR
    total_cost = as_dict(reported.get("cost")).get("total_cost")
    if total_cost and first_count(total_cost) is not None:
        return float(total_cost)
    return None
