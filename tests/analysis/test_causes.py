"""Crashes, the error path and signatures."""

import pytest

from playhead.schemas.settings import FindingSettings
from support.provider import completion
from support.stories import BOOKING, Story, tool

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 9, in %s\n    go()\nRuntimeError: %s\n'


def test_a_crash_is_tied_to_the_open_call_in_its_traceback():
    story = Story()
    talk = story.talk()
    talk.uses("search", "Error: nothing found")
    talk.asks(("get_weather", {}), ("book_hotel", {"city": "Rome"}))
    story.exits(1, stderr := TRACEBACK % ("book_hotel", "backend down"))
    run = story.run()
    assert [(one.kind, one.tool) for one in run.findings[1:]] == [
        ("unanswered_call", "book_hotel"),
        ("crash", "book_hotel"),
    ]
    assert (run.status, run.cause.message) == ("failed", 'book_hotel(city="Rome") never returned')
    assert (run.cause.evidence, run.cause.guess) == (stderr, False)


def test_a_crash_among_calls_that_it_does_not_name_is_a_guess():
    story = Story()
    story.talk().asks(("get_weather", {}), ("book_hotel", {}))
    story.exits(137)
    assert story.run().cause.guess


def test_what_led_to_a_crash_is_its_cause():
    malformed, delegating = Story(), Story()
    malformed.talk(tools=[tool("book", BOOKING)]).asks(("book", {"town": "Rome"}))
    delegating.talk().asks(("delegate", {"q": "Find the best season"}))
    delegating.talk("Find the best season").fails(401, "bad key")
    for story in (malformed, delegating):
        story.exits(1, "Error: stopped")
    assert [story.run().cause.kind for story in (malformed, delegating)] == ["bad_arguments", "provider_error"]
    assert delegating.run().error_path[1].text == "delegate, which had started this sub-agent, never returned"


def test_the_path_of_a_call_leads_through_its_retries_and_fallbacks():
    story = Story()
    talk = story.talk()
    talk.fails(429)
    talk.fails(429)
    talk.body["model"] = "small"
    talk.fails(500, "boom")
    assert [(link.role, link.text) for link in story.run().error_path] == [
        ("cause", "429, slow down"),
        ("retry", "429, slow down"),
        ("fallback", "fell back to small on openai: 500, boom"),
        ("end", "the run ended on a failed call"),
    ]


def test_the_path_of_a_tool_leads_through_its_echo_to_the_answer():
    story = Story()
    talk = story.talk()
    talk.uses("book", "Error: full", city="Rome")
    talk.uses("book", "Error: full", city="Oslo")
    talk.uses("waitlist", "listed")
    talk.says("You are booked!")
    run = story.run()
    assert [(link.role, run.numbers[link.step], link.text) for link in run.error_path] == [
        ("cause", 2, 'book(city="Rome") failed (a guess): Error: full'),
        ("echo", 3, "the model was told the error, and it stayed in the history for 2 more turns"),
        ("retry", 4, 'book(city="Oslo") failed in the same way'),
        ("fallback", 6, "the model turned to another tool: waitlist() returned “listed”"),
        ("end", 7, "the run ended with “You are booked!”"),
    ]


def test_a_long_path_is_folded():
    story = Story()
    talk = story.talk()
    for _ in range(30):
        talk.fails(503)
    assert [link.text for link in story.run().error_path[3:5]] == ["26 more tries", "503, slow down"]


def signature_of(error, name="book", **arguments):
    story = Story()
    talk = story.talk()
    talk.uses(name, error, **arguments)
    talk.send(completion("Sorry"))
    return story.run().cause.signature


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Error: no rooms in Rome for 2 nights", "Error: no rooms in New York for 14 nights"),
        ("Error: req_8Fk2Lq9Z timed out after 30.1s", "Error: req_Zp01xWv7 timed out after 8 s"),
        ("Error: at 2026-12-24T10:00:01Z /tmp/a/b.txt is gone", "Error: at 2027-01-02T23:59:59Z /var/x/y.csv is gone"),
        ("KeyError: 'ann'", "KeyError: 'bob'"),
        ('{"code": 500, "msg": "订单 8812 不存在"}', '{"code": 500, "msg": "订单 17 不存在"}'),
        (TRACEBACK % ("one", "GET https://a.test/1 failed"), TRACEBACK % ("two", "GET https://b.test/x?y failed")),
    ],
)
def test_the_same_failure_has_one_signature(one, other):
    assert signature_of(one, city="Rome") == signature_of(other, city="New York")


def test_other_failures_have_other_signatures():
    errors = ["Error: HTTP 404", "Error: HTTP 503", "Error: full", '{"error": "closed"}', '{"error": "declined"}']
    assert len({*map(signature_of, errors), signature_of("Error: full", "pay")}) == 6


@pytest.mark.parametrize(("stderr", "cause"), [("ZeroDivisionError: x", "crash"), ("APITimeoutError: x", "stream_cut")])
def test_a_call_that_a_crash_cut_off_is_not_its_cause(stderr, cause):
    story = Story()
    story.talk().is_left()
    story.exits(1, stderr)
    assert story.run().cause.kind == cause


def test_a_limit_on_turns_blames_no_tool():
    story = Story()
    story.talk().asks(("search", {}))
    story.exits(1, "agents.exceptions.MaxTurnsExceeded: Max turns (3) exceeded")
    assert (story.run().cause.kind, story.run().cause.tool) == ("crash", None)


def test_a_crash_is_not_blamed_on_an_earlier_answer_or_on_advice():
    answered, advised = Story(), Story(findings=FindingSettings(advice=("tool_error",)))
    talk = answered.talk(tools=["search", "Invoice"])
    talk.body["tool_choice"] = "required"
    talk.asks(("Invoice", {}))
    answered.talk("Write the mail").says()
    talk = advised.talk()
    talk.uses("book", "Error: full")
    talk.asks(("book", {}))
    for story in (answered, advised):
        story.exits(1, "OSError: down")
    assert [story.run().cause.kind for story in (answered, advised)] == ["crash", "unanswered_call"]
