"""Checks a reply's tool calls against the tools that were offered."""

import difflib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from playhead.analysis.wording import call_text, clipped
from playhead.schemas import jsontext
from playhead.schemas.messages import Other, Tool, ToolCall
from playhead.schemas.readings import Note
from playhead.wire.dialect import Prompt, Reply

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_MOST_VALIDATORS = 500
_MOST_PROBLEMS = 5
_GEMINI_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")  # as its enum numbers them
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_PLACES = ("items", "anyOf", "any_of", "oneOf", "allOf", "prefixItems", "additionalProperties")
_WAYS_TO_MORE_TOOLS = ("additional_tools", "tool_search", "mcp_list_tools", "tool_addition")


def may_know_more_tools(prompt: Prompt) -> bool:
    """Whether the model may rightly call a tool that the request does not list."""
    if prompt.hidden_tools or any(tool.kind == "built_in" and "search" in tool.name for tool in prompt.tools):
        return True
    kinds = (part.kind for message in prompt.messages for part in message.parts if isinstance(part, Other))
    return any(kind.startswith(_WAYS_TO_MORE_TOOLS) for kind in kinds)


class CallChecker:
    def __init__(self) -> None:
        # An entry holds its tool, which keeps that id from being given to another object.
        self._validators: LRUCache[int, tuple[Tool, Validator | None]] = LRUCache(_MOST_VALIDATORS)

    def notes(self, reply: Reply, offered: Sequence[Tool], may_be_more: bool) -> Iterator[Note]:
        if reply.finish_reason == "MALFORMED_FUNCTION_CALL":
            yield Note("bad_arguments", "strategy", "the provider could not parse the model's tool call", "")
        tools = {tool.name: tool for tool in offered}
        built_in = [tool.name for tool in offered if tool.kind == "built_in"]
        for index, call in enumerate(reply.message.calls):
            if tool := tools.get(call.name):
                yield from self._check(index, call, tool)
            elif not may_be_more and not (call.name and any(name.startswith(call.name) for name in built_in)):
                yield _unknown(index, call, list(tools))

    def _check(self, index: int, call: ToolCall, tool: Tool) -> Iterator[Note]:
        if tool.kind != "function":
            return
        if not isinstance(call.arguments, dict):
            is_json = not isinstance(call.arguments, str)
            problem = f"arguments that are not {'a JSON object' if is_json else 'JSON'}"
            sent = json.dumps(call.arguments, ensure_ascii=False) if is_json else call.arguments
            yield Note("bad_arguments", "strategy", f"{call.name} got {problem}", clipped(sent, 1000), problem, index)
        elif problems := self._problems(tool, call.arguments):
            message = f"{call_text(call.name, call.arguments)} breaks the tool's schema: {clipped(problems[0][0], 200)}"
            evidence = "\n".join(clipped(said, 500) for said, _ in problems)
            yield Note("bad_arguments", "strategy", message, evidence, problems[0][1], index)

    def _problems(self, tool: Tool, arguments: dict[str, Any]) -> list[tuple[str, str]]:
        """Each in words, and as the place in the schema that it breaks."""
        if id(tool) not in self._validators:
            self._validators[id(tool)] = tool, _validator(tool.parameters)
        validator, problems = self._validators[id(tool)][1], []
        try:
            for error in validator.iter_errors(arguments) if validator and not validator.is_valid(arguments) else ():
                place = ".".join(map(str, error.instance_path))
                rule = "/".join(map(str, error.schema_path)) + getattr(error.kind, "property", "")
                problems.append((f"{place}: {error.message}" if place else error.message, rule))
                if len(problems) == _MOST_PROBLEMS:
                    break
        except (ValueError, OverflowError):  # half a character, or a number past all bounds
            return []
        return problems


def _validator(schema: Any) -> "Validator | None":
    """None for a schema that is itself wrong, or refers to another: a tool's schema never causes a fetch."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        linear = jsonschema_rs.RegexOptions()  # no pattern can then stall the recorder
        return jsonschema_rs.validator_for(_plain(schema), validate_formats=False, pattern_options=linear, offline=True)
    except (ValueError, OverflowError, jsonschema_rs.ReferencingError):
        return None


def _plain(schema: Any) -> Any:
    """JSON Schema from the OpenAPI dialect that Gemini takes."""
    if isinstance(schema, list):
        return [_plain(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for key, value in list(plain.items()):
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            plain[key] = {name: _plain(inner) for name, inner in value.items()}
        elif key in _SCHEMA_PLACES:
            plain[key] = _plain(value)
        elif key in ("minItems", "maxItems", "minLength", "maxLength") and isinstance(value, str):
            plain[key] = jsontext.loads_or_none(value)
    kind = plain.pop("type", plain.pop("type_", None))
    kind = dict(enumerate(_GEMINI_TYPES, 1)).get(kind) if isinstance(kind, int) else kind
    if kind and kind != "TYPE_UNSPECIFIED":
        plain["type"] = kind.lower() if isinstance(kind, str) else kind
    if plain.get("type") in ("integer", "number", "boolean") and isinstance(listed := plain.get("enum"), list):
        plain["enum"] = [jsontext.loads_or_none(one) if isinstance(one, str) else one for one in listed]
    if plain.get("nullable") is True:
        plain |= {"type": [plain["type"], "null"]} if isinstance(plain.get("type"), str) else {}
        plain |= {"enum": [*plain["enum"], None]} if isinstance(plain.get("enum"), list) else {}
    return plain


def _unknown(index: int, call: ToolCall, offered: list[str]) -> Note:
    by_case = {name[:100].lower(): name for name in offered}
    nearest = [by_case[name] for name in difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0)]
    is_close = bool(difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0.6))
    advice = f"the nearest is {nearest[0]}" if nearest else "the request offered none"
    message = f"the model called {clipped(call.name, 100) or 'a tool with no name'}, which was not offered; {advice}"
    evidence = clipped(f"offered: {', '.join(offered) or 'nothing'}", 1000)
    return Note("unknown_tool", "strategy", message, evidence, call=index, meant=nearest[0] if is_close else None)
