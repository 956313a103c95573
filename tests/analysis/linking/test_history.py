"""A request is linked to the step whose history and response it continues."""

import pytest

from playhead.analysis.linking.clues import is_unique_id
from support.builders import exchange, steps_of
from support.provider import call, completion, question
from support.replies import MESSAGES, RESPONSES, message, response, user
from support.stories import Story

LONG_ANSWER = (
    "Rome is best in spring, when the days are warm, the queues are short and the wisteria is out along the Tiber."
)


def links(run):
    """The rule and the parent's number of each step that is not a tool call."""
    return [(step.linked_by, run.numbers.get(step.parent)) for step in run.steps if not step.tool]


def next_request(request, reply, *more):
    """The request that follows: the response, a result for each of its calls, and `more` user messages."""
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "24C"} for c in message.get("tool_calls", [])]
    rest = [*results, *({"role": "user", "content": text} for text in more)]
    return request | {"messages": [*request["messages"], message, *rest]}


def test_a_rewritten_echo_continues_its_step_even_on_another_api():
    first = exchange(question("Weather?"), completion("Let me look.\n", [call(id="call_1")]))
    echo = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "Let me "},
        {"type": "text", "text": "look.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "renamed", "name": "get_weather", "input": {"city": "Rome"}},
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": echo},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "renamed", "content": "24C"}]},
    ]
    first_step, second_step = steps_of(
        first, exchange({"system": "New orders.", "messages": messages}, path="/v1/messages")
    )
    assert second_step.run == first_step.run
    assert second_step.parent == first_step.id
    assert second_step.linked_by == "history"
    assert first_step.task == "Weather?"
    assert second_step.task is None
    assert first_step.linked_by is None


def test_the_longest_shared_history_wins():
    replies = [completion("One"), completion("Two")]
    second = next_request(question(), replies[0], "More")
    steps = steps_of(
        exchange(question(), replies[0]), exchange(second, replies[1]), exchange(next_request(second, replies[1], "x"))
    )
    assert [step.parent for step in steps] == [None, steps[0].id, steps[1].id]


def test_a_prefill_counts_as_part_of_the_response():
    prefilled = {"messages": [{"role": "user", "content": "JSON?"}, {"role": "assistant", "content": "{"}]}
    first_step, second_step = steps_of(
        exchange(prefilled, completion('"a"}')), exchange(next_request(question("JSON?"), completion('{"a"}'), "Why?"))
    )
    assert second_step.parent == first_step.id


def test_identical_conversations_are_told_apart_by_their_call_ids():
    replies = [completion(calls=[call()]) for _ in range(2)]
    openings = [exchange(question(), reply) for reply in replies]
    a, b, then_b, then_a = steps_of(
        *openings, *(exchange(next_request(question(), reply)) for reply in reversed(replies))
    )
    assert a.run != b.run
    assert then_a.parent == a.id
    assert then_b.parent == b.id


def test_identical_conversations_without_ids_get_one_continuation_each():
    reply = completion("Hi")
    turns = [question(), question(), next_request(question(), reply, "More"), next_request(question(), reply, "More")]
    a, b, then_a, then_b = steps_of(*(exchange(turn, reply) for turn in turns))
    assert then_a.parent == a.id
    assert then_b.parent == b.id


def test_identical_conversations_without_ids_are_told_apart_by_thought_signatures():
    story = Story(None)
    opening = [{"role": "user", "parts": [{"text": "Add"}]}]

    def turn(signature):
        return {"role": "model", "parts": [{"functionCall": {"name": "add"}, "thoughtSignature": signature * 40}]}

    def send(contents, content):
        reply = {"candidates": [{"content": content, "finishReason": "STOP"}]}
        return story.send({"contents": contents}, reply, path="/models/m:generateContent")

    _ = send(opening, turn("a+"))
    second = send(opening, turn("b/"))
    send([*opening, turn("b_"), {"parts": [{"functionResponse": {"name": "add", "response": {}}}]}], turn("c+"))
    assert story.runs()[1].steps[-2].parent == second


def test_server_side_state_links_turns_that_share_no_history():
    def turn(path, reply_id, **state):
        reply = {"id": reply_id, "status": "completed", "stop_reason": "end_turn"}
        return exchange({"input": reply_id, **state}, reply, path=path)

    steps = steps_of(
        turn("/responses", "r1"),
        turn("/responses", "r2", previous_response_id="r1"),
        turn("/responses", "r3", conversation="c"),
        turn("/responses", "r4", conversation={"id": "c"}),
        turn("/responses", "r5", conversation="c"),
        turn("/v1/messages", "m1"),
        turn("/v1/messages", "m2", thread={"previous_message_id": "m1"}),
    )
    ids = [step.id for step in steps]
    assert [step.parent for step in steps] == [None, ids[0], None, ids[2], ids[3], None, ids[5]]
    assert {step.linked_by for step in steps if step.parent} == {"state"}


def test_a_call_id_finds_the_latest_step_when_old_results_were_cleared():
    story = Story(None)
    talk = story.talk(tools=["search"])
    for city in ("Rome", "Oslo", "Nice"):
        talk.uses("search", f"all about {city}", city=city)
    talk.messages[2] = talk.messages[2] | {"content": "[cleared]"}
    talk.says()
    assert links(story.run())[-1] == ("call_id", 5)


