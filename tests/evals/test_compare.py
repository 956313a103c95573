import sys

import pytest

from playhead.analysis.statistics import Differences
from playhead.evals.compare import CompareRunner
from playhead.evals.compare_plan import CompareOptions
from playhead.evals.compare_progress import ComparisonRunningError, list_unfinished
from playhead.evals.comparison import ComparedRun, ComparisonTrial, build_comparison
from playhead.journal.entries import EventEntry
from playhead.journal.writer import JournalWriter
from playhead.render.compare_text import format_comparison
from playhead.replay.report import VerdictCounts
from playhead.replay.run import create_agent, open_journal, replay_and_judge
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, new_id, now
from support.bench import Bench
from support.http import JSON
from support.lab import Lab
from support.provider import completion, failing, in_turns, says
from support.stories import BOOK, WEATHER, Story, trip

PRICES = "prices = { other = { input = 1000, output = 1000 }, gpt-4o-mini = { input = 2000, output = 2000 } }\n"


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)


def compare_runner(bench, recordings, **options):
    return CompareRunner(recordings, bench.options(model="up/other"), CompareOptions(**options), bench.context)


def questions(count):
    stories = [Story(f"run-{number}") for number in range(count)]
    for story in stories:
        story.talk(story.label).says("Yes")
    return [story.recording() for story in stories]


def agreeing(request):
    return 200, JSON, completion("Yes", model="other")


def test_every_run_is_counted_beside_the_control_and_the_check(bench):
    bench.configure(PRICES + "tools.book_hotel.side_effects = true")
    scripts = iter([in_turns(WEATHER, BOOK)] * 3 + [says("No")] + [in_turns([("refund", {})])])
    bench.serve(lambda request: next(scripts)(request))
    bench.serve(in_turns(WEATHER, BOOK), "openai")
    no_model = Story("d")
    no_model.hooked("note", {}, "ok")
    check = [sys.executable, "-c", "import sys; sys.exit(sys.stdin.read() != 'booked')"]
    comparison = compare_runner(
        bench, [trip("a"), trip("b"), trip("c"), no_model.recording()], control=True, check=check, jobs=1
    ).run(lambda: None)
    assert comparison.counts == VerdictCounts(1, 1, 2)
    assert comparison.control_counts == VerdictCounts(3, 0, 1)
    assert comparison.exit_status == 1
    assert comparison.agreement.rate == 0.25
    assert comparison.control.difference == -2 / 3
    assert comparison.unjudged == 2  # one could not start, and one stopped at the refund
    assert (comparison.success.candidate.hits, comparison.success.candidate.of) == (1, 2)
    assert comparison.success.other.hits == 2
    assert [(effect.run, effect.call.change) for effect in comparison.side_effects] == [("b", "removed")]
    assert comparison.tokens.runs == 2
    assert comparison.tokens.before == 660
    assert comparison.tokens.after == 440

    text = format_comparison(comparison)
    assert "Replayed 4 runs on up/other. 1 matched the recording. 1 did something different." in text
    assert "add --mock TOOL=TEXT" in text  # for the refund, which was never recorded


@pytest.mark.slow
def test_a_simulator_is_estimated_and_paid_for_and_its_verdicts_are_labelled(bench):
    bench.configure(PRICES)
    scripts = iter([in_turns([("book_hotel", {"city": "Oslo"})])] * 2 + [in_turns(WEATHER, BOOK)] * 3)
    provider = bench.serve(lambda request: next(scripts)(request))
    simulator = bench.serve(says("booked"), "sim")
    recordings = [trip("a"), trip("b")]
    options = bench.options(model="up/other", simulate=("tools",), simulator="sim/other")
    runner = CompareRunner(recordings, options, CompareOptions(budget=100, jobs=1), bench.context)
    assert runner.estimate().calls > compare_runner(bench, recordings).estimate().calls

    comparison = runner.run(lambda: None)
    assert [result.trial.simulated for result in comparison.results] == [True, False]
    assert (comparison.simulated, comparison.counts) == (1, VerdictCounts(same=1, different=1))
    assert len(simulator.seen) == 1
    paid_calls = len(provider.seen) + len(simulator.seen)
    assert comparison.spent_usd >= 0.11 * paid_calls - 1e-9
    text = format_comparison(comparison)
    assert "1 got a verdict that rests on simulated steps." in text
    assert text.count("[simulated] at step 1") == 1


def test_a_paired_difference_gets_the_same_interval_as_in_an_experiment():
    def compared_run(recorded_passed):
        trial = ComparisonTrial(verdict="same", reason="", passed=True, recorded_passed=recorded_passed)
        return ComparedRun("run", "", trial)

    results = [compared_run(False)] * 5 + [compared_run(True)] * 15
    comparison = build_comparison(
        results, id="", model="m", mode="loop", has_check=True, spent_usd=0, spent_is_a_bound=False, resumed=0
    )
    assert comparison.success.difference == 0.25
    assert comparison.success.interval == Differences.from_values([1] * 5 + [0] * 15).rate_interval()
    assert comparison.success.interval == pytest.approx((-0.01, 0.46), abs=0.005)


