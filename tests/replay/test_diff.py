from playhead.replay.diff import diff_of
from playhead.replay.recordings import read_ended_run
from playhead.schemas.settings import Config, Rules
from support.stories import BOOK, WEATHER, Story, trip


def partings(*recordings):
    found = diff_of(*((read_ended_run(one, Config()), one) for one in recordings), [], Rules())
    return [(one.what, one.a, one.b) for one in found.partings]


def test_ids_and_the_order_within_a_turn_make_no_difference():
    talk = (story := Story()).talk(system="You book tirps.", tools=["book_hotel", "get_weather"])
    talk.asks(*WEATHER[::-1])
    talk.gets("24C", "18C")
    talk.uses("book_hotel", "booked", city="Rome")
    talk.says("booked")
    assert partings(trip(), story.recording()) == []


def test_one_more_turn_shifts_nothing_and_a_changed_prompt_is_told_once():
    talk = (story := Story()).talk(system="You book trips.", tools=["get_weather", "book_hotel"])
    talk.asks(*WEATHER)
    talk.gets("18C", "24C")
    talk.uses("get_weather", city="Oslo")
    talk.asks(*BOOK)
    talk.gets("Error: full")
    talk.says("Sorry")
    assert partings(trip(), story.recording()) == [
        ("prompt", 1, 1),
        ("calls", None, 4),
        ("result", 5, 7),
        ("text", 6, 8),
        ("error", None, 7),
    ]


def test_parallel_conversations_are_paired_whichever_began_first():
    one, other = Story(), Story()
    for story, tasks in ((one, "ab"), (other, "ba")):
        for task in tasks:
            story.talk(task).says(task * 2)
    assert partings(one.recording(), other.recording()) == []
