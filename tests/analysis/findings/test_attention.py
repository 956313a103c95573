"""When a run is halted, and when it needs a person."""

import pytest

from playhead.analysis.findings.summary import is_stop
from playhead.analysis.formatting import format_headline
from playhead.analysis.why.errors import find_deciding_error
from playhead.schemas.events import HandedOff, Resolved, Started, Stopped
from playhead.schemas.exchange import RESUME_ADVICE_PREFIX, Fault
from support.builders import START
from support.stories import Story


def refuse_at_limit(talk, kind="limit"):
    return talk.fails(
        400, fault=Fault(kind, f"this run has made 2 model calls. {RESUME_ADVICE_PREFIX}resolve it"), refused=True
    )


def repeat_an_error():
    story = Story()
    talk = story.talk(tools=["book"])
    for city in ("Rome", "Oslo", "Bern"):
        talk.uses("book", "Error: the service is down", city=city)
    return story, talk


def test_a_limit_is_the_cause_until_the_run_is_resumed():
    story = Story()
    talk = story.talk(tools=["book"])
    talk.uses("book", "Error: full")
    first, *_ = [refuse_at_limit(talk) for _ in range(4)]
    run = story.run()
    assert run.status == "failed"
    assert run.cause.step == first
    assert run.cause.message == "this run has made 2 model calls"
    assert story.found() == [("tool_error", False), ("limit", False)]
    assert run.attention.step == first

    story.note(Resolved("looking"))
    refuse_at_limit(talk)
    assert story.run().attention is None
    assert story.run().stopped is True

    story.note(Resolved("go on", resume=True))
    talk.uses("book")
    talk.says()
    run = story.run()
    assert run.status == "recovered"
    assert run.stopped is False
    looked, resumed = run.resolutions
    assert (looked.resumed, looked.attention.kind) == (False, "limit")
    assert (resumed.resumed, resumed.attention) == (True, None)

    talk.hears("One more")
    again = refuse_at_limit(talk)
    assert story.run().attention.step == again


def test_a_call_that_was_already_in_flight_does_not_lift_a_limit():
    story = Story()
    story.talk("Slow").says(seconds=10)
    refuse_at_limit(story.talk("Quick"))
    assert story.run().status == "failed"
    assert story.run().stopped is True


def test_an_unlabelled_call_with_the_same_text_does_not_lift_a_limit():
    story = Story()
    refuse_at_limit(story.talk())
    story.label = None
    story.talk().says()
    assert [(run.status, run.stopped) for run in story.runs() if run.id == "trip"] == [("failed", True)]


def test_the_attention_names_the_limit_that_holds_now():
    story = Story()
    talk = story.talk()
    refuse_at_limit(talk)
    talk.says()
    talk.hears("More")
    talk.fails(400, fault=Fault("limit", "run_steps is 4"), refused=True)
    assert story.run().attention.message == "run_steps is 4"


def test_a_stop_needs_no_attention_and_does_not_lengthen_the_run():
    story = Story()
    story.talk().says()
    length = story.run().duration_ms
    story.tick(9000)
    story.note(Stopped("wrong customer"))
    run = story.run()
    assert run.stopped is True
    assert run.stop.note == "wrong customer"
    assert run.attention is None
    assert run.duration_ms == length


def test_a_handoff_needs_a_person_although_the_run_is_clean():
    story = Story()
    step = story.talk().says()
    story.note(HandedOff("needs approval"))
    run = story.run()
    assert run.status == "clean"
    assert run.attention.kind == "handoff"
    assert run.attention.message == "needs approval"
    assert run.attention.step == step


def test_a_repeated_error_needs_a_person_until_it_is_recovered():
    story, talk = repeat_an_error()
    talk.uses("book", "booked", city="Riga")
    assert story.run(minutes=0).attention.kind == "repeated_error"
    talk.says()
    assert story.run().attention is None


@pytest.mark.parametrize("started", [Started(["agent"]), Started(["agent"], replay_of="other")])
def test_a_running_command_and_a_replay_need_no_attention(started):
    story, talk = repeat_an_error()
    talk.says()
    story.events.append(started.as_event("trip", START))
    if started.replay_of:
        story.note(HandedOff("help"))
    assert story.run().attention is None


def stop(story, talk, refuses_a_call):
    story.note(Stopped("enough"))
    if refuses_a_call:
        refuse_at_limit(talk, "stopped")


@pytest.mark.parametrize("refuses_a_call", [False, True])
def test_a_stop_keeps_the_earlier_cause(refuses_a_call):
    story, talk = repeat_an_error()
    talk.says()
    cause = story.run().cause
    stop(story, talk, refuses_a_call)
    run = story.run()
    assert (run.status, run.cause) == ("failed", cause)
    assert run.error_path[-1].text == "the run is stopped, and its calls are refused"
    assert find_deciding_error(run) == cause


@pytest.mark.parametrize("refuses_a_call", [False, True])
def test_a_stop_keeps_an_earlier_failing_score_as_the_cause(refuses_a_call):
    talk = (story := Story()).talk()
    talk.says()
    story.score(False, note="rude")
    stop(story, talk, refuses_a_call)
    run = story.run()
    assert run.cause.kind == "failed_score"
    assert find_deciding_error(run) is None


@pytest.mark.parametrize("refuses_a_call", [False, True])
def test_a_stop_is_the_cause_if_nothing_went_wrong_before_it(refuses_a_call):
    talk = (story := Story()).talk(tools=["book"])
    talk.uses("book", city="Rome")
    stop(story, talk, refuses_a_call)
    story.score(False)
    run = story.run()
    assert run.status == "failed"
    assert is_stop(run.cause)
    assert find_deciding_error(run) == run.cause


def test_a_stop_keeps_a_call_that_had_gone_unanswered_as_the_cause():
    story = Story()
    story.talk(tools=["book"]).asks(("book", {"city": "Rome"}))
    story.tick(3000)
    story.note(Stopped())
    assert story.run().cause.kind == "unanswered_call"


def test_a_stopped_run_never_looks_like_a_success_until_it_is_resumed():
    story = Story()
    story.talk().says()
    story.note(Stopped("enough"))
    assert format_headline(story.run()) == "The run failed: a person stopped this run (enough)."
    story.score(True)
    assert story.run().shown_status == "stopped"
    assert format_headline(story.run()) == "The run was scored as passed, but it is stopped."
    story.note(Resolved("go on", resume=True))
    assert (story.run().shown_status, story.run().findings) == ("clean", ())
