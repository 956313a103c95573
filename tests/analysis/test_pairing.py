"""A tool's own traffic is joined with the call that the model asked for."""

import pytest

from playhead.analysis.transcript import build_transcript
from playhead.schemas.exchange import Fault
from playhead.schemas.settings import ToolSettings
from support.builders import recording_of
from support.provider import call, chunk, sse
from support.stories import Story

ROME = {"city": "Rome"}
ABANDONED = Fault("abandoned", "the client left")


def tool_steps(run):
    """The name, source, result and duration of each tool step."""
    return [(step.tool.name, step.tool.seen, step.tool.result, step.latency_ms) for step in run.steps if step.tool]


@pytest.mark.parametrize("label", ["trip", None])
@pytest.mark.parametrize(
    "asked",
    [
        "get.weather",
        "mcp__trip__get_weather",
        "trip-getWeather",
        "mcp_" + "a_long_server_name_" * 2 + "of_trips__get_" + "9f8e7d6c",
    ],
)
def test_a_call_on_the_wire_and_in_the_history_is_one_step(label, asked):
    story = Story(label)
    talk = story.talk(tools=[asked])
    asker = talk.asks((asked, {"city": "Paris"}), (asked, ROME))
    story.mcp("get.weather", ROME | {"unit": "C"}, "24C", seconds=0.2)
    story.mcp("get.weather", {"city": "Paris", "unit": "C"}, "18C", seconds=0.3)
    talk.gets("18C", "24C")
    talk.says()
    run = story.run()
    assert tool_steps(run) == [(asked, "mcp", "18C", 300), (asked, "mcp", "24C", 200)]
    assert [(step.id, step.parent) for step in run.steps[1:3]] == [(f"{asker}~1", asker), (f"{asker}~2", asker)]
    assert run.status == "clean"
    assert run.step_count == 4
    assert run.tool_calls == 2


def test_users_who_wait_for_the_same_call_each_get_one():
    story = Story(None)
    story.talk("Died long ago", tools=["book"]).asks(("book", ROME))
    story.tick(60)
    talks = [story.talk(task, tools=["book"]) for task in ("Ann's trip", "Bo's trip")]
    for talk in talks:
        talk.asks(("book", ROME))
    for room in ("room 1", "room 2"):
        story.hooked("book", ROME, room)
    story.hooked("cancel", ROME, "nobody asked")
    assert [[result for _, _, result, _ in tool_steps(run)] for run in story.runs()] == [
        [None],
        ["room 1"],
        ["room 2"],
        ["nobody asked"],
    ]


def test_the_real_error_is_found_once_although_the_framework_hides_it():
    story = Story()
    talk = story.talk(tools=["book"])
    talk.asks(("book", ROME))
    story.hooked("book", ROME, error="no rooms")
    talk.gets("An error occurred while running the tool.")
    talk.says()
    run = story.run()
    assert [finding.message for finding in run.findings] == ['book(city="Rome") failed: ValueError: no rooms']
    assert run.steps[1].error.message == "ValueError: no rooms"
    assert run.cause.step == run.steps[1].id
    [told] = build_transcript(run, recording_of(*story.exchanges)).turns[2].sent
    assert told.kind == "told"
    assert told.text == "An error occurred while running the tool."


def test_an_error_that_only_the_history_has_still_counts():
    story = Story()
    talk = story.talk(tools=["book"])
    talk.asks(("book", ROME))
    story.mcp("book", ROME, "{}")
    talk.gets("Error executing tool book: the result breaks its schema")
    talk.says()
    assert story.found() == [("tool_error", False)]
    assert "breaks its schema" in story.run().steps[1].error.message


