"""Trying a change: where it starts, what it is compared with, and what the counts allow it to claim."""

import itertools
import json
import re

import pytest

from playhead.evals.why.fix import FixOptions, FixTrial
from playhead.evals.why.fix_report import check_similar_run, estimate_difference, judge_difference
from playhead.evals.why.results import ScoredReplay
from playhead.render.fix_text import format_fix_estimate, format_fix_report
from playhead.replay.options import ReplayOptions
from playhead.replay.swap import Rewriter
from playhead.schemas.errors import PlayheadError
from playhead.schemas.why import Explanation
from playhead.wire.translation.cache import HistoryCache
from support.bench import Bench
from support.http import JSON
from support.provider import call, completion
from support.stories import Story, tool

CHECK = ["grep", "-q", "as asked"]
MOCK = '[[mock]]\ntool = "pay"\nresult = "paid"'
ASKED = (("Prefer gift cards.", "Use the card that is named."),)
ALWAYS_CREDIT = (("Prefer gift cards.", "Always use credit."),)


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)


def payment(label="failed", asked="credit", paid="gift", system="Prefer gift cards."):
    """Step 3 asks for the payment, which is step 4."""
    story = Story(label)
    talk = story.talk(f"Pay by {asked}", system=system, tools=["look", tool("pay", description="Pays.")])
    talk.uses("look")
    talk.uses("pay", "paid", card=paid)
    talk.says("Paid as asked." if asked == paid else "Paid otherwise.")
    return story


def cashier(request):
    """A model that does what its prompt and its tools' descriptions say."""
    text = request.body.decode()
    messages = request.json["messages"]
    asked = re.search(r"Pay by (\w+)", text)[1]
    results = sum(message["role"] == "tool" for message in messages)
    if results == 0:
        return 200, JSON, completion(calls=[call("look", {})])
    if results == 1:
        card = "gift"
        if "is named" in text or request.json["model"] == "better":
            card = asked
        elif "Always use credit" in text:
            card = "credit"
        return 200, JSON, completion(calls=[call("pay", {"card": card})])
    paid = json.loads(messages[-2]["tool_calls"][0]["function"]["arguments"])["card"]
    return 200, JSON, completion("Paid as asked." if asked == paid else "Paid otherwise.")


def trial(bench, similar=(), step=4, missing_tool=None, mocks=MOCK, budget=None, tries=4, **change):
    story = payment()
    step_id = story.run().steps[step - 1].id if step else None
    explanation = Explanation(run="failed", step=step_id, missing_tool=missing_tool, basis="contrast", summary="")
    options = FixOptions(check=CHECK, tries=tries, budget=budget)
    recordings = [other.recording() for other in similar]
    return FixTrial(story.recording(), explanation, bench.options(mocks, **change), recordings, options, bench.context)


@pytest.mark.parametrize(
    "change",
    [
        {"replacements": ASKED},
        {"descriptions": {"pay": "Pays with the card that is named."}},
        {"system": "Use the card that is named."},
        {"model": "openai/better"},
    ],
)
def test_a_change_that_helps_is_measured_against_replays_without_it(bench, change):
    provider = bench.serve(cashier, "openai")
    fix = trial(bench, **change)
    estimate = fix.estimate()
    progress = []
    report = fix.run(progress.append)

    assert (report.verdict, report.exit_status, report.from_step) == ("helps", 0, 3)
    assert report.summary == "The change helps this run: 4 of 4 replays passed with the change, and 0 of 4 without it."
    assert report.test.run in report.after.runs
    assert "not checked on other runs" in report.similar_summary
    assert (estimate.replays, estimate.expected.calls) == (8, len(provider.seen))
    assert progress[-1][:2] == (8, 8)
    assert "add --suite" in format_fix_report(report)


@pytest.mark.parametrize(
    ("answer", "number", "reason"),
    [
        ({"step": 3}, 3, "the deciding step"),
        ({"step": 4}, 3, "the model call that asked for step 4, the deciding step"),
        ({"step": None, "missing_tool": "pay"}, 1, "the start, because no one step left out the call to pay"),
        ({"step": None}, 1, "the start, because no deciding step is known"),
    ],
)
def test_the_report_says_where_the_replays_went_live(bench, answer, number, reason):
    bench.serve(cashier, "openai")
    report = trial(bench, replacements=ASKED, tries=1, **answer).run()
    assert (report.from_step, report.start, report.verdict) == (number, reason, "not_established")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "no change to try"),
        ({"replacements": ASKED, "mode": "steps"}, "Drop --mode"),
        ({"replacements": (*ASKED, ("prefer GIFT", "x"))}, "no request from step 3 on has “prefer GIFT”"),
        ({"replacements": (("typo", "x"),), "command": ("agent",)}, "no request from step 3 on has “typo”"),
        ({"replacements": (("Pays.", "Pays."),)}, "in its own place"),
        ({"descriptions": {"pya": "x"}}, "offers a tool 'pya'.*pay"),
        ({"descriptions": {"pay": "Pays."}}, "alters no request"),
        ({"system": "Prefer gift cards."}, "alters no request"),
        ({"model": "openai/gpt-4o-mini"}, "alters no request"),
    ],
)
def test_a_change_that_changes_nothing_is_refused_before_anything_is_sent(bench, change, message):
    provider = bench.serve(cashier, "openai")
    with pytest.raises(PlayheadError, match=message):
        trial(bench, **change)
    assert provider.seen == []


