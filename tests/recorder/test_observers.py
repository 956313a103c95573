"""Alerts for the runs that need a person."""

from types import SimpleNamespace

from playhead.recorder.observers import AlertObserver
from support.stories import Story


def test_a_repeated_error_is_reported_once_after_the_run_has_been_quiet():
    story = Story()
    talk = story.talk(tools=["book"])
    for city in ("Rome", "Oslo", "Bern"):
        talk.uses("book", "Error: the service is down", city=city)
    talk.says()

    seconds = 0
    notices = []
    alerts = AlertObserver(clock=lambda: seconds)
    alerts.outbox = SimpleNamespace(enqueue=lambda run, kind, cause, since: notices.append((run, kind)))
    alerts.update(story.run())
    alerts.send_due()
    assert notices == []

    seconds = 6
    alerts.send_due()
    alerts.send_due()
    assert notices == [("trip", "repeated_error")]
