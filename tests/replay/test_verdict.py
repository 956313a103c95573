"""`verdict` on constructed results: no proxy, no process and no files."""

import dataclasses

import msgspec
import pytest

from playhead.formats.recording import Recording
from playhead.replay.comparator import RunComparator, find_executed_calls, pair_conversations
from playhead.replay.matching.misses import Miss
from playhead.replay.options import ReplayOptions
from playhead.replay.recordings import read_ended_run
from playhead.replay.report import PlayedStep
from playhead.replay.result import CommandReplayResult, EngineReplayResult, ForkFacts, OriginalRun
from playhead.replay.usage import TapeUsage
from playhead.replay.verdict import verdict
from playhead.schemas.outcome import Outcome
from playhead.schemas.settings import Config, Rules
from support.stories import Story

MISS = Miss(kind="differs", step=1, path="messages[0].content", recorded="a", received="b")
LIVE = [PlayedStep(None, "model", "live")]
DOUBT = {1: "its argument 'db' could not be compared"}


def booking(city="Rome", result="booked", answer="Done."):
    story = Story()
    talk = story.talk(tools=["book_hotel"])
    talk.uses("book_hotel", result, city=city)
    talk.says(answer)
    return story


def failing(status):
    story = Story()
    story.talk(tools=["book_hotel"]).fails(status, "no")
    return story


def read(story):
    return read_ended_run(story.recording(), Config())


def offline(usage=None, **facts):
    """Return the result of a faithful offline replay of `booking`, with some facts changed."""
    steps = read(booking()).steps
    calls = [step for step in steps if step.api]
    faithful_usage = TapeUsage(
        expected_count=2, expected=calls, played=calls, expects_model_calls=True, has_model_calls=True
    )
    faithful = CommandReplayResult(
        options=ReplayOptions(command=("agent",)),
        replay_of="trip",
        recording=Recording("replay"),
        comparator=RunComparator(steps, (), Rules()),
        steps=[PlayedStep.from_tape(step) for step in calls],
        usage=dataclasses.replace(faithful_usage, **usage or {}),
        exit_code=0,
        recorded_exit_code=0,
    )
    return dataclasses.replace(faithful, **facts)


def fork(replayed, recorded=None, options=None, fork_facts=None, **facts):
    """Return the result of a command's replay that went live, and did what the story `replayed` tells."""
    recorded = recorded or booking()
    run = read(recorded)
    original = OriginalRun(run, RunComparator(run.steps, (), Rules()), find_executed_calls(recorded.recording(), ()))
    live = ForkFacts(
        original=original,
        replayed=read(replayed),
        executed_calls=find_executed_calls(replayed.recording(), ()),
        **fork_facts or {},
    )
    options = ReplayOptions(command=("agent",), live_from=1, **options or {})
    return offline(**{"options": options, "steps": LIVE, "fork": live} | facts)


def engine(replayed, **facts):
    """Return the result of an engine's replay of `booking`, in which the model did what `replayed` tells."""
    recorded_steps = read(booking()).steps
    replayed_steps = read(replayed).steps
    [conversation] = pair_conversations(recorded_steps, replayed_steps)
    result = EngineReplayResult(
        options=ReplayOptions(model="up/other"),
        replay_of="trip",
        recording=Recording("replay"),
        comparator=RunComparator(recorded_steps, (), Rules()),
        steps=LIVE,
        conversations=[conversation],
        final_conversation=conversation,
        recorded_steps=recorded_steps,
        replayed_steps=replayed_steps,
        recorded_turns=2,
    )
    return dataclasses.replace(result, **facts)


def test_a_faithful_offline_replay_is_the_same():
    report = verdict(offline())
    assert (report.verdict, report.basis, report.outcome, report.exit_status) == ("same", "requests", Outcome.PASSED, 0)
    assert report.reason == "the agent made all 2 recorded calls again, and exited with 0 as before"


def test_an_exit_code_counts_only_if_the_recording_has_one():
    assert verdict(offline(exit_code=4, recorded_exit_code=None)).verdict == "same"


@pytest.mark.parametrize(
    ("facts", "expected", "reason"),
    [
        ({"misses": [MISS]}, "different", "messages[0].content differs"),
        ({"misses": [MISS, MISS, msgspec.structs.replace(MISS, step=9)]}, "different", "2 misses in all"),
        ({"complaints": ["pay has lost its hook"]}, "different", "pay has lost its hook"),
        ({"refused_calls": 1}, "different", "the proxy refused 1"),
        ({"steps": []}, "different", "hard-coded base_url"),
        ({"usage": {"unused_steps": [3]}}, "different", "did not make 1 of 2 recorded calls (step 3)"),
        ({"exit_code": 1}, "different", "exited with 1, but with 0"),
        ({"usage": {"reordering": "wipe now comes first"}}, "different", "wipe now comes first"),
        ({"usage": {"doubts": DOUBT}}, "inconclusive", "--allow-unverified"),
        ({"usage": {"doubts": DOUBT}, "exit_code": 1}, "different", "exited with 1"),
        ({"blocked_hosts": ["bank.test:443"]}, "inconclusive", "--allow-network bank.test:443"),
    ],
)
def test_each_fact_alone_keeps_an_offline_replay_from_being_the_same(facts, expected, reason):
    report = verdict(offline(**facts))
    assert report.verdict == expected
    assert reason in report.reason


