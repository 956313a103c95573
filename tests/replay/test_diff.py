"""Comparing two runs."""

from playhead.replay.diff import DiffInput, RunDiffer
from playhead.replay.recordings import read_ended_run
from playhead.replay.run import create_agent
from playhead.schemas.settings import Config, Rules
from support.provider import says
from support.stories import BOOK, WEATHER, Story, trip


def differences(*recordings):
    """Return the kind of each difference, with its step in each run."""
    a, b = (DiffInput(read_ended_run(recording, Config()), recording) for recording in recordings)
    return [(found.what, found.a, found.b) for found in RunDiffer(a, b, [], Rules()).diff.partings]


def test_ids_and_the_order_within_a_turn_make_no_difference():
    story = Story()
    talk = story.talk(system="You book tirps.", tools=["book_hotel", "get_weather"])
    talk.asks(*reversed(WEATHER))
    talk.gets("24C", "18C")
    talk.uses("book_hotel", "booked", city="Rome")
    talk.says("booked")
    assert differences(trip(), story.recording()) == []


def test_an_extra_turn_is_beside_the_step_that_it_replaces_and_a_changed_prompt_is_listed_once():
    story = Story()
    talk = story.talk(system="You book trips.", tools=["get_weather", "book_hotel"])
    talk.asks(*WEATHER)
    talk.gets("18C", "24C")
    talk.uses("get_weather", city="Oslo")
    talk.asks(*BOOK)
    talk.gets("Error: full")
    talk.says("Sorry")
    assert differences(trip(), story.recording()) == [
        ("prompt", 1, 1),
        ("calls", 4, 4),
        ("result", 5, 7),
        ("calls", None, 6),
        ("text", 6, 8),
        ("error", None, 7),
    ]


def test_an_early_answer_is_beside_the_call_that_the_other_run_made_there():
    story = Story()
    talk = story.talk(system="You book tirps.", tools=["get_weather", "book_hotel"])
    talk.asks(*WEATHER)
    talk.gets("18C", "24C")
    talk.says("booked")
    assert differences(trip(), story.recording()) == [("calls", 4, 4), ("calls", 6, None)]


def test_a_replay_that_nothing_has_scored_is_not_shown_as_clean(bench):
    (story := Story()).talk().says("Hi")
    story.score(False)
    original = story.recording()
    bench.serve(says("Hi"))
    replay = create_agent(original, bench.options(model="up/other"), bench.context).replay(None).recording
    a, b = (DiffInput(read_ended_run(recording, Config()), recording) for recording in (original, replay))
    diff = RunDiffer(a, b, [], Rules()).diff
    assert (diff.a.shown_status, diff.b.shown_status) == ("failed", "unchecked")


def test_parallel_conversations_are_paired_whichever_began_first():
    def recording_of_tasks(*tasks):
        story = Story()
        for task in tasks:
            story.talk(task).says(task * 2)
        return story.recording()

    assert differences(recording_of_tasks("a", "b"), recording_of_tasks("b", "a")) == []
