"""Sub-agents are linked to the tool call that started them, and agent transfers to the step before."""

import pytest

from playhead.analysis.runs import read_run, step_numbers
from playhead.schemas.settings import Config
from support.builders import recording_of
from support.stories import Story


def links(run):
    """The rule and the parent's number of each step that is not a tool call."""
    return [(step.linked_by, run.numbers.get(step.parent)) for step in run.steps if not step.tool]


@pytest.mark.parametrize(
    "opening",
    ["%s", "  %s\n", "You're a helpful agent.\n---\nTask:\n%s\n---\nBe thorough.", "Current Task: %s\n\nBegin!"],
    ids=["bare", "spaced", "template", "labelled"],
)
def test_a_sub_agent_goes_under_the_call_that_started_it(opening):
    story = Story(None)
    lead = story.talk(tools=["delegate"])
    asker = lead.asks(
        ("delegate", {"tasks": [{"text": "Find the best season"}]}), ("delegate", {"q": "Find a cheap hotel room"})
    )
    for question in ("Find a cheap hotel room", "Find the best season"):
        story.talk(opening % question, "You research.").says()
    lead.gets("Spring", "The Grand")
    lead.says()
    workers = [step for step in story.run().steps if step.linked_by == "argument"]
    assert [(step.parent, step.spawned_by) for step in workers] == [(None, f"{asker}~2"), (None, f"{asker}~1")]


def test_identical_calls_get_one_sub_agent_each():
    story = Story(None)
    for _ in range(2):
        story.talk(tools=["delegate"]).asks(("delegate", {"q": "Find the best season"}))
    for _ in range(2):
        story.talk("Find the best season", "You research.").says()
    assert [run.model_calls for run in story.runs()] == [2, 2]


def test_a_second_user_with_the_same_task_is_not_a_sub_agent():
    story = Story(None)
    for _ in range(2):
        story.talk("Best season for Rome?", tools=["search"]).asks(("search", {"q": "Best season for Rome?"}))
    assert len(story.runs()) == 2


@pytest.mark.parametrize(
    ("system", "task"), [("You help Bob.", "Reset my password"), ("You help Ann.", "reset password")]
)
def test_a_user_who_types_another_users_search_is_not_a_sub_agent(system, task):
    story = Story(None)
    story.talk("Reset my password", "You help Ann.", ["search"]).asks(("search", {"q": task}))
    story.talk(task, system, ["search"]).says()
    assert len(story.runs()) == 2


def test_only_an_open_call_has_sub_agents():
    story = Story(None)
    answered = story.talk("One", tools=["delegate"])
    answered.uses("delegate", q="Find the best season")
    answered.says()
    story.talk("Two", tools=["delegate"]).asks(("delegate", {"q": "Find a cheap hotel", "city": "Rome"}))
    story.talk("Rome").says()
    story.talk("Find the best season").says()
    story.talk("Find a cheap hotel").says(wait=3600)
    assert len(story.runs()) == 5


def test_an_agent_may_delegate_to_itself_or_pass_all_arguments_as_json():
    story = Story(None)
    story.talk(tools=["spawn_agent"]).asks(
        ("spawn_agent", {"task": "Find the best season"}), ("plan", {"b": 1, "a": 2})
    )
    story.talk("Find the best season", tools=["spawn_agent"]).says()
    story.talk('{"a": 2, "b": 1}', "You plan.").says()
    assert [rule for rule, _ in links(story.run())] == [None, "argument", "argument"]


def test_a_sub_agent_may_have_its_callers_tools_under_a_prompt_of_its_own():
    story = Story(None)
    story.talk(system="You lead.", tools=["consult"]).asks(("consult", {"q": "Find the best season"}))
    story.talk("Find the best season", "You advise.", ["consult"]).says()
    assert links(story.run())[-1] == ("argument", None)


def test_an_answer_starts_no_sub_agent():
    story = Story(None)
    story.talk(tools=["final_result"]).asks(("final_result", {"follow_up": "And what about Oslo?"}))
    story.talk("And what about Oslo?").says()
    assert len(story.runs()) == 2


def test_a_call_that_began_before_a_response_ended_is_not_its_sub_agent_on_a_tape():
    story = Story()
    story.talk(tools=["delegate"]).asks(("delegate", {"q": "Find the best season"}), seconds=5)
    story.talk("Find the best season").says()
    assert step_numbers(recording_of(*story.exchanges)) == story.run().numbers
    assert read_run(recording_of(*story.exchanges), Config(), story.clock).steps[1].spawned_by is None


def test_a_transfer_that_strips_the_calls_is_followed_in_each_of_two_identical_runs():
    story = Story(None)
    for _ in range(2):
        story.talk(system="Triage", tools=["transfer_to_billing"]).asks(("transfer_to_billing", {}))
    for _ in range(2):
        story.talk(system="Billing").says()
    assert [(links(run)[-1], run.steps[-1].handoff, run.status) for run in story.runs()] == [
        (("handoff", 1), ("prompt", "tools"), "clean")
    ] * 2


def test_transfers_do_not_mix_up_users_whose_last_messages_are_the_same():
    story = Story(None)
    talks = [story.talk(task, "Triage", ["transfer_to_billing"]) for task in ("Refund me", "Cancel it")]
    for talk in talks:
        talk.says("Shall I put you through?")
        talk.hears("yes")
        talk.asks(("transfer_to_billing", {}))
        talk.messages.pop()
        talk.system = "Billing"
        talk.tools = []
    for talk in reversed(talks):
        talk.says(f"About: {talk.messages[0]['content']}")
    assert [(run.steps[-1].text, links(run)[-1]) for run in story.runs()] == [
        ("About: Refund me", ("handoff", 2)),
        ("About: Cancel it", ("handoff", 2)),
    ]


def test_a_transfer_lists_whether_the_prompt_or_the_tools_changed():
    story = Story()
    talk = story.talk(system="Triage", tools=["transfer"])
    talk.uses("transfer")
    talk.system = "Billing"
    talk.uses("transfer", n=2)
    talk.tools = []
    talk.says()
    steps = [step for step in story.run().steps if not step.tool]
    assert [step.handoff for step in steps] == [(), ("prompt",), ("tools",)]
    assert len({step.version for step in steps}) == 3
