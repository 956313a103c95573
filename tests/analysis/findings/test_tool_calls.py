"""Findings about tool calls that get no result, are corrected, or have side effects."""

import pytest

from playhead.schemas.settings import ToolSettings
from support.stories import BOOKING, Story, tool


def test_a_call_is_unanswered_only_once_the_run_is_quiet():
    story = Story()
    story.talk().asks(("book", {"city": "Rome"}), ("pay", {}))
    waiting = story.run(minutes=9)
    quiet = story.run(minutes=11)
    assert waiting.status == "running"
    assert waiting.cause is None
    assert waiting.findings == ()
    assert waiting.error_path == ()
    assert quiet.status == "incomplete"
    assert quiet.cause.kind == "unanswered_call"
    assert quiet.cause.tool == "book"
    assert "answer = true under [tools.book]" in quiet.error_path[-1].text


def test_a_skipped_call_is_unanswered_until_the_same_call_gets_a_result():
    story = Story()
    talk = story.talk()
    talk.asks(("book", {"city": "Rome"}), ("book", {"city": "Oslo"}))
    talk.gets("ok")
    talk.says()
    assert story.found() == [("unanswered_call", False)]
    assert story.run().status == "degraded"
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
def test_a_call_that_is_the_answer_expects_no_result(name, options):
    story = Story(tools={"submit": ToolSettings(answer=True)})
    talk = story.talk(tools=[name])
    talk.body |= options
    talk.asks((name, {}))
    run = story.run(minutes=0)
    assert run.status == "clean"
    assert run.steps[1].tool.state == "answer"


def test_a_call_beside_the_answer_expects_no_result():
    story = Story()
    story.talk().asks(("final_result", {}), ("search", {}))
    assert story.run().status == "clean"


def test_a_routers_call_is_advice_and_a_discarded_response_is_ignored():
    story = Story()
    story.talk(system="Route.").asks(("route", {"to": "billing"}))
    desk = story.talk(system="Billing.")
    desk.asks(("refund", {}))
    desk.messages.pop()
    desk.says()
    run = story.run()
    assert run.status == "clean"
    assert [(finding.tool, finding.class_) for finding in run.findings] == [("route", "advice")]


def test_a_last_call_may_be_the_answer_where_only_calls_are_allowed():
    story = Story()
    talk = story.talk(tools=["search", tool("Report", BOOKING)])
    talk.body["tool_choice"] = "required"
    talk.uses("search")
    talk.uses("Report", "Error: no city")
    talk.asks(("Report", {"city": "Rome"}))
    assert story.run().status == "recovered"
    assert story.run().findings[-1].class_ == "advice"
    talk.gets("Noted")
    talk.hears("Now Oslo")
    talk.asks(("search", {}))
    assert story.run().status == "incomplete"
    assert story.run().error_path[-1].text.endswith("after that same call had returned 1 time")


def test_a_tool_that_has_run_and_failed_is_not_taken_for_an_answer():
    story = Story()
    talk = story.talk(tools=["search", "book"])
    talk.body["tool_choice"] = "required"
    talk.uses("book", "Error: full")
    talk.uses("book", "Error: no text", city=7)
    talk.asks(("book", {}))
    assert story.run().status == "incomplete"
    assert {recovered for _, recovered in story.found()} == {False}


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
def test_a_number_in_quotes_is_recovered_if_the_call_works(name, nights, status):
    story = Story()
    talk = story.talk(tools=[tool(name, BOOKING)])
    talk.asks((name, {"city": "Rome", "nights": nights}))
    if name == "book":
        talk.gets("ok")
        talk.says()
    assert story.run().status == status


@pytest.mark.parametrize(
    ("first", "status"), [("booked", "degraded"), ("Error: timed out", "degraded"), ("Error: no rooms", "recovered")]
)
def test_a_repeated_side_effect_is_an_error_unless_the_first_call_clearly_failed(first, status):
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talk = story.talk()
    talk.uses("book", first, city="Rome", nights=2)
    talk.uses("book", "booked it", city="Oslo", nights=2)
    again = talk.uses("book", "booked again", nights=2, city="Rome")
    talk.says()
    run = story.run()
    assert [finding.step for finding in run.findings if finding.kind == "repeated_side_effect"] == [f"{again}~1"]
    assert run.status == status


def test_a_whole_number_is_the_same_argument_as_an_int_or_a_float():
    story = Story(tools={"pay": ToolSettings(side_effects=True)})
    talk = story.talk()
    for amount in (100, 100.05, 100.0):
        talk.uses("pay", amount=amount)
    talk.says()
    assert story.found() == [("repeated_side_effect", False)]
