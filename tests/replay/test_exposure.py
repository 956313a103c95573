"""Which calls of a tape a tool made, and which tools a replay would really run."""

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


def takes_of(story):
    return RecordedCalls(recording_of(*story.exchanges), [])


def is_stopped_by(story, name):
    try:
        UnrecordedTools(takes_of(story), ()).check_side_effects(
            Rules(tools={name: ToolSettings(side_effects=True)}), ()
        )
    except PlayheadError:
        return True
    return False


def test_what_only_ran_beside_a_hooked_tool_is_not_inside_it():
    story = Story()
    talk, other = story.talk(tools=["research", "look"]), story.talk("Another task")
    other.says()
    talk.asks(("research", ROME), ("look", ROME))
    story.hooked("research", ROME, "done", seconds=20)
    story.hooked("look", ROME, "a sibling")
    story.hooked("clock", {}, "in a thread of the agent's")
    other.hears("Go on")
    other.says()
    story.talk("Find hotels in Rome", tools=["search", "book"]).asks(("search", {"q": "hotels"}), ("book", {}))
    story.hooked("search", {"q": "hotels"}, "found")
    assert [take.outer_call is not None for take in takes_of(story).all] == [False] * 6 + [True, True]
    [warning] = UnrecordedTools(takes_of(story), ()).warnings()
    assert (warning.endswith("answers for: book"), is_stopped_by(story, "book")) == (True, True)


@pytest.mark.parametrize(
    ("task", "said", "is_inside"),
    [("Sum up a.txt", "Fine", True), ("Its text", '{"label": "spam"}', True), ("Book Milan", "Booked", False)],
)
def test_a_conversation_is_a_tools_only_if_the_two_share_something(task, said, is_inside):
    story = Story()
    story.hooked("classify", {"path": "a.txt"}, "spam", seconds=20)
    story.talk(task).says(said)
    assert (takes_of(story).all[1].outer_call is not None) == is_inside


def test_nothing_is_inside_a_stream_that_stays_open():
    story = Story()
    listen = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen"}
    story.http("", b"", listen, "STDIO", seconds=60, fault=Fault("abandoned", ""))
    story.http("/weather", b"24C")
    assert [take.outer_call for take in takes_of(story).all] == [None, None]


@pytest.mark.parametrize(
    ("name", "result", "runs"),
    [("book", "Error: city is missing", False), ("book", "booked", True), ("local_book", "Error: no mail sent", True)],
)
def test_a_call_that_never_reached_a_hook_runs_again_unless_it_was_turned_down_before_it(name, result, runs):
    story = Story()
    talk = story.talk(tools=["book", "local_book"])
    talk.uses(name, result)
    talk.asks(("book", ROME))
    story.hooked("book", ROME, "booked")
    assert is_stopped_by(story, name) == runs


@pytest.mark.parametrize(("name", "runs"), [("mcp__a__hotel", False), ("trip_hotel", False), ("book_hotel", True)])
def test_a_recorded_helper_does_not_vouch_for_a_tool_whose_name_ends_as_its_own(name, runs):
    story = Story()
    story.talk(tools=[name]).asks((name, ROME))
    story.mcp("hotel", ROME, "Roma")
    assert (is_stopped_by(story, name), is_stopped_by(story, "hotel")) == (runs, False)


def test_a_hyphen_is_no_prefix_before_a_hooked_helper():
    story = Story()
    story.talk(tools=["book-hotel"]).asks(("book-hotel", ROME))
    story.hooked("hotel", ROME, "Roma")
    assert is_stopped_by(story, "book_hotel")


def test_a_recorded_post_does_not_vouch_for_the_function_that_sent_it():
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.http("/geocode", b"", ROME, "POST")
    assert is_stopped_by(story, "book")


def test_a_redirect_away_from_the_tape_is_warned_of():
    story = Story()
    story.talk(tools=["book"]).asks(("book", ROME))
    story.http("/book", b"", ROME, "POST", status=307)
    moved = story.exchanges[-1]
    story.exchanges[-1] = replace(moved, response=replace(moved.response, headers=(("location", "http://h.test/b"),)))
    running, redirect = UnrecordedTools(takes_of(story), ()).warnings()
    assert (running.endswith("really run again: book"), "redirects to h.test" in redirect) == (True, True)


@pytest.mark.parametrize("name", ["Bash", "Edit", "exec_command", "apply_patch", "run_shell_command"])
def test_a_coding_agents_tools_have_side_effects_unless_the_user_says_otherwise(name):
    story = Story()
    story.talk(tools=[name, "Read"]).uses("Read")
    story.talk(tools=[name, "Read"]).uses(name)
    exposure = UnrecordedTools(takes_of(story), ())
    with pytest.raises(PlayheadError, match=f"add --allow-tool {name}\\.$"):
        exposure.check_side_effects(Rules(), ())
    exposure.check_side_effects(Rules(), [name])
    exposure.check_side_effects(Rules(tools={name: ToolSettings(side_effects=False)}), ())


def test_a_side_effect_that_was_cut_off_is_not_repeated_unasked():
    story = Story()
    story.hooked("pay", {}, fault=Fault("interrupted", "Playhead stopped"))
    exposure, rules = UnrecordedTools(takes_of(story), ()), Rules(tools={"pay": ToolSettings(side_effects=True)})
    with pytest.raises(PlayheadError, match="pay was cut off in step 1"):
        exposure.check_cut_off_tools(rules, ())
    exposure.check_cut_off_tools(rules, ["pay"])
