"""Evaluators that run the user's own code: a Python function or a command."""

import json
from pathlib import Path

import pytest

from playhead.evals.evaluators.function_worker import _evaluate
from playhead.evals.evaluators.score import RunScore
from support.evaluators import WRONG_ANSWER, evaluate, evaluate_each, support_chat
from support.lab import PYTHON
from support.processes import KEY

# The user's first message is the code to run.
OBEDIENT = """
import os, sys, time
from playhead import RunScore

def check(run):
    print("noise")
    return eval(run.user_turns[0])
"""


def evaluate_code(workspace, *expressions, more=""):
    (workspace.folder / "checks.py").write_text(OBEDIENT)
    recordings = [support_chat(expression).recording() for expression in expressions]
    settings = f'[evaluators.mine]\npython = "checks.py:check"\n{more}'
    return evaluate_each(workspace, settings, recordings, OPENAI_API_KEY=KEY)


def reply_to(tmp_path, statement):
    file = tmp_path / "checks.py"
    file.write_text(f"import sys\nfrom playhead import RunScore\nasync def check(run):\n    {statement}\n")
    return _evaluate(f"{file}:check", None)


@pytest.mark.parametrize(
    ("statement", "score"),
    [
        ("return False", RunScore(ok=False)),
        ("return 1", RunScore(value=1)),
        ("return RunScore(True, 'fine', 0.5, step=2)", RunScore(True, "fine", 0.5, 2)),
        ("return {'ok': False, 'note': 'rude'}", RunScore(False, "rude")),
        ("assert run, 'no run'", RunScore(False, "no run")),
    ],
)
def test_what_a_function_may_return(tmp_path, statement, score):
    assert reply_to(tmp_path, statement).score == score


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("pass", "returned None"),
        ("return 'yes'", "returned 'yes'"),
        ("return float('nan')", "must be a number"),
        ("return RunScore(ok='no')", "Expected `bool"),
        ("return RunScore(note='hm')", "needs ok or value"),
        ("return {'passed': True}", "passed"),
        ("sys.exit(0)", "raised SystemExit"),
        ("{}['key']", "raised KeyError at line 4 of checks.py"),
        ("(", "could not be loaded"),
    ],
)
def test_nonsense_and_crashes_are_no_score(tmp_path, statement, error):
    reply = reply_to(tmp_path, statement)
    assert reply.score is None
    assert error in reply.error


def test_a_function_gets_the_run_in_a_process_that_is_reused(workspace):
    seen = "RunScore(False, str([run.text, run.answers[0], run.calls[0].name, os.environ['OPENAI_API_KEY']]), step=3)"
    first, second, third, ended = evaluate_code(workspace, seen, "os.getpid()", "os.getpid()", "os._exit(0)")
    assert first.note == str(["You are welcome!", WRONG_ANSWER, "get_policy", "[playhead:redacted]"])
    assert first.step
    assert (second.passed, second.as_scored("mine").value) == (None, third.value)
    assert ended.as_scored("mine") is None


@pytest.mark.slow
def test_the_evaluator_goes_on_after_a_hang_and_after_a_dead_process(workspace):
    expressions = ("time.sleep(600)", "0.5", "os.abort()", "0.4")
    results = evaluate_code(workspace, *expressions, more="pass_mark = 0.5\ntimeout_seconds = 10")
    assert [result.passed for result in results] == [None, True, None, False]
    assert results[0].note == "check had not returned after 10 s"


def test_a_command_gets_every_answer_and_the_whole_run(workspace):
    (workspace.folder / "check.py").write_text(
        "import json, os, sys\npath = os.environ['PLAYHEAD_RUN_FILE']\n"
        "json.dump([sys.stdin.read(), path, os.stat(path).st_mode, json.load(open(path))], open('seen.json', 'w'))\n"
        "print('wrong period'); sys.exit(1)"
    )
    result = evaluate(workspace, f"evaluators.mine.command = {json.dumps([*PYTHON, 'check.py'])}")
    assert (result.passed, result.note) == (False, "wrong period")
    stdin, path, mode, run = json.loads((workspace.folder / "seen.json").read_text())
    assert stdin == f"{WRONG_ANSWER}\n\nYou are welcome!"
    assert (mode & 0o777, Path(path).exists()) == (0o600, False)
    assert [entry["role"] for entry in run["conversation"]] == ["user", "assistant"] * 2
    assert run["steps"][1]["tool"]["name"] == "get_policy"


@pytest.mark.parametrize("code", ["1 / 0", "import time; time.sleep(600)"])
def test_a_broken_command_gives_no_verdict(workspace, code):
    settings = f"[evaluators.mine]\ncommand = {json.dumps([*PYTHON, '-c', code])}\ntimeout_seconds = 0.2"
    assert evaluate(workspace, settings).as_scored("mine") is None
