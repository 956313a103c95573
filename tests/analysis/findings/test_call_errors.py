"""When a run has recovered from an error of a model call."""

import pytest

from support.stories import Story


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_truncation_is_recovered_by_continuing_or_asking_again(goes_on):
    story = Story()
    talk = story.talk()
    talk.says("It was the", finish="length")
    if goes_on:
        talk.hears("Go on")
    else:
        talk.messages.pop()
    talk.says()
    assert story.found() == [("truncated", True)]


def test_a_truncation_is_not_recovered_by_a_new_question():
    story = Story()
    talk = story.talk("Write an essay")
    talk.says("It was the", finish="length")
    talk.hears("What is the baggage limit?")
    talk.says("4")
    assert story.found() == [("truncated", False)]


def test_a_request_that_was_too_long_is_recovered_by_a_shorter_one():
    story = Story()
    talk = story.talk()
    talk.uses("read", "a" * 5000, page=1)
    talk.uses("read", "b", page=2)
    talk.fails(400, "too long")
    talk.messages[2] = talk.messages[2] | {"content": "[cleared]"}
    talk.says()
    assert story.found() == [("provider_error", True), ("history_dropped", False)]
    assert story.run().status == "recovered"


def test_a_request_that_was_too_long_is_not_recovered_by_another_document():
    story = Story()
    story.talk("Check this contract. " * 100 + "a" * 9000).fails(400, "prompt is too long")
    story.talk("Check this contract. " * 100 + "b").says()
    assert story.found() == [("provider_error", False)]


def test_running_out_of_credit_is_fatal_unlike_a_rate_limit():
    broke = Story()
    limited = Story()
    broke.talk().send({"error": {"message": "slow down", "code": "insufficient_quota"}}, status=429)
    limited.talk().fails()
    assert [story.run().cause.class_ for story in (broke, limited)] == ["fatal", "retryable"]
    assert broke.run().cause.signature != limited.run().cause.signature


def test_a_sub_agents_error_is_recovered_when_its_tool_works_later():
    story = Story()
    lead = story.talk()
    for result in ("Error: it failed", "Spring"):
        lead.asks(("delegate", {"q": f"Find the best season: {result}"}))
        worker = story.talk(f"Find the best season: {result}")
        if result == "Spring":
            worker.says()
        else:
            worker.fails(500)
        lead.gets(result)
    lead.says()
    assert story.found() == [("provider_error", True), ("tool_error", True)]
