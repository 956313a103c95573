"""Validates a call's arguments. The schema comes with the traffic, so it may neither stall us nor cause a fetch."""

import itertools
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache

from playhead.schemas import jsontext
from playhead.schemas.messages import Tool

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_MOST_TOOLS = 500
_MOST_PROBLEMS = 5
_DEEPEST_IN_A_UNION = 8  # each level of a union that refers to itself multiplies the work
_GEMINI_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")  # as its enum numbers them
_JSON_TYPES = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], list: ["array"], dict: ["object"]}
_UNIONS = ("anyOf", "oneOf")
_REFERS = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef)":')
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_PLACES = ("items", *_UNIONS, "allOf", "prefixItems", "additionalProperties")


class ArgumentProblem(NamedTuple):
    said: str
    rule: str  # the place in the schema
    coercible: bool = False


class _Compiled(NamedTuple):
    tool: Tool  # held, which keeps its id from being given to another object
    whole: "Validator | None"
    simpler: "Validator | None"  # without the unions of references, if it has any


class Schemas:
    def __init__(self) -> None:
        self._compiled: LRUCache[int, _Compiled] = LRUCache(_MOST_TOOLS)

    def problems(self, tool: Tool, arguments: dict[str, Any]) -> list[ArgumentProblem]:
        if id(tool) not in self._compiled:
            schema = _plain(tool.parameters)
            simpler = _without_open_unions(schema)
            self._compiled[id(tool)] = _Compiled(
                tool, _compile(schema), _compile(simpler) if simpler != schema else None
            )
        _, whole, simpler = self._compiled[id(tool)]
        judge = whole if not simpler or jsontext.is_shallow(arguments, _DEEPEST_IN_A_UNION) else simpler
        try:
            if not whole or not judge or judge.is_valid(arguments):
                return []
            # Explaining a union lists every error of every alternative, which for a tree of them exhausts any memory.
            errors = itertools.islice((simpler or whole).iter_errors(arguments), _MOST_PROBLEMS)
            return [*map(_problem, errors)] or [ArgumentProblem("a value fits none of its alternatives", "anyOf")]
        except (ValueError, OverflowError):  # half a character, or a number past all bounds
            return []


def _problem(error: "ValidationError") -> ArgumentProblem:
    place = ".".join(map(str, error.instance_path))
    rule = "/".join(map(str, error.schema_path)) + getattr(error.kind, "property", "")
    meant = jsontext.loads_or_none(error.instance) if isinstance(error.instance, str) else None
    fits = not set(_JSON_TYPES.get(type(meant), ())).isdisjoint(getattr(error.kind, "types", ()))
    coercible = fits or (error.kind.name == "anyOf" and isinstance(meant, int | float))
    return ArgumentProblem(f"{place}: {error.message}" if place else error.message, rule, coercible)


def _compile(schema: Any) -> "Validator | None":
    """None for a schema that is itself wrong, or refers to another."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        linear = jsonschema_rs.RegexOptions()
        return jsonschema_rs.validator_for(schema, validate_formats=False, pattern_options=linear, offline=True)
    except (ValueError, OverflowError, jsonschema_rs.ReferencingError):
        return None


def _without_open_unions(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_open_unions(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_open = [
        key for key in _UNIONS if isinstance(schema.get(key), list) and _REFERS.search(jsontext.canonical(schema[key]))
    ]
    return {key: _without_open_unions(value) for key, value in schema.items() if key not in is_open}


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
