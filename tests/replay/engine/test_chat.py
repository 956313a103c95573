"""Replays of a chat with no command: each of the user's turns follows the new answers."""

import json

import pytest

from playhead.replay.engine.engine import live_config
from playhead.replay.fork import Fork, ForkRequest, find_fork_start, list_upstream_options
from playhead.replay.verdict import verdict
from support.http import JSON
from support.provider import call, completion, failing, one_by_one, says
from support.replies import GEMINI, MESSAGES, RESPONSES, candidate, message, response, user
from support.stories import Story

TURNS = ["Hi", "How long does a refund take?", "Thanks"]
RECORDED = ["Hello!", "It takes 90 days.", "You are welcome!"]
FIXED = ["Hello!", "It takes 30 days.", "You are welcome!"]


def calls(name, **arguments):
    return lambda request: (200, JSON, completion(calls=[call(name, arguments)]))


def script(*replies):
    return one_by_one(*[says(reply) if isinstance(reply, str) else reply for reply in replies])


def contents(request):
    return [message["content"] for message in request.json["messages"] if message["role"] != "system"]


def support_chat(tidy=lambda messages: messages):
    """A chat whose first turn uses a tool. `tidy` is what the agent does to its history after each answer."""
    story = Story()
    talk = story.talk("Where is order 77?", system="You give support.", tools=["find_order"])
    talk.uses("find_order", "shipped", order=77)
    talk.says("It has shipped.")
    for turn, answer in zip(TURNS[1:], RECORDED[1:], strict=True):
        talk.messages = tidy(talk.messages)
        talk.hears(turn)
        talk.says(answer)
    return story


FIND = calls("find_order", order=77)


def test_a_changed_middle_answer_is_reported_and_reaches_the_next_turn(bench):
    provider = bench.serve(script(FIND, "It has shipped.", *FIXED[1:]))
    report = bench.engine(support_chat().recording())
    assert (report.verdict, report.answer_changed, report.notes) == ("same", True, [])
    assert "1 of its 3 answers changed" in report.reason
    assert [(each.user_turn, each.recorded, each.received) for each in report.changed_answers] == [
        (2, RECORDED[1], FIXED[1])
    ]
    assert contents(provider.seen[-1]) == [
        *["Where is order 77?", None, "shipped", "It has shipped."],
        *[TURNS[1], FIXED[1], "Thanks"],
    ]


def test_single_steps_keep_their_recorded_history_and_still_report_each_answer(bench):
    provider = bench.serve(script(FIND, "It has shipped.", *FIXED[1:]))
    report = bench.engine(support_chat().recording(), mode="steps")
    assert [answer.user_turn for answer in report.changed_answers] == [2]
    assert RECORDED[1] in contents(provider.seen[-1])


def test_a_chat_that_is_the_same_says_so(bench):
    bench.serve(script(FIND, "It has shipped.", *RECORDED[1:]))
    report = bench.engine(support_chat().recording())
    assert (report.answer_changed, report.answers) == (False, ["It has shipped.", *RECORDED[1:]])


def anthropic_chat(story):
    history = []
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        history.append(user(turn))
        story.send({"model": "claude", "max_tokens": 99, "messages": history}, message(answer), path=MESSAGES)
        history.append({"role": "assistant", "content": answer})


def gemini_chat(story):
    history = []
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        history.append({"role": "user", "parts": [{"text": turn}]})
        story.send({"contents": history}, candidate({"text": answer}), path=GEMINI)
        history.append({"role": "model", "parts": [{"text": answer}]})


def responses_chat(story):
    history = []
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        history.append(user(turn))
        reply = response(answer)
        story.send({"model": "gpt-5", "input": history}, reply, path=RESPONSES)
        history += reply["output"]


def chat_by_previous_response(story):
    previous = {}
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        reply = response(answer)
        story.send({"model": "gpt-5", "input": turn} | previous, reply, path=RESPONSES)
        previous = {"previous_response_id": reply["id"]}


def chat_by_conversation_id(story):
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        story.send({"model": "gpt-5", "input": turn, "conversation": "conv_1"}, response(answer), path=RESPONSES)


