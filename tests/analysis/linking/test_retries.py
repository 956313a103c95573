"""A request is a retry if the same caller repeats a call that has just failed."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.journal.scrub import Scrubber
from playhead.schemas.exchange import Labels
from support.builders import exchange, steps_of
from support.provider import call, completion, question
from support.stories import Story

JOB = Labels("job")
OVERLOADED = {"error": {"message": "later"}}


def call_with_key(reply, status, key="one", upstream="openai", labels=None, **more):
    call = exchange(question(**more), reply, status=status, labels=labels or Labels())
    request = replace(call.request, headers=(("authorization", f"Bearer {key}"),))
    return Scrubber().scrub_exchange(replace(call, request=request, upstream=upstream))


def next_request(request, reply, *more):
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "24C"} for c in message.get("tool_calls", [])]
    rest = [*results, *({"role": "user", "content": text} for text in more)]
    return request | {"messages": [*request["messages"], message, *rest]}


def test_a_failed_call_is_retried_and_never_continued():
    reply = completion(calls=[call()])
    second = next_request(question(), reply)
    first, failed, retry, again = steps_of(
        exchange(question(), reply),
        exchange(second, OVERLOADED, status=429),
        exchange(second | {"temperature": 0}, completion("Done")),
        exchange(second, completion("Done")),
    )
    assert retry.run == first.run
    assert retry.parent == first.id
    assert retry.retry_of == failed.id
    assert again.retry_of is None


def test_a_call_with_another_prompt_or_much_later_is_not_a_retry():
    failed = exchange(question(), OVERLOADED, status=500)
    reviewer = {"messages": [{"role": "system", "content": "Review."}, *question()["messages"]]}
    late = exchange(question(), started_at=failed.started_at + timedelta(hours=1))
    assert len({step.run for step in steps_of(failed, exchange(reviewer), late)}) == 3


@pytest.mark.parametrize(
    ("first", "second", "is_a_retry"),
    [
        ({}, {}, True),
        ({"user": "alice"}, {"user": "alice"}, True),
        ({}, {"key": "two"}, False),
        ({}, {"key": "two", "upstream": "deepseek"}, False),
        ({"user": "alice"}, {"user": "bob"}, False),
        ({"safety_identifier": "alice"}, {"safety_identifier": "bob"}, False),
        ({"metadata": {"user_id": "alice"}}, {"metadata": {"user_id": "bob"}}, False),
        ({"labels": Labels(tags={"user": "alice"})}, {"labels": Labels(tags={"user": "bob"})}, False),
        ({"labels": JOB}, {}, False),
        ({"labels": JOB}, {"labels": JOB, "key": "two"}, False),
        ({"labels": JOB}, {"labels": JOB, "key": "two", "upstream": "deepseek"}, True),
    ],
)
def test_a_retry_has_the_same_key_and_user(first, second, is_a_retry):
    failed, later = steps_of(
        call_with_key({"error": {"message": "down"}}, 503, **first), call_with_key(completion("Hi"), 200, **second)
    )
    assert later.retry_of == (failed.id if is_a_retry else None)


def test_only_a_shorter_request_of_the_same_conversation_retries_one_that_was_too_long():
    story = Story(None)
    mine = story.talk("One")
    yours = story.talk("Two")
    for talk in (mine, yours):
        for part in ("first", "second"):
            talk.says(f"The {part} part of {talk.messages[0]['content']}")
            talk.hears("Continue")
    mine.fails(400, "This model's maximum context length is 8192 tokens")
    yours.says()
    del mine.messages[:2]
    mine.says()
    assert [(run.status, run.model_calls) for run in story.runs()] == [("recovered", 4), ("clean", 3)]


@pytest.mark.parametrize("label", [None, "batch"])
def test_the_same_last_message_in_another_conversation_is_not_a_shorter_retry(label):
    story = Story(label)
    long = story.talk("a" * 5000)
    short = story.talk("b")
    for talk in (long, short):
        talk.says("Read")
        talk.hears("Summarize")
    long.fails(400, "prompt is too long")
    short.says()
    if not label:
        story.talk("Summarize").says()
    assert [step.retry_of for run in story.runs() for step in run.steps if step.retry_of] == []
