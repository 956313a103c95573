import random

import pytest

from playhead.evals.why.search import SearchEnding, StepSearch

STEPS = 30


def new_search(suspects=()):
    return StepSearch(range(STEPS, 0, -1), suspects)


def finish(search, verdict_at):
    """Answer the search's probes until it ends, and return the points that it probed."""
    probed = []
    while not search.ending():
        for point in search.choose_probes(4):
            search.observe(point, verdict_at(point))
            probed.append(point)
        assert len(probed) < 400
    return probed


def noisy(deciding, before, after, seed=1):
    dice = random.Random(seed)
    return lambda point: point < STEPS and dice.random() < (before if point <= deciding else after)


@pytest.mark.parametrize("deciding", [0, 1, 14, 28, 29])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0.5, 0), (0.8, 0.05)])
def test_the_last_point_from_which_replays_pass_is_found(deciding, before, after):
    search = new_search()
    probed = finish(search, noisy(deciding, before, after))
    assert search.ending() is SearchEnding.STEP
    assert search.rank()[0].last_passing == deciding
    assert min(probed.count(deciding), probed.count(deciding + 1)) >= 5


def test_a_right_suspect_is_probed_first_and_saves_replays():
    with_suspect = finish(new_search([7]), noisy(7, 1, 0))
    assert with_suspect[:2] == [7, 8]
    assert len(with_suspect) < len(finish(new_search(), noisy(7, 1, 0)))


def test_wrong_suspects_add_no_confidence_and_do_not_mislead():
    search = new_search([13, 25])
    assert search.rank() == new_search().rank()
    finish(search, noisy(12, 0.7, 0))
    assert search.rank()[0].last_passing == 12


def test_no_step_is_blamed_if_replays_from_the_start_fail_too():
    search = new_search([10])
    probed = finish(search, lambda point: False)
    assert search.ending() is SearchEnding.NO_STEP
    assert probed.count(0) >= 12


def test_a_scorer_that_passes_anything_by_chance_does_not_blame_the_last_step():
    search = new_search()
    dice = random.Random(1)
    finish(search, lambda point: dice.random() < 0.5)
    assert search.ending() is SearchEnding.ERRATIC_SCORER


def test_failures_show_nothing_beside_many_replays_without_a_verdict():
    search = new_search()
    dice = random.Random(1)
    finish(search, lambda point: None if point <= 10 and dice.random() < 0.5 else False)
    assert search.ending() is SearchEnding.TOO_FEW_VERDICTS


def test_a_run_of_one_call_can_be_searched():
    search = StepSearch([1])
    finish(search, lambda point: point == 0)
    assert (search.ending(), search.rank()[0].last_passing) == (SearchEnding.STEP, 0)


def test_a_rehearsal_keeps_to_the_limit_and_leaves_the_search_as_it_was():
    search = new_search([7])
    assert sum(search.rehearse(most_replays=6, round_size=4).values()) == pytest.approx(6)
    assert search.rank() == new_search().rank()
