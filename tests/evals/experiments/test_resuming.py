"""Budgets, interruptions, and what may change before an experiment resumes."""

import contextlib
import os
import signal
import subprocess
import threading
from collections import Counter

import pytest

from playhead.evals.experiments.estimate import build_forecast
from playhead.evals.experiments.progress import ExperimentProgress, lock_experiment
from playhead.evals.experiments.runner import ExperimentOptions
from playhead.schemas.errors import PlayheadError
from support.http import JSON, PATIENCE, wait_for
from support.lab import ABLATION, AGENT, PRICES, PYTHON, echo, warning_kinds
from support.processes import living
from support.provider import completion, failing

pytestmark = pytest.mark.slow

ROUTE = 'models.a = { upstream = "openai", name = "m" }\n[[routes]]\nname = "all"\ncandidates = ["a"]\n'


def test_a_budget_ends_on_whole_pairs_and_a_higher_one_goes_on(lab):
    lab.write("playhead.toml", PRICES)
    lab.set_up(6)
    report = lab.run(budget=1.0)
    assert [variant.trials for variant in report.variants.values()] == [3, 3]
    assert report.spent_usd == 0.9
    assert report.exit_status == 3
    assert "a higher --budget" in report.warnings[0].message
    assert lab.run(budget=1.0).trials == 6
    report = lab.run(budget=1.8)
    assert report.complete is True
    assert report.resumed == 6
    assert report.spent_usd == 1.8
    assert len(lab.provider.seen) == 18


def test_a_trial_that_runs_away_is_cut_at_the_budget_and_is_no_failure(lab):
    lab.write("playhead.toml", PRICES)
    lab.set_up([{"then": "while True: ask('again')"}])
    report = lab.run(budget=0.55)
    assert report.trials == 0
    assert report.spent_usd == 0.5
    assert len(lab.provider.seen) == 5
    assert lab.run(budget=0.75).spent_usd == 0.7
    assert len(lab.provider.seen) == 7


def test_a_budget_needs_prices(lab):
    lab.set_up(3, variants='[variants.a]\nmodel = "openai/unheard-of"')
    with pytest.raises(PlayheadError, match="no price is known for unheard-of"):
        lab.run(budget=1)
    lab.set_up(3)
    lab.run(budget=1)
    assert len(lab.provider.seen) == 1
    assert "no price is known for m" in lab.runner.problem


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
    assert again.resumed == 0
    assert again.id != first.id
    assert bool(again.policy) == ("policy" in named)


def test_a_new_model_version_is_flagged_and_a_complete_experiment_starts_anew(lab):
    lab.set_up(2)
    first = lab.run(limit=1)
    lab.provider.answer = lambda request: (200, JSON, completion("x", model="m-2"))
    lab.set_up(2, "min_gain = 0.1\njobs = 2")
    report = lab.run()
    assert report.id == first.id
    assert report.min_gain == 0.1
    assert warning_kinds(report) == [("changed", None)]
    assert report.warnings[0].message == "the model version changed midway: m was answered by m and m-2"
    assert lab.run().resumed == 0
    assert len(lab.provider.seen) == 12


def test_an_outage_stops_the_experiment_and_its_trials_run_again(lab):
    lab.provider.answer = lambda request: (echo if len(lab.provider.seen) <= 3 else failing(401))(request)
    lab.set_up(8)
    report = lab.run(jobs=1)
    assert report.trials == 12
    assert report.exit_status == 3
    assert report.variants["full"].crashed == 5
    assert "the provider failed 10 trials in a row (401, it is down)" in report.warnings[0].message
    lab.provider.answer = echo
    report = lab.run()
    assert [variant.success_rate for variant in report.variants.values()] == [1, 1]
    assert len(lab.provider.seen) == 13 + 21


def test_a_call_that_is_cut_off_counts_for_its_input(lab, stalling):
    lab.write("playhead.toml", PRICES)
    stalled = stalling()
    lab.write("agent.py", f"import os\nopen('pid', 'w').write(str(os.getpid()))\n{AGENT}")

    def kill_the_agent(request):
        os.kill(int((lab.folder / "pid").read_text()), signal.SIGKILL)
        return stalled(request)

    lab.provider.answer = kill_the_agent
    lab.set_up(5)
    report = lab.run(budget=0.000001)
    assert len(lab.provider.seen) == 1
    assert report.spent_usd > 0
    assert report.complete is False


def test_a_killed_experiment_takes_its_agents_with_it(lab):
    lab.set_up([{"then": "print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600)"}], "", "[variants.a]")
    process = lab.workspace.start(["experiment", "x.toml"], lab.env, stderr=subprocess.DEVNULL)
    agent = int(wait_for(lambda: (lab.folder / "pid").exists() and (lab.folder / "pid").read_text().strip()))
    process.kill()
    wait_for(lambda: not living(agent))


def test_one_process_at_a_time_runs_an_experiment(lab):
    lab.set_up(1)
    with lock_experiment(lab.experiment()), pytest.raises(PlayheadError, match="another process is running"):
        lab.run()


def test_the_forecast_is_based_on_what_has_run(lab):
    def forecast():
        experiment = lab.experiment()
        found = build_forecast(experiment, ExperimentProgress(experiment, False), ExperimentOptions(jobs=1), [])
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
    assert "about $12.00, based on 1 recorded run of this agent" in done.stdout
    assert done.report["smallest_effect"] == 0.2
    assert done.report["tasks_to_remove"] == 72
    assert len(lab.provider.seen) == 2
    assert lab.cli("--allow-tool", "refund", "--limit", 1, exits=3).report["trials"] == 2


@pytest.mark.parametrize("how", ["waits", "twice", "killed"])
def test_an_interrupted_experiment_pays_again_only_for_a_trial_that_was_ended(lab, how):
    gate = threading.Event()

    def hold_the_third_call(request):
        if len(lab.provider.seen) == 3:
            gate.wait(PATIENCE)
        return echo(request)

    lab.provider.answer = hold_the_third_call
    lab.set_up(5, "jobs = 1", "[variants.lean]\nenv = { PLANNER = 0 }")
    process = lab.workspace.start(["experiment", "x.toml"], lab.env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)
    wait_for(lambda: len(lab.provider.seen) == 3)
    process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGINT)
    if how != "killed":
        next(line for line in process.stderr if b"under way" in line)
    if how == "twice":
        process.send_signal(signal.SIGINT)
    if how == "waits":
        gate.set()
    assert process.wait(PATIENCE) == (-9 if how == "killed" else 130)
    gate.set()
    report = lab.cli().report
    assert report["resumed"] == (3 if how == "waits" else 2)
    assert report["variants"]["lean"]["success_rate"] == 1
    assert sorted(Counter(lab.asked()).values()) == [1, 1, 1, 1, 1 if how == "waits" else 2]


def test_on_a_terminal_a_crash_is_reported_above_the_bar(lab):
    lab.set_up([{"then": "1 / 0"}, {}])
    controller, terminal = os.openpty()
    env = lab.env | {"TERM": "xterm", "COLUMNS": "72"}
    shown = b""
    process = lab.workspace.start(["experiment", "x.toml"], env, stdout=terminal, stderr=terminal)
    os.close(terminal)
    with contextlib.suppress(OSError), os.fdopen(controller, "rb", 0) as screen:  # its end is an error
        while data := screen.read(4096):
            shown += data
    assert process.wait(PATIENCE) == 0
    assert [text for text in ("━", "full crashed on task 1", "50% of 2") if text not in shown.decode()] == []