@pytest.mark.slow
def test_a_change_that_breaks_a_passing_run_harms_and_names_that_run(bench):
    bench.serve(cashier, "openai")
    similar = [
        payment("wants-gift", "gift", "gift"),
        payment("wants-credit", "credit", "credit"),
        payment("other-prompt", "gift", "gift", system="Be brief."),
        payment("other-standard"),
    ]
    fix = trial(bench, similar, replacements=ALWAYS_CREDIT)
    assert "up to 68 replays" in format_fix_estimate(fix.estimate(), None)
    report = fix.run()

    assert (report.verdict, report.exit_status, report.test) == ("harms", 1, None)
    assert report.summary.startswith("The change breaks 1 run that had passed. The change helps this run")
    assert {check.run: check.result for check in report.similar} == {
        "wants-gift": "broken",
        "wants-credit": "passes",
        "other-prompt": "unchecked",
        "other-standard": "unchecked",
    }
    assert "wants-gift: now fails: 0 of 10 replays passed with the change" in format_fix_report(report)


def test_replays_that_leave_the_recording_prove_nothing_and_say_what_would(bench):
    bench.serve(cashier, "openai")
    report = trial(bench, replacements=ASKED, mocks=None, tries=2).run()
    assert (report.verdict, report.difference, report.test) == ("not_established", None, None)
    assert "--simulate tools" in report.notes[0]
    assert "unknown, because none of 2 replays got a verdict" in format_fix_report(report)


def test_a_simulated_result_is_labelled_and_its_model_is_no_part_of_the_change(bench):
    simulators = set()

    def answer(request):
        if "tools" in request.json:
            return cashier(request)
        simulators.add(request.json["model"])
        return 200, JSON, completion("paid")

    bench.serve(answer, "openai")
    report = trial(bench, model="openai/better", simulate=("tools",), mocks=None).run()
    assert (report.verdict, report.simulated, report.test.simulated) == ("helps", True, True)
    assert report.summary.endswith("That rests on simulated steps.")
    assert simulators == {"gpt-4o-mini"}


def test_a_trial_that_the_budget_stops_resumes_and_pays_for_nothing_twice(bench):
    provider = bench.serve(cashier, "openai")
    bench.configure('prices."*" = { input = 1000, output = 0 }')  # $0.10 for each call
    stopped = trial(bench, replacements=ASKED, budget=1).run()
    assert stopped.spent_usd <= 1
    assert stopped.unfinished
    assert "higher --budget" in stopped.notes[0]

    resumed = trial(bench, replacements=ASKED, budget=10)
    assert resumed.estimate().replays == stopped.unfinished
    report = resumed.run()
    assert (report.verdict, report.unfinished) == ("helps", 0)

    calls = len(provider.seen)
    again = trial(bench, step=1, replacements=ASKED, budget=10)  # the explanation has changed since
    assert (again.run().test, len(provider.seen)) == (report.test, calls)
    again.finish()
    assert trial(bench, replacements=ASKED).estimate().resumed == 0


@pytest.mark.parametrize("change", [{"replacements": (("Pays", "Charges"),)}, {"descriptions": {"pay": "Charges."}}])
@pytest.mark.parametrize(
    ("api", "tools"),
    [
        ("openai-chat", [tool("pay", description="Pays.")]),
        ("openai-responses", [{"type": "function", "name": "pay", "description": "Pays."}]),
        ("anthropic", [{"name": "pay", "description": "Pays.", "input_schema": {}}]),
        ("gemini", [{"functionDeclarations": [{"name": "pay", "description": "Pays."}]}]),
    ],
)
def test_a_tools_description_can_be_changed_on_each_api(api, tools, change):
    edited = Rewriter(ReplayOptions(**change), HistoryCache()).apply_text_edits(api, {"tools": tools})
    assert json.dumps(edited["tools"]) == json.dumps(tools).replace("Pays.", "Charges.")


def replays(passed=0, failed=0, left=0, unfinished=0):
    kinds = [
        (ScoredReplay(passed=True), passed),
        (ScoredReplay(passed=False), failed),
        (ScoredReplay(left_recording=True), left),
        (ScoredReplay(unfinished=True), unfinished),
    ]
    return list(itertools.chain.from_iterable([replay] * count for replay, count in kinds))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (replays(10, 10), replays(20), "helps"),
        (replays(0, 2), replays(2), "not_established"),
        (replays(10, 10), replays(14, 6), "not_established"),
        (replays(10, 10), replays(1, 19), "harms"),
        (replays(0, 10, unfinished=10), replays(10, unfinished=10), "helps"),
        (replays(0, 10, left=10), replays(10, left=10), "not_established"),
    ],
)
def test_a_verdict_needs_more_than_chance_or_missing_verdicts_can_explain(before, after, verdict):
    assert judge_difference(estimate_difference(before, after)) == verdict


def test_the_interval_is_that_of_newcombes_example():
    assert estimate_difference(replays(48, 32), replays(56, 14)) == pytest.approx((0.0524, 0.3339), abs=0.0001)


def test_a_similar_run_that_is_flaky_anyway_is_not_blamed_on_the_change():
    assert check_similar_run("flaky", "", before=replays(7, 3), after=replays(5, 5)).result == "unclear"
