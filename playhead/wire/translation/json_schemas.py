"""Schemas of arguments and answers. Gemini has a dialect of its own, and Anthropic takes only closed objects."""

from collections.abc import Callable
from typing import Any

from playhead.wire.providers.base import RequestChanges, present
from playhead.wire.providers.gemini import camel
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
_ANTHROPIC_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_COMPOSING = ("anyOf", "oneOf", "allOf", "$ref")
_DEEPEST = 20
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


def as_object(schema: Any, changes: RequestChanges) -> Json:
    """A tool's parameters, as the strictest API wants them: one object, with no choice between several."""
    root = obj(schema)
    for key in _COMPOSING:
        if key in root:
            changes.adapted(f"{key} at the top of a tool's schema is merged into one object")
    return {"type": "object", "properties": {}} | _Merger(root).merged(root)


def _definition(root: Json, reference: str) -> Json:
    found = root
    for key in reference.split("/")[1:]:
        found = obj(found.get(key.replace("~1", "/").replace("~0", "~")))
    return found


class _Merger:
    """Makes one object of those that a schema combines or refers to."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._followed = 0

    def merged(self, schema: Json, within: tuple[str, ...] = ()) -> Json:
        own = {key: value for key, value in schema.items() if key not in _COMPOSING}
        if len(own) == len(schema):
            return own
        parts = [self.merged(part, within) for part in objects(schema.get("allOf"))]
        reference = text(schema.get("$ref"))
        self._followed += 1
        if reference and reference not in within and self._followed < _MOST_INLINED and len(within) < _DEEPEST:
            parts.append(self.merged(_definition(self._root, reference), (*within, reference)))
        for key in ("anyOf", "oneOf"):
            if options := objects(schema.get(key)):
                parts.append(_any_of([self.merged(option, within) for option in options]))
        return _all_of([*parts, own])


def _all_of(parts: list[Json]) -> Json:
    properties: Json = {}
    for part in parts:
        for name, schema in obj(part.get("properties")).items():
            properties[name] = obj(properties.get(name)) | obj(schema)
    required = dict.fromkeys(text(name) for part in parts for name in items(part.get("required")))
    merged = {key: value for part in parts for key, value in part.items()}
    merged.pop("required", None)
    return merged | present(properties=properties or None, required=list(required) or None)


def _any_of(options: list[Json]) -> Json:
    """It allows all that any option does, and requires only what each of them requires."""
    forms: dict[str, list[Any]] = {}
    for option in options:
        for name, schema in obj(option.get("properties")).items():
            if schema not in forms.setdefault(name, []):
                forms[name].append(schema)
    first, *others = (items(option.get("required")) for option in options)
    return {
        "properties": {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()},
        "required": [name for name in first if all(name in other for other in others)],
    }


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


def for_anthropic(schema: Json, changes: RequestChanges) -> Any:
    return _for_anthropic(schema, _Merger(schema), changes)


def _for_anthropic(schema: Any, merger: _Merger, changes: RequestChanges) -> Any:
    if not isinstance(schema, dict):
        return schema
    if len(objects(schema.get("allOf"))) > 1:  # once each is closed, no value would fit them all
        changes.adapted("allOf in the answer's schema is merged into one object, for Anthropic")
        schema = merger.merged(schema)
    made = _mapped(schema, lambda inner: _for_anthropic(inner, merger, changes))
    if "format" in made and made["format"] not in _ANTHROPIC_FORMATS:
        changes.dropped(f"the format {text(made.pop('format'))[:100]} in a schema, which Anthropic does not take")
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


def for_gemini(schema: Json, changes: RequestChanges) -> Json:
    return _ForGemini(schema, changes).written(schema, ())


class _ForGemini:
    def __init__(self, root: Json, changes: RequestChanges) -> None:
        self._root = root
        self._changes = changes
        self._inlined = 0

    def written(self, given: Any, within: tuple[str, ...]) -> Json:
        schema = dict(obj(given))
        if reference := text(schema.pop("$ref", None)):
            return self.written(self._named(reference, within) | schema, (*within, reference))
        if len(parts := objects(schema.get("allOf"))) == 1:
            return self.written(parts[0] | {key: one for key, one in schema.items() if key != "allOf"}, within)
        if parts:
            self._changes.adapted("allOf in a schema is merged into one object, since Gemini does not take it")
            self._inlined += 1
            if self._inlined < _MOST_INLINED and len(within) < _DEEPEST:
                return self.written(_Merger(self._root).merged(schema, within), (*within, "allOf"))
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
        if reference in within or self._inlined > _MOST_INLINED or len(within) > _DEEPEST:
            self._changes.adapted("a recursive schema ends in a plain object, since Gemini takes no $ref")
            return {"type": "object"}
        self._changes.adapted("$ref in a schema is written out, since Gemini does not take it")
        return _definition(self._root, reference)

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
