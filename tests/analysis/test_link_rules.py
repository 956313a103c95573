"""The rules beyond an exact history: headers, call ids, rewritten histories and sub-agents."""

import pytest

from playhead.analysis.linking import index
from playhead.analysis.linking.clues import is_unique_id
from playhead.analysis.reading.steps import StepReader
from playhead.analysis.runs import read_run, step_numbers
from playhead.formats.pieces import split_body
from playhead.schemas.settings import Config
from support.builders import recording_of
from support.provider import call, completion
from support.stories import Story

LONG = "Rome is best in spring, when the days are warm, the queues are short and the wisteria is out along the Tiber."


def traceparent(trace):
    return {"traceparent": f"00-{trace * 32}-{'1' * 16}-01"}


def links(run):
    return [(step.linked_by, run.numbers.get(step.parent)) for step in run.steps if not step.tool]


@pytest.mark.parametrize(
    ("mine", "yours", "rule"),
    [
        ({"x-claude-code-session-id": "a"}, {"x-claude-code-session-id": "b"}, "session"),
        ({"session-id": "a"}, {"session-id": "b"}, "session"),
        (traceparent("a"), traceparent("b"), "trace"),
    ],
    ids=["claude-code", "codex", "trace"],
)
def test_a_clients_own_header_joins_stages_and_parts_twins(mine, yours, rule):
    story = Story(None)
    first, second = story.talk(headers=mine), story.talk(headers=yours)
    for talk in (first, second, second, first):
        talk.says("Hi")
        talk.hears("More")
    story.talk("A stage with no history", headers=mine).says()
    one, other = story.runs()
    assert links(one) == [(rule, None), ("history", 1), (rule, None)]
    assert [step.id for step in other.steps] == [sent.id for sent in story.exchanges[1:3]]


def test_a_new_trace_on_every_call_does_not_split_a_conversation():
    story = Story(None)
    talk = story.talk()
    for trace in "abc":
        talk.says(headers=traceparent(trace))
        talk.hears("More")
    story.talk("A side call", headers=traceparent("c")).says()
    assert links(story.run()) == [("trace", None), ("history", 1), ("history", 2), ("trace", None)]


def test_an_invalid_trace_joins_nothing():
    story = Story(None)
    for task in ("One", "Two"):
        story.talk(task, headers=traceparent("0")).says()
    assert len(story.runs()) == 2


def test_a_call_id_finds_the_latest_step_when_old_results_were_cleared():
    story = Story(None)
    talk = story.talk(tools=["search"])
    for city in ("Rome", "Oslo", "Nice"):
        talk.uses("search", f"all about {city}", city=city)
    talk.messages[2] = talk.messages[2] | {"content": "[cleared]"}
    talk.says()
    assert links(story.run())[-1] == ("call_id", 5)


def test_a_rewritten_history_is_followed_without_good_ids_too():
    story = Story(None)
    talk = story.talk()
    for city in ("Rome", "Oslo", "Nice"):
        talk.send(reply := completion(calls=[call("search", {"city": city}, "call_0")]))
        talk.messages.append(reply["choices"][0]["message"])
        talk.gets(f"all about {city}")
    talk.messages[4] = talk.messages[4] | {"content": "[cleared]"}
    talk.says()
    assert links(story.run())[-1] == ("reply", 5)


def test_a_call_id_is_found_in_prose():
    story = Story(None)
    talk = story.talk(tools=["search"])
    talk.uses("search")
    talk.says()
    story.talk(f"Judge this transcript: {talk.messages}", "You judge.").says()
    assert (links(story.run())[-1], story.found(), story.run().steps[-1].handoff) == (("call_id", 1), [], ())


@pytest.mark.parametrize("id", ["call_0", "0", "functions.get_weather:0", "call_123", "get_weather_1", "call_abc12345"])
def test_an_id_that_any_reply_could_have_links_nothing(id):
    story = Story(None)
    story.talk("One").send(completion(calls=[call(id=id)]))
    other = story.talk("Two")
    other.messages.append(completion(calls=[call(id=id)])["choices"][0]["message"])
    other.gets("24C")
    other.says()
    assert len(story.runs()) == 2


@pytest.mark.parametrize(
    "id", ["call_LabGxUhrqkZvRBYKjToD", "toolu_01QtTcuATkmQ8H6q", "wwqe0b5bt", "call_1338bc52-c261"]
)
def test_providers_ids_are_unique(id):
    assert is_unique_id(id)