def test_a_check_that_crashes_gives_no_verdict(bench):
    bench.serve(agreeing)
    comparison = compare_runner(bench, questions(1), check=[sys.executable, "-c", "1 / 0"]).run(lambda: None)
    assert comparison.success is None
    assert comparison.unjudged == 1
    assert comparison.exit_status == 3


def test_the_estimate_sends_nothing_and_a_budget_needs_a_price(bench):
    provider = bench.serve(agreeing)
    unpriced = compare_runner(bench, questions(2), budget=1)
    with pytest.raises(PlayheadError, match="no price is known for other"):
        unpriced.check_budget(unpriced.estimate())
    bench.configure(PRICES)
    estimate = compare_runner(bench, questions(2)).estimate()
    assert estimate.calls == 2
    assert estimate.cost_usd == 0.22
    assert provider.seen == []


def test_the_budget_holds_even_against_the_longest_replies_and_a_higher_one_does_the_rest(bench):
    def longest(request):
        usage = {"prompt_tokens": 100, "completion_tokens": request.json["max_tokens"]}
        return 200, JSON, completion("Yes", model="other") | {"usage": usage}

    bench.configure(PRICES)
    provider = bench.serve(longest)
    first = compare_runner(bench, questions(8), budget=10, jobs=8).run(lambda: None)
    paid = sum(100 + request.json["max_tokens"] for request in provider.seen) / 1000
    assert 8 < paid <= 10
    assert first.spent_usd == pytest.approx(paid)
    assert first.counts == VerdictCounts(3, 0, 5)
    rest = compare_runner(bench, questions(8), budget=100).run(lambda: None)
    assert rest.id == first.id
    assert rest.resumed == 3
    assert rest.counts == VerdictCounts(8, 0, 0)
    assert len(provider.seen) == 8
    assert compare_runner(bench, questions(8)).replays_left == 8


def test_finished_runs_are_not_replayed_after_an_interruption(bench):
    def interrupt():
        if len(provider.seen) == 2:
            raise KeyboardInterrupt

    provider = bench.serve(agreeing)
    with pytest.raises(KeyboardInterrupt):
        compare_runner(bench, questions(5), jobs=1).run(interrupt)
    assert compare_runner(bench, questions(5), fresh=True).replays_left == 5
    assert compare_runner(bench, questions(5)).run(lambda: None).counts == VerdictCounts(5, 0, 0)
    assert len(provider.seen) == 5


def test_a_control_that_is_down_is_left_out_and_only_it_is_retried(bench):
    provider = bench.serve(agreeing)
    bench.serve(failing(401), "openai")
    comparison = compare_runner(bench, questions(2), control=True).run(lambda: None)
    assert comparison.control is None
    assert comparison.exit_status == 3
    assert "the control could not finish 2" in comparison.notes[1]
    assert compare_runner(bench, questions(1)).run(lambda: None).resumed == 0
    assert compare_runner(bench, questions(2), control=True).replays_left == 2
    assert len(provider.seen) == 3


def test_a_short_budget_finishes_whole_runs_and_reserves_for_every_choice(bench):
    bench.configure(PRICES.replace("2000", "1000"))
    provider = bench.serve(in_turns(WEATHER, BOOK))
    comparison = compare_runner(bench, [trip(name) for name in "abcd"], budget=0.9).run(lambda: None)
    assert comparison.counts == VerdictCounts(2, 0, 2)
    assert comparison.turn_agreement.hits == 6
    assert comparison.turn_agreement.of == 6
    assert len(provider.seen) == 6
    options = bench.options(model="up/other", parameters={"n": 4})
    CompareRunner(questions(1), options, CompareOptions(budget=1), bench.context).run(lambda: None)
    assert 100 + 4 * provider.seen[-1].json["max_tokens"] <= 1000


def test_redaction_makes_no_difference_and_reaches_no_file(bench, workspace):
    story = Story()
    story.talk("I am ada@example.com").says("Hello, ada@example.com")
    bench.configure('redact.presets = ["email"]')
    bench.serve(says("Hello, ada@example.com"))
    assert compare_runner(bench, [story.recording()]).run(lambda: None).counts.same == 1
    assert workspace.files_holding("ada@") == []