@pytest.mark.parametrize(
    ("tell", "reply"),
    [
        (anthropic_chat, message),
        (gemini_chat, lambda text: candidate({"text": text})),
        (responses_chat, response),
        (chat_by_previous_response, response),
        (chat_by_conversation_id, response),
    ],
)
def test_every_api_gets_the_new_answers_in_order(bench, tell, reply):
    story = Story()
    tell(story)
    new_answers = iter(["Welcome.", FIXED[1], "Bye."])
    provider = bench.serve(lambda request: (200, JSON, reply(next(new_answers))), "openai")
    report = bench.engine(story.recording(), "recorded")
    assert (report.verdict, len(report.changed_answers), report.notes) == ("different", 3, [])

    sent = provider.seen[-1].body.decode()
    positions = [sent.index(text) for text in ("Hi", "Welcome.", TURNS[1], FIXED[1], "Thanks")]
    assert positions == sorted(positions)
    assert not any(old in sent for old in ("Hello!", "90 days", "previous_response_id", "conv_1"))


@pytest.mark.parametrize(
    ("tidy", "expected"),
    [
        (
            lambda messages: [each for each in messages if each["role"] != "tool" and not each.get("tool_calls")],
            ["Where is order 77?", "On its way.", TURNS[1], FIXED[1], "Thanks"],
        ),
        (
            lambda messages: messages if len(messages) < 5 else messages[-2:],
            [TURNS[1], FIXED[1], "Thanks"],
        ),
    ],
    ids=["keeps only text", "drops old turns"],
)
def test_what_the_agent_cut_from_its_history_stays_out(bench, tidy, expected):
    provider = bench.serve(script(FIND, "On its way.", *FIXED[1:]))
    bench.engine(support_chat(tidy).recording())
    assert contents(provider.seen[-1]) == expected


def test_a_call_in_another_turn_gets_its_result_and_shifts_no_later_turn(bench):
    provider = bench.serve(script("One moment.", FIND, FIXED[1], RECORDED[2]))
    report = bench.engine(support_chat().recording())
    assert report.verdict == "different"
    assert contents(provider.seen[-1])[1:] == ["One moment.", TURNS[1], None, "shipped", FIXED[1], "Thanks"]
    assert [answer.user_turn for answer in report.changed_answers] == [1, 2]


@pytest.mark.parametrize(
    ("reply", "verdict_", "sent"),
    [(calls("refund"), "inconclusive", 1), (failing(400), "inconclusive", 1), (FIND, "different", 8)],
)
def test_the_user_does_not_go_on_after_a_turn_that_got_no_answer(bench, reply, verdict_, sent):
    provider = bench.serve(reply)
    assert bench.engine(support_chat().recording()).verdict == verdict_
    assert len(provider.seen) == sent
    assert not any(TURNS[1] in contents(request) for request in provider.seen)


def test_answers_that_a_tool_delivers_are_carried_on_too(bench):
    def delivers(text):
        block = {"type": "tool_use", "id": f"toolu_{text.encode().hex()}", "name": "final_result", "input": {"a": text}}
        return message(block, stop="tool_use")

    story = Story()
    history = []
    receipt = []
    for turn, answer in zip(TURNS, RECORDED, strict=True):
        history.append(user([*receipt, {"type": "text", "text": turn}]))
        reply = delivers(answer)
        story.send({"model": "claude", "max_tokens": 99, "messages": history}, reply, path=MESSAGES)
        history.append({"role": "assistant", "content": reply["content"]})
        receipt = [{"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": "Processed."}]

    new_answers = iter(FIXED)
    provider = bench.serve(lambda request: (200, JSON, delivers(next(new_answers))), "openai")
    report = bench.engine(story.recording(), "recorded")
    assert [answer.user_turn for answer in report.changed_answers] == [2]
    sent = json.dumps(provider.seen[-1].json["messages"])
    assert [sent.count(text) for text in (*TURNS, FIXED[1], "90 days", "Processed.")] == [1, 1, 1, 1, 0, 2]


def test_a_replay_from_a_step_keeps_earlier_turns_and_goes_on_through_later_ones(bench):
    story = support_chat()
    run = story.run()
    provider = bench.serve(script(*FIXED[1:]))
    config = live_config(bench.context)
    start = find_fork_start(run, story.recording(), run.steps[3].id)
    upstreams = list_upstream_options(config, bench.env, {"up": ["other"]})
    request = ForkRequest("up/other", message="And a refund?")
    fork = Fork(story.recording(), start, request, bench.context, config, upstreams)

    report = verdict(fork.agent.replay(None))
    assert fork.cost().calls == len(provider.seen) == 2
    assert contents(provider.seen[-1])[3:] == ["It has shipped.", "And a refund?", FIXED[1], "Thanks"]
    assert [answer.user_turn for answer in report.changed_answers] == [2]
