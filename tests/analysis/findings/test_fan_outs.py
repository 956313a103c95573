"""Calls that run in parallel, and how each branch ends."""

import pytest

from support.stories import Story


def branch_ends(run):
    return [([branch.end for branch in fan.branches], fan.finished) for fan in run.fan_outs]


def test_a_fan_out_counts_its_finished_branches():
    story = Story()
    story.talk("Plan").says()
    story.talk("One").says(seconds=3)
    story.talk("Two").says(wait=0.1, seconds=3)
    story.talk("Three").fails(500, wait=0.1)
    run = story.run()
    assert branch_ends(run) == [(["finished", "finished", "failed"], 2)]
    assert run.status == "degraded"


@pytest.mark.parametrize("left_after", [0.5, 2.5], ids=["before", "after"])
def test_a_branch_dropped_while_a_sibling_succeeds_is_not_a_failure(left_after):
    story = Story()
    story.talk(system="Fast").says(seconds=2)
    story.talk(system="Slow").is_left(wait=0.1, seconds=left_after)
    run = story.run()
    assert branch_ends(run) == [(["finished", "cancelled"], 1)]
    assert run.status == "clean"
    assert run.findings == ()
    assert [step.cancelled for step in run.steps] == [False, True]


def test_a_branch_may_be_cancelled_turns_after_it_began():
    story = Story()
    story.talk("One").says(seconds=4)
    slow = story.talk("Two")
    slow.uses("search")
    slow.is_left(seconds=2.5)
    assert branch_ends(story.run()) == [(["finished", "cancelled"], 1)]
    assert story.run().status == "clean"


def test_an_abandoned_call_is_a_failure_if_no_sibling_succeeded():
    story = Story()
    story.talk("One").is_left(seconds=2)
    story.talk("Two").is_left(wait=0.1, seconds=2)
    assert story.found() == [("stream_cut", False)] * 2
    assert story.run().status == "failed"


def test_a_side_call_at_the_start_excuses_no_later_failure():
    story = Story()
    story.talk("Write a title").says(seconds=1.5)
    main = story.talk()
    for n in range(5):
        main.uses("search", n=n)
    main.is_left()
    assert story.run().status == "failed"


@pytest.mark.parametrize(
    ("seconds", "headers"), [(600, {}), (3, {"x-stainless-read-timeout": "3.0"})], ids=["late", "announced"]
)
def test_a_branch_that_timed_out_has_failed(seconds, headers):
    story = Story()
    story.talk("One").says(seconds=2)
    story.talk("Two").is_left(wait=0.1, seconds=seconds, headers=headers)
    assert branch_ends(story.run()) == [(["finished", "failed"], 1)]
    assert story.run().status == "degraded"


def test_replayed_siblings_are_a_fan_out_even_if_they_no_longer_overlap():
    story = Story()
    story.talk(system="Fast").says(seconds=0.002, replayed=True)
    story.talk(system="Slow").is_left(wait=0.005, seconds=0.002, replayed=True)
    assert branch_ends(story.run()) == [(["finished", "cancelled"], 1)]
    assert story.run().status == "clean"
