"""Schemas of arguments and answers. Gemini has a dialect of its own, and Anthropic takes only closed objects."""

from collections.abc import Callable
from typing import Any

from playhead.wire.gemini import camel
from playhead.wire.translation.ask import Changes
from playhead.wire.values import Json, items, obj, objects, text

_IN_GEMINI = frozenset(
    {"type", "title", "description", "nullable", "enum", "default", "properties", "required", "items", "anyOf"}
    | {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format"}
)
_GEMINI_FORMATS = ("date-time", "enum", "float", "double", "int32", "int64")
_NOT_IN_ANTHROPIC = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
)
_SAYS_NOTHING = ("$schema", "$defs", "definitions", "$id")
_MOST_INLINED = 500  # definitions that each name the next twice would otherwise double at every level


def _mapped(schema: Json, change: Callable[[Any], Any]) -> Json:
    """With each schema directly inside it changed."""
    made = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            made[key] = {name: change(one) for name, one in value.items()}
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            made[key] = change(value)
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
            made[key] = [change(one) for one in value]
    return made


def as_object(schema: Any, changes: Changes) -> Json:
    """A tool's parameters, as the strictest API wants them: one object, with no choice between several."""
    made = {"type": "object", "properties": {}} | obj(schema)
    for key in made.keys() & {"anyOf", "oneOf", "allOf"}:
        changes.adapted(f"{key} at the top of a tool's schema is merged into one object")
        for option in objects(made.pop(key)):
            made["properties"] = obj(option.get("properties")) | obj(made["properties"])
    return made


def from_gemini(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    made = _mapped(camel(schema), from_gemini)
    made.pop("propertyOrdering", None)
    if isinstance(made.get("type"), str):
        made["type"] = [made["type"].lower(), "null"] if made.pop("nullable", None) else made["type"].lower()
    for key, value in made.items():
        if key.startswith(("min", "max")) and text(value).isdecimal():  # 64-bit numbers travel as text
            made[key] = int(value[:18])
    return made


def for_anthropic(schema: Any, changes: Changes) -> Any:
    if not isinstance(schema, dict):
        return schema
    made = _mapped(schema, lambda inner: for_anthropic(inner, changes))
    if "oneOf" in made:
        changes.adapted("oneOf in the answer's schema became anyOf, for Anthropic")
        made["anyOf"] = made.pop("oneOf")
    if isinstance(made.get("additionalProperties"), dict):
        changes.dropped("the free keys of an object in the answer's schema, which Anthropic cannot be asked for")
    refused = _NOT_IN_ANTHROPIC if made.get("minItems") in (0, 1) else (*_NOT_IN_ANTHROPIC, "minItems")
    for key in [key for key in refused if key in made]:
        del made[key]
        changes.dropped(f"{key} in the answer's schema, which Anthropic does not take")
    if (made.get("type") == "object" or "properties" in made) and made.get("additionalProperties") is not False:
        changes.adapted("the objects of the answer's schema allow no further properties, as Anthropic requires")
        made["additionalProperties"] = False
    return made


def for_gemini(schema: Json, changes: Changes) -> Json:
    return _ForGemini(schema, changes).written(schema, ())


class _ForGemini:
    def __init__(self, root: Json, changes: Changes) -> None:
        self._root = root
        self._changes = changes
        self._inlined = 0

    def written(self, given: Any, within: tuple[str, ...]) -> Json:
        schema = dict(obj(given))
        if reference := text(schema.pop("$ref", None)):
            return self.written(self._named(reference, within) | schema, (*within, reference))
        if len(parts := objects(schema.get("allOf"))) == 1:
            return self.written(parts[0] | {key: one for key, one in schema.items() if key != "allOf"}, within)
        self._respell(schema)
        if len(options := objects(schema.get("anyOf"))) == 1:
            return self.written(options[0] | {key: one for key, one in schema.items() if key != "anyOf"}, within)
        for key in [key for key, value in schema.items() if not _is_in_gemini(key, value)]:
            del schema[key]
            if key not in _SAYS_NOTHING:
                self._changes.dropped(f"{key[:100]} in a schema, which Gemini does not take")
        if isinstance(schema.get("type"), str):
            schema["type"] = schema["type"].upper()
        if schema.get("type") == "ARRAY" and not isinstance(schema.get("items"), dict):
            schema["items"] = {}
        return _mapped(schema, lambda inner: self.written(inner, within))

    def _named(self, reference: str, within: tuple[str, ...]) -> Json:
        self._inlined += 1
        if reference in within or self._inlined > _MOST_INLINED or len(within) > 20:
            self._changes.adapted("a recursive schema ends in a plain object, since Gemini takes no $ref")
            return {"type": "object"}
        self._changes.adapted("$ref in a schema is written out, since Gemini does not take it")
        found = self._root
        for key in reference.split("/")[1:]:
            found = obj(found.get(key.replace("~1", "/").replace("~0", "~")))
        return found

    def _respell(self, schema: Json) -> None:
        if parts := objects(schema.pop("prefixItems", None)) or objects(schema.get("items")):
            self._changes.adapted("prefixItems in a schema became items, since Gemini has no tuples")
            schema["items"] = {"anyOf": [one for at, one in enumerate(parts) if one not in parts[:at]]}
        if "const" in schema:
            self._changes.adapted("const in a schema became enum, for Gemini")
            schema["enum"] = [schema.pop("const")]
        if "oneOf" in schema:
            self._changes.adapted("oneOf in a schema became anyOf, for Gemini")
            schema["anyOf"] = schema.pop("oneOf")
        if isinstance(schema.get("type"), list):
            schema["anyOf"] = [{"type": kind} for kind in schema.pop("type")]
        options = objects(schema.get("anyOf"))
        if 0 < len(kept := [one for one in options if one.get("type") != "null"]) < len(options):
            schema |= {"anyOf": kept, "nullable": True}
        if "enum" in schema and _is_in_gemini("enum", schema["enum"]) and "anyOf" not in schema:
            schema.setdefault("type", "string")


def _is_in_gemini(key: str, value: Any) -> bool:
    if key == "enum":
        return all(isinstance(one, str) for one in items(value))
    return value in _GEMINI_FORMATS if key == "format" else key in _IN_GEMINI
