"""Mistakes in an experiment's file, and the placeholders in its commands."""

import pytest

from playhead.evals.experiments.file import fill_placeholders, find_placeholder_in_code
from playhead.evals.experiments.tasks import Task
from playhead.schemas.errors import PlayheadError
from support.lab import ABLATION, PRICES


@pytest.mark.parametrize(
    ("settings", "variants", "cause"),
    [
        ("repaet = 2", ABLATION, "repaet is not a setting. Did you mean repeat?"),
        ('check = "grade.sh"', ABLATION, "check is run with no shell, so it is a list"),
        ('check = ["./absent"]', ABLATION, "there is no such program"),
        ('reset = ["sh", "-c", "rm {input}"]', ABLATION, "reset puts a task's text where it would be run"),
        ("", "", "there is no variant"),
        ("", '[variants.a]\nmodel = "nowhere/m"', "variant 'a': model nowhere/m: 'nowhere' is no upstream"),
        ("", '[variants.a]\nmocks = "absent.toml"', "variant 'a': cannot read"),
        ("", '[variants.a]\nenv = { "A=B" = "1" }', "variants.a has a variable that cannot be passed to a program"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_runs(lab, settings, variants, cause):
    lab.set_up(1, settings, variants)
    with pytest.raises(PlayheadError) as refusal:
        lab.experiment()
    assert cause in str(refusal.value)


def test_a_placeholder_is_filled_once_and_other_braces_stay():
    task = Task("1", None, {"input": "{id} $x", "id": 1, "Max Cost": [1]}, 2)
    words = ["{Input}", "--n={id}/{max cost}", "{{input}}", '{"a": {}}', "${HOME}", "x{3}"]
    assert fill_placeholders(words, task) == ["{id} $x", "--n=1/[1]", "{input}", '{"a": {}}', "${HOME}", "x{3}"]


@pytest.mark.parametrize(
    ("command", "is_code"),
    [
        (["{input}"], True),
        (["/bin/sh", "-c", "agent {input}"], True),
        (["env", "A=1", "bash", "-euo", "pipefail", "-lc", "agent '{input}'"], True),
        (["python3.12", "-u", "-c", "print('{input}')"], True),
        (["node", "-e", "go({input})"], True),
        (["ssh", "host", "agent", "{input}"], True),
        (["CMD.EXE", "/c", "agent", "{input}"], True),
        (["flock", "lock", "-c", "agent {input}"], True),
        (["runuser", "-l", "app", "-c", "agent {input}"], True),
        (["bash", "+x", "-O", "extglob", "-c", "-o", "pipefail", "agent {input}"], True),
        (["node", "--eval=go({input})"], True),
        (["perl", "-E", "say {input}"], True),
        (["python", "agent.py", "watch", "--mode", "cmd", "{input}"], False),
        (["sh", "-c", 'agent "$1"', "sh", "{input}"], False),
        (["bash", "agent.sh", "-c", "{input}"], False),
        (["python", "-m", "agent", "-c", "{input}"], False),
        (["python", "-c", "import sys; print(sys.argv)", "{input}"], False),
    ],
)
def test_a_task_is_never_put_where_it_would_be_run(command, is_code):
    assert bool(find_placeholder_in_code(command)) == is_code


def test_the_user_must_choose_between_two_settings_files(lab):
    (lab.folder / "sub").mkdir()
    for name in ("playhead.toml", "sub/playhead.toml"):
        lab.write(name, PRICES)
    assert "Choose one with --config" in lab.workspace.cli("experiment", "sub/x.toml", exits=2).stderr
