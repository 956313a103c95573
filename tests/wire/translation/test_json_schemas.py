"""Rewriting JSON schemas for APIs that accept only part of the standard."""

import pytest

from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.anthropic_translation import to_anthropic_schema
from playhead.wire.providers.gemini_translation import from_gemini_schema, to_gemini_schema
from playhead.wire.translation.json_schemas import to_object_schema
from support.api_requests import format_changes
from support.stories import CITY

POST = {"properties": {"kind": {"const": "post"}, "city": {"type": "string"}}, "required": ["kind", "city"]}
MAIL = {"properties": {"kind": {"const": "mail"}, "box": {"type": "string"}}, "required": ["kind", "box"]}


def merge_post_and_mail(keyword):
    references = [{"$ref": "#/$defs/Post"}, {"$ref": "#/$defs/Mail"}]
    return to_object_schema({"$defs": {"Post": POST, "Mail": MAIL}, keyword: references}, RequestChanges())


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_alternatives_merge_into_an_object_that_allows_each(keyword):
    merged = merge_post_and_mail(keyword)
    assert list(merged["properties"]) == ["kind", "city", "box"]
    assert merged["required"] == ["kind"]
    assert merged["properties"]["kind"] == {"anyOf": [{"const": "post"}, {"const": "mail"}]}


def test_all_of_merges_into_an_object_that_requires_everything():
    merged = merge_post_and_mail("allOf")
    assert list(merged["properties"]) == merged["required"] == ["kind", "city", "box"]


def test_a_schema_that_combines_itself_comes_to_an_end():
    node = {"allOf": [{"$ref": "#/$defs/Node"}, {"properties": {"next": {"allOf": [{"$ref": "#/$defs/Node"}, CITY]}}}]}
    schema = {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}
    assert "next" in to_gemini_schema(to_object_schema(schema, RequestChanges()), RequestChanges())["properties"]
    assert "next" in to_anthropic_schema(schema, RequestChanges())["$defs"]["Node"]["properties"]


def test_anthropic_gets_only_the_formats_that_it_accepts():
    properties = {name: {"type": "string", "format": name} for name in ("date", "binary", "format")}
    written = to_anthropic_schema({"type": "object", "properties": properties}, RequestChanges())
    assert [schema.get("format") for schema in written["properties"].values()] == ["date", None, None]


def test_a_schema_is_written_in_geminis_dialect():
    properties = {
        "at": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}]},
        "const": {"const": "a"},
        "n": {"type": ["integer", "null"]},
        "node": {"$ref": "#/$defs/node"},
    }
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    changes = RequestChanges()
    written = to_gemini_schema({"type": "object", "properties": properties, "$defs": {"node": node}}, changes)
    assert written["properties"] == {
        "at": {"type": "ARRAY", "items": {"type": "NUMBER"}},
        "const": {"type": "STRING", "enum": ["a"]},
        "n": {"type": "INTEGER", "nullable": True},
        "node": {"type": "OBJECT", "properties": {"next": {"type": "OBJECT"}}},
    }
    assert "prefixItems" in format_changes(changes)
    assert from_gemini_schema(written)["properties"]["n"] == {"type": ["integer", "null"]}
