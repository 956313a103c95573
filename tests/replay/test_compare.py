import random
import sys

import pytest

from playhead.analysis.statistics import clustered_share, paired_difference, resampled_ratio, wilson
from playhead.evals.compare import CompareOptions, CompareRunner
from playhead.journal.entries import EventEntry
from playhead.journal.writer import JournalWriter
from playhead.replay.report import CallCounts
from playhead.replay.run import play, prepared
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, new_id, now
from support.http import JSON
from support.lab import Lab
from support.provider import completion, failing, in_turns, says
from support.stories import BOOK, WEATHER, Story, trip

PRICES = "prices = { other = { input = 1000, output = 1000 }, gpt-4o-mini = { input = 2000, output = 2000 } }\n"


def comparer(bench, recordings, **terms):
    return CompareRunner(recordings, bench.plan(model="up/other"), CompareOptions(**terms), bench.surroundings)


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
    (no_model := Story("d")).hooked("note", {}, "ok")
    check = [sys.executable, "-c", "import sys; sys.exit(sys.stdin.read() != 'booked')"]
    found = comparer(
        bench, [trip("a"), trip("b"), trip("c"), no_model.recording()], control=True, check=check, jobs=1
    ).run(list)
    assert (found.counts, found.control_counts, found.exit_status) == (CallCounts(1, 1, 2), CallCounts(3, 0, 1), 1)
    assert (found.agreement.rate, found.control.difference, found.unjudged) == (0.25, -2 / 3, 1)
    assert (found.success.candidate.hits, found.success.other.hits) == (1, 3)
    assert [(one.run, one.call.change) for one in found.side_effects] == [("b", "removed")]
    assert (found.tokens.runs, found.tokens.before, found.tokens.after) == (2, 660, 440)


def test_a_checker_that_crashes_gives_no_verdict(bench):
    bench.serve(agreeing)
    found = comparer(bench, questions(1), check=[sys.executable, "-c", "1 / 0"]).run(list)
    assert (found.success, found.unjudged, found.exit_status) == (None, 1, 3)


def test_the_estimate_sends_nothing_and_a_budget_needs_a_price(bench):
    up = bench.serve(agreeing)
    unpriced = comparer(bench, questions(2), budget=1)
    with pytest.raises(PlayheadError, match="no price is known for other"):
        unpriced.check_budget(unpriced.estimate())
    bench.configure(PRICES)
    estimate = comparer(bench, questions(2)).estimate()
    assert (estimate.calls, estimate.cost_usd, up.seen) == (2, 0.22, [])


def test_the_budget_holds_even_against_the_longest_replies_and_a_higher_one_does_the_rest(bench):
    def longest(request):
        usage = {"prompt_tokens": 100, "completion_tokens": request.json["max_tokens"]}
        return 200, JSON, completion("Yes", model="other") | {"usage": usage}

    bench.configure(PRICES)
    up = bench.serve(longest)
    first = comparer(bench, questions(8), budget=10, jobs=8).run(list)
    paid = sum(100 + request.json["max_tokens"] for request in up.seen) / 1000
    assert (8 < paid <= 10, first.spent_usd, first.counts) == (True, pytest.approx(paid), CallCounts(3, 0, 5))
    rest = comparer(bench, questions(8), budget=100).run(list)
    assert (rest.id, rest.resumed, rest.counts, len(up.seen)) == (first.id, 3, CallCounts(8, 0, 0), 8)
    assert comparer(bench, questions(8)).to_do == 8


def test_an_interruption_costs_no_finished_run(bench):
    def interrupt():
        if len(up.seen) == 2:
            raise KeyboardInterrupt

    up = bench.serve(agreeing)
    with pytest.raises(KeyboardInterrupt):
        comparer(bench, questions(5), jobs=1).run(interrupt)
    assert comparer(bench, questions(5), fresh=True).to_do == 5
    assert (comparer(bench, questions(5)).run(list).counts, len(up.seen)) == (CallCounts(5, 0, 0), 5)


def test_intervals_have_their_known_values_and_a_width_when_all_agree():
    assert wilson(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert clustered_share([(5, 5)] * 3) == wilson(1, 3)
    assert paired_difference([(True, True)] * 8) == pytest.approx((-0.196, 0.196), abs=1e-3)
    assert (resampled_ratio([(1, 2)]), resampled_ratio([(1, 2), (2, 4)])) == (None, (0.5, 0.5))


def test_steps_that_agree_or_differ_together_count_as_one_run():
    draw = random.Random(1)
    intervals = [clustered_share([(10 * (draw.random() < 0.7), 10) for _ in range(30)]) for _ in range(60)]
    assert sum(low <= 0.7 <= high for low, high in intervals) >= 54


def test_a_control_that_is_down_is_no_win_and_only_it_is_asked_again(bench):
    up, _ = bench.serve(agreeing), bench.serve(failing(401), "openai")
    found = comparer(bench, questions(2), control=True).run(list)
    assert (found.control, found.exit_status, "the control could not finish 2" in found.notes[1]) == (None, 3, True)
    assert comparer(bench, questions(1)).run(list).resumed == 0
    assert (comparer(bench, questions(2), control=True).to_do, len(up.seen)) == (2, 3)


def test_a_short_budget_finishes_some_runs_and_counts_each_choice(bench):
    bench.configure(PRICES.replace("2000", "1000"))
    up = bench.serve(in_turns(WEATHER, BOOK))
    found = comparer(bench, [trip(name) for name in "abcd"], budget=0.9).run(list)
    assert (found.counts, found.turn_agreement.hits, found.turn_agreement.of, len(up.seen)) == (
        CallCounts(2, 0, 2),
        6,
        6,
        6,
    )
    plan = bench.plan(model="up/other", parameters={"n": 4})
    CompareRunner(questions(1), plan, CompareOptions(budget=1), bench.surroundings).run(list)
    assert 100 + 4 * up.seen[-1].json["max_tokens"] <= 1000


def test_redaction_makes_no_difference_and_reaches_no_file(bench, workspace):
    (story := Story()).talk("I am ada@example.com").says("Hello, ada@example.com")
    bench.configure('redact.presets = ["email"]')
    bench.serve(says("Hello, ada@example.com"))
    assert (comparer(bench, [story.recording()]).run(list).counts.same, workspace.files_holding("ada@")) == (1, [])


def test_a_full_journal_takes_no_call_of_a_replay_a_comparison_or_an_experiment(bench, workspace, upstream, caplog):
    bench.configure("journal.max_mb = 1")
    bench.serve(agreeing)
    with JournalWriter(bench.surroundings.home) as journal:
        journal.append(EventEntry(Event(new_id(), now(), None, "filler", {"text": "x" * 2**20})))
    replay = prepared(questions(1)[0], bench.plan(model="up/other"), bench.surroundings)
    assert play(replay, bench.surroundings, is_recorded=True).report.verdict == "same"
    assert comparer(bench, questions(1)).run(list).counts == CallCounts(1, 0, 0)
    (lab := Lab(workspace, upstream)).set_up(1)
    assert lab.run().complete
    assert (workspace.files_holding("chat.completion"), caplog.text.count("at its cap of 1 MB")) == ([], 3)
