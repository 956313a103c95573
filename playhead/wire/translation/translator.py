"""Translates requests from one API into another, and their responses back.

A request is parsed into a `ModelRequest`, and the target's `Translation` writes it out. Each change on the way is
noted, and the replay's report lists it.

- Carried over: system prompts, messages, images, PDFs, function tools, calls and results, the tool choice, JSON
  output, the output limit and sampling parameters.
- Rebuilt from the recording: a history that the provider kept (see `cache`).
- Adapted: the ids of calls, the names, namespaces and schemas of tools, tools that take plain text, the name of the
  output limit, and compactions whose summary is readable.
- Dropped: another model's thinking and signatures, the provider's built-in tools, uploaded files, `cache_control`,
  and any field that the target does not have.
- Refused: a request whose history is not in the recording, such as one with Gemini's `cachedContent`.

If the model refuses an optional field or the output limit with a 400, the replay tries again without that field, or
with the limit that the error names (see `edits`). A finish reason that the caller's API has no word for is passed
on as it is. Embeddings and token counts never go to another model.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.messages import (
    Api,
    Message,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.neutral import Finish, ModelRequest, ModelResponse, OutgoingResponse, RequestChanges, StopReason
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.base import hash_name
from playhead.wire.translation.history import json_instruction, normalize_history
from playhead.wire.values import Json, as_dict, as_dicts, as_str, to_text

_PORTABLE_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{8,40}")
_TEXT_TOOL_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STOP_REASONS: dict[Finish, StopReason] = {Finish.WHOLE: "stop", Finish.TRUNCATED: "length", Finish.FILTERED: "filter"}

# These objects only group options, so their members are reported one by one.
_OPTION_GROUPS = ("generationConfig", "generation_config", "options", "output_config", "text", "reasoning")
# Leaving these out changes nothing, so it is not reported.
_DEFAULT_OPTIONS: tuple[tuple[str, Any], ...] = (
    ("n", 1),
    ("generationConfig.candidateCount", 1),
    ("generationConfig.responseModalities", ["TEXT"]),
    ("thinking.type", "disabled"),
    ("logprobs", False),
    ("store", False),
)


class TranslatedRequest(Struct, frozen=True):
    """A request in the target's API, with what is needed to translate its response."""

    body: Json
    original: ModelRequest


class Translator:
    """Translates the calls of one replay.

    It keeps the target model's signed thinking between calls. The model needs its thinking back in later requests, and
    the caller's API has no field for it.
    """

    def __init__(self) -> None:
        # The target's turns that have calls, by the first call's id and the hashes of all the calls. Each is also
        # listed under the id None, for clients that change ids.
        self._turns: dict[tuple[str | None, tuple[bytes, ...]], Message] = {}
        self._thinking_texts: set[str] = set()

    def translate_request(
        self, source: Api, target: Api, body: Json, streams: bool, changes: RequestChanges
    ) -> TranslatedRequest:
        original = parse_request(source, body, changes)
        request = _Namespaces(original.tools).flatten(original)
        if b'"cache_control"' in jsontext.dumps(body):
            changes.dropped("the cache_control marks")

        translation = get_translation(target)
        messages = self._prepare_history(request, changes)
        if translation.json_mode_needs_prompt and _lacks_json_instruction(request, messages):
            changes.adapted("JSON is asked for in the system prompt too, as OpenAI's JSON mode requires")
            messages.insert(0, Message("system", (TextPart(json_instruction()),)))
        request = replace(_with_portable_tools(request, changes), messages=tuple(messages), streams=streams)

        translated = translation.write_request(request, changes)
        for name, value in request.parameters.items():
            translation.set_parameter(translated, name, value, changes)
        return TranslatedRequest(translated, original)

    def translate_response(
        self, response: ModelResponse, original: ModelRequest, response_id: str, created: int, changes: RequestChanges
    ) -> OutgoingResponse:
        """Prepare the target's response for the caller of `original`, whose tools get their own names back."""
        namespaces = _Namespaces(original.tools)
        message = _restore_calls(response.message, namespaces.flatten(original).tools, response_id, changes)
        self._remember(message)
        parts = tuple(map(namespaces.restore, _without_signatures(message, original.wants_thinking)))
        return OutgoingResponse(
            response=replace(response, id=response_id, message=Message("assistant", parts)),
            stop_reason=_find_stop_reason(response),
            created=created,
            text_tools=_text_tool_names(original.tools),
        )

    def _prepare_history(self, request: ModelRequest, changes: RequestChanges) -> list[Message]:
        # Remove the target's own thinking first, or it would be reported as another model's and dropped.
        echoed = [self._without_own_thinking(message) for message in request.messages]
        text_tools = _text_tool_names(request.tools)
        messages = []
        for message in map(self._restore_own_thinking, normalize_history(echoed, changes)):
            parts = tuple(_to_portable_tool_part(part, text_tools) for part in message.parts)
            messages.append(Message(message.role, parts))
        return messages

    def _remember(self, message: Message) -> None:
        self._thinking_texts.update(part.text for part in message.parts if isinstance(part, ThinkingPart))
        if calls := message.calls:
            self._turns[calls[0].id, message.digest.actions] = message
            self._turns[None, message.digest.actions] = message

    def _without_own_thinking(self, message: Message) -> Message:
        def is_own_thinking(part: Part) -> bool:
            return isinstance(part, ThinkingPart) and part.text in self._thinking_texts

        return Message(message.role, tuple(part for part in message.parts if not is_own_thinking(part)))

    def _restore_own_thinking(self, echoed: Message) -> Message:
        """If the target wrote this turn, give it its thinking and its signatures back."""
        calls = echoed.calls
        if not calls:
            return echoed
        actions = echoed.digest.actions
        written = self._turns.get((calls[0].id, actions)) or self._turns.get((None, actions))
        if not written:
            return echoed
        signatures = (call.signature for call in written.calls)
        parts: list[Part] = [part for part in written.parts if isinstance(part, ThinkingPart)]
        for part in echoed.parts:
            if isinstance(part, ToolCallPart):
                part = replace(part, signature=next(signatures))
            parts.append(part)
        return Message("assistant", tuple(parts))


