"""Suites and experiments that name evaluators."""

import json

import pytest

from support.evaluators import judges
from support.lab import PRICES, Lab
from support.processes import SMALL_AGENT
from support.provider import failing, model, one_by_one

pytestmark = pytest.mark.slow


def judge_settings(server):
    return f'upstreams.own.url = "{server.url}"\nevaluators.right = {{ judge = "Right?", model = "own/m" }}\n'


@pytest.fixture
def lab(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Lab(workspace, upstream)


def test_a_case_passes_only_on_a_sure_pass(workspace, upstream):
    agent = [*SMALL_AGENT, "Weather?"]
    workspace.record(upstream(model), *agent)
    passing = {"verdict": "pass", "quotes": ["Rome"]}
    server = upstream(one_by_one(judges(**passing), judges(**passing, sure=False), judges(), failing(400)))
    files = {
        "playhead.toml": judge_settings(server) + 'evaluators.same.python = "checks.py:same"',
        "checks.py": "def same(run): return run.verdict == 'same' and 'Rome' in run.answers[-1]",
        "suite.toml": f'command = {json.dumps(agent)}\nevaluators = ["same"]\n'
        + '[[case]]\ntape = "trip.jsonl"\nevaluators = ["right"]\n' * 4,
    }
    for name, text in files.items():
        (workspace.folder / name).write_text(text)
    workspace.cli("test", "suite.toml", "-j", 1, "--report", "report.json", exits=1)
    cases = json.loads((workspace.folder / "report.json").read_text())["cases"]
    assert [case["result"] for case in cases] == ["passed", "inconclusive", "failed", "inconclusive"]
    assert cases[2]["failures"][0].startswith("right failed: The policy says 90.")

    (workspace.folder / "playhead.toml").write_text("")
    assert "there is no evaluator 'same'" in workspace.cli("test", "suite.toml", exits=2).stderr


def test_a_trial_must_pass_its_check_and_its_evaluators_which_each_write_a_score(lab, upstream):
    lab.write("playhead.toml", PRICES + judge_settings(upstream(judges())))
    lab.set_up(1, 'evaluators = ["right"]', "[variants.full]")
    [trial] = lab.run(budget=5).results
    assert trial.passed is False
    scores = lab.workspace.show(trial.run)["scores"]
    assert {(score["name"], score["source"], score["ok"]) for score in scores} == {
        ("expected", "check", True),
        ("right", "evaluator", False),
    }


def test_a_trial_with_no_verdict_is_judged_later_without_running_again(lab, upstream):
    server = upstream(one_by_one(failing(400), judges(verdict="pass")))
    lab.write("playhead.toml", PRICES + judge_settings(server))
    lab.set_up(1, 'evaluators = ["right"]', "[variants.full]")
    lab.write("tasks.jsonl", '{"input": "task 1"}')
    assert lab.run().results[0].passed is None
    report = lab.run()
    assert (report.measured_by, report.results[0].passed, len(lab.asked())) == ("evaluators", True, 2)
    assert server.seen[0].body == server.seen[1].body


def test_a_trial_gets_its_turns_and_its_check_the_stdout_and_the_run(lab):
    task = {"turns": ["Hi", "Bye"], "then": "print(*json.load(open(os.environ['PLAYHEAD_TURNS'])))"}
    check = (
        "run = json.load(open(os.environ['PLAYHEAD_RUN_FILE']))\nprint(sys.stdin.read().split(), run['model_calls'])"
    )
    lab.set_up([task], variants="[variants.full]", check=check)
    assert lab.run().results[0].note == "['Hi', 'Bye', 'task', '1'] 2"
