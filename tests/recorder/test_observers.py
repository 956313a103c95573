"""Alerts for the runs that need a person."""

from types import SimpleNamespace

from playhead.recorder.observers import HandoffObserver
from support.stories import Story


def test_a_repeated_error_is_reported_once_after_the_run_has_been_quiet():
    story = Story()
    talk = story.talk(tools=["book"])
    for city in ("Rome", "Oslo", "Bern"):
        talk.uses("book", "Error: the service is down", city=city)
    talk.says()

    seconds = 0
    notices = []
    handoffs = HandoffObserver(clock=lambda: seconds)
    handoffs.notifier = SimpleNamespace(notify=lambda run, kind, cause, since: notices.append((run, kind)))
    handoffs.update(story.run())
    handoffs.send_due()
    assert notices == []

    seconds = 6
    handoffs.send_due()
    handoffs.send_due()
    assert notices == [("trip", "repeated_error")]