def test_replays_comparisons_and_experiments_work_but_record_nothing_when_the_journal_is_full(
    bench, workspace, upstream, caplog
):
    bench.configure("journal.max_mb = 1")
    bench.serve(agreeing)
    with JournalWriter(bench.context.home) as journal:
        journal.append(EventEntry(Event(new_id(), now(), None, "filler", {"text": "x" * 2**20})))
    agent = create_agent(questions(1)[0], bench.options(model="up/other"), bench.context)
    with open_journal(agent, bench.context, True) as journal:
        assert replay_and_judge(agent, journal).report.verdict == "same"
    assert compare_runner(bench, questions(1)).run(lambda: None).counts == VerdictCounts(1, 0, 0)
    lab = Lab(workspace, upstream)
    lab.set_up(1)
    assert lab.run().complete
    assert workspace.files_holding("chat.completion") == []
    assert caplog.text.count("at its cap of 1 MB") == 3


@pytest.mark.parametrize("ending", [lambda talk: talk.fails(500), lambda talk: talk.asks(*BOOK)])
def test_a_recording_that_did_not_finish_is_left_out_of_success(bench, ending):
    story = Story()
    ending(story.talk(tools=["book_hotel", "get_weather"]))
    bench.serve(agreeing)
    comparison = compare_runner(bench, [story.recording(), *questions(1)], check=["grep", "Yes"]).run(lambda: None)
    assert (comparison.success.candidate.of, comparison.success.other.hits, comparison.unjudged) == (1, 1, 1)
    assert "the recorded run did not finish" in format_comparison(comparison)


def test_a_judge_is_in_the_estimate_and_in_what_was_spent(bench):
    judgement = '{"reason": "Fine", "quotes": ["Yes"], "step": 1, "verdict": "pass", "sure": true}'
    bench.configure(PRICES + 'evaluators.done = { judge = "Is it done?", model = "judge/other" }')
    bench.serve(agreeing)
    judge = bench.serve(lambda request: (200, JSON, completion(judgement, model="other")), "judge")
    runner = compare_runner(bench, questions(1), evaluators=["done"], budget=100)
    assert runner.estimate().calls == 3
    comparison = runner.run(lambda: None)
    assert (len(judge.seen), comparison.spent_usd, comparison.success.candidate.hits) == (2, pytest.approx(0.33), 1)


@pytest.mark.parametrize("budget", [None, 100])
def test_a_rejected_call_costs_nothing_whatever_its_body(bench, budget):
    answers = iter(
        [lambda request: (503, {"content-type": "text/html", "retry-after": "0"}, b"<h1>Busy</h1>"), agreeing]
    )
    bench.configure(PRICES)
    bench.serve(lambda request: next(answers)(request))
    comparison = compare_runner(bench, questions(1), budget=budget).run(lambda: None)
    assert (comparison.counts.same, comparison.spent_text) == (1, "$0.11")


@pytest.mark.parametrize(("budget", "text"), [(None, "at least $0.11 for"), (100, "at least $0.11 and at most $4.")])
def test_a_call_of_unknown_cost_leaves_the_rest_as_a_lower_bound(bench, budget, text):
    answers = iter([completion("Yes", model="other"), completion("Yes", model="other") | {"usage": None}])
    bench.configure(PRICES)
    bench.serve(lambda request: (200, JSON, next(answers)))
    comparison = compare_runner(bench, questions(2), budget=budget, jobs=1).run(lambda: None)
    assert text in format_comparison(comparison)


def test_a_second_start_is_refused_while_the_first_runs_and_when_it_has_missed_progress(bench):
    def start_again():
        with pytest.raises(ComparisonRunningError):
            late.run(lambda: None)
        raise KeyboardInterrupt

    provider = bench.serve(agreeing)
    late = compare_runner(bench, questions(2))
    with pytest.raises(KeyboardInterrupt):
        compare_runner(bench, questions(2), jobs=1).run(start_again)
    with pytest.raises(PlayheadError, match="has just worked on this comparison"):
        late.run(lambda: None)
    assert len(provider.seen) == 1


def test_an_edit_with_a_redacted_text_is_not_saved_with_the_progress(bench, workspace):
    bench.configure('redact.presets = ["email"]')
    bench.serve(failing(401))
    options = bench.options(model="up/other", system="Be kind.\nWrite to ada@example.com")
    CompareRunner(questions(1), options, CompareOptions(), bench.context).run(lambda: None)
    [progress] = list_unfinished(bench.context.home.comparisons)
    assert (progress.runs, progress.plan.replay_options) == (["run-0"], None)
    assert workspace.files_holding("ada@") == []


@pytest.mark.slow
def test_a_provider_that_cannot_be_reached_costs_nothing(bench):
    options = bench.options(model="anthropic/other")  # the workspace points it at a closed port
    comparison = CompareRunner(questions(1), options, CompareOptions(), bench.context).run(lambda: None)
    assert (comparison.counts.inconclusive, comparison.spent_usd) == (1, 0)
