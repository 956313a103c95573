"""The few options of a request that decide how its reply is to be judged, in each API's spelling."""

from playhead.wire.gemini import calling_config, generation_config
from playhead.wire.values import Json, count, items, obj, word

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STORED_SETUPS = ("prompt", "cachedContent", "cached_content", "mcp_servers")
OPTIONS = frozenset(
    {*LIMITS, *_STORED_SETUPS, "tool_choice", "function_call", "user", "safety_identifier", "metadata"}
    | {"generationConfig", "generation_config", "toolConfig", "tool_config"}
)


def most_output(options: Json) -> int | None:
    return count(*map(options.get, LIMITS), generation_config(options).get("maxOutputTokens"))


def end_user(options: Json) -> str | None:
    names = (options.get("user"), options.get("safety_identifier"), obj(options.get("metadata")).get("user_id"))
    return next(filter(None, map(word, names)), None)


def forces_a_tool(options: Json, offered: int) -> bool:
    """That is how structured output is often asked for, and then nothing is meant to answer the call."""
    choice = options.get("tool_choice") or options.get("function_call")
    if obj(choice).get("name") or obj(obj(choice).get("function")).get("name"):
        return True
    allowed = items(calling_config(options).get("allowedFunctionNames"))
    return needs_a_tool(options) and (len(allowed) or offered) == 1


def needs_a_tool(options: Json) -> bool:
    choice = options.get("tool_choice")
    mode = calling_config(options).get("mode")
    return (obj(choice).get("type") or choice) in ("required", "any") or mode in ("ANY", "any", 2)


def has_hidden_tools(options: Json) -> bool:
    return any(map(options.get, _STORED_SETUPS))