def test_a_rewritten_history_is_followed_without_unique_ids():
    story = Story(None)
    talk = story.talk()
    for city in ("Rome", "Oslo", "Nice"):
        reply = completion(calls=[call("search", {"city": city}, "call_0")])
        talk.send(reply)
        talk.messages.append(reply["choices"][0]["message"])
        talk.gets(f"all about {city}")
    talk.messages[4] = talk.messages[4] | {"content": "[cleared]"}
    talk.says()
    assert links(story.run())[-1] == ("reply", 5)


def test_a_request_that_quotes_a_call_id_joins_the_run_without_findings():
    story = Story(None)
    talk = story.talk(tools=["search"])
    talk.uses("search")
    talk.says()
    story.talk(f"Judge this transcript: {talk.messages}", "You judge.").says()
    assert links(story.run())[-1] == ("call_id", 1)
    assert story.found() == []
    assert story.run().steps[-1].handoff == ()


@pytest.mark.parametrize("id", ["call_0", "0", "functions.get_weather:0", "call_123", "get_weather_1", "call_abc12345"])
def test_an_id_that_any_response_could_have_links_nothing(id):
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
def test_the_ids_of_real_providers_count_as_unique(id):
    assert is_unique_id(id)


@pytest.mark.parametrize(
    ("said", "echo"),
    [
        (LONG_ANSWER, f"{LONG_ANSWER}\nObservation: none"),
        (LONG_ANSWER, LONG_ANSWER[:60]),
        (f"<think>Let me see what I know of it.</think>{LONG_ANSWER}", f"Assistant: {LONG_ANSWER}"),
    ],
    ids=["extended", "cut", "other start"],
)
def test_an_echo_may_gain_or_lose_text(said, echo):
    story = Story(None)
    talk = story.talk()
    talk.says(said)
    talk.messages[-1] = {"role": "assistant", "content": echo}
    talk.hears("Thanks")
    talk.says()
    assert links(story.run()) == [(None, None), ("history", 1)]


def test_an_invented_history_does_not_join_a_run_with_the_same_first_message():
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


def test_the_same_last_turn_alone_does_not_join_two_users():
    story = Story(None)
    mine = story.talk("Cancel my trip", "Be brief.")
    yours = story.talk("Book a hotel", "Be brief.")
    for talk in (mine, yours):
        talk.messages += [{"role": "assistant", "content": talk.messages[0]["content"] + "?"}]
        talk.hears("yes")
    mine.says("Done.")
    yours.messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks"}]
    yours.says()
    assert len(story.runs()) == 2


def test_a_longer_question_does_not_continue_a_shorter_one():
    story = Story(None)
    story.talk("What is 2 + 2?").says("4")
    story.talk("What is 2 + 2? Answer in 4 words.").says("It is four, friend.")
    assert len(story.runs()) == 2


@pytest.mark.parametrize(("system", "more"), [("One", " and search the area"), ("Two", "\nError: none")])
def test_appended_text_links_only_if_it_reports_a_result_to_the_same_agent(system, more):
    story = Story(None)
    story.talk("Find hotels in Rome", "One").asks(("search", {}))
    story.talk(f"Find hotels in Rome{more}", system).says()
    assert len(story.runs()) == 2


@pytest.mark.parametrize("api", ["anthropic", "responses"])
def test_the_turn_after_a_compaction_follows_the_turn_before_it(api):
    story = Story(None)

    def turn(history, *said):
        if api == "anthropic":
            reply = message(*said)
            story.send({"messages": history}, reply, path=MESSAGES)
            return [reply]
        reply = response(*said)
        story.send({"input": history}, reply, path=RESPONSES)
        return reply["output"]

    summary = {"type": "compaction", "content" if api == "anthropic" else "encrypted_content": "A move to Ghent."}
    history = [user("I am moving."), *turn([user("I am moving.")], "When?"), user("In May.")]
    history = [*turn(history, summary, "Fine."), user("Which van?")]
    turn([*history, *turn(history, "A big first_step."), user("Thanks")], "Bye")
    run = story.run()
    assert run.findings == ()
    assert [step.linked_by for step in run.steps] == [None, "history", "compaction", "history"]
    assert run.steps[2].parent == run.steps[1].id


@pytest.mark.parametrize("by_id", [False, True])
def test_a_compaction_request_joins_its_run_and_its_results_are_read(by_id):
    story = Story(None)
    asked = response({"type": "function_call", "call_id": "c1", "name": "pay", "arguments": "{}"})
    first = story.send({"input": [user("Pay")]}, asked, path=RESPONSES)
    told = {"type": "function_call_output", "call_id": "c1", "output": "Error: declined"}
    packed = response(user("Pay"), {"type": "compaction", "encrypted_content": "c2VhbGVk"})
    story.send({"model": "gpt-5", "input": [user("Pay"), *asked["output"], told]}, packed, path=f"{RESPONSES}/compact")
    history = {"previous_response_id": packed["id"], "input": "Go on"} if by_id else {"input": packed["output"]}
    story.send(history, response("It was declined."), path=RESPONSES)
    run = story.run()
    assert story.found() == [("tool_error", False)]
    assert run.steps[-1].parent == first
    assert run.usage.input_tokens == 3000