def test_an_accepted_doubt_becomes_a_note():
    options = ReplayOptions(command=("agent",), allow_unverified=True)
    report = verdict(offline(usage={"doubts": DOUBT}, options=options))
    assert (report.verdict, report.unverified_steps) == ("same", [1])
    assert report.notes == [f"step 1 could not be verified: {DOUBT[1]}"]


def test_a_blocked_host_is_named_before_the_miss_that_follows_from_it():
    report = verdict(offline(misses=[MISS], blocked_hosts=["bank.test:443"]))
    assert report.verdict == "different"
    assert "bank.test:443" in report.reason
    assert "messages[0].content differs" in report.notes[0]


@pytest.mark.parametrize("build", [fork, engine])
def test_a_live_replay_is_judged_by_its_tool_calls(build):
    assert verdict(build(booking())).verdict == "same"

    reworded = verdict(build(booking(answer="Booked.")))
    assert (reworded.verdict, reworded.answer_changed) == ("same", True)

    elsewhere = verdict(build(booking(city="Oslo")))
    assert (elsewhere.verdict, elsewhere.divergence.step) == ("different", 1)
    assert [call.change for call in elsewhere.changed_calls] == ["removed", "added"]


@pytest.mark.parametrize(
    "facts", [{"stop_reason": "the budget is spent"}, {"steps": [PlayedStep(1, "model", "tape")]}], ids=str
)
def test_an_engine_that_stopped_or_called_no_model_is_inconclusive(facts):
    assert verdict(engine(booking(), **facts)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"misses": [MISS]}, "different"),
        ({"steps": [PlayedStep(None, "tool", "live", "book_hotel")]}, "different"),
        ({"usage": {"reordering": "wipe now comes first"}}, "different"),
        ({"usage": {"doubts": DOUBT}}, "inconclusive"),
        ({"options": {"system": "New."}}, "inconclusive"),
        ({"options": {"system": "New."}, "fork_facts": {"has_edited": True, "unfound_texts": ["a"]}}, "inconclusive"),
        ({"options": {"system": "New."}, "fork_facts": {"has_edited": True}}, "same"),
        ({"options": {"model": "up/other"}, "steps": [PlayedStep(1, "model", "tape")]}, "inconclusive"),
        ({"options": {"model": "recorded"}, "steps": [PlayedStep(1, "model", "tape")]}, "same"),
    ],
)
def test_a_fork_with_the_same_turns_is_the_same_only_if_it_was_a_fair_test(facts, expected):
    assert verdict(fork(booking(), **facts)).verdict == expected


def test_a_call_that_the_agent_made_on_its_own_makes_a_fork_different():
    replayed = booking()
    replayed.hooked("charge", {"amount": 999}, "paid")
    report = verdict(fork(replayed))
    assert report.verdict == "different"
    assert report.reason == "the agent called charge(amount=999), which is not in the recording"


@pytest.mark.parametrize(
    ("status", "model", "expected"),
    [
        (503, None, "inconclusive"),
        (401, None, "inconclusive"),
        (400, "up/other", "inconclusive"),
        (400, None, "different"),
    ],
)
def test_a_live_failure_is_inconclusive_unless_the_agents_request_caused_it(status, model, expected):
    assert verdict(fork(failing(status), options={"model": model})).verdict == expected


def test_a_live_call_to_a_service_with_no_url_is_inconclusive():
    replayed = booking()
    replayed.http("/rooms", b"", status=502)
    assert verdict(fork(replayed)).verdict == "different"
    assert verdict(fork(replayed, fork_facts={"upstreams_without_url": {"trip"}})).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("recorded", "replayed", "cause", "outcome"),
    [
        ("Error: full", "booked", "gone", Outcome.PASSED),
        ("Error: full", "Error: full", "reproduced", Outcome.PASSED),
        ("booked", "Error: full", "new", Outcome.FAILED),
        ("booked", "booked", None, Outcome.PASSED),
    ],
)
def test_a_fork_says_what_became_of_the_failure(recorded, replayed, cause, outcome):
    report = verdict(fork(booking(result=replayed), booking(result=recorded)))
    assert (report.cause, report.outcome) == (cause, outcome)
