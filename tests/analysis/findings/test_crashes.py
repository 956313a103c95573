"""What is blamed when a run's command crashes."""

import pytest

from playhead.schemas.settings import FindingSettings
from support.stories import BOOKING, Story, tool

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 9, in %s\n    go()\nRuntimeError: %s\n'


def test_a_crash_is_tied_to_the_open_call_in_its_traceback():
    story = Story()
    talk = story.talk()
    talk.uses("search", "Error: nothing found")
    talk.asks(("get_weather", {}), ("book_hotel", {"city": "Rome"}))
    stderr = TRACEBACK % ("book_hotel", "backend down")
    story.exits(1, stderr)
    run = story.run()
    assert [(finding.kind, finding.tool) for finding in run.findings[1:]] == [
        ("unanswered_call", "book_hotel"),
        ("crash", "book_hotel"),
    ]
    assert run.status == "failed"
    assert run.cause.message == 'book_hotel(city="Rome") never returned'
    assert run.cause.evidence == stderr
    assert run.cause.guess is False


def test_the_blame_is_a_guess_if_stderr_names_no_call():
    story = Story()
    story.talk().asks(("get_weather", {}), ("book_hotel", {}))
    story.exits(137)
    assert story.run().cause.guess


def test_an_error_that_led_to_the_crash_is_the_cause():
    malformed = Story()
    delegating = Story()
    malformed.talk(tools=[tool("book", BOOKING)]).asks(("book", {"town": "Rome"}))
    delegating.talk().asks(("delegate", {"q": "Find the best season"}))
    delegating.talk("Find the best season").fails(401, "bad key")
    for story in (malformed, delegating):
        story.exits(1, "Error: stopped")
    assert [story.run().cause.kind for story in (malformed, delegating)] == ["bad_arguments", "provider_error"]
    assert delegating.run().error_path[1].text == "delegate, which had started this sub-agent, never returned"


@pytest.mark.parametrize(("stderr", "cause"), [("ZeroDivisionError: x", "crash"), ("APITimeoutError: x", "stream_cut")])
def test_an_abandoned_call_is_the_cause_only_if_it_timed_out(stderr, cause):
    story = Story()
    story.talk().is_left()
    story.exits(1, stderr)
    assert story.run().cause.kind == cause


def test_a_limit_on_turns_blames_no_tool():
    story = Story()
    story.talk().asks(("search", {}))
    story.exits(1, "agents.exceptions.MaxTurnsExceeded: Max turns (3) exceeded")
    assert story.run().cause.kind == "crash"
    assert story.run().cause.tool is None


def test_a_crash_is_not_blamed_on_an_earlier_answer_or_on_advice():
    answered = Story()
    advised = Story(findings=FindingSettings(advice=("tool_error",)))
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
