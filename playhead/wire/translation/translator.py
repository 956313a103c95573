"""Translates requests from one API into another, and their responses back.

A request is parsed into a `ModelRequest`, and the target's `Translation` writes it out. Each change on the way is
noted, and a replay's report or a routed step lists it. The `stream` module translates a response while it arrives.

- Carried over: system prompts, messages, images, PDFs, function tools, calls and results, the tool choice, JSON
  output, the output limit and sampling parameters.
- Rebuilt from the recording: a history that the provider kept (see `cache`).
- Adapted: the ids of calls, the names, namespaces and schemas of tools, tools that take plain text, the name of the
  output limit, and compactions whose summary is readable.
- Dropped: another model's thinking and signatures, `cache_control`, and any field that the target does not have.
- Lost: the provider's built-in tools and their blocks, attachments that the target cannot take, stop sequences,
  guardrails, and fields that ask for another kind of answer, such as `n`. A replay drops these, and a route rules the
  target out.
- Refused: a request whose history is not in the recording, such as one with Gemini's `cachedContent`.

If the model refuses an optional field or the output limit with a 400, Playhead tries again without that field, or
with the limit that the error names (see `refusals`). A finish reason that the caller's API has no word for is passed
on as it is. Embeddings and token counts never go to another model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, get_header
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
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.translation.base import Translation
from playhead.wire.translation.calls import CallRestorer, Namespaces, portable_name, text_tool_names
from playhead.wire.translation.edits import find_authorship_marks, strip_foreign_output
from playhead.wire.translation.history import json_instruction, normalize_history
from playhead.wire.translation.memory import ThinkingMemory
from playhead.wire.translation.writer import OutputPart
from playhead.wire.values import Json, as_dict, as_dicts, as_str, to_text, without_keys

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
    ("top_logprobs", 0),
    ("background", False),
    ("modalities", ["text"]),
    ("generationConfig.responseLogprobs", False),
    ("store", False),
)


class TranslatedRequest(Struct, frozen=True):
    """A request in the target's API, with what is needed to translate its response."""

    body: Json
    original: ModelRequest
    target: Api
    callers_translation: Translation
    own_marks: set[str]
    """The `edits.find_authorship_marks` of the turns in its history that the target itself wrote."""


class Translator:
    """Translates calls for one target. `has_one_caller` says that all of them come from one agent, as in a replay."""

    def __init__(self, has_one_caller: bool = True) -> None:
        self._memory = ThinkingMemory(ignores_ids=has_one_caller)

    def translate_request(
        self, source: Api, target: Api, body: Json, streams: bool, changes: RequestChanges
    ) -> TranslatedRequest:
        original = parse_request(source, body, changes)
        request = Namespaces(original.tools).flatten(original)
        if b'"cache_control"' in jsontext.dumps(body):
            changes.dropped("the cache_control marks")

        translation = get_translation(target)
        messages, own_marks = self._prepare_history(request, changes)
        if translation.json_mode_needs_prompt and _lacks_json_instruction(request, messages):
            changes.adapted("JSON is asked for in the system prompt too, as OpenAI's JSON mode requires")
            messages.insert(0, Message("system", (TextPart(json_instruction()),)))
        request = replace(_with_portable_tools(request, changes), messages=tuple(messages), streams=streams)

        translated = translation.write_request(request, changes)
        for name, value in request.parameters.items():
            translation.set_parameter(translated, name, value, changes)
        return TranslatedRequest(translated, original, target, get_translation(source, body), own_marks)

    def translate_for_model(
        self, source: Api, target: Api, body: Json, streams: bool, model: str, changes: RequestChanges
    ) -> TranslatedRequest:
        """Translate a request, and adapt it to what `model` is known to accept."""
        changes.adapted(f"{source} is translated to {target}")
        translated = self.translate_request(source, target, body, streams, changes)
        translation = get_translation(target)
        body = strip_foreign_output(target, translated.body, model, translated.own_marks, changes)
        body = translation.fit_request(body, model, translation.provider.default_headers, changes)
        return replace(translated, body=body)

    def translate_response(
        self,
        response: ModelResponse,
        original: ModelRequest,
        response_id: str,
        created: int,
        changes: RequestChanges,
        streamed_parts: Sequence[OutputPart] | None = None,
    ) -> OutgoingResponse:
        """Prepare the target's response for the caller of `original`, whose tools get their own names back.

        `streamed_parts` are the parts that the caller has already been sent, if the response was streamed.
        """
        if not all(isinstance(part, OutputPart) for part in response.message.parts):
            changes.dropped("a part of a reply that the caller's API cannot carry")
        parts = streamed_parts
        if parts is None:
            parts = list(_restore_parts(response.message, original, response_id))
        delivered = Message("assistant", tuple(parts))
        self._memory.remember(response.message, delivered)
        return OutgoingResponse(
            response=replace(response, id=response_id, message=delivered),
            stop_reason=_find_stop_reason(response),
            created=created,
            text_tools=text_tool_names(original.tools),
        )

    def _prepare_history(self, request: ModelRequest, changes: RequestChanges) -> tuple[list[Message], set[str]]:
        """Return the history for the target, and the marks of the turns that the target itself wrote."""
        # Remove the target's own thinking first, or it would be reported as another model's and dropped.
        echoed = [self._memory.without_own_thinking(message) for message in request.messages]
        text_tools = text_tool_names(request.tools)
        messages = []
        own_marks: set[str] = set()
        for message in normalize_history(echoed, changes):
            portable = Message(message.role, tuple(_to_portable_tool_part(part, text_tools) for part in message.parts))
            restored = self._memory.restore(portable)
            if restored:
                own_marks |= find_authorship_marks(restored)
            messages.append(restored or portable)
        return messages, own_marks


