"""What scores do to a run's verdict, status and cause."""

import itertools

import pytest

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.formatting import format_headline
from playhead.render.run_text import format_run_summary
from playhead.schemas.events import ScoreRemoved
from support.stories import Story


def chat():
    """Return a story with no error, and the ids of its two steps."""
    story = Story()
    talk = story.talk("How long does a refund take?")
    first = talk.says("90 days.")
    talk.hears("Thanks")
    return story, first, talk.says("You are welcome!")


def test_a_passing_run_has_no_cause_and_keeps_its_findings():
    story = Story()
    talk = story.talk(tools=["book", "pay"])
    for _ in range(3):
        talk.uses("book", "Error: full")
    talk.asks(("pay", {}))
    assert story.run(minutes=0).status == "running"
    story.score(True)

    run = story.run(minutes=0)
    assert (run.status, run.cause, run.attention, run.error_path) == ("recovered", None, None, ())
    assert {finding.kind for finding in run.findings} == {"tool_error", "repeated_error", "unanswered_call"}
    assert format_headline(run) == "The run was scored as passed, despite 5 errors on the way."


def test_a_value_or_a_passing_step_does_not_pass_the_run():
    story, first, _ = chat()
    story.score(None, name="stars", value=4)
    story.score(True, step=first)
    run = story.run()
    assert (run.passed, run.status, len(run.scores)) == (None, "clean", 2)
    assert "rated on 'stars' (4)" in format_run_summary(run)


def test_a_step_that_a_person_fails_is_the_cause_before_any_error():
    story = Story()
    talk = story.talk(tools=["book"])
    talk.uses("book", "Error: full")
    lie = talk.says("Booked!")
    story.score(False, step=lie, note="it was not")
    story.score(True)
    run = story.run()
    assert (run.status, run.cause.kind, run.cause.step) == ("failed", "failed_score", lie)
    assert format_headline(run).endswith("at step 3: the step was scored as failed: it was not.")


def test_an_evaluator_has_one_score_whichever_step_it_points_to():
    story, first, second = chat()
    story.score(False, name="policy", source="evaluator", step=second)
    story.score(False, name="policy", source="evaluator", step=first, quotes=("90 days",), unsure=True)
    run = story.run()
    assert [score.step for score in run.scores] == [first]
    assert (run.cause.step, run.cause.guess) == (first, True)
    assert "step 1: failed on 'policy' (by an evaluator, unsure)\n  quote  “90 days”" in format_run_summary(run)


def test_a_score_of_a_step_that_the_run_lacks_points_to_none():
    story, _, _ = chat()
    story.score(False, step="nothing")
    assert story.run().cause.step is None


@pytest.mark.parametrize("source", ["evaluator", "check"])
def test_a_person_overrules_a_later_score_until_theirs_is_removed(source):
    story, _, _ = chat()
    story.score(True, name="policy")
    story.score(False, name="policy", source=source)
    run = story.run()
    assert (run.passed, run.findings, [score.overruled for score in run.scores]) == (True, (), [False, True])
    assert "overruled by a person" in format_run_summary(run)

    story.note(ScoreRemoved("policy"))
    assert story.run().passed is False


def test_the_order_of_arrival_does_not_matter():
    story, first, _ = chat()
    story.score(False, step=first)
    story.note(ScoreRemoved(step=first))
    story.score(False)
    story.score(True)
    expected = story.run()
    assert (expected.passed, expected.duration_ms) == (True, 1100)
    for events in itertools.permutations(story.events):
        analyzer = RunAnalyzer(story.label)
        for event in events:
            analyzer.add([], [event])
        assert tuple(analyzer.scores.current()) == expected.scores
