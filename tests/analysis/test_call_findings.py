"""Findings about tool calls: their arguments, their names, and those that get no result."""

import functools

import pytest

from playhead.schemas.settings import ToolSettings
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
def test_malformed_arguments(given, said):
    story = Story()
    talk = story.talk(tools=[tool("book", BOOKING)])
    asker = talk.asks(("book", given))
    talk.gets("Hm")
    talk.says()
    cause = story.run().cause
    assert (cause.kind, cause.class_, cause.tool, cause.step) == ("bad_arguments", "strategy", "book", f"{asker}~1")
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
def test_arguments_that_are_not_malformed(offered, given):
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
    assert ([finding.tool for finding in story.run().findings], server.seen) == (["slow"], [])


def test_an_unknown_tool_names_the_nearest_and_is_got_over_by_that_one():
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


def test_a_call_is_unanswered_only_once_the_run_is_quiet():
    story = Story()
    story.talk().asks(("book", {"city": "Rome"}), ("pay", {}))
    waiting, quiet = story.run(minutes=9), story.run(minutes=11)
    assert (waiting.status, waiting.cause, waiting.findings, waiting.error_path) == ("running", None, (), ())
    assert (quiet.status, quiet.cause.kind, quiet.cause.tool) == ("incomplete", "unanswered_call", "book")
    assert "answer = true under [tools.book]" in quiet.error_path[-1].text


def test_a_call_that_the_next_request_passes_over():
    story = Story()
    talk = story.talk()
    talk.asks(("book", {"city": "Rome"}), ("book", {"city": "Oslo"}))
    talk.gets("ok")
    talk.says()
    assert (story.found(), story.run().status) == ([("unanswered_call", False)], "degraded")
    talk.hears("And Oslo?")
    talk.uses("book", city="Oslo")
    talk.says()
    assert story.found() == [("unanswered_call", True)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("final_result_Trip", {}),
        ("submit", {}),
        ("Person", {"tool_choice": {"type": "function", "function": {"name": "Person"}}}),
        ("Person", {"tool_choice": "required"}),
    ],
)
def test_a_call_that_is_the_answer_waits_for_nothing(name, options):
    story = Story(tools={"submit": ToolSettings(answer=True)})
    talk = story.talk(tools=[name])
    talk.body |= options
    talk.asks((name, {}))
    run = story.run(minutes=0)
    assert (run.status, run.steps[1].tool.state) == ("clean", "answer")


def test_a_decision_given_as_a_call_is_only_advice_and_a_discarded_reply_nothing():
    story = Story()
    story.talk(system="Route.").asks(("route", {"to": "billing"}))
    desk = story.talk(system="Billing.")
    desk.asks(("refund", {}))
    desk.messages.pop()
    desk.says()
    run = story.run()
    assert (run.status, [(one.tool, one.class_) for one in run.findings]) == ("clean", [("route", "advice")])


@pytest.mark.parametrize(
    ("first", "status"), [("booked", "degraded"), ("Error: timed out", "degraded"), ("Error: no rooms", "recovered")]
)
def test_a_side_effect_twice(first, status):
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talk = story.talk()
    talk.uses("book", first, city="Rome", nights=2)
    talk.uses("book", "booked it", city="Oslo", nights=2)
    again = talk.uses("book", "booked again", nights=2, city="Rome")
    talk.says()
    run = story.run()
    assert [one.step for one in run.findings if one.kind == "repeated_side_effect"] == [f"{again}~1"]
    assert run.status == status


@pytest.mark.parametrize("depth", [2, 7, 40])
def test_a_tree_of_unions_is_judged_without_listing_its_every_error(depth):
    operators = ("add", "sub", "mul", "div")
    term = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in operators), {"type": "number"}]}
    kinds = {name: {"type": "object", "properties": {"left": term, "op": {"const": name}}} for name in operators}
    given = functools.reduce(lambda inner, _: {"left": inner, "op": "div"}, range(depth), "x")
    story = Story()
    story.talk(tools=[tool("calc", {"properties": {"e": term}, "$defs": kinds})]).asks(("calc", {"e": given}))
    assert [one.kind for one in story.run(minutes=0).findings] == ["bad_arguments"] * (depth < 8)


@pytest.mark.parametrize(
    ("name", "nights", "status"),
    [
        ("book", "2", "recovered"),
        ("book", "two", "degraded"),
        ("final_result", "2.5", "degraded"),
        ("final_result", None, "degraded"),
        ("final_result", "2", "recovered"),
    ],
)
def test_a_number_in_quotes_is_got_over_if_the_call_works(name, nights, status):
    story = Story()
    talk = story.talk(tools=[tool(name, BOOKING)])
    talk.asks((name, {"city": "Rome", "nights": nights}))
    if name == "book":
        talk.gets("ok")
        talk.says()
    assert story.run().status == status


def test_a_last_call_may_be_the_answer_where_only_calls_are_allowed():
    story = Story()
    talk = story.talk(tools=["search", tool("Report", BOOKING)])
    talk.body["tool_choice"] = "required"
    talk.uses("search")
    talk.uses("Report", "Error: no city")
    talk.asks(("Report", {"city": "Rome"}))
    assert (story.run().status, story.run().findings[-1].class_) == ("recovered", "advice")
    talk.gets("Noted")
    talk.hears("Now Oslo")
    talk.asks(("search", {}))
    assert story.run().status == "incomplete"
    assert story.run().error_path[-1].text.endswith("after that same call had returned 1 time")


def test_nothing_waits_for_a_call_beside_the_answer():
    story = Story()
    story.talk().asks(("final_result", {}), ("search", {}))
    assert story.run().status == "clean"


def test_a_whole_number_is_the_same_argument_however_it_is_spelled():
    story = Story(tools={"pay": ToolSettings(side_effects=True)})
    talk = story.talk()
    for amount in (100, 100.05, 100.0):
        talk.uses("pay", amount=amount)
    talk.says()
    assert story.found() == [("repeated_side_effect", False)]


def test_a_tool_that_has_really_failed_is_no_way_to_answer():
    story = Story()
    talk = story.talk(tools=["search", "book"])
    talk.body["tool_choice"] = "required"
    talk.uses("book", "Error: full")
    talk.uses("book", "Error: no text", city=7)
    talk.asks(("book", {}))
    assert (story.run().status, {recovered for _, recovered in story.found()}) == ("incomplete", {False})
