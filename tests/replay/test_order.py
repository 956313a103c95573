"""Which swaps of side effects count, for tools that do not say from which thread they were called."""

from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.verdict import swaps_in
from playhead.schemas.settings import Rules, ToolSettings
from support.builders import recording_of
from support.stories import Story

RULES = Rules(tools=dict.fromkeys(("back_up", "wipe"), ToolSettings(side_effects=True)))


def swaps_if_reversed(story):
    takes = RecordedCalls(recording_of(*story.exchanges), []).all
    assert list(swaps_in(takes, takes, RULES)) == []
    return [(swap.first.tool, swap.second.tool, swap.is_certain) for swap in swaps_in(takes[::-1], takes, RULES)]


def test_two_that_ran_one_after_the_other_are_swapped():
    story = Story()
    story.talk(tools=["back_up", "wipe"]).asks(("back_up", {}), ("wipe", {}))
    story.mcp("back_up", {}, "ok")
    story.mcp("wipe", {}, "ok")
    assert swaps_if_reversed(story) == [("back_up", "wipe", True)]


def test_two_that_overlapped_have_no_order():
    story = Story()
    story.mcp("back_up", {}, "ok", seconds=5)
    story.mcp("wipe", {}, "ok")
    assert swaps_if_reversed(story) == []


def test_those_of_two_agents_have_no_order():
    story = Story()
    for name in ("back_up", "wipe"):
        story.talk(f"Please {name}", tools=[name]).asks((name, {}))
        story.mcp(name, {}, "ok")
    assert swaps_if_reversed(story) == []
