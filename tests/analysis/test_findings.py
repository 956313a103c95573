"""Findings about replies, the provider's errors, gates and scores."""

import pytest

from playhead.analysis.reading import prompt_findings, requests
from support.stories import Story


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
def test_how_a_reply_ended(path, reply, kind):
    story = Story()
    story.send({}, reply, path=path)
    assert (story.found(), story.run().status) == ([(kind, False)], "degraded")


def test_a_limit_of_one_token_is_meant_to_be_reached():
    story = Story()
    talk = story.talk()
    talk.body["max_tokens"] = 1
    talk.says("A", finish="length")
    assert story.found() == []


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_cut_reply_is_got_over_by_going_on_or_asking_again(goes_on):
    story = Story()
    talk = story.talk()
    talk.says("It was the", finish="length")
    talk.hears("Go on") if goes_on else talk.messages.pop()
    talk.says()
    assert story.found() == [("truncated", True)]


def test_a_request_that_was_too_long_is_got_over_by_a_shorter_one():
    story = Story()
    talk = story.talk()
    talk.uses("read", "a" * 5000, page=1)
    talk.uses("read", "b", page=2)
    talk.fails(400, "too long")
    talk.messages[2] = talk.messages[2] | {"content": "[cleared]"}
    talk.says()
    assert (story.found(), story.run().status) == ([("provider_error", True), ("history_dropped", False)], "recovered")


def test_a_gate_is_got_over_when_it_passes():
    story = Story()
    talk = story.talk()
    first = talk.says("SELEKT 1")
    story.check("sql parses", False, "near SELEKT: syntax error")
    story.check("is polite", True)
    cause = story.run().cause
    assert (cause.kind, cause.gate, cause.step) == ("gate_failed", "sql parses", first)
    talk.hears("Again")
    second = talk.says("SELECT 1")
    story.check("sql parses", True)
    run = story.run()
    assert (run.status, run.findings[0].recovered_by, len(run.gates)) == ("recovered", second, 3)


def test_the_latest_score_of_each_name_counts():
    story = Story()
    story.talk().says("Oslo")
    length = story.run().duration_ms
    story.score(False, note="wrong city")
    story.score(True, name="tone")
    run = story.run()
    assert (run.status, run.passed, run.cause.kind, run.cause.evidence) == (
        "failed",
        False,
        "failed_score",
        "wrong city",
    )
    story.score(True)
    run = story.run()
    assert (run.status, run.passed, run.findings, run.duration_ms) == ("clean", True, (), length)


def test_a_new_question_does_not_get_over_a_cut_reply():
    story = Story()
    talk = story.talk("Write an essay")
    talk.says("It was the", finish="length")
    talk.hears("What is the baggage limit?")
    talk.says("4")
    assert story.found() == [("truncated", False)]


def test_the_next_document_does_not_get_over_one_that_was_too_long():
    story = Story()
    story.talk("Check this contract. " * 100 + "a" * 9000).fails(400, "prompt is too long")
    story.talk("Check this contract. " * 100 + "b").says()
    assert story.found() == [("provider_error", False)]


def test_no_credit_is_no_passing_rate_limit():
    broke, limited = Story(), Story()
    broke.talk().send({"error": {"message": "slow down", "code": "insufficient_quota"}}, status=429)
    limited.talk().fails()
    assert [story.run().cause.class_ for story in (broke, limited)] == ["fatal", "retryable"]
    assert broke.run().cause.signature != limited.run().cause.signature


def test_a_sub_agents_error_is_got_over_when_its_tool_works_later():
    story = Story()
    lead = story.talk()
    for result in ("Error: it failed", "Spring"):
        lead.asks(("delegate", {"q": f"Find the best season: {result}"}))
        worker = story.talk(f"Find the best season: {result}")
        worker.says() if result == "Spring" else worker.fails(500)
        lead.gets(result)
    lead.says()
    assert story.found() == [("provider_error", True), ("tool_error", True)]


def test_a_fault_in_looking_for_findings_costs_nothing_else(monkeypatch):
    for module, function in ((prompt_findings, "check_prompt_size"), (requests, "read_results")):
        monkeypatch.setattr(module, function, lambda *arguments: 1 / 0)
    story = Story(None)
    talk = story.talk()
    talk.uses("search")
    talk.says()
    assert (story.run().model_calls, story.run().status) == (2, "clean")
