"""Budgets, interruptions, and what may change between two sittings."""

import signal
import subprocess
import threading
from collections import Counter

import pytest

from playhead.replay.experiments.estimate import forecast_of
from playhead.replay.experiments.progress import Progress, held
from playhead.replay.experiments.runner import Terms
from playhead.schemas.errors import PlayheadError
from support.http import JSON, PATIENCE, wait_for
from support.lab import ABLATION, PRICES, PYTHON, echo, kinds
from support.provider import completion

ROUTE = 'models.a = { upstream = "openai", name = "m" }\n[[routes]]\nname = "all"\ncandidates = ["a"]\n'


def test_a_budget_ends_on_whole_pairs_and_a_higher_one_goes_on(lab):
    lab.write("playhead.toml", PRICES)
    lab.set_up(6)
    report = lab.run(budget=1.0)
    assert ([one.trials for one in report.variants.values()], report.spent_usd, report.exit_status) == ([3, 3], 0.9, 3)
    assert "a higher --budget" in report.warnings[0].message
    assert lab.run(budget=1.0).trials == 6
    report = lab.run(budget=1.8)
    assert (report.complete, report.resumed, report.spent_usd, len(lab.provider.seen)) == (True, 6, 1.8, 18)


def test_a_trial_that_runs_away_is_cut_at_the_budget_and_is_no_failure(lab):
    lab.write("playhead.toml", PRICES)
    lab.set_up([{"then": "while True: ask('again')"}])
    report = lab.run(budget=0.55)
    assert (report.trials, report.spent_usd, len(lab.provider.seen)) == (0, 0.5, 5)
    assert (lab.run(budget=0.75).spent_usd, len(lab.provider.seen)) == (0.7, 7)


def test_a_budget_needs_prices(lab):
    lab.set_up(3, variants='[variants.a]\nmodel = "openai/unheard-of"')
    with pytest.raises(PlayheadError, match="no price is known for unheard-of"):
        lab.run(budget=1)
    lab.set_up(3)
    lab.run(budget=1)
    assert (len(lab.provider.seen), "no price is known for m" in lab.runner.problem) == (1, True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda lab: lab.set_up(4), "the tasks"),
        (lambda lab: lab.write("playhead.toml", ROUTE), "the routing policy"),
        (lambda lab: lab.set_up(3, variants=ABLATION.replace('"0"', '"off"')), "the variant no-planner"),
        (lambda lab: lab.set_up(3, "seed = 2"), "the seed"),
    ],
)
def test_a_change_midway_is_refused(lab, change, named):
    lab.set_up(3)
    first = lab.run(limit=1)
    change(lab)
    with pytest.raises(PlayheadError, match=f"and {named} changed after 2 trials.*--fresh"):
        lab.run()
    again = lab.run(fresh=True, limit=1)
    assert (again.resumed, again.id != first.id, bool(again.policy)) == (0, True, "policy" in named)


def test_a_new_model_version_is_flagged_and_a_complete_experiment_starts_anew(lab):
    lab.set_up(2)
    first = lab.run(limit=1)
    lab.provider.answer = lambda request: (200, JSON, completion("x", model="m-2"))
    lab.set_up(2, "min_gain = 0.1\njobs = 2")
    report = lab.run()
    assert (report.id, report.min_gain, kinds(report)) == (first.id, 0.1, [("changed", None)])
    assert report.warnings[0].message == "the model version changed midway: m was answered by m and m-2"
    assert (lab.run().resumed, len(lab.provider.seen)) == (0, 12)


def test_one_process_at_a_time_runs_an_experiment(lab):
    lab.set_up(1)
    with held(lab.experiment()), pytest.raises(PlayheadError, match="another process is running"):
        lab.run()


def test_the_forecast_goes_by_what_has_run(lab):
    def forecast():
        found = forecast_of(experiment := lab.experiment(), Progress(experiment, False), Terms(jobs=1), [])
        return found.to_do, found.cost_usd, found.basis

    lab.write("playhead.toml", PRICES)
    lab.set_up(3)
    assert forecast() == (6, None, None)
    lab.run(limit=1)
    assert forecast() == (4, 0.6, "the trials so far")
    lab.run()
    assert forecast() == (6, 0.9, "the last time that this file ran")


def test_a_dry_run_calls_nothing_and_a_tool_with_side_effects_needs_its_flag(lab):
    lab.write("playhead.toml", PRICES + "tools.refund.side_effects = true")
    lab.set_up(30)
    assert "add --allow-tool refund" in lab.cli(exits=2).stderr
    task = {"PLAYHEAD_TASK": "{}", "PLAYHEAD_VARIANT": ""}
    lab.workspace.cli("run", "--", *PYTHON, "agent.py", "by hand", **lab.env, **task)
    done = lab.cli("--dry-run")
    assert "= 60 trials" in done.stdout
    assert "about $12.00, going by 1 recorded run of this agent" in done.stdout
    assert (done.report["smallest_effect"], done.report["tasks_to_remove"], len(lab.provider.seen)) == (0.2, 72, 2)
    assert lab.cli("--allow-tool", "refund", "--limit", 1, exits=3).report["trials"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["waits", "twice", "killed"])
def test_an_interrupted_experiment_pays_again_only_for_a_trial_that_was_ended(lab, how):
    gate = threading.Event()
    lab.provider.answer = lambda request: (len(lab.provider.seen) == 3 and gate.wait(PATIENCE), echo(request))[1]
    lab.set_up(5, "jobs = 1", "[variants.lean]\nenv = { PLANNER = 0 }")
    process = lab.workspace.start(["experiment", "x.toml"], lab.env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)
    wait_for(lambda: len(lab.provider.seen) == 3)
    process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGINT)
    if how != "killed":
        next(line for line in process.stderr if b"under way" in line)
        process.send_signal(signal.SIGINT) if how == "twice" else gate.set()
    assert process.wait(PATIENCE) == (-9 if how == "killed" else 130)
    gate.set()
    report = lab.cli().report
    assert (report["resumed"], report["variants"]["lean"]["success_rate"]) == (3 if how == "waits" else 2, 1)
    assert sorted(Counter(lab.asked()).values()) == [1, 1, 1, 1, 1 if how == "waits" else 2]
