"""Choosing among errors, scores, stored answers and contrast."""

from playhead.schemas.events import Explained
from playhead.schemas.why import Evidence, Explanation
from support.stories import Story
from support.tasks import answer_for, attempt

BROKEN_LOOKUP = ("get_weather", {}, "Error: no such city")
PAY = ("pay", {"method": "visa"})
PAY_WRONGLY = ("pay", {"method": "voucher"})


def store(story, basis, step, step_count=None):
    explanation = Explanation(run=story.label, step=step, basis=basis, summary="It was this.")
    story.note(Explained.from_answer(explanation, step_count or story.run().step_count))


def test_a_run_that_has_not_failed_gets_a_plain_answer():
    for ok, words in [(True, "The run passed"), (None, "The run has not failed")]:
        explanation, _ = answer_for(attempt(BROKEN_LOOKUP, PAY_WRONGLY, ok=ok), attempt(PAY, ok=True))
        assert (explanation.basis, explanation.names_a_cause) == (None, False)
        assert explanation.summary.startswith(words)


def test_a_harmless_early_error_is_not_blamed():
    explanation, cause = answer_for(attempt(BROKEN_LOOKUP, PAY, ok=False))
    assert (explanation.step, explanation.basis) == (None, None)
    assert "same `task` tag" in explanation.advice[0]
    assert "`playhead why try --prove`" in explanation.advice[-1]
    assert (cause.kind, cause.step) == ("failed_score", None)


def test_an_error_is_harmless_once_the_user_has_gone_on():
    story = Story()
    talk = story.talk()
    talk.uses("get_weather", "Error: no such city")
    talk.says("I cannot tell.")
    talk.hears("Never mind. What does a locker cost?")
    talk.says("Nothing.")
    story.score(False)
    assert answer_for(story).explanation.step is None


def test_an_error_after_which_the_run_got_nowhere_is_blamed():
    story = attempt(BROKEN_LOOKUP, ("get_price", {}), (*PAY, "Error: the bank is down"), ok=False)
    explanation, cause = answer_for(story)
    assert (explanation.basis, explanation.step, cause.tool) == ("error", story.run().steps[5].id, "pay")


def test_a_failed_last_call_comes_before_the_calls_that_it_prevented():
    story = Story()
    talk = story.talk()
    talk.uses("get_weather", "Error: no such city")
    talk.uses("get_price")
    step = talk.fails(500, "overloaded")
    explanation, _ = answer_for(story, attempt(PAY, ok=True))
    assert (explanation.basis, explanation.step) == ("error", step)


def test_a_command_that_fails_after_the_final_answer_is_explained_by_contrast():
    story = attempt(PAY_WRONGLY, ok=None)
    story.exits(1, "AssertionError")
    assert answer_for(story, attempt(PAY, ok=True)).explanation.basis == "contrast"
    assert answer_for(story).explanation.basis == "error"


def test_a_last_result_that_was_never_sent_is_blamed_only_if_the_command_crashed():
    story = Story()
    story.talk().asks(PAY)
    story.score(False)
    assert answer_for(story).explanation.step is None
    story.exits(1, "Traceback (most recent call last):\n  File \"a.py\", line 1, in pay\nKeyError: 'method'")
    explanation, _ = answer_for(story)
    assert (explanation.step, explanation.evidence[0].quote) == (story.run().steps[1].id, "KeyError: 'method'")


def test_a_tools_traceback_is_quoted_by_its_last_line():
    traceback = "Traceback (most recent call last):\n" + '  File "a.py", line 1, in pay\n' * 20 + "KeyError: 'method'"
    explanation, _ = answer_for(attempt((*PAY, traceback), ok=False))
    assert explanation.evidence[0].quote == "KeyError: 'method'"


def test_a_person_comes_before_contrast_and_an_evaluator_after():
    def pointed(source):
        story = attempt(PAY_WRONGLY, ok=None)
        story.score(False, name="tone", step=story.exchanges[-1].id, source=source)
        return story

    passing = attempt(PAY, ok=True)
    assert answer_for(pointed("person"), passing).explanation.summary == "A person scored step 3 as failed on 'tone'."
    assert answer_for(pointed("evaluator"), passing).explanation.basis == "contrast"
    explanation, _ = answer_for(pointed("evaluator"))
    assert explanation.basis == "judge"
    assert explanation.summary == "In an evaluator's opinion, step 3 is why the run failed on 'tone'."


def test_a_proof_comes_before_contrast_and_an_opinion_after():
    story, passing = attempt(PAY_WRONGLY, ok=False), attempt(PAY, ok=True)
    by_contrast = answer_for(story, passing)
    store(story, "judge", story.exchanges[1].id)
    assert answer_for(story).explanation.basis == "judge"
    assert answer_for(story, passing).cause == by_contrast.cause

    store(story, "replay", story.exchanges[0].id)
    explanation, cause = answer_for(story, passing)
    assert (explanation.basis, cause.step) == ("replay", story.exchanges[0].id)
    assert cause.signature == by_contrast.cause.signature
    assert set(by_contrast.explanation.evidence) <= set(explanation.evidence)


def test_a_stored_answer_that_no_longer_fits_is_ignored():
    story = attempt(PAY, ok=False)
    store(story, "replay", story.exchanges[0].id, step_count=1)
    store(story, "judge", "no such step")
    assert answer_for(story).explanation.basis is None


def test_a_stored_answer_leaves_out_what_other_runs_said():
    facts = (Evidence(basis="contrast", text="They used visa."), Evidence(basis="replay", text="0 of 9 passed."))
    stored = Explained.from_answer(Explanation(run="r", basis="replay", summary="So.", evidence=facts), step_count=3)
    assert stored.explanation.evidence == facts[1:]


def test_the_cause_says_that_a_proof_rests_on_simulation():
    story = attempt(PAY, ok=False)
    proof = Explanation(run="try", basis="replay", summary="No single step decided.", simulated=True)
    story.note(Explained.from_answer(proof, story.run().step_count))
    assert answer_for(story).cause.message == "no single step decided (rests on simulation)"