@pytest.mark.parametrize(
    ("outcome", "code", "status", "cause"),
    [
        ({"result": "booked"}, 0, "clean", None),
        ({"result": "booked"}, 1, "failed", "crash"),
        ({"error": "no rooms"}, 1, "failed", "tool_error"),
        ({"fault": ABANDONED}, 1, "failed", "unanswered_call"),
    ],
)
def test_a_run_that_ends_after_a_tool_is_judged_by_what_the_tool_did(outcome, code, status, cause):
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.hooked("book", ROME, **outcome)
    story.exits(code)
    run = story.run()
    assert run.status == status
    assert (run.cause and run.cause.kind) == cause


def test_a_run_waits_for_its_next_turn_after_a_tool_has_returned():
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.hooked("book", ROME, "booked")
    assert story.run(minutes=1).status == "running"
    assert story.run().status == "clean"


def test_a_retry_by_the_agent_is_a_step_and_may_have_acted_twice():
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talk = story.talk(tools=["trip_book"])
    talk.asks(("trip_book", ROME))
    story.mcp("book", ROME, "timed out", is_error=True)
    story.mcp("book", ROME, "booked")
    talk.gets("booked")
    talk.says()
    run = story.run()
    assert run.steps[2].retry_of == run.steps[1].id
    assert run.steps[2].parent == run.steps[0].id
    assert run.step_count == 4
    assert story.found() == [("tool_error", True), ("repeated_side_effect", False)]


def test_a_tool_that_starts_before_the_stream_has_ended_is_one_step():
    story = Story()
    events = sse(chunk(tool_calls=[call("book", ROME) | {"index": 0}]), chunk("tool_calls"), "[DONE]")
    story.send({"model": "m", "messages": [{"role": "user", "content": "Book"}]}, b"".join(events), seconds=5)
    story.hooked("book", ROME, error="no rooms")
    run = story.run()
    assert [(step.kind, step.parent) for step in run.steps] == [("model", None), ("tool", run.steps[0].id)]
    assert [finding.step for finding in run.findings] == [run.steps[1].id]
    assert run.tool_calls == 1


@pytest.mark.parametrize("busy", [False, True])
def test_a_call_in_text_and_its_traffic_are_one_step(busy):
    story = Story()
    story.talk("Another task").says(seconds=60 if busy else 0.1)
    story.hooked("book", ROME, "before anyone asked")
    talk = story.talk()
    asker = talk.says('Thought: book it\nAction: book\nAction Input: {"city": "Rome"}')
    story.hooked("book", ROME, error="no rooms")
    talk.hears("Observation: Error: no rooms")
    talk.says("Final Answer: full")
    run = story.run()
    assert [(step.parent, step.tool.seen) for step in run.steps if step.tool] == [(None, "hook"), (asker, "hook")]
    assert len(run.findings) == 1
    assert run.tool_calls == 2


@pytest.mark.parametrize("label", ["trip", None])
def test_plain_http_is_a_tools_call_if_it_has_the_arguments(label):
    story = Story(label)
    talk = story.talk(tools=["get_weather", "book"])
    talk.asks(("book", ROME), ("get_weather", ROME))
    story.http("/weather?q=rome", b"busy", status=503)
    story.http("/weather?q=rome", b"24C")
    talk.gets("booked", "It is 24C")
    talk.says()
    run = story.run()
    assert tool_steps(run) == [
        ("book", "history", "booked", None),
        ("get_weather", "http", "503, busy", 100),
        ("get_weather", "http", "It is 24C", 100),
    ]
    assert story.found() == [("tool_error", True)]


def test_plain_http_stays_unpaired_if_it_fits_two_tools_or_is_inside_a_hook():
    story = Story()
    talk = story.talk(tools=["look", "book"])
    talk.asks(("book", ROME), ("look", ROME))
    story.http("/x?q=Rome", b"")
    story.hooked("look", ROME, "nice", seconds=5)
    story.http("/x?q=Rome&again", b"")
    run = story.run()
    assert [step.tool.seen if step.tool else step.kind for step in run.steps] == [
        "model",
        "history",
        "hook",
        "http",
        "http",
    ]
