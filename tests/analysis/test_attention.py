import pytest

from playhead.recorder.observers import AlertObserver
from playhead.schemas.events import HandedOff, Resolved, Started, Stopped
from playhead.schemas.exchange import RESUME_ADVICE_PREFIX, Fault
from support.builders import START
from support.stories import Story


def refused(talk, kind="limit"):
    return talk.fails(
        400, fault=Fault(kind, f"this run has made 2 model calls. {RESUME_ADVICE_PREFIX}resolve it"), refused=True
    )


def stuck():
    talk = (story := Story()).talk(tools=["book"])
    for city in ("Rome", "Oslo", "Bern"):
        talk.uses("book", "Error: the service is down", city=city)
    return story, talk


def test_a_limit_is_the_cause_until_the_run_is_let_go_on():
    talk = (story := Story()).talk(tools=["book"])
    talk.uses("book", "Error: full")
    first, *_ = [refused(talk) for _ in range(4)]
    run = story.run()
    assert (run.status, run.cause.step, run.cause.message) == ("failed", first, "this run has made 2 model calls")
    assert (story.found(), run.attention.step) == ([("tool_error", False), ("limit", False)], first)

    story.note(Resolved("looking"))
    refused(talk)
    assert (story.run().attention, story.run().stopped) == (None, True)

    story.note(Resolved("go on", resume=True))
    talk.uses("book")
    talk.says()
    run = story.run()
    assert (run.status, run.stopped) == ("recovered", False)
    assert [(one.resumed, one.attention and one.attention.kind) for one in run.resolutions] == [
        (False, "limit"),
        (True, None),
    ]

    talk.hears("One more")
    again = refused(talk)
    assert story.run().attention.step == again


def test_a_call_that_was_in_flight_at_the_limit_does_not_get_over_it():
    story = Story()
    story.talk("Slow").says(seconds=10)
    refused(story.talk("Quick"))
    assert (story.run().status, story.run().stopped) == ("failed", True)


def test_a_persons_stop_needs_nobody_and_makes_the_run_no_longer():
    (story := Story()).talk().says()
    length = story.run().duration_ms
    story.tick(9000)
    story.note(Stopped("wrong customer"))
    run = story.run()
    assert (run.stopped, run.stop.note, run.attention, run.duration_ms) == (True, "wrong customer", None, length)


def test_a_handoff_marks_a_clean_run():
    step = (story := Story()).talk().says()
    story.note(HandedOff("needs approval"))
    run = story.run()
    assert (run.status, run.attention.kind, run.attention.message, run.attention.step) == (
        "clean",
        "handoff",
        "needs approval",
        step,
    )


def test_a_repeated_error_needs_a_person_until_it_is_got_over():
    story, talk = stuck()
    talk.uses("book", "booked", city="Riga")
    assert story.run(minutes=0).attention.kind == "repeated_error"
    talk.says()
    assert story.run().attention is None


@pytest.mark.parametrize("started", [Started(["agent"]), Started(["agent"], replay_of="other")])
def test_a_command_at_work_and_a_replay_need_nobody(started):
    story, talk = stuck()
    talk.says()
    story.events.append(started.as_event("trip", START))
    if started.replay_of:
        story.note(HandedOff("help"))
    assert story.run().attention is None


class Dropped(list):
    def drop(self, run, kind, cause, since):
        self.append((run, kind))

    def __bool__(self):
        return True


def test_a_repeated_error_is_told_once_the_run_is_quiet():
    clock = [0]
    alarms = AlertObserver(lambda: clock[0])
    alarms.outbox = told = Dropped()
    story, talk = stuck()
    talk.says()
    alarms.see(story.run())
    alarms.ring()
    assert told == []
    clock[0] = 6
    alarms.ring()
    alarms.ring()
    assert told == [("trip", "repeated_error")]


def test_a_strangers_call_with_the_same_words_does_not_lift_a_limit():
    refused((story := Story()).talk())
    story.label = None
    story.talk().says()
    assert [(run.status, run.stopped) for run in story.runs() if run.id == "trip"] == [("failed", True)]


def test_the_attention_names_the_limit_that_holds_now():
    refused(talk := (story := Story()).talk())
    talk.says()
    talk.hears("More")
    talk.fails(400, fault=Fault("limit", "run_steps is 4"), refused=True)
    assert story.run().attention.message == "run_steps is 4"
