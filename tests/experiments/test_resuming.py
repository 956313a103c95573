"""Budgets, interruptions, and what may change between two sittings."""

import contextlib
import os
import signal
import subprocess
import threading
from collections import Counter

import pytest

from playhead.evals.experiments.estimate import forecast_of
from playhead.evals.experiments.progress import ExperimentProgress, held
from playhead.evals.experiments.runner import ExperimentOptions
from playhead.schemas.errors import PlayheadError
from support.http import JSON, PATIENCE, wait_for
from support.lab import ABLATION, AGENT, PRICES, PYTHON, echo, kinds
from support.processes import living
from support.provider import completion, failing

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


def test_an_outage_stops_the_experiment_and_its_trials_run_again(lab):
    lab.provider.answer = lambda request: (echo if len(lab.provider.seen) <= 3 else failing(401))(request)
    lab.set_up(8)
    report = lab.run(jobs=1)
    assert (report.trials, report.exit_status, report.variants["full"].crashed) == (12, 3, 5)
    assert "the provider failed 10 trials in a row (401, it is down)" in report.warnings[0].message
    lab.provider.answer = echo
    report = lab.run()
    assert ([one.success_rate for one in report.variants.values()], len(lab.provider.seen)) == ([1, 1], 13 + 21)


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
    assert (len(lab.provider.seen), report.spent_usd > 0, report.complete) == (1, True, False)


def test_a_killed_experiment_takes_its_agents_with_it(lab):
    lab.set_up([{"then": "print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600)"}], "", "[variants.a]")
    process = lab.workspace.start(["experiment", "x.toml"], lab.env, stderr=subprocess.DEVNULL)
    agent = int(wait_for(lambda: (lab.folder / "pid").exists() and (lab.folder / "pid").read_text().strip()))
    process.kill()
    wait_for(lambda: not living(agent))


def test_two_files_of_settings_are_not_chosen_between_in_silence(lab):
    (lab.folder / "sub").mkdir()
    for name in ("playhead.toml", "sub/playhead.toml"):
        lab.write(name, PRICES)
    assert "Choose one with --config" in lab.workspace.cli("experiment", "sub/x.toml", exits=2).stderr


def test_one_process_at_a_time_runs_an_experiment(lab):
    lab.set_up(1)
    with held(lab.experiment()), pytest.raises(PlayheadError, match="another process is running"):
        lab.run()


def test_the_forecast_goes_by_what_has_run(lab):
    def forecast():
        found = forecast_of(
            experiment := lab.experiment(), ExperimentProgress(experiment, False), ExperimentOptions(jobs=1), []
        )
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


@pytest.mark.slow
def test_on_a_terminal_a_crash_is_told_above_the_bar(lab):
    lab.set_up([{"then": "1 / 0"}, {}])
    ours, theirs = os.openpty()
    env, shown = lab.env | {"TERM": "xterm", "COLUMNS": "72"}, b""
    process = lab.workspace.start(["experiment", "x.toml"], env, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # its end is an error
        while data := terminal.read(4096):
            shown += data
    assert process.wait(PATIENCE) == 0
    assert [text for text in ("━", "full crashed on task 1", "50% of 2") if text not in shown.decode()] == []
