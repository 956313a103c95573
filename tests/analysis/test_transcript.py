"""What a run's page tells."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis.transcript import build_transcript
from playhead.analysis.versions import word_diff
from support.site import failed_booking
from support.stories import Story, tool


def told(story):
    return build_transcript(story.run(), story.recording())


def test_each_step_shows_only_what_is_new():
    transcript = told(failed_booking("trip"))
    assert [[line.kind for line in turn.sent + turn.received] for turn in transcript.turns] == [
        ["system", "user"],
        ["call", "result"],
        [],
        ["call", "error"],
        ["assistant"],
    ]
    assert transcript.headline.startswith('The run finished, but went wrong at step 4: book_hotel(city="Rome")')


def test_the_context_is_shared_out_by_characters():
    talk = (story := Story()).talk("12345", "123", [tool("go", None, "ab")])
    talk.uses("go", "1234567")
    talk.says()
    first, _, last = (turn.context for turn in told(story).turns)
    assert (first.system, first.tools, first.history, first.results) == (3, 4, 5, 0)
    assert (last.history, last.results) == (5 + len("go{}"), 7)


def test_a_handoff_shows_how_the_prompt_and_the_tools_changed():
    talk = (story := Story()).talk(system="You greet.", tools=["transfer"])
    talk.uses("transfer")
    talk.system, talk.tools = "You plan.", [tool("plan")]
    talk.says()
    lines = told(story).turns[-1].handoff.splitlines()
    assert {"- You greet.", "+ You plan."} <= set(lines)
    assert [name for name in ("transfer", "plan") if any(f"tool {name}" in line for line in lines)] == [
        "transfer",
        "plan",
    ]


def test_each_round_of_a_loop_shows_what_it_changed():
    talk = (story := Story()).talk(tools=["search"])
    for city in ("Rome", "Rome", "Oslo"):
        talk.uses("search", city=city)
    talk.says()
    second, third = (turn.round for turn in told(story).turns if turn.round)
    assert (second.number, second.changes, third.number) == (2, [], 3)
    assert [tuple(span) for span in third.changes if span.change != "same"] == [("removed", "Rome"), ("added", "Oslo")]


@pytest.mark.parametrize(("is_rejected", "rounds"), [(False, 0), (True, 1)])
def test_a_chat_is_no_loop_unless_an_answer_was_rejected(is_rejected, rounds):
    talk = (story := Story()).talk(system="You write.")
    talk.says("One thing")
    story.check("style", not is_rejected)
    talk.hears("And?")
    talk.says("Quite another matter")
    assert sum(bool(turn.round) for turn in told(story).turns) == rounds


def test_calls_of_one_turn_are_no_rounds():
    talk = (story := Story()).talk(tools=["search"])
    talk.asks(("search", {"city": "Rome"}), ("search", {"city": "Oslo"}))
    talk.gets("a", "b")
    talk.says()
    assert [turn.round for turn in told(story).turns] == [None] * 4


@given(*[st.text("ab 杭州.\n", max_size=60)] * 2)
def test_a_word_diff_holds_both_texts(old, new):
    spans = word_diff(old, new)
    assert ["".join(text for change, text in spans if change != other) for other in ("added", "removed")] == [old, new]


def test_a_change_deep_in_a_long_text_is_shown_in_little_space():
    spans = word_diff("word " * 100_000 + "old", "word " * 100_000 + "new")
    assert ([tuple(span) for span in spans[1:]], len(spans[0].text) < 200) == (
        [("removed", "old"), ("added", "new")],
        True,
    )