def parse_request(api: Api, body: Json, changes: RequestChanges) -> ModelRequest:
    """Parse a whole request. Each field is removed from a copy as it is read, and what is left is noted as dropped."""
    translation = get_translation(api)
    remaining = translation.normalize(body)
    remaining.pop("model", None)
    strict_tools = _find_strict_tools(remaining)
    items = []
    for name in translation.provider.prompt_fields:
        items += translation.provider.parse_field(name, remaining.pop(name, None))
    request = ModelRequest(
        messages=tuple(item for item in items if isinstance(item, Message)),
        tools=tuple(item for item in items if isinstance(item, Tool)),
        strict_tools=strict_tools,
        parameters=translation.take_parameters(remaining),
        streams=remaining.pop("stream", None) is True,
    )
    request = translation.take_options(request, remaining)
    for path, value in _iter_options(remaining):
        if not _is_default(path, value):
            changes.dropped(f"the field {path[:100]}")
    return request


def _find_strict_tools(body: Json) -> frozenset[str]:
    definitions = []
    for entry in as_dicts(body.get("tools")):
        definition = as_dict(entry.get("function")) or entry
        definitions.append(definition)
        definitions += as_dicts(definition.get("tools"))  # the members of a namespace
    return frozenset(as_str(tool.get("name")) for tool in definitions if tool.get("strict") is True)


def _iter_options(body: Json) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if name in _OPTION_GROUPS and isinstance(value, dict):
            for member, member_value in value.items():
                yield f"{name}.{member}", member_value
        else:
            yield name, value


def _is_default(path: str, value: Any) -> bool:
    if value in (None, [], {}):
        return True
    return (path, value) in _DEFAULT_OPTIONS or (f"{path}.type", as_dict(value).get("type")) in _DEFAULT_OPTIONS


def _lacks_json_instruction(request: ModelRequest, messages: list[Message]) -> bool:
    """Whether a request asks for JSON without a schema, and its prompt never mentions JSON."""
    if request.json_format is None or request.json_format.schema:
        return False
    return not any("json" in message.text.lower() for message in messages)


def _with_portable_tools(request: ModelRequest, changes: RequestChanges) -> ModelRequest:
    """Turn a request's tools into plain functions, and drop the options that no longer have a tool to apply to."""
    converted = (_to_portable_tool(tool, changes) for tool in request.tools)
    tools = tuple(filter(None, converted))
    if not tools:
        return replace(request, tools=(), tool_choice=None, parallel_calls=None, forced_tool=None)
    forced_tool = None
    if request.forced_tool:
        name = _portable_name(request.forced_tool)
        forced_tool = next((tool.name for tool in tools if tool.name == name), None)
    return replace(request, tools=tools, forced_tool=forced_tool)


