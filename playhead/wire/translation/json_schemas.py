"""Operations on JSON schemas that several APIs need. Each API's own restrictions are in its translation."""

from collections.abc import Callable
from typing import Any

from playhead.wire.neutral import RequestChanges
from playhead.wire.values import Json, as_dict, as_dicts, as_list, as_str, drop_nulls, without_keys

MAX_REFERENCE_DEPTH = 20
MAX_INLINED_REFERENCES = 500  # Definitions that each name the next one twice would otherwise double at every level.

_COMBINING_KEYWORDS = ("anyOf", "oneOf", "allOf", "$ref")


def to_object_schema(schema: Any, changes: RequestChanges) -> Json:
    """Convert a tool's parameters to a single object schema with no top-level union, as the strictest API requires."""
    root = as_dict(schema)
    for keyword in _COMBINING_KEYWORDS:
        if keyword in root:
            changes.adapted(f"{keyword} at the top of a tool's schema is merged into one object")
    return {"type": "object", "properties": {}} | SchemaMerger(root).merge(root)


def map_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Copy a schema, and apply `change` to each schema directly inside it."""
    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            mapped[keyword] = {name: change(inner) for name, inner in value.items()}
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            mapped[keyword] = change(value)
        elif keyword in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
            mapped[keyword] = [change(inner) for inner in value]
    return mapped


def resolve_reference(root: Json, reference: str) -> Json:
    """Look up a `$ref` within a schema. An unresolvable reference gives an empty schema."""
    schema = root
    for escaped_key in reference.split("/")[1:]:
        schema = as_dict(schema.get(escaped_key.replace("~1", "/").replace("~0", "~")))
    return schema


class SchemaMerger:
    """Merges the schemas that a schema combines or refers to into one object schema."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._merge_count = 0

    def merge(self, schema: Json, open_references: tuple[str, ...] = ()) -> Json:
        """Merge a schema into one object schema. `open_references` are the references that were followed to reach it.
        They are not followed again, because that would never end.
        """
        direct = without_keys(schema, *_COMBINING_KEYWORDS)
        if len(direct) == len(schema):
            return direct
        parts = [self.merge(part, open_references) for part in as_dicts(schema.get("allOf"))]
        self._merge_count += 1
        reference = as_str(schema.get("$ref"))
        if reference and self._may_follow(reference, open_references):
            parts.append(self.merge(resolve_reference(self._root, reference), (*open_references, reference)))
        for keyword in ("anyOf", "oneOf"):
            if options := as_dicts(schema.get(keyword)):
                parts.append(_merge_any_of([self.merge(option, open_references) for option in options]))
        return _merge_all_of([*parts, direct])

    def _may_follow(self, reference: str, open_references: tuple[str, ...]) -> bool:
        if reference in open_references:
            return False
        return self._merge_count < MAX_INLINED_REFERENCES and len(open_references) < MAX_REFERENCE_DEPTH


def _merge_all_of(parts: list[Json]) -> Json:
    """Build a schema that has the properties of all the parts, and requires whatever any of them requires."""
    merged: Json = {}
    properties: Json = {}
    required: dict[str, None] = {}
    for part in parts:
        merged |= part
        required |= dict.fromkeys(map(as_str, as_list(part.get("required"))))
        for name, schema in as_dict(part.get("properties")).items():
            properties[name] = as_dict(properties.get(name)) | as_dict(schema)
    merged.pop("required", None)
    return merged | drop_nulls(properties=properties or None, required=list(required) or None)


def _merge_any_of(options: list[Json]) -> Json:
    """Build a schema that allows whatever any option allows, and requires only what all of them require."""
    variants: dict[str, list[Any]] = {}
    for option in options:
        for name, schema in as_dict(option.get("properties")).items():
            known = variants.setdefault(name, [])
            if schema not in known:
                known.append(schema)
    properties = {}
    for name, schemas in variants.items():
        properties[name] = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    first, *others = (as_list(option.get("required")) for option in options)
    required = [name for name in first if all(name in other for other in others)]
    return {"properties": properties, "required": required}
