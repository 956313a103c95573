"""Which calls on a tape a tool made, and which tools a replay would really run."""

import pytest
from msgspec.structs import replace

from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.unrecorded_tools import UnrecordedTools
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Fault
from playhead.schemas.settings import Rules, ToolSettings
from support.builders import recording_of
from support.stories import Story

ROME = {"city": "Rome"}


def tape_of(story):
    return RecordedCalls(recording_of(*story.exchanges), [])


def unrecorded_tools(story):
    return UnrecordedTools(tape_of(story), ())


def which_are_inside_a_tool(story):
    return [call.outer_call is not None for call in tape_of(story).all]


def rules_for(tool, side_effects):
    return Rules(tools={tool: ToolSettings(side_effects=side_effects)})


def is_refused(story, tool):
    """Return whether the replay would not start if this tool had side effects."""
    try:
        unrecorded_tools(story).check_side_effects(rules_for(tool, side_effects=True), ())
    except PlayheadError:
        return True
    return False


def test_what_only_ran_beside_a_hooked_tool_is_not_inside_it():
    story = Story()
    talk = story.talk(tools=["research", "look"])
    other_talk = story.talk("Another task")
    other_talk.says()
    talk.asks(("research", ROME), ("look", ROME))
    story.hooked("research", ROME, "done", seconds=20)
    story.hooked("look", ROME, "a sibling")
    story.hooked("clock", {}, "in a thread of the agent's")
    other_talk.hears("Go on")
    other_talk.says()
    story.talk("Find hotels in Rome", tools=["search", "book"]).asks(("search", {"q": "hotels"}), ("book", {}))
    story.hooked("search", {"q": "hotels"}, "found")

    assert which_are_inside_a_tool(story) == [False] * 6 + [True, True]
    [warning] = unrecorded_tools(story).warnings()
    assert warning.endswith("answers for: book")
    assert is_refused(story, "book")


@pytest.mark.parametrize(
    ("task", "answer", "is_inside"),
    [("Sum up a.txt", "Fine", True), ("Its text", '{"label": "spam"}', True), ("Book Milan", "Booked", False)],
)
def test_a_conversation_is_inside_a_tool_only_if_the_two_share_text(task, answer, is_inside):
    story = Story()
    story.hooked("classify", {"path": "a.txt"}, "spam", seconds=20)
    story.talk(task).says(answer)
    assert which_are_inside_a_tool(story) == [False, is_inside]


def test_nothing_is_inside_a_stream_that_stays_open():
    story = Story()
    listen = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen"}
    story.http("", b"", listen, "STDIO", seconds=60, fault=Fault("abandoned", ""))
    story.http("/weather", b"24C")
    assert which_are_inside_a_tool(story) == [False, False]


@pytest.mark.parametrize(
    ("name", "result", "runs"),
    [("book", "Error: city is missing", False), ("book", "booked", True), ("local_book", "Error: no mail sent", True)],
)
def test_a_call_that_never_reached_a_hook_runs_again_unless_the_framework_rejected_it(name, result, runs):
    story = Story()
    talk = story.talk(tools=["book", "local_book"])
    talk.uses(name, result)
    talk.asks(("book", ROME))
    story.hooked("book", ROME, "booked")
    assert is_refused(story, name) == runs


@pytest.mark.parametrize(("name", "runs"), [("mcp__a__hotel", False), ("trip_hotel", False), ("book_hotel", True)])
def test_a_longer_name_means_the_recorded_tool_only_with_a_trusted_prefix(name, runs):
    story = Story()
    story.talk(tools=[name]).asks((name, ROME))
    story.mcp("hotel", ROME, "Roma")
    assert is_refused(story, name) == runs
    assert not is_refused(story, "hotel")


def test_a_hyphen_does_not_end_a_trusted_prefix_of_a_hooked_function():
    story = Story()
    story.talk(tools=["book-hotel"]).asks(("book-hotel", ROME))
    story.hooked("hotel", ROME, "Roma")
    assert is_refused(story, "book_hotel")


def test_a_function_runs_again_although_its_http_call_is_on_the_tape():
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.http("/geocode", b"", ROME, "POST")
    assert is_refused(story, "book")


def test_a_redirect_away_from_the_tape_gets_a_warning():
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.http("/book", b"", ROME, "POST", status=307)
    redirected = story.exchanges[-1]
    response = replace(redirected.response, headers=(("location", "http://h.test/b"),))
    story.exchanges[-1] = replace(redirected, response=response)

    tool_warning, redirect_warning = unrecorded_tools(story).warnings()
    assert tool_warning.endswith("really run again: book")
    assert "redirects to h.test" in redirect_warning


@pytest.mark.parametrize("name", ["Bash", "Edit", "exec_command", "apply_patch", "run_shell_command"])
def test_a_coding_agents_tools_have_side_effects_unless_the_user_says_otherwise(name):
    story = Story()
    story.talk(tools=[name, "Read"]).uses("Read")
    story.talk(tools=[name, "Read"]).uses(name)
    tools = unrecorded_tools(story)
    with pytest.raises(PlayheadError, match=f"add --allow-tool {name}\\.$"):
        tools.check_side_effects(Rules(), ())
    tools.check_side_effects(Rules(), [name])
    tools.check_side_effects(rules_for(name, side_effects=False), ())


def test_a_side_effect_that_was_cut_off_is_repeated_only_if_allowed():
    story = Story()
    story.hooked("pay", {}, fault=Fault("interrupted", "Playhead stopped"))
    tools = unrecorded_tools(story)
    rules = rules_for("pay", side_effects=True)
    with pytest.raises(PlayheadError, match="pay was cut off in step 1"):
        tools.check_cut_off_tools(rules, ())
    tools.check_cut_off_tools(rules, ["pay"])
