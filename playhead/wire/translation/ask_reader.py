"""Reads a whole request. Each field is taken out as it is read, so what is left over is what would be lost."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from playhead.schemas.apis import Api
from playhead.schemas.messages import Message, Tool
from playhead.wire.apis import DIALECTS
from playhead.wire.gemini import calling_config, camel
from playhead.wire.prompts import read_each
from playhead.wire.translation.ask import Choice, JsonFormat, ModelRequest, RequestChanges
from playhead.wire.translation.json_schemas import from_gemini
from playhead.wire.translation.parameters import in_camel_case, take, take_parameters
from playhead.wire.values import Json, items, obj, objects, text, word

_CHOICES: dict[str, Choice] = {"auto": "auto", "none": "none", "required": "required", "any": "required"}
_MEANS_NOTHING: tuple[tuple[str, Any], ...] = (
    ("n", 1),
    ("generationConfig.candidateCount", 1),
    ("generationConfig.responseModalities", ["TEXT"]),
    ("thinking.type", "disabled"),
    ("logprobs", False),
    ("store", False),
)
_GROUPS = ("generationConfig", "output_config", "text", "reasoning")


def read_ask(api: Api, body: Json, changes: RequestChanges) -> ModelRequest:
    rest = in_camel_case(body) if api == "gemini" else dict(body)
    rest.pop("model", None)
    declared = [obj(tool.get("function")) or tool for tool in objects(rest.get("tools"))]
    declared += [member for tool in declared for member in objects(tool.get("tools"))]  # those of a namespace
    found = [item for name, read in DIALECTS[api].fields.items() for item in read_each(read, rest.pop(name, None))]
    ask = ModelRequest(
        messages=tuple(item for item in found if isinstance(item, Message)),
        tools=tuple(item for item in found if isinstance(item, Tool)),
        strict_tools=frozenset(text(tool.get("name")) for tool in declared if tool.get("strict") is True),
        parameters=take_parameters(api, rest),
        streams=rest.pop("stream", None) is True,
    )
    ask = _READERS[api](ask, rest)
    _note_the_rest(rest, changes)
    return ask


def _note_the_rest(rest: Json, changes: RequestChanges) -> None:
    for name, value in rest.items():
        inner = value if name in _GROUPS and isinstance(value, dict) else None
        for place, left in ((f"{name}.{key}", one) for key, one in inner.items()) if inner else [(name, value)]:
            is_idle = (place, left) in _MEANS_NOTHING or (f"{place}.type", obj(left).get("type")) in _MEANS_NOTHING
            if left not in (None, [], {}) and not is_idle:
                changes.dropped(f"the field {place[:100]}")


def _openai(ask: ModelRequest, rest: Json, format: Json) -> ModelRequest:
    choice = rest.pop("tool_choice", None) or rest.pop("function_call", None)
    forced = word((obj(obj(choice).get("function")) or obj(choice)).get("name"))
    given = obj(format.get("json_schema")) or format
    wanted = JsonFormat(
        obj(given.get("schema")) or None, word(given.get("name")) or "response", given.get("strict") is True
    )
    return replace(
        ask,
        choice=_CHOICES.get(text(choice) or text(obj(choice).get("mode"))),
        forced=forced,
        forced_namespace=word(obj(choice).get("namespace")),
        parallel=rest.pop("parallel_tool_calls", None),
        format=wanted if text(format.get("type")).startswith("json") else None,
    )


def _chat(ask: ModelRequest, rest: Json) -> ModelRequest:
    rest.pop("stream_options", None)  # every stream is written with its usage, which the proxy hides if unasked
    return _openai(ask, rest, obj(rest.pop("response_format", None)))


def _responses(ask: ModelRequest, rest: Json) -> ModelRequest:
    wants_thinking = "reasoning_effort" in ask.parameters or bool(rest.get("reasoning"))
    return replace(_openai(ask, rest, obj(take(rest, "text.format"))), wants_thinking=wants_thinking)


def _anthropic(ask: ModelRequest, rest: Json) -> ModelRequest:
    choice = obj(rest.pop("tool_choice", None))
    format = obj(take(rest, "output_config.format") or rest.pop("output_format", None))
    return replace(
        ask,
        choice=_CHOICES.get(text(choice.get("type"))),
        forced=word(choice.get("name")),
        parallel=False if choice.get("disable_parallel_tool_use") else None,
        format=JsonFormat(obj(format.get("schema")) or None) if format else None,
        wants_thinking=obj(rest.get("thinking")).get("type") not in (None, "disabled"),
    )


def _gemini(ask: ModelRequest, rest: Json) -> ModelRequest:
    calling = calling_config(rest)
    rest.pop("toolConfig", None)
    choice, allowed = _CHOICES.get(text(calling.get("mode")).lower()), items(calling.get("allowedFunctionNames"))
    schema = take(rest, "generationConfig.responseSchema") or take(rest, "generationConfig.responseJsonSchema")
    is_json = take(rest, "generationConfig.responseMimeType") == "application/json"
    thinking = camel(obj(rest.get("generationConfig")).get("thinkingConfig"))
    offered = (tool for tool in ask.tools if len(allowed) < 2 or tool.name in allowed)
    return replace(
        ask,
        tools=tuple(replace(tool, parameters=from_gemini(tool.parameters)) for tool in offered),
        choice=choice,
        forced=word(allowed[0]) if choice == "required" and len(allowed) == 1 else None,
        format=JsonFormat(obj(from_gemini(schema)) or None) if is_json else None,
        wants_thinking=thinking.get("includeThoughts") is True,
    )


_READERS: dict[Api, Callable[[ModelRequest, Json], ModelRequest]] = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}
