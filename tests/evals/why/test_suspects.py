"""What a judge is told about a failed run, and which of its suspects Playhead keeps."""

import json

import pytest
from msgspec.structs import replace

from playhead.evals.why.suspects import SuspectFinder, add_opinion
from playhead.schemas.errors import PlayheadError
from playhead.schemas.why import Evidence, Explanation
from support.bench import Bench
from support.builders import exchange, recording_of
from support.http import JSON
from support.provider import failing, question, says
from support.replies import message
from support.stories import Story, tool

PRICES = 'prices."*" = { input = 1000, output = 1000 }\n'


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)


def failed_story():
    """Step 2 is an error that step 4 recovers from. Step 5 asks for the wrong payment, which is step 6."""
    story = Story()
    tools = [tool("find_room"), tool("pay", description="Charges a card."), tool("send_receipt")]
    talk = story.talk("Pay by credit card, and mail me the receipt.", system="Be thrifty.", tools=tools)
    talk.uses("find_room", "Error: timed out", city="Rome")
    talk.uses("find_room", "room 12", city="Rome")
    talk.uses("pay", "paid", card="gift_card")
    talk.says("All done.")
    story.score(False, name="payment", note="the wrong card was charged")
    return story


def suspect(step=6, quote="gift_card", missing_tool="", reason="It used the gift card."):
    return {"reason": reason, "step": step, "missing_tool": missing_tool, "quote": quote}


def ask(bench, *suspects, story=None):
    bench.serve(says(json.dumps({"suspects": suspects})))
    return SuspectFinder((story or failed_story()).recording(), "up/judge", bench.context).ask().explanation


def test_a_verified_suspect_is_named_as_an_opinion(bench):
    story = failed_story()
    steps = story.run().steps
    found = ask(bench, suspect(), suspect(step=5), suspect(step=7, quote="All done."), story=story)
    assert (found.basis, found.step, found.suspects) == ("judge", steps[5].id, (steps[5].id, steps[6].id))
    assert found.summary == (
        'In the opinion of up/judge, step 6, pay(card="gift_card"), is at fault: It used the gift card.'
    )
    assert [evidence.quote for evidence in found.evidence] == ["gift_card", "All done."]


@pytest.mark.parametrize(
    "reply",
    [
        f"My analysis:\n```json\n{json.dumps({'suspects': [suspect()]})}\n```\nI hope this helps.",
        f"<think>Which {{step}}?</think>{json.dumps([suspect()])}",
        json.dumps(suspect(step="6")),
    ],
)
def test_a_judge_need_not_keep_to_the_format_exactly(bench, reply):
    bench.serve(says(reply))
    story = failed_story()
    found = SuspectFinder(story.recording(), "up/judge", bench.context).ask().explanation
    assert found.step == story.run().steps[5].id


def test_whoever_has_just_asked_a_judge_is_not_told_to_ask_one(bench):
    unknown = Explanation(run="r", summary="No evidence.", advice=("Ask a judge.",))
    merged = add_opinion(unknown, ask(bench, suspect(quote="invented")))
    assert merged.advice == ("Add --prove to search with replays, or name a stronger model with --judge.",)


def test_the_judge_reads_the_failing_scores_and_each_tools_description_once(bench):
    provider = bench.serve(says('{"suspects": []}'))
    story = failed_story()
    story.score(True, name="tone", note="very polite")
    SuspectFinder(story.recording(), "up/judge", bench.context).ask()
    run_text = provider.seen[0].json["messages"][1]["content"]
    assert run_text.count("pay: Charges a card.") == 1
    assert "payment: the wrong card was charged" in run_text
    assert "very polite" not in run_text


