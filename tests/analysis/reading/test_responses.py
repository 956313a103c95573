"""How a response ended decides its step's error and its findings."""

import pytest

from playhead.analysis.reading import prompt_findings, requests, responses
from playhead.schemas.exchange import Fault
from support.builders import CHAT, exchange, steps_of
from support.provider import chunk, completion, question, sse
from support.replies import GEMINI, MESSAGES, RESPONSES, candidate, message, response
from support.stories import Story

CUT_STREAM = b"".join(sse(chunk(content="Half")))


def chat_ending_with(reason):
    reply = completion("Hi")
    reply["choices"][0]["finish_reason"] = reason
    return reply


def incomplete_response(reason):
    return response(status="incomplete", incomplete_details=reason and {"reason": reason})


def answered_call(text="Hello"):
    return exchange(question(text), completion("Hi"))


@pytest.mark.parametrize(
    ("reply", "fault", "kind"),
    [
        (CUT_STREAM, None, "stream_cut"),
        (CUT_STREAM, "abandoned", "abandoned"),
        (CUT_STREAM + b"".join(sse(chunk("stop"))), "abandoned", None),
        (CUT_STREAM + b"".join(sse(chunk("stop"))), "stream_cut", "stream_cut"),
        (b'{"choices": [', "stream_cut", "stream_cut"),
        (CUT_STREAM + b'data: {"error": "no"}\n\n', "abandoned", "provider_error"),
        (None, "interrupted", "interrupted"),
    ],
)
def test_the_fault_and_the_response_together_decide_the_error(reply, fault, kind):
    [step] = steps_of(exchange(question(), reply, fault=fault and Fault(fault, "")))
    assert (step.error and step.error.kind) == kind


@pytest.mark.parametrize(
    ("path", "reply", "kind"),
    [
        (
            "/chat/completions",
            {"choices": [{"message": {"content": "It was"}, "finish_reason": "length"}]},
            "truncated",
        ),
        ("/v1/messages", {"content": [], "stop_reason": "max_tokens"}, "truncated"),
        ("/m:generateContent", {"candidates": [{"finishReason": "MAX_TOKENS"}]}, "truncated"),
        ("/responses", {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "truncated"),
        ("/chat/completions", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "refusal"),
        ("/chat/completions", {"choices": [{"finish_reason": "content_filter"}]}, "refusal"),
        ("/v1/messages", {"content": [], "stop_reason": "refusal"}, "refusal"),
        ("/m:generateContent", {"promptFeedback": {"blockReason": "SAFETY"}}, "refusal"),
        ("/responses", {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refusal"),
        ("/m:generateContent", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "bad_arguments"),
    ],
)
def test_a_truncated_refused_or_malformed_response_degrades_the_run(path, reply, kind):
    story = Story()
    story.send({}, reply, path=path)
    assert story.found() == [(kind, False)]
    assert story.run().status == "degraded"


@pytest.mark.parametrize(
    ("path", "reply", "found"),
    [
        (CHAT, chat_ending_with("eos"), []),
        (CHAT, chat_ending_with("insufficient_system_resource"), [("failed_reply", True)]),
        (MESSAGES, message("{", stop="schema_enforcement_failed"), [("failed_reply", False)]),
        (MESSAGES, message("So far", stop="server_timeout"), [("truncated", False)]),
        (MESSAGES, message("So far", stop="pause_turn"), []),
        (RESPONSES, incomplete_response("max_messages"), [("truncated", False)]),
        (RESPONSES, incomplete_response(None), [("failed_reply", False)]),
        (RESPONSES, response(status="cancelled"), [("failed_reply", False)]),
        (GEMINI, {"promptFeedback": {"blockReason": "JAILBREAK"}}, [("refusal", False)]),
        (GEMINI, candidate(finish="MODEL_ARMOR"), [("refusal", False)]),
        (GEMINI, [candidate(finish="UNEXPECTED_TOOL_CALL")], [("failed_reply", False)]),
        (GEMINI, candidate(finish="MALFORMED_FUNCTION_CALL"), [("bad_arguments", False)]),
    ],
)
def test_only_a_finish_reason_known_to_be_a_success_is_clean(path, reply, found):
    story = Story()
    story.send(question(), b"".join(sse(*reply)) if isinstance(reply, list) else reply, path=path)
    assert [(finding.kind, finding.guess) for finding in story.run().findings] == found


def test_reaching_a_limit_of_one_token_is_not_a_truncation():
    story = Story()
    talk = story.talk()
    talk.body["max_tokens"] = 1
    talk.says("A", finish="length")
    assert story.found() == []


def test_gemini_calls_that_are_streamed_in_pieces_are_joined():
    def piece(*arguments, **more):
        return candidate({"functionCall": {"partialArgs": list(arguments), **more}}, finish=None)

    chunks = [
        piece(name="book", willContinue=True),
        piece({"jsonPath": "$.stay.city", "stringValue": "Ro", "willContinue": True}, willContinue=True),
        piece({"jsonPath": "$.stay.city", "stringValue": "me"}, willContinue=True),
        piece({"jsonPath": "$.beds[0]", "numberValue": 2}, {"jsonPath": "$['a view']", "boolValue": False}),
        piece({"jsonPath": "$.tip", "nullValue": "NULL_VALUE"}, name="pay"),
        candidate({"functionCall": {}}),
    ]
    story = Story()
    story.send({}, b"".join(sse(*chunks)), path=GEMINI)
    assert [(call.name, call.arguments) for call in story.run().steps[0].tool_calls] == [
        ("book", {"stay": {"city": "Rome"}, "beds": [2], "a view": False}),
        ("pay", {"tip": None}),
    ]


def test_a_bug_in_parsing_a_response_affects_only_its_own_step(monkeypatch):
    real = responses.parse_response

    def parse_or_crash(api, body):
        if body == b"poison":
            raise ZeroDivisionError
        return real(api, body)

    monkeypatch.setattr(responses, "parse_response", parse_or_crash)
    poisoned, behind = steps_of(exchange(question("x"), b"poison"), answered_call())
    assert poisoned.error.kind == "unreadable"
    assert behind.text == "Hi"


def test_a_bug_in_looking_for_findings_leaves_the_run_intact(monkeypatch):
    for module, function in ((prompt_findings, "check_prompt_size"), (requests, "read_results")):
        monkeypatch.setattr(module, function, lambda *arguments: 1 / 0)
    story = Story(None)
    talk = story.talk()
    talk.uses("search")
    talk.says()
    assert story.run().model_calls == 2
    assert story.run().status == "clean"
