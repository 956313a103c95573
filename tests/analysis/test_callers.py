"""A call is the retry only of its own caller's."""

import pytest
from msgspec.structs import replace

from playhead.journal.scrub import Scrubber
from playhead.schemas.exchange import Labels
from support.builders import exchange, steps_of
from support.provider import completion, question


def made(reply, status, key="one", upstream="openai", labels=None, **more):
    call = exchange(question(**more), reply, status=status, labels=labels or Labels())
    request = replace(call.request, headers=(("authorization", f"Bearer {key}"),))
    return Scrubber().scrub_exchange(replace(call, request=request, upstream=upstream))


JOB = Labels("job")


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
    failed, later = steps_of(made({"error": {"message": "down"}}, 503, **first), made(completion("Hi"), 200, **second))
    assert later.retry_of == (failed.id if is_a_retry else None)
