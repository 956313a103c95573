"""`playhead evaluate`, and the evaluators of a running `playhead serve`."""

import json
import signal

import pytest

from support.http import JSON, PATIENCE, wait_for
from support.processes import Workspace, living
from support.provider import completion, question, says

pytestmark = pytest.mark.slow

CHECKS = """
import time
from pathlib import Path

def polite(run):
    with open("calls.log", "a") as log:
        print("called", file=log)
    while Path("hang").exists():
        time.sleep(0.02)
    return "please" in run.text

def broken(run):
    raise KeyError("a bug")
"""
POLITE = '[evaluators.polite]\npython = "checks.py:polite"\nidle_seconds = 0\n'
PASS = json.dumps({"reason": "Fine.", "quotes": ["please"], "step": 1, "verdict": "pass", "sure": True})


def echo(request):
    return 200, JSON, completion(request.json["messages"][-1]["content"])


@pytest.fixture
def start_serve(workspace, upstream):
    (workspace.folder / "checks.py").write_text(CHECKS)
    model = upstream(echo)
    return lambda: workspace.serve("--upstream", f"up={model.url}")


def chat(served, run, text):
    served.post("/up/chat/completions", question(text), {"x-playhead-run": run})


def scores(served, run):
    return [score["ok"] for score in served.api(f"runs/{run}")["scores"]]


def count_calls(workspace):
    log = workspace.folder / "calls.log"
    return len(log.read_text().splitlines()) if log.exists() else 0


def write_settings(workspace, text):
    (workspace.folder / "playhead.toml").write_text(text)


def test_serve_takes_up_a_new_evaluator_and_resumes_after_a_stop(workspace, start_serve):
    served = start_serve()
    chat(served, "old", "no")
    served.settle()
    assert len(living(served.process.pid)) == 2  # with no evaluator, there is no third process
    write_settings(workspace, POLITE)
    wait_for(lambda: "reloaded" in served.log.read_text())

    chat(served, "a", "no")
    assert wait_for(lambda: scores(served, "a")) == [False]
    chat(served, "a", "please")
    wait_for(lambda: scores(served, "a") == [True])

    (workspace.folder / "hang").touch()
    chat(served, "b", "please")
    wait_for(lambda: count_calls(workspace) == 3)
    assert (served.stop(), living(served.process.pid)) == (0, [])
    (workspace.folder / "hang").unlink()
    served = start_serve()
    assert wait_for(lambda: scores(served, "b")) == [True]
    assert (scores(served, "old"), count_calls(workspace)) == ([], 4)


def test_two_instances_on_one_store_score_each_run_once(workspace, upstream, server_url, tmp_path):
    judge = upstream(says(PASS))
    settings = f"""
upstreams.up.url = "{upstream(echo).url}"
upstreams.judge.url = "{judge.url}"
evaluators.fine = {{ judge = "Fine?", model = "judge/good", idle_seconds = 0 }}
"""
    with Workspace(tmp_path / "second") as second:
        instances = []
        for place in (workspace, second):
            write_settings(place, settings)
            instances.append(place.serve(PLAYHEAD_STORE_URL=server_url))
            instances[-1].settle()
        for run, served in zip("abcd", instances * 2, strict=True):
            chat(served, run, "please")
        instances[1].settle()
        wait_for(lambda: all(scores(instances[0], run) for run in "abcd"), 3 * PATIENCE)
        assert [served.stop() for served in instances] == [0, 0]
    assert len(judge.seen) == 4


def test_evaluate_scores_stored_runs_and_keeps_what_still_holds(workspace, start_serve):
    served = start_serve()
    chat(served, "a", "please")
    chat(served, "b", "no")
    served.stop()
    assert "[evaluators.NAME]" in workspace.cli("evaluate", exits=2).stderr
    write_settings(workspace, POLITE + '[evaluators.broken]\npython = "checks.py:broken"\n')

    [estimate, _] = json.loads(workspace.cli("evaluate", "--dry-run", "--json").stdout)["evaluators"]
    assert (estimate["runs"], count_calls(workspace)) == (2, 0)
    output = workspace.cli("evaluate", exits=1).stdout
    assert "run b failed polite" in output
    assert "broken gave no verdict on run b and 1 more: broken raised KeyError" in output
    assert workspace.show("b")["status"] == "failed"

    assert "2 earlier scores" in workspace.cli("evaluate", "--evaluator", "polite", exits=1).stdout
    assert count_calls(workspace) == 2
    workspace.cli("evaluate", "a", exits=3)
    assert count_calls(workspace) == 3
    workspace.cli("score", "a", "--name", "polite", "--pass")
    workspace.cli("score", "b", "--name", "polite", "--pass")
    [kept] = json.loads(workspace.cli("evaluate", "--evaluator", "polite", "--json").stdout)["results"]
    assert kept["run"] == "a"  # a person has reversed the other score
    assert "no evaluator 'polit'" in workspace.cli("evaluate", "--evaluator", "polit", exits=2).stderr


def test_evaluate_stays_within_its_budget_and_survives_an_interruption(workspace, start_serve, upstream, stalling):
    a_dollar = completion(PASS, model="good") | {"usage": {"prompt_tokens": 10**6, "completion_tokens": 0}}
    judge = upstream(stalling())
    served = start_serve()
    for run in "abcd":
        chat(served, run, "please")
    served.stop()
    write_settings(
        workspace,
        f"""
upstreams.judge.url = "{judge.url}"
prices.good = {{ input = 1.0, output = 1.0 }}
evaluators.fine = {{ judge = "Fine?", model = "judge/good" }}
""",
    )
    assert "about $0.00" in workspace.cli("evaluate", "--dry-run").stdout
    assert judge.seen == []

    interrupted = workspace.start(["evaluate", "--jobs", 1])
    wait_for(lambda: judge.seen)
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(PATIENCE) == 130

    judge.answer = lambda request: (200, JSON, a_dollar)
    rows = json.loads(workspace.cli("evaluate", "--budget", "2.5", "--json", exits=3).stdout)["results"]
    assert sorted(row["outcome"] for row in rows) == ["no_verdict", "no_verdict", "passed", "passed"]
    assert all("--budget" in row["reason"] for row in rows if row["outcome"] == "no_verdict")
    workspace.cli("evaluate")
    assert len(judge.seen) == 1 + 4
