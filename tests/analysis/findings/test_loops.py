"""Loops and repeated errors, and the repetition that is neither."""

import pytest

from playhead.schemas.settings import FindingSettings
from support.stories import Story

PLANS = [f"Plan {name}: {'fly to Rome and take the night train back by way of Munich. ' * 2}" for name in "AB"]


def story_of_calls(*calls, **settings):
    """An agent makes these calls, each given as a tool's name and its result, and then answers."""
    story = Story(**settings)
    talk = story.talk()
    for name, result in calls:
        talk.uses(name, result)
    talk.says()
    return story


def plan_and_review(plans, reviews, labelled=True):
    """A planner and a reviewer take turns, each in a new conversation that quotes the other's last response."""
    planner, reviewer = ("planner", "reviewer") if labelled else (None, None)
    story = Story()
    last_review = ""
    for n, (plan, review) in enumerate(zip(plans, reviews, strict=True)):
        story.talk(f"Round {n}. Plan a trip. {last_review}", "You plan.", module=planner).says(plan)
        story.talk(f"Review: {plan}", "You review.", module=reviewer).says(review)
        last_review = review
    return story


def test_the_same_call_with_the_same_result_three_times_is_a_loop():
    assert story_of_calls(*[("search", "nothing")] * 2).found() == []
    run = story_of_calls(*[("search", "nothing")] * 6).run()
    assert [(finding.message, run.numbers[finding.step]) for finding in run.findings] == [
        ("search() returned the same result 3 times", 6)
    ]
    assert run.status == "degraded"


def test_the_number_of_repeats_is_a_setting():
    five = {"findings": FindingSettings(loop_count=5)}
    assert [len(story_of_calls(*[("search", "")] * n, **five).found()) for n in (4, 5)] == [0, 1]


def test_a_loop_is_recovered_by_doing_something_new():
    assert story_of_calls(*[("search", "nothing")] * 3, ("ask_user", "Rome")).found() == [("loop", True)]


def test_two_calls_that_take_turns_are_a_loop():
    run = story_of_calls(*[("enable", "on"), ("disable", "off")] * 3).run()
    assert [finding.message for finding in run.findings] == [
        "enable() and disable() took turns, with the same results, 3 times"
    ]


@pytest.mark.parametrize(
    "calls",
    [
        [("poll", f"{n}%") for n in range(10)],
        [*[("poll", "pending")] * 5, ("poll", "done")],
        [pair for n in range(5) for pair in (("sleep", "ok"), ("poll", f"{n}%"))],
        [*[("sleep", "ok"), ("poll", "pending")] * 4, ("sleep", "ok"), ("poll", "done")],
        [("toss", "heads"), ("toss", "tails")] * 4,
    ],
    ids=["rising", "plateau", "with sleeps", "plateau with sleeps", "back and forth"],
)
def test_a_result_that_changes_is_not_a_loop(calls):
    assert story_of_calls(*calls).found() == []


def test_a_changed_result_withdraws_a_loop_unless_it_is_an_error():
    assert story_of_calls(*[("search", "nothing")] * 5, ("search", "Error: 429")).run().cause.kind == "loop"
    assert story_of_calls(*[("poll", "pending")] * 3, ("sleep", "ok"), ("poll", "done")).found() == []


def test_a_repeat_between_other_work_is_only_advice():
    run = story_of_calls(*(pair for n in range(5) for pair in ((f"edit_{n}", "saved"), ("test", "all passed")))).run()
    assert run.status == "clean"
    assert [(finding.kind, finding.class_) for finding in run.findings] == [("loop", "advice")]


def test_the_same_call_across_conversations_tasks_or_within_a_turn_is_not_a_loop():
    story = Story()
    for n in range(3):
        worker = story.talk(f"Task {n}")
        worker.uses("clock", "noon")
        worker.says(f"Answer {n}")
    chat = story.talk()
    for _ in range(3):
        chat.uses("clock", "noon")
        chat.says("It is noon.")
        chat.hears("And now?")
    chat.asks(*[("roll", {})] * 3)
    chat.gets("6", "6", "6")
    chat.says()
    assert story.found() == []


@pytest.mark.parametrize(("questions", "found"), [("abcd", []), ("aaaa", [("loop", False)])], ids=["chat", "reminder"])
def test_a_new_question_resets_the_count_and_a_standing_reminder_does_not(questions, found):
    story = Story()
    talk = story.talk()
    for question in questions:
        talk.uses("final_result", "Final result processed.", response=True)
        talk.hears(question)
    talk.says()
    assert story.found() == found


def test_a_reminder_that_changes_does_not_hide_a_loop():
    story = Story()
    talk = story.talk()
    for n in range(4):
        talk.uses("search", "nothing")
        talk.hears(f"<system-reminder>Tokens used: {n}000</system-reminder>")
    talk.says()
    assert story.found() == [("loop", False)]


def test_the_same_error_three_times_in_a_row_is_a_repeated_error():
    errors = [("book", f"Error: down (request 7f3a{n}c9d1, after {n}.2 s)") for n in range(5)]
    assert [kind for kind, _ in story_of_calls(*errors).found()] == [
        *["tool_error"] * 3,
        "repeated_error",
        *["tool_error"] * 2,
    ]
    assert {recovered for _, recovered in story_of_calls(*errors, ("book", "ok")).found()} == {True}


@pytest.mark.parametrize(
    "results", [["Error: a", "Error: a", "ok", "Error: a"], [f"Error: {n} tests fail" for n in "321"]]
)
def test_errors_with_progress_between_are_not_repeated(results):
    assert "repeated_error" not in dict(story_of_calls(*(("test", result) for result in results)).found())


def test_a_provider_and_a_gate_can_repeat_an_error_too():
    story = Story()
    talk = story.talk()
    for _ in range(4):
        talk.fails(503)
    talk.says()
    for _ in range(4):
        story.check("parses", False, "no brace")
    assert [found for found in story.found() if found[0] == "repeated_error"] == [
        ("repeated_error", True),
        ("repeated_error", False),
    ]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_planner_and_a_reviewer_that_repeat_themselves_are_a_loop(labelled):
    run = plan_and_review(["Take the train"] * 4, ["No, take the plane"] * 4, labelled).run()
    assert [finding.kind for finding in run.findings] == ["loop"]
    assert run.status == "degraded"
    names = "reviewer and planner" if labelled else "“You review.” and “You plan.”"
    assert run.cause.message == f"{names} took turns, and came back to the same point 3 times"


def test_alternating_drafts_are_a_loop_even_if_the_objections_change():
    assert plan_and_review(PLANS * 3, [f"Objection {word} stands against it." for word in "abcdef"]).found() == [
        ("loop", False)
    ]


def test_drafts_that_keep_changing_are_not_a_loop():
    assert plan_and_review([f"Draft {word}" for word in "abcde"], ["Not yet good enough"] * 5).found() == []


def test_votes_and_the_same_verdict_on_new_inputs_are_not_a_loop():
    story = Story()
    for text in ("Lovely stay", "Great view", "Fine beds", "Kind staff"):
        story.talk(text, "Classify.").says('{"sentiment": "positive"}')
        story.talk(text, "Moderate.").says('{"safe": true, "reason": null}')
    for _ in range(5):
        story.talk("Is 7 prime?", "Vote.").says("Yes, it is prime.")
    assert story.found() == []


def test_numbered_tickets_are_new_inputs():
    story = Story()
    for n in range(4):
        story.talk(f"ticket {n}", "Route.").says("Route: billing department")
        story.talk(f"ticket {n}: Route: billing department", "Rank.").says("Priority: low, no escalation")
    assert story.found() == []
