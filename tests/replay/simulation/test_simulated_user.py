"""`--simulate user`: when the recorded turns still fit, what happens once they do not, and when the chat ends."""

import pytest

from playhead.replay.recordings import read_ended_run
from playhead.replay.run import create_agent, replay_and_judge
from playhead.schemas.settings import Config
from support.http import JSON
from support.provider import call, completion, one_by_one, says
from support.stories import Story

CANCEL = lambda request: (200, JSON, completion(calls=[call("cancel", {"order": 77})]))  # noqa: E731


def cancellation():
    story = Story()
    talk = story.talk("Cancel my order.", system="You give support.", tools=["cancel"])
    talk.says("Which order?")
    talk.hears("77. I am Ann.")
    talk.uses("cancel", "cancelled", order=77)
    talk.says("It is cancelled.")
    return story


def script(replies):
    return one_by_one(*[says(reply) if isinstance(reply, str) else reply for reply in replies])


def replay(bench, agent_replies, user_replies, story=None):
    provider = bench.serve(script(agent_replies))
    simulator = bench.serve(script(user_replies), "sim")
    options = bench.options(model="up/m", simulate=("user",), simulator="sim/m")
    judged = replay_and_judge(create_agent((story or cancellation()).recording(), options, bench.context), None)
    heard = [each["content"] for each in provider.seen[-1].json["messages"] if each["role"] == "user"]
    return judged, heard, [request.json["messages"][1]["content"] for request in simulator.seen]


def test_the_simulator_is_not_asked_while_the_answers_are_the_recorded_ones(bench):
    judged, _, prompts = replay(bench, ["Which order?", CANCEL, "It is cancelled."], ["Hm"])
    assert (judged.report.verdict, judged.report.simulated, prompts) == ("same", False, [])


def test_a_recorded_turn_that_still_fits_is_sent_and_nothing_is_made_up(bench):
    judged, heard, _ = replay(bench, ["What is its number?", CANCEL, "Done."], ["[RECORDED]", "[DONE]"])
    assert heard == ["Cancel my order.", "77. I am Ann."]
    assert (judged.report.verdict, judged.report.simulated, judged.report.simulation.calls) == ("same", False, 2)


def test_the_user_answers_a_new_question_and_the_chat_keeps_its_recorded_results(bench):
    judged, heard, prompts = replay(
        bench, ["Your name?", "Which order?", CANCEL, "Done."], ["Ann.", "[RECORDED]", "[DONE]"]
    )
    report = judged.report
    assert heard == ["Cancel my order.", "Ann.", "77. I am Ann."]
    assert (report.simulated, report.simulation.user_turns, report.changed_calls) == (True, 1, [])
    assert (report.text, report.steps[3].source) == ("Done.", "tape")
    assert [step.n for step in read_ended_run(judged.result.recording, Config()).steps if step.simulated] == [2]
    assert "recorded conversation, the user\n77. I am Ann." in prompts[0]
    assert "new conversation, the agent\nYour name?" in prompts[0]
    assert "You give support." not in prompts[0]
    assert "the next recorded message" not in prompts[2]


def test_the_user_goes_on_past_the_end_of_the_recording(bench):
    judged, heard, _ = replay(bench, ["Which order?", "Are you sure?", CANCEL, "Done."], ["Yes.", "[DONE]"])
    assert (heard[-1], judged.report.text, judged.report.changed_calls) == ("Yes.", "Done.", [])


def test_a_chat_that_goes_in_circles_ends_and_gets_a_verdict(bench):
    judged, heard, _ = replay(bench, ["Your name?", CANCEL, "Done.", "Goodbye."], ["Thanks."])
    assert heard == ["Cancel my order.", "Thanks.", "Thanks.", "Thanks."]
    assert (judged.report.simulated, judged.report.changed_calls) == (True, [])
    assert judged.report.verdict != "inconclusive"


@pytest.mark.parametrize("word", ["[DONE]", "DONE"])
def test_a_user_who_leaves_early_is_labelled(bench, word):
    report = replay(bench, ["We never cancel."], [word])[0].report
    assert (report.verdict, report.simulated, report.simulation.ended_chat) == ("different", True, True)
    assert [change.tool for change in report.changed_calls] == ["cancel"]


@pytest.mark.parametrize(
    ("user_replies", "reason"),
    [
        ([f"Try {number}." for number in range(9)], "the simulated user was not done after 7 messages"),
        (["[RECORDED]"], "there is none left"),
        (["[DONE] or [RECORDED]"], "is not one message of the user"),
    ],
)
def test_a_user_who_never_ends_or_makes_no_sense_is_inconclusive(bench, user_replies, reason):
    report = replay(bench, ["Pardon?"], user_replies)[0].report
    assert report.verdict == "inconclusive"
    assert reason in report.reason


def test_a_sub_agent_has_no_user(bench):
    story = Story()
    talk = story.talk("Plan a trip to Rome for me.", system="You plan.", tools=["research"])
    talk.asks(("research", {"topic": "Find the best sights of Rome"}))
    story.talk("Find the best sights of Rome", system="You research.").says("The Forum.")
    talk.gets("The Forum.")
    talk.says("See the Forum.")
    research = (200, JSON, completion(calls=[call("research", {"topic": "Find the best sights of Rome"})]))
    _, _, prompts = replay(bench, [lambda request: research, "See the Forum.", "In which year?"], ["2027"], story)
    assert prompts == []


def test_a_chat_with_as_many_model_calls_as_run_steps_allows_still_ends(bench):
    bench.configure("[limits]\nrun_steps = 3")
    judged, _, prompts = replay(bench, ["What is its number?", CANCEL, "Done."], ["[RECORDED]", "[DONE]"])
    assert (judged.report.verdict, len(prompts)) == ("same", 2)
