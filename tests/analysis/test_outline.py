"""The tree of a run, the rounds of a loop, and the size of the context."""

import pytest

from playhead.analysis.outline import outline
from playhead.analysis.transcript import build_transcript
from support.stories import Story, tool


def transcript_of(story):
    return build_transcript(story.run(), story.recording())


def test_the_outline_nests_retries_sub_agents_and_branches():
    story = Story()
    lead = story.talk()
    lead.asks(("delegate", {"q": "Find the best season"}), ("clock", {}))
    worker = story.talk("Find the best season")
    worker.uses("search")
    worker.says()
    lead.gets("Spring", "noon")
    lead.fails()
    lead.uses("book")
    lead.says()
    long_branch = story.talk("One")
    short_branch = story.talk("Two")
    long_branch.asks(("search", {}), seconds=0.5)
    short_branch.says(wait=0.1)
    long_branch.gets("ok")
    long_branch.says()
    long_branch.hears("Now sum it up")
    long_branch.says()
    assert [(row.step.n, row.depth, bool(row.heading)) for row in outline(story.run())] == [
        *((1, 0, False), (2, 0, False), (4, 1, False), (5, 1, False), (6, 1, False), (3, 0, False)),
        *((7, 0, False), (8, 1, False), (9, 0, False), (10, 0, False)),
        *((11, 1, True), (13, 1, False), (14, 1, False), (12, 1, False), (15, 0, False)),
    ]


def test_each_round_of_a_loop_shows_what_it_changed():
    story = Story()
    talk = story.talk(tools=["search"])
    for city in ("Rome", "Rome", "Oslo"):
        talk.uses("search", city=city)
    talk.says()
    second, third = (turn.round for turn in transcript_of(story).turns if turn.round)
    assert second.number == 2
    assert second.changes == []
    assert third.number == 3
    assert [tuple(span) for span in third.changes if span.change != "same"] == [("removed", "Rome"), ("added", "Oslo")]


@pytest.mark.parametrize(("is_rejected", "rounds"), [(False, 0), (True, 1)])
def test_answers_in_a_chat_are_rounds_only_if_one_was_rejected(is_rejected, rounds):
    story = Story()
    talk = story.talk(system="You write.")
    talk.says("One thing")
    story.check("style", not is_rejected)
    talk.hears("And?")
    talk.says("Quite another matter")
    assert sum(bool(turn.round) for turn in transcript_of(story).turns) == rounds


def test_calls_of_one_turn_are_not_rounds():
    story = Story()
    talk = story.talk(tools=["search"])
    talk.asks(("search", {"city": "Rome"}), ("search", {"city": "Oslo"}))
    talk.gets("a", "b")
    talk.says()
    assert [turn.round for turn in transcript_of(story).turns] == [None] * 4


def test_the_context_is_measured_in_characters():
    story = Story()
    talk = story.talk("12345", "123", [tool("go", None, "ab")])
    talk.uses("go", "1234567")
    talk.says()
    first, _, last = (turn.context for turn in transcript_of(story).turns)
    assert first.system == 3
    assert first.tools == 4
    assert first.history == 5
    assert first.results == 0
    assert last.history == 5 + len("go{}")
    assert last.results == 7
