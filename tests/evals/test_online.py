"""Which runs an evaluator scores, when it tries again, and how far a budget goes."""

import asyncio
from datetime import timedelta

from playhead.config.home import Home
from playhead.evals.online.budget import JudgeBudget
from playhead.evals.online.selection import AttemptHistory, hash_definition, is_in_sample, update_start_times
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.settings import Config, EvaluatorSettings
from support.builders import START

LATER = START + timedelta(minutes=5)


def test_a_sample_has_about_its_share_and_contains_every_smaller_one():
    def sampled(share):
        return {number for number in range(2000) if is_in_sample(f"run-{number}", EvaluatorSettings(sample=share))}

    assert sampled(0) == set()
    assert 340 < len(sampled(0.2)) < 460
    assert sampled(0.2) < sampled(0.5)
    assert len(sampled(1)) == 2000


def test_an_evaluator_keeps_its_start_until_it_selects_other_runs(tmp_path):
    def start_of(time, **settings):
        config = Config(evaluators={"polite": EvaluatorSettings(**settings)})
        return update_start_times(Home(tmp_path), config, time)["polite"]

    assert start_of(START, judge="Polite?", sample=0.1) == START
    assert start_of(LATER, judge="Was it polite?", sample=0.1) == START
    assert start_of(LATER, judge="Was it polite?", sample=1.0) == LATER


def test_no_evaluator_leaves_no_file(tmp_path):
    assert update_start_times(Home(tmp_path), Config(), START) == {}
    assert list(tmp_path.iterdir()) == []


def test_a_definition_changes_with_the_code_but_not_with_the_selection(tmp_path):
    code = tmp_path / "checks.py"
    code.write_text("one")
    before = hash_definition(EvaluatorSettings(python=f"{code}:polite"))
    assert hash_definition(EvaluatorSettings(python=f"{code}:polite", sample=0.5)) == before
    code.write_text("two")
    assert hash_definition(EvaluatorSettings(python=f"{code}:polite")) != before


def test_retries_come_later_and_later_and_then_end():
    failure = Evaluated("polite", "no_verdict", 1, retry_at=START)
    retries = [AttemptHistory([failure] * count, 1).plan_retry(START) for count in range(4)]
    assert retries[0] < retries[1] < retries[2]
    assert retries[3] is None


def test_the_instance_that_started_first_keeps_the_run_until_its_claim_expires():
    starts = [Evaluated("polite", "started", 1, instance=instance, retry_at=LATER) for instance in "ab"]
    history = AttemptHistory(starts, 1)
    assert (history.find_wait("a", START), history.find_wait("b", START)) == (None, LATER)
    assert history.find_wait("b", LATER) is None


def spend(budget, count, likely, most, actual):
    """Start many evaluations at once, and return how many the budget allows."""

    async def evaluate():
        reservation = await budget.reserve(likely, most)
        if reservation:
            await asyncio.sleep(0)
            budget.settle(reservation, actual)
        return reservation is not None

    async def evaluate_all():
        return sum(await asyncio.gather(*(evaluate() for _ in range(count))))

    return asyncio.run(evaluate_all())


def test_a_budget_is_used_up_to_its_ceiling():
    assert spend(JudgeBudget("--budget", 1.0), 20, likely=0.1, most=0.3, actual=0.1) == 10


def test_a_budget_holds_when_the_estimates_are_far_too_low():
    assert spend(JudgeBudget("--budget", 2.5), 20, likely=0.001, most=0.002, actual=1.0) == 2


def test_a_spent_budget_still_allows_a_free_model():
    assert spend(JudgeBudget("day_budget_usd", 1.0, spent=2.0), 3, likely=0.0, most=0.0, actual=0.0) == 3
