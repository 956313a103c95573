"""Carries calls from one API to another, and their replies back.

Reads a whole request. Each field is taken out as it is read, so what is left over is what would be lost.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.messages import (
    Message,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.finish_reasons import Finish
from playhead.wire.providers.base import (
    Choice,
    Ending,
    JsonFormat,
    ModelRequest,
    ModelResponse,
    OutgoingResponse,
    RequestChanges,
)
from playhead.wire.providers.gemini import calling_config, camel
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.requests import read_each
from playhead.wire.translation.edits import Namespaces, in_camel_case, set_parameter, take, take_parameters
from playhead.wire.translation.history import asking_for_json, in_shape
from playhead.wire.translation.json_schemas import from_gemini
from playhead.wire.translation.writers import WRITERS
from playhead.wire.values import Json, as_text, items, obj, objects, text, word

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


_ANY_API_TAKES = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Translated(Struct, frozen=True):
    body: Json
    ask: ModelRequest  # as the caller had it


class Translator:
    """It keeps the model's signed thinking between calls: the model needs it back, and the caller's API drops it."""

    def __init__(self) -> None:
        self._said: dict[tuple[str | None, tuple[bytes, ...]], Message] = {}
        self._thoughts: set[str] = set()

    def request(self, source: Api, target: Api, body: Json, streams: bool, changes: RequestChanges) -> Translated:
        given = read_ask(source, body, changes)
        ask = Namespaces(given.tools).flattened(given)
        if b'"cache_control"' in jsontext.dumps(body):
            changes.dropped("the cache_control marks")
        text_tools = _text_tools(ask)
        echoed = [Message(one.role, tuple(p for p in one.parts if not self._is_own(p))) for one in ask.messages]
        messages = in_shape(echoed, changes)
        messages = [
            Message(one.role, tuple(_sent(part, text_tools) for part in one.parts))
            for one in map(self._restored, messages)
        ]
        if (
            ask.format
            and not ask.format.schema
            and target.startswith("openai")
            and not any("json" in one.text.lower() for one in messages)
        ):
            changes.adapted("JSON is asked for in the system prompt too, as OpenAI's JSON mode requires")
            messages.insert(0, Message("system", (TextPart(asking_for_json("")),)))
        tools = tuple(_offered(ask.tools, changes))
        forced = ask.forced and _name(ask.forced)
        sent = replace(
            ask,
            messages=tuple(messages),
            tools=tools,
            choice=ask.choice if tools else None,
            parallel=ask.parallel if tools else None,
            forced=forced if any(tool.name == forced for tool in tools) else None,
            streams=streams,
        )
        written = WRITERS[target].request(sent, changes)
        for name, value in ask.parameters.items():
            set_parameter(target, written, name, value, changes)
        return Translated(written, given)

    def answer(
        self, reply: ModelResponse, ask: ModelRequest, id: str, created: int, changes: RequestChanges
    ) -> OutgoingResponse:
        namespaces, callers_text_tools = Namespaces(ask.tools), _text_tools(ask)
        ask = namespaces.flattened(ask)
        names, text_tools = {_name(tool.name): tool.name for tool in ask.tools}, _text_tools(ask)
        parts: list[Part] = []
        for place, part in enumerate(reply.message.parts):
            if isinstance(part, ToolCallPart):
                name = names.get(part.name, part.name)
                given = as_text(obj(part.arguments).get("input")) if name in text_tools else part.arguments
                is_usable = re.fullmatch(r"[A-Za-z0-9_-]{8,40}", part.id or "")
                part = ToolCallPart(part.id if is_usable else f"call_{id}_{place}", name, given, part.signature)
            elif not isinstance(part, TextPart | ThinkingPart | RefusalPart):
                changes.dropped("a part of a reply that the caller's API cannot carry")
                continue
            parts.append(part)
        said = Message("assistant", tuple(parts))
        self._thoughts.update(part.text for part in parts if isinstance(part, ThinkingPart))
        if calls := said.calls:
            self._said[calls[0].id, said.gist.actions] = self._said[None, said.gist.actions] = said
        shown = tuple(namespaces.restored(one) for part in parts for one in _unsigned(part, ask.wants_thinking))
        return OutgoingResponse(
            replace(reply, id=id, message=Message("assistant", shown)), _ending(reply), created, callers_text_tools
        )

    def _is_own(self, part: Part) -> bool:
        return isinstance(part, ThinkingPart) and part.text in self._thoughts

    def _restored(self, message: Message) -> Message:
        if not (calls := message.calls):
            return message
        said = self._said.get((calls[0].id, message.gist.actions)) or self._said.get((None, message.gist.actions))
        if not said:
            return message
        signatures = iter(call.signature for call in said.calls)
        parts = (
            replace(one, signature=next(signatures)) if isinstance(one, ToolCallPart) else one for one in message.parts
        )
        return Message("assistant", (*(one for one in said.parts if isinstance(one, ThinkingPart)), *parts))


def _text_tools(ask: ModelRequest) -> frozenset[str]:
    return frozenset(tool.name for tool in ask.tools if tool.kind == "text")


def _name(name: str) -> str:
    if _ANY_API_TAKES.fullmatch(name):
        return name
    digest = hashlib.sha256(jsontext.encodable(name).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]|^[0-9-]', '_', name)[:57]}_{digest}"


def _offered(tools: tuple[Tool, ...], changes: RequestChanges) -> Iterator[Tool]:
    for tool in tools:
        if tool.kind == "built_in":
            changes.dropped(f"the tool {tool.name[:100]}, which is built into its own provider")
            continue
        if tool.kind == "text":
            changes.adapted(f"the tool {tool.name[:100]} takes its text as the argument `input`")
        if tool.namespace:
            changes.adapted(f"the tools of the namespace {tool.namespace[:100]} are offered one by one")
        if tool.deferred:
            changes.adapted("deferred tools are offered from the start")
        if (name := _name(tool.name)) != tool.name:
            changes.adapted(f"the tool {tool.name[:100]} is offered as {name}")
        yield Tool(name, tool.description, _ONE_TEXT if tool.kind == "text" else tool.parameters)


def _sent(part: Part, text_tools: frozenset[str]) -> Part:
    if isinstance(part, ToolCallPart):
        given = {"input": as_text(part.arguments)} if part.name in text_tools else part.arguments
        return replace(part, name=_name(part.name), arguments=given)
    return replace(part, name=_name(part.name or "")) if isinstance(part, ToolResultPart) else part


def _unsigned(part: Part, wants_thinking: bool) -> list[Part]:
    """An agent that did not ask for thinking may take the reply's first block for its text."""
    if isinstance(part, ThinkingPart):
        return [ThinkingPart(part.text)] if part.text and wants_thinking else []
    return [replace(part, signature=None) if isinstance(part, ToolCallPart) else part]


def _ending(reply: ModelResponse) -> Ending:
    match reply.finish:
        case Finish.WHOLE:
            return "calls" if reply.message.calls else "stop"
        case Finish.TRUNCATED:
            return "length"
        case Finish.FILTERED:
            return "filter"
    return "failed"