def test_twins_without_ids_are_told_apart_by_their_signatures():
    story, opening = Story(None), [{"role": "user", "parts": [{"text": "Add"}]}]

    def turn(signature):
        return {"role": "model", "parts": [{"functionCall": {"name": "add"}, "thoughtSignature": signature * 40}]}

    def send(contents, content):
        reply = {"candidates": [{"content": content, "finishReason": "STOP"}]}
        return story.send({"contents": contents}, reply, path="/models/m:generateContent")

    _, second = send(opening, turn("a+")), send(opening, turn("b/"))
    send([*opening, turn("b_"), {"parts": [{"functionResponse": {"name": "add", "response": {}}}]}], turn("c+"))
    assert story.runs()[1].steps[-2].parent == second


@pytest.mark.parametrize(
    "echo", [f"{LONG}\nObservation: none", LONG[:60], f"Assistant: {LONG}"], ids=["more", "less", "led"]
)
def test_an_echo_may_gain_or_lose_text(echo):
    story = Story(None)
    talk = story.talk()
    talk.says(f"<think>Let me see what I know of it.</think>{LONG}" if "Assistant" in echo else LONG)
    talk.messages[-1] = {"role": "assistant", "content": echo}
    talk.hears("Thanks")
    talk.says()
    assert links(story.run()) == [(None, None), ("history", 1)]


def test_a_made_up_history_joins_no_one_who_asked_the_same():
    story = Story(None)
    story.talk("Hello").says("Hi! How can I help?")
    seeded = story.talk("Hello")
    seeded.messages += [{"role": "assistant", "content": "Ahoy, matey."}, {"role": "user", "content": "Who are you?"}]
    seeded.says()
    assert len(story.runs()) == 2


def test_a_sliding_window_stays_one_run():
    story = Story(None)
    talk = story.talk("Question 0", "Be brief.")
    for turn in range(1, 6):
        talk.says(f"Answer {turn}")
        talk.hears(f"Question {turn}")
        talk.messages = talk.messages[-5:]
    assert links(story.run())[1:] == [("history", 1), ("history", 2), ("reply", 3), ("reply", 4)]


def test_a_common_last_turn_alone_joins_no_two_users():
    story = Story(None)
    mine, yours = story.talk("Cancel my trip", "Be brief."), story.talk("Book a hotel", "Be brief.")
    for talk in (mine, yours):
        talk.messages += [{"role": "assistant", "content": talk.messages[0]["content"] + "?"}]
        talk.hears("yes")
    mine.says("Done.")
    yours.messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks"}]
    yours.says()
    assert len(story.runs()) == 2


def test_a_longer_question_is_no_grown_message():
    story = Story(None)
    story.talk("What is 2 + 2?").says("4")
    story.talk("What is 2 + 2? Answer in 4 words.").says("It is four, friend.")
    assert len(story.runs()) == 2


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


def test_twins_get_one_sub_agent_each():
    story = Story(None)
    for _ in range(2):
        story.talk(tools=["delegate"]).asks(("delegate", {"q": "Find the best season"}))
    for _ in range(2):
        story.talk("Find the best season", "You research.").says()
    assert [run.model_calls for run in story.runs()] == [2, 2]


def test_a_second_user_is_no_sub_agent_of_a_search_for_the_same_task():
    story = Story(None)
    for _ in range(2):
        story.talk("Best season for Rome?", tools=["search"]).asks(("search", {"q": "Best season for Rome?"}))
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


def test_all_that_the_linker_keeps_is_bounded(monkeypatch):
    monkeypatch.setattr(index, "REMEMBERED_STEPS", 10)
    story = Story(None)
    for n in range(200):
        lead = story.talk(f"Task {n}", tools=["delegate"], headers={"traceparent": f"00-{n + 1:032x}-{'1' * 16}-01"})
        lead.uses("delegate", q=f"Find out about number {n}")
        story.talk(f"Find out about number {n}").says()
        lead.says(f"Answer {n}")
    reader = StepReader(Config())
    for one in story.exchanges:
        reader.read(reader.open(one, split_body(one.request.body))[0], one)
    assert max(map(len, vars(reader.index).values())) < 100


@pytest.mark.parametrize(
    ("system", "task"), [("You help Bob.", "Reset my password"), ("You help Ann.", "reset password")]
)
def test_a_user_who_types_anothers_search_is_no_sub_agent(system, task):
    story = Story(None)
    story.talk("Reset my password", "You help Ann.", ["search"]).asks(("search", {"q": task}))
    story.talk(task, system, ["search"]).says()
    assert len(story.runs()) == 2