@pytest.mark.parametrize(
    ("proposal", "reason"),
    [
        (suspect(quote="a stolen card"), "the judge's quote is not in step 6"),
        (suspect(step=4), "the judge's quote is not in step 4"),
        (suspect(quote=""), "the judge's quote is not in step 6"),
        (suspect(step=1, quote="Be thrifty."), "the judge's quote is not in step 1"),
        (suspect(step=99), "the run has no step 99"),
        (suspect(step=2, quote="timed out"), "the run recovered from the error of step 2"),
        (suspect(0, "mail me", "refund"), "the agent had no tool called refund"),
        (suspect(0, "wrong card was charged", "send_receipt"), "missing call to send_receipt is not in the run"),
    ],
)
def test_a_suspect_that_the_run_does_not_bear_out_is_not_blamed(bench, proposal, reason):
    found = ask(bench, proposal)
    assert (found.basis, found.names_a_cause, found.suspects) == (None, False, ())
    assert reason in found.evidence[-1].text


def test_a_missing_call_takes_the_place_of_a_dropped_suspect(bench):
    found = ask(bench, suspect(quote="invented"), suspect(0, "mail me the receipt", "send_receipt"))
    assert (found.basis, found.step, found.missing_tool) == ("judge", None, "send_receipt")


@pytest.mark.parametrize(("answer", "failure"), [(says("Step 6."), "not the JSON"), (failing(400), "it is down")])
def test_a_judge_that_fails_blames_nothing(bench, answer, failure):
    bench.serve(answer)
    opinion = SuspectFinder(failed_story().recording(), "up/judge", bench.context).ask()
    assert failure in opinion.failure
    assert (opinion.explanation.basis, opinion.explanation.names_a_cause) == (None, False)


def test_the_judge_is_called_in_the_api_that_the_run_used_for_its_upstream(bench):
    provider = bench.serve(lambda request: (200, JSON, message('{"suspects": []}')))
    recorded = exchange(question(max_tokens=9), message("Hello."), path="/v1/messages")
    opinion = SuspectFinder(recording_of(replace(recorded, upstream="up")), "up/judge", bench.context).ask()
    assert (opinion.failure, provider.seen[0].path) == (None, "/v1/messages")


def test_nothing_is_sent_for_an_estimate_or_over_the_budget(bench):
    provider = bench.serve(says('{"suspects": []}'))
    recording = failed_story().recording()
    with pytest.raises(PlayheadError, match="no price is known for judge"):
        SuspectFinder(recording, "up/judge", bench.context, budget=100).ask()

    bench.configure(PRICES)
    finder = SuspectFinder(recording, "up/judge", bench.context, budget=1)
    assert 0.5 < finder.estimate().cost_usd < 2
    with pytest.raises(PlayheadError, match="Raise --budget"):
        finder.ask()
    assert provider.seen == []
    assert SuspectFinder(recording, "up/judge", bench.context, budget=100).ask().cost_usd == pytest.approx(0.11)


def test_redaction_and_a_routes_boundary_hold_for_the_judge(bench):
    provider = bench.serve(says('{"suspects": []}'))
    bench.configure("redact.patterns = ['Rome', 'wrong card']")
    SuspectFinder(failed_story().recording(), "up/judge", bench.context).ask()
    assert b"Rome" not in provider.seen[0].body
    assert b"wrong card" not in provider.seen[0].body

    bench.configure(
        'models.private = { upstream = "up", name = "m", tags = { region = "eu" } }\n'
        'routes = [{ name = "all", require = { region = "eu" }, candidates = ["private"] }]'
    )
    with pytest.raises(PlayheadError, match="the route 'all' requires region eu"):
        SuspectFinder(failed_story().recording(), "up/judge", bench.context)


def test_an_opinion_never_replaces_stronger_evidence():
    quote = Evidence(basis="judge", text="It looks wrong.")
    opinion = Explanation(run="r", step="b", basis="judge", summary="B.", evidence=(quote,), suspects=("b", "a"))
    contrast = Explanation(run="r", step="a", basis="contrast", summary="A.", suspects=("a",))
    merged = add_opinion(contrast, opinion)
    assert (merged.step, merged.basis, merged.summary) == ("a", "contrast", "A.")
    assert (merged.suspects, merged.evidence) == (("a", "b"), (quote,))
    assert add_opinion(Explanation(run="r", basis="replay", summary="No single step."), opinion).step is None
    assert add_opinion(Explanation(run="r", summary="No evidence."), opinion) == opinion
