"""Signatures group the same failure across runs."""

import pytest

from support.provider import completion
from support.stories import Story

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 9, in %s\n    go()\nRuntimeError: %s\n'


def signature_of(error, name="book", **arguments):
    story = Story()
    talk = story.talk()
    talk.uses(name, error, **arguments)
    talk.send(completion("Sorry"))
    return story.run().cause.signature


@pytest.mark.parametrize(
    ("error", "other_error"),
    [
        ("Error: no rooms in Rome for 2 nights", "Error: no rooms in New York for 14 nights"),
        ("Error: req_8Fk2Lq9Z timed out after 30.1s", "Error: req_Zp01xWv7 timed out after 8 s"),
        ("Error: at 2026-12-24T10:00:01Z /tmp/a/b.txt is gone", "Error: at 2027-01-02T23:59:59Z /var/x/y.csv is gone"),
        ("KeyError: 'ann'", "KeyError: 'bob'"),
        ('{"code": 500, "msg": "订单 8812 不存在"}', '{"code": 500, "msg": "订单 17 不存在"}'),
        (TRACEBACK % ("one", "GET https://a.test/1 failed"), TRACEBACK % ("two", "GET https://b.test/x?y failed")),
    ],
)
def test_the_same_failure_has_one_signature(error, other_error):
    assert signature_of(error, city="Rome") == signature_of(other_error, city="New York")


def test_different_failures_have_different_signatures():
    errors = ["Error: HTTP 404", "Error: HTTP 503", "Error: full", '{"error": "closed"}', '{"error": "declined"}']
    assert len({*map(signature_of, errors), signature_of("Error: full", "pay")}) == 6
