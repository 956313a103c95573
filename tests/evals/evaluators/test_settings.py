"""Mistakes in `[evaluators.NAME]`, and where its paths start."""

import pytest

from playhead.evals.evaluators.registry import create_evaluator
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import EvaluatorSettings
from support.evaluators import load


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("sample = 0.5", "needs one of judge, python and command"),
        ('python = "a.py:b", command = ["c"]', "has python and command"),
        ('judge = "Good?"', "no model"),
        ('judge = "task_complete", model = "openai/m"', "Did you mean task_completed"),
        ('python = "a.py:b", model = "openai/m"', "goes only with judge"),
        ('command = ["c"], pass_mark = 0', "goes only with python"),
        ('python = "checks.polite"', "FILE.py:FUNCTION"),
        ('command = "grep x"', "command has a wrong value"),
        ('command = ["c"], sample = 20', "sample has a wrong value"),
    ],
)
def test_a_malformed_evaluator_is_refused(workspace, keys, error):
    with pytest.raises(PlayheadError, match=f"evaluators.mine.*{error}"):
        load(workspace, f"evaluators.mine = {{ {keys} }}")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ('python = "gone.py:check"', "there is no file"),
        ('command = ["./gone"]', "no such program"),
        ('command = ["true"], cwd = "gone"', "there is no folder"),
        ('judge = "Good?", model = "gpt-5"', "UPSTREAM/MODEL"),
        ('judge = "Good?", model = "opnai/gpt-5"', "Did you mean openai"),
    ],
)
def test_what_is_missing_matters_only_to_a_command_that_uses_the_evaluator(workspace, keys, error):
    config = load(workspace, f"evaluators.mine = {{ {keys} }}")
    with pytest.raises(PlayheadError, match=f"evaluators.mine: .*{error}"):
        create_evaluator("mine", config, workspace.env, None)
    with pytest.raises(PlayheadError, match="Did you mean mine"):
        create_evaluator("mien", config, workspace.env, None)


def test_paths_start_at_their_own_file_and_a_project_replaces_a_whole_evaluator(workspace):
    workspace.configure('[evaluators]\na.python = "a.py:f"\nb = { judge = "Good?", model = "openai/m", sample = 0.1 }')
    config = load(workspace, 'evaluators.b.python = "b.py:f"')
    assert config.evaluators == {
        "a": EvaluatorSettings(python=f"{workspace.home}/a.py:f", cwd=str(workspace.home)),
        "b": EvaluatorSettings(python=f"{workspace.folder}/b.py:f", cwd=str(workspace.folder)),
    }
