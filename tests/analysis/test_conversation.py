"""What the user and the main agent said to each other, among everything else that a run holds."""

import pytest

from playhead.analysis.conversation import read_conversation
from support.provider import completion
from support.stories import Story


def conversation(story):
    return read_conversation(story.run(), story.recording())


def said(story):
    return [entry.text for entry in conversation(story).entries]


def test_a_chat_has_each_turn_and_all_the_text_that_the_user_saw():
    story = Story()
    talk = story.talk("Hi", system="You are a support agent.", tools=["find"])
    first = talk.says("Hello!")
    talk.hears("Where is it?")
    reply = completion("Let me look.")
    reply["choices"][0]["message"]["tool_calls"] = [
        {"id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    ]
    second = talk.send(reply)
    talk.messages.append(reply["choices"][0]["message"])
    talk.gets("shipped")
    talk.fails()
    third = talk.says("It has shipped.")

    found = conversation(story)
    assert [(entry.role, entry.step) for entry in found.entries] == [
        ("user", first),
        ("assistant", first),
        ("user", second),
        ("assistant", second),
        ("assistant", third),
    ]
    assert found.user_turns == ["Hi", "Where is it?"]
    assert found.answers == ["Hello!", "Let me look.", "It has shipped."]


def test_a_run_without_model_calls_has_an_empty_conversation():
    story = Story()
    story.http("/weather", {"ok": True})
    assert said(story) == []


def test_a_turn_that_got_no_answer_is_kept_once():
    story = Story()
    talk = story.talk("Hi")
    talk.says("Hello!")
    talk.hears("Anyone there?")
    talk.fails()
    talk.fails()
    assert said(story) == ["Hi", "Hello!", "Anyone there?"]


def test_a_response_that_was_thrown_away_is_left_out():
    story = Story()
    talk = story.talk("Hi")
    talk.says("Hello!")
    talk.hears("A joke?")
    talk.send(completion("No."))
    talk.says("Knock knock.")
    assert said(story) == ["Hi", "Hello!", "A joke?", "Knock knock."]


def test_sub_agents_and_other_agents_are_left_out_of_a_chat():
    story = Story()
    story.talk("Hi", system="Is this safe?").says("yes")
    talk = story.talk("Hi", system="You plan trips.", tools=["ask_agent"])
    talk.says("Hello!")
    talk.hears("Plan Rome")
    talk.asks(("ask_agent", {"city": "Find the best hotels in Rome"}))
    story.talk("Find the best hotels in Rome", system="You search.").says("The Zeta")
    talk.gets("The Zeta")
    talk.says("Stay at the Zeta.")
    story.talk("Plan Rome", system="Remember facts.").says("likes Rome")
    assert said(story) == ["Hi", "Hello!", "Plan Rome", "Stay at the Zeta."]


@pytest.mark.parametrize("borrows_history", [False, True])
def test_a_call_that_names_the_chat_is_not_its_answer(borrows_history):
    story = Story()
    talk = story.talk("Plan Rome", system="You plan trips.")
    talk.says("Stay at the Zeta.")
    if not borrows_history:
        talk = story.talk("Plan Rome")
    talk.system = "Write a title for this chat."
    talk.hears("Now.")
    talk.says("Rome trip")
    assert said(story) == ["Plan Rome", "Stay at the Zeta."]


def test_a_chain_has_the_first_request_and_the_last_answer():
    story = Story()
    story.talk("Write about Rome", system="You outline.").says("1. History")
    story.talk("Outline: 1. History", system="You write.").says("Rome is old.")
    assert said(story) == ["Write about Rome", "Rome is old."]


def test_an_agent_that_keeps_no_history_still_has_a_conversation():
    story = Story()
    story.talk("Hi", system="You help.").says("Hello!")
    story.talk("Bye", system="You help.").says("Goodbye!")
    assert said(story) == ["Hi", "Hello!", "Bye", "Goodbye!"]


def test_earlier_history_and_injected_context_are_not_the_users_turns():
    story = Story()
    talk = story.talk("An example question")
    talk.messages.append({"role": "assistant", "content": "An example answer"})
    talk.hears("<system-reminder>Be brief.</system-reminder>\nFix the test")
    talk.says("Fixed.")
    assert said(story) == ["Fix the test", "Fixed."]


def test_calls_and_results_in_plain_text_are_not_dialogue():
    story = Story()
    talk = story.talk("Weather in Rome?")
    talk.says("Action: weather\nAction Input: Rome")
    talk.hears("Observation: 24C")
    talk.says("It is 24C.")
    assert said(story) == ["Weather in Rome?", "It is 24C."]


def test_an_answer_tool_is_an_answer():
    story = Story()
    story.talk("Which city?", tools=["final_result"]).asks(("final_result", {"city": "Rome"}))
    assert conversation(story).answers == ['{"city":"Rome"}']


def test_a_history_that_the_provider_keeps_is_followed():
    story = Story()
    for number, (question, answer) in enumerate([("Hi", "Hello!"), ("Hi again", "Hello again!")]):
        content = [{"type": "output_text", "text": answer}]
        output = [{"type": "message", "role": "assistant", "content": content}]
        body = {"model": "m", "input": question, "previous_response_id": "resp_0" if number else None}
        reply = {"id": f"resp_{number}", "object": "response", "status": "completed", "output": output}
        story.send(body, reply, path="/responses")
    assert said(story) == ["Hi", "Hello!", "Hi again", "Hello again!"]