def parse_request(api: Api, body: Json, changes: RequestChanges) -> ModelRequest:
    """Parse a whole request. Each field is removed from a copy as it is read, and what is left is noted as dropped."""
    translation = get_translation(api, body)
    remaining = translation.normalize(body)
    remaining.pop("model", None)
    strict_tools = _find_strict_tools(remaining)
    items = []
    for name in translation.provider.prompt_fields:
        items += translation.provider.parse_field(name, remaining.get(name))
    request = ModelRequest(
        messages=tuple(item for item in items if isinstance(item, Message)),
        tools=tuple(item for item in items if isinstance(item, Tool)),
        strict_tools=strict_tools,
        parameters=translation.take_parameters(remaining),
        streams=remaining.pop("stream", None) is True,
    )
    request = translation.take_options(request, remaining)
    for path, value in _iter_options(without_keys(remaining, *translation.provider.prompt_fields)):
        if _is_default(path, value):
            continue
        note = changes.lost if path in translation.essential_fields else changes.dropped
        note(f"the field {path[:100]}")
    for name in translation.provider.prompt_fields:
        if name in translation.essential_fields and body.get(name):
            changes.lost(f"the form of reply that goes with the field {name}")
    return request


def note_lost_headers(api: Api, headers: Headers, changes: RequestChanges) -> None:
    """Note the headers on which the answer depends, since a translated request has none of the caller's."""
    for name in get_provider(api).essential_headers:
        if get_header(headers, name):
            changes.lost(f"the header {name}")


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
        name = portable_name(request.forced_tool)
        forced_tool = next((tool.name for tool in tools if tool.name == name), None)
    return replace(request, tools=tools, forced_tool=forced_tool)


def _to_portable_tool(tool: Tool, changes: RequestChanges) -> Tool | None:
    label = f"the tool {tool.name[:100]}"
    if tool.kind == "built_in":
        changes.lost(f"{label}, which is built into its own provider")
        return None
    parameters = tool.parameters
    if tool.kind == "text":
        changes.adapted(f"{label} takes its text as the argument `input`")
        parameters = _TEXT_TOOL_SCHEMA
    if tool.namespace:
        changes.adapted(f"the tools of the namespace {tool.namespace[:100]} are offered one by one")
    if tool.deferred:
        changes.adapted("deferred tools are offered from the start")
    name = portable_name(tool.name)
    if name != tool.name:
        changes.adapted(f"{label} is offered as {name}")
    return Tool(name, tool.description, parameters)


def _to_portable_tool_part(part: Part, text_tools: frozenset[str]) -> Part:
    """Make a call or a result in the history agree with `_to_portable_tool`."""
    if isinstance(part, ToolResultPart):
        return replace(part, name=portable_name(part.name or ""))
    if not isinstance(part, ToolCallPart):
        return part
    if part.name in text_tools:
        part = replace(part, arguments={"input": to_text(part.arguments)})
    return replace(part, name=portable_name(part.name))


def _restore_parts(message: Message, original: ModelRequest, response_id: str) -> Iterator[OutputPart]:
    """Yield a message's parts for the caller, without their signatures. Thinking is included only if the caller asked
    for it, because other callers may treat the first block as the text.
    """
    restorer = CallRestorer(original.tools, response_id)
    for part in message.parts:
        if isinstance(part, ToolCallPart):
            yield restorer.restore(part)
        elif isinstance(part, TextPart | RefusalPart):
            yield part
        elif isinstance(part, ThinkingPart) and part.text and original.wants_thinking:
            yield ThinkingPart(part.text)


def _find_stop_reason(response: ModelResponse) -> StopReason:
    if response.finish is Finish.WHOLE and response.message.calls:
        return "calls"
    return _STOP_REASONS.get(response.finish, "failed")
