"""Errors that an agent gets past with another tool, and tools that end a run."""

import pytest

from playhead.render.run_text import format_run_summary
from playhead.schemas.settings import ToolSettings
from support.stories import Story, tool

ORDER = {"order_id": "W1"}
ITEMS = {"order_id": "W1", "items": ["lamp"]}
DECLINED = "Error: a delivered order cannot be changed"
OUTAGE = "Error: 503, the service is unavailable"


def after_two_calls(failed, error, worked, user_speaks=False):
    story = Story()
    talk = story.talk(tools=[tool(name, {"type": "object"}) for name, _ in (failed, worked)])
    talk.asks(failed)
    talk.gets(error)
    if user_speaks:
        talk.says("That did not work. What now?")
        talk.hears("Try the other thing.")
    talk.asks(worked)
    talk.gets("ok")
    talk.says()
    return story.run()


@pytest.mark.parametrize(
    ("failed", "error", "worked", "user_speaks"),
    [
        (("find_user_by_email", {"email": "a@b.c"}), "Error: not found", ("lookupUsers", {"name": "Al"}), False),
        (("book_hotel", {"city": "Rome"}), OUTAGE, ("book_hotel_backup", {"town": "Rome"}), False),
        (("web_search", {"query": "Rome"}), OUTAGE, ("bing_search", {"query": "Rome"}), False),
        (("change_order", ORDER), DECLINED, ("return_order", ITEMS), True),
        (("exchange", ITEMS), DECLINED, ("modify", ITEMS), False),
    ],
)
def test_another_way_to_the_same_end_is_a_recovery(failed, error, worked, user_speaks):
    run = after_two_calls(failed, error, worked, user_speaks)
    assert (run.status, run.cause) == ("recovered", None)
    assert "by another tool (a guess)" in format_run_summary(run)


@pytest.mark.parametrize(
    ("failed", "error", "worked", "user_speaks"),
    [
        (("book_hotel", {"city": "Rome"}), OUTAGE, ("book_flight", {"city": "Rome"}), True),
        (("book_hotel", {"city": "Rome"}), "Error: no rooms", ("get_hotel", {"city": "Rome"}), True),
        (("get_weather", {"city": "Rome"}), OUTAGE, ("get_hotels", {"city": "Rome"}), False),
        (("read_file", {"path": "a"}), "Error: permission denied", ("list_files", {"path": "a"}), False),
        (("refund_order", ORDER), OUTAGE, ("close_order", ORDER), True),
        (("refund_order", ORDER), "Error: could not connect", ("close_order", ORDER), True),
        (("pay_order", ORDER), "Error: insufficient funds", ("ship_order", ORDER), False),
        (("change_order", ORDER), DECLINED, ("get_order", ORDER), True),
        (("change_order", ORDER), DECLINED, ("return_order", {"order_id": "W2"}), True),
        (("book_flight", {"user_id": "u"}), "Error: no seats", ("update_address", {"user_id": "u"}), True),
    ],
)
def test_other_work_is_no_recovery(failed, error, worked, user_speaks):
    run = after_two_calls(failed, error, worked, user_speaks)
    assert (run.status, run.cause.tool) == ("degraded", failed[0])


def test_a_workaround_also_ends_a_repeated_error():
    story = Story()
    talk = story.talk(tools=["find_user_by_email", "find_user_by_name"])
    for _ in range(3):
        talk.uses("find_user_by_email", "Error: not found")
    talk.uses("find_user_by_name")
    talk.says()
    run = story.run()
    assert (run.status, run.attention) == ("recovered", None)


def test_a_call_of_the_same_turn_is_no_workaround():
    story = Story()
    talk = story.talk(tools=["find_user_by_email", "find_user_by_name"])
    talk.asks(("find_user_by_email", {}), ("find_user_by_name", {}))
    talk.gets("Error: not found", "Al")
    talk.says()
    assert story.run().status == "degraded"


@pytest.mark.parametrize(
    ("name", "description", "is_ending"),
    [
        ("transfer_to_human_agents", "", True),
        ("escalateToLiveAgent", "", True),
        ("end_call", "", True),
        ("get_backup", "Hands the customer over to a human.", True),
        ("goodbye", "Says goodbye and ends the conversation.", True),
        ("transfer_to_billing", "Handoff to the billing agent.", False),
        ("transfer_to_human_resources", "", False),
        ("transfer_money", "Transfer money to a person.", False),
        ("ask_human", "", False),
    ],
)
def test_only_a_tool_that_ends_the_run_needs_no_result(name, description, is_ending):
    story = Story()
    story.talk(tools=[tool(name, description=description)]).asks((name, {}))
    run = story.run()
    expected = ("clean", "ending") if is_ending else ("incomplete", "unanswered")
    assert (run.status, run.steps[-1].tool.state) == expected


def test_a_setting_can_say_that_a_transfer_needs_its_result():
    story = Story(tools={"transfer_to_human": ToolSettings(answer=False)})
    story.talk(tools=["transfer_to_human"]).asks(("transfer_to_human", {}))
    assert story.run().status == "incomplete"


def test_an_ending_hides_neither_its_own_error_nor_the_calls_beside_it():
    story = Story()
    talk = story.talk(tools=["transfer_to_human", "book"])
    talk.uses("transfer_to_human", OUTAGE)
    talk.asks(("book", {}), ("transfer_to_human", {}))
    assert [(finding.kind, finding.tool) for finding in story.run().findings] == [
        ("tool_error", "transfer_to_human"),
        ("unanswered_call", "book"),
    ]