def test_an_agent_may_delegate_to_itself_and_by_its_whole_arguments():
    story = Story(None)
    story.talk(tools=["spawn_agent"]).asks(
        ("spawn_agent", {"task": "Find the best season"}), ("plan", {"b": 1, "a": 2})
    )
    story.talk("Find the best season", tools=["spawn_agent"]).says()
    story.talk('{"a": 2, "b": 1}', "You plan.").says()
    assert [rule for rule, _ in links(story.run())] == [None, "argument", "argument"]


def test_an_answer_starts_no_sub_agent():
    story = Story(None)
    story.talk(tools=["final_result"]).asks(("final_result", {"follow_up": "And what about Oslo?"}))
    story.talk("And what about Oslo?").says()
    assert len(story.runs()) == 2


def test_a_call_that_began_before_a_reply_is_not_its_sub_agent_on_a_tape_either():
    story = Story()
    story.talk(tools=["delegate"]).asks(("delegate", {"q": "Find the best season"}), seconds=5)
    story.talk("Find the best season").says()
    assert step_numbers(recording_of(*story.exchanges)) == story.run().numbers
    assert read_run(recording_of(*story.exchanges), Config(), story.clock).steps[1].spawned_by is None


@pytest.mark.parametrize(("system", "more"), [("One", " and search the area"), ("Two", "\nError: none")])
def test_a_message_grows_only_by_a_report_and_in_the_same_agent(system, more):
    story = Story(None)
    story.talk("Find hotels in Rome", "One").asks(("search", {}))
    story.talk(f"Find hotels in Rome{more}", system).says()
    assert len(story.runs()) == 2


def test_a_handoff_that_strips_the_calls_is_followed_and_twins_stay_two():
    story = Story(None)
    for _ in range(2):
        story.talk(system="Triage", tools=["transfer_to_billing"]).asks(("transfer_to_billing", {}))
    for _ in range(2):
        story.talk(system="Billing").says()
    assert [(links(run)[-1], run.steps[-1].handoff, run.status) for run in story.runs()] == [
        (("handoff", 1), ("prompt", "tools"), "clean")
    ] * 2


def test_a_shorter_request_retries_one_that_was_too_long_and_is_not_another_users_turn():
    story = Story(None)
    mine, yours = story.talk("One"), story.talk("Two")
    for talk in (mine, yours):
        for part in ("first", "second"):
            talk.says(f"The {part} part of {talk.messages[0]['content']}")
            talk.hears("Continue")
    mine.fails(400, "This model's maximum context length is 8192 tokens")
    yours.says()
    del mine.messages[:2]
    mine.says()
    assert [(run.status, run.model_calls) for run in story.runs()] == [("recovered", 4), ("clean", 3)]


def test_a_labelled_run_is_followed_among_any_number_of_twins(monkeypatch):
    monkeypatch.setattr(index, "_MAX_RECORDS_PER_KEY", 2)
    story, talks = Story(), []
    for story.label in "abcd":
        talks.append(story.talk("Hi"))
        talks[-1].says("Hello")
    story.label = "a"
    talks[0].hears("More")
    talks[0].says()
    assert links(story.runs()[0]) == [("label", None), ("history", 1)]


def test_a_handoff_swaps_no_users_who_both_said_yes():
    story = Story(None)
    talks = [story.talk(task, "Triage", ["transfer_to_billing"]) for task in ("Refund me", "Cancel it")]
    for talk in talks:
        talk.says("Shall I put you through?")
        talk.hears("yes")
        talk.asks(("transfer_to_billing", {}))
        talk.messages.pop()
        talk.system, talk.tools = "Billing", []
    for talk in reversed(talks):
        talk.says(f"About: {talk.messages[0]['content']}")
    assert [(run.steps[-1].text, links(run)[-1]) for run in story.runs()] == [
        ("About: Refund me", ("handoff", 2)),
        ("About: Cancel it", ("handoff", 2)),
    ]


@pytest.mark.parametrize("label", [None, "batch"])
def test_the_same_last_words_in_another_conversation_are_no_shorter_retry(label):
    story = Story(label)
    long, short = story.talk("a" * 5000), story.talk("b")
    for talk in (long, short):
        talk.says("Read")
        talk.hears("Summarize")
    long.fails(400, "prompt is too long")
    short.says()
    if not label:
        story.talk("Summarize").says()
    assert [step.retry_of for run in story.runs() for step in run.steps if step.retry_of] == []


def test_a_sub_agent_may_have_its_callers_tools_under_a_prompt_of_its_own():
    story = Story(None)
    story.talk(system="You lead.", tools=["consult"]).asks(("consult", {"q": "Find the best season"}))
    story.talk("Find the best season", "You advise.", ["consult"]).says()
    assert links(story.run())[-1] == ("argument", None)
