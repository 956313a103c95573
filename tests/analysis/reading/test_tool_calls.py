"""A response's tool calls are checked against the tools that were offered."""

import functools

import pytest

from support.stories import BOOKING, Story, tool


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ('{"city": "Rome"', "book got arguments that are not JSON"),
        ('["Rome"]', "book got arguments that are not a JSON object"),
        ({"town": 7}, 'book(town=7) breaks the tool\'s schema: "city" is a required property'),
        ({"city": "Rome", "nights": 0}, "nights: 0 is less than the minimum of 1"),
    ],
)
def test_malformed_arguments_are_reported_on_the_tool_step(given, said):
    story = Story()
    talk = story.talk(tools=[tool("book", BOOKING)])
    asker = talk.asks(("book", given))
    talk.gets("Hm")
    talk.says()
    cause = story.run().cause
    assert cause.kind == "bad_arguments"
    assert cause.class_ == "strategy"
    assert cause.tool == "book"
    assert cause.step == f"{asker}~1"
    assert cause.message.endswith(said)


@pytest.mark.parametrize(
    ("offered", "given"),
    [
        (
            tool("book", {"type": "OBJECT", "properties": {"city": {"type": "STRING", "nullable": True}}}),
            {"city": None},
        ),
        (tool("book", {"type": 6, "properties": {"n": {"type": 3, "enum": ["1", "2"]}}}), {"n": 2}),
        (tool("book", {"type": "objekt"}), {}),
        (tool("book", {"$ref": "#"}), {}),
        (tool("book", None), {"any": 1}),
        (tool("book", {"properties": {"day": {"type": "string", "format": "date"}}}), {"day": "soon"}),
        (tool("book"), {"city": "\ud83d"}),
        ({"type": "custom", "custom": {"name": "book"}}, "plain text"),
    ],
    ids=["gemini", "gemini-numbers", "wrong-schema", "ring", "no-schema", "format", "half-a-character", "custom"],
)
def test_valid_or_uncheckable_arguments_are_not_reported(offered, given):
    story = Story()
    talk = story.talk(tools=[offered])
    talk.asks(("book", given))
    talk.gets("ok")
    talk.says()
    assert story.found() == []


def test_a_schema_fetches_nothing_and_its_pattern_cannot_stall(upstream):
    server = upstream(lambda request: (200, {}, {"type": "string"}))
    story = Story()
    slow = {"properties": {"q": {"pattern": "^(a+)+$"}}}
    talk = story.talk(tools=[tool("far", {"$ref": f"{server.url}/schema"}), tool("slow", slow)])
    talk.uses("far")
    talk.uses("slow", q="a" * 5000 + "!")
    talk.says()
    assert [finding.tool for finding in story.run().findings] == ["slow"]
    assert server.seen == []


@pytest.mark.parametrize(("depth", "expected"), [(2, ["bad_arguments"]), (7, ["bad_arguments"]), (40, [])])
def test_recursive_unions_are_checked_up_to_a_depth_without_listing_every_error(depth, expected):
    operators = ("add", "sub", "mul", "div")
    term = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in operators), {"type": "number"}]}
    kinds = {name: {"type": "object", "properties": {"left": term, "op": {"const": name}}} for name in operators}
    given = functools.reduce(lambda inner, _: {"left": inner, "op": "div"}, range(depth), "x")
    story = Story()
    story.talk(tools=[tool("calc", {"properties": {"e": term}, "$defs": kinds})]).asks(("calc", {"e": given}))
    assert [finding.kind for finding in story.run(minutes=0).findings] == expected


def test_an_unknown_tool_is_recovered_only_when_the_nearest_tool_works():
    story = Story()
    talk = story.talk(tools=["book_hotel", "search"])
    talk.uses("serch", "Error: no such tool")
    talk.uses("book_hotel")
    talk.says()
    assert story.run().cause.message == "the model called serch, which was not offered; the nearest is search"
    talk.hears("Try again")
    talk.uses("search")
    talk.says()
    assert story.found() == [("unknown_tool", True), ("tool_error", True)]


@pytest.mark.parametrize("more", [{"prompt": {"id": "p"}}, {"tools": [{"type": "tool_search"}]}, {"tools": []}])
def test_a_tool_that_the_provider_may_hold_is_not_unknown(more):
    story = Story()
    body = {"input": "Go", "tools": [{"type": "function", "name": "search"}]} | more
    story.send(body, {"output": [{"type": "function_call", "name": "book", "call_id": "1"}]}, path="/responses")
    assert story.run(minutes=0).findings == ()