def _to_portable_tool(tool: Tool, changes: RequestChanges) -> Tool | None:
    label = f"the tool {tool.name[:100]}"
    if tool.kind == "built_in":
        changes.dropped(f"{label}, which is built into its own provider")
        return None
    parameters = tool.parameters
    if tool.kind == "text":
        changes.adapted(f"{label} takes its text as the argument `input`")
        parameters = _TEXT_TOOL_SCHEMA
    if tool.namespace:
        changes.adapted(f"the tools of the namespace {tool.namespace[:100]} are offered one by one")
    if tool.deferred:
        changes.adapted("deferred tools are offered from the start")
    name = _portable_name(tool.name)
    if name != tool.name:
        changes.adapted(f"{label} is offered as {name}")
    return Tool(name, tool.description, parameters)


def _portable_name(name: str) -> str:
    """Return a tool name that every API accepts. A hash keeps it apart from similar names."""
    if _PORTABLE_TOOL_NAME.fullmatch(name):
        return name
    cleaned = re.sub(r"[^A-Za-z0-9_-]|^[0-9-]", "_", name)
    return f"{cleaned[:57]}_{hash_name(name)[:6]}"


def _text_tool_names(tools: Sequence[Tool]) -> frozenset[str]:
    return frozenset(tool.name for tool in tools if tool.kind == "text")


def _to_portable_tool_part(part: Part, text_tools: frozenset[str]) -> Part:
    """Make a call or a result in the history agree with `_to_portable_tool`."""
    if isinstance(part, ToolResultPart):
        return replace(part, name=_portable_name(part.name or ""))
    if not isinstance(part, ToolCallPart):
        return part
    if part.name in text_tools:
        part = replace(part, arguments={"input": to_text(part.arguments)})
    return replace(part, name=_portable_name(part.name))


def _restore_calls(message: Message, tools: Sequence[Tool], response_id: str, changes: RequestChanges) -> Message:
    """Undo `_to_portable_tool` in the model's calls, and give each call an id that every API accepts."""
    original_names = {_portable_name(tool.name): tool.name for tool in tools}
    text_tools = _text_tool_names(tools)
    parts: list[Part] = []
    for index, part in enumerate(message.parts):
        if isinstance(part, TextPart | ThinkingPart | RefusalPart):
            parts.append(part)
        elif isinstance(part, ToolCallPart):
            call = ToolCallPart(part.id, original_names.get(part.name, part.name), part.arguments, part.signature)
            if call.name in text_tools:
                call = replace(call, arguments=to_text(as_dict(call.arguments).get("input")))
            if not _PORTABLE_CALL_ID.fullmatch(call.id or ""):
                call = replace(call, id=f"call_{response_id}_{index}")
            parts.append(call)
        else:
            changes.dropped("a part of a reply that the caller's API cannot carry")
    return Message("assistant", tuple(parts))


def _without_signatures(message: Message, wants_thinking: bool) -> Iterator[Part]:
    """Yield a message's parts without their signatures. Thinking is included only if the caller asked for it, because
    other callers may treat the first block as the text.
    """
    for part in message.parts:
        if isinstance(part, ToolCallPart):
            yield replace(part, signature=None)
        elif not isinstance(part, ThinkingPart):
            yield part
        elif part.text and wants_thinking:
            yield ThinkingPart(part.text)


def _find_stop_reason(response: ModelResponse) -> StopReason:
    if response.finish is Finish.WHOLE and response.message.calls:
        return "calls"
    return _STOP_REASONS.get(response.finish, "failed")


class _Namespaces:
    """Flattens tool namespaces for an API that has no namespaces, and restores them in the model's calls.

    A tool keeps its own name unless another tool has the same name.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._name_counts = Counter(tool.name for tool in tools)
        self._by_flat_name = {self._flat_name(tool.name, tool.namespace): tool for tool in tools if tool.namespace}

    def flatten(self, request: ModelRequest) -> ModelRequest:
        if not self._by_flat_name:
            return request
        if request.forced_tool:
            request = replace(request, forced_tool=self._flat_name(request.forced_tool, request.forced_namespace))
        return replace(
            request,
            tools=tuple(replace(tool, name=self._flat_name(tool.name, tool.namespace)) for tool in request.tools),
            messages=tuple(
                Message(message.role, tuple(map(self._flatten_call, message.parts))) for message in request.messages
            ),
        )

    def restore(self, part: Part) -> Part:
        if not isinstance(part, ToolCallPart) or part.name not in self._by_flat_name:
            return part
        tool = self._by_flat_name[part.name]
        return replace(part, name=tool.name, namespace=tool.namespace)

    def _flatten_call(self, part: Part) -> Part:
        if not isinstance(part, ToolCallPart):
            return part
        return replace(part, name=self._flat_name(part.name, part.namespace), namespace=None)

    def _flat_name(self, name: str, namespace: str | None) -> str:
        if namespace and self._name_counts[name] > 1:
            return f"{namespace}__{name}"
        return name
