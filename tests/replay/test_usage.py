"""When a changed order of side effects counts, for tools that do not say which thread called them."""

from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.usage import find_reordered_calls
from playhead.schemas.settings import Rules, ToolSettings
from support.builders import recording_of
from support.stories import Story

RULES = Rules(tools=dict.fromkeys(("back_up", "wipe"), ToolSettings(side_effects=True)))


def reorderings_if_reversed(story):
    calls = RecordedCalls(recording_of(*story.exchanges), []).all
    assert list(find_reordered_calls(calls, calls, RULES)) == []
    found = find_reordered_calls(calls[::-1], calls, RULES)
    return [(reordering.first.tool, reordering.second.tool, reordering.is_certain) for reordering in found]


def test_calls_that_ran_one_after_the_other_must_keep_their_order():
    story = Story()
    story.talk(tools=["back_up", "wipe"]).asks(("back_up", {}), ("wipe", {}))
    story.mcp("back_up", {}, "ok")
    story.mcp("wipe", {}, "ok")
    assert reorderings_if_reversed(story) == [("back_up", "wipe", True)]


def test_calls_that_overlapped_have_no_order():
    story = Story()
    story.mcp("back_up", {}, "ok", seconds=5)
    story.mcp("wipe", {}, "ok")
    assert reorderings_if_reversed(story) == []


def test_calls_of_two_agents_have_no_order():
    story = Story()
    for name in ("back_up", "wipe"):
        story.talk(f"Please {name}", tools=[name]).asks((name, {}))
        story.mcp(name, {}, "ok")
    assert reorderings_if_reversed(story) == []
