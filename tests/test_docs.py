"""What the product has, the docs name."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import typer

import playhead
from playhead.analysis.routing.rehearsal import Place, Rehearsal, RehearsedCall
from playhead.cli.commands import build_app
from playhead.replay import report
from playhead.replay.comparing import report as comparing
from playhead.replay.comparing.comparer import Estimate
from playhead.replay.experiments import report as found
from playhead.replay.experiments.estimate import Forecast
from playhead.replay.experiments.file import ExperimentFile, Variant, read_experiment
from playhead.replay.judging import diff
from playhead.replay.matching.misses import Miss
from playhead.replay.mocks.file import Mock, ProviderFault, load_mocks
from playhead.replay.report import Report
from playhead.replay.suites.file import Case, load_cases
from playhead.replay.suites.runner import CaseResult, SuiteReport
from playhead.schemas import config, policy, routing, runs, stats
from playhead.schemas.config_file import load_config
from playhead.schemas.home import Home
from playhead.schemas.policy_text import PolicyUse

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def test_every_command_and_flag_is_documented():
    sections = dict(re.findall(r"## playhead (\w+)\n(.*?)(?=\n## |\Z)", page("commands"), re.DOTALL))
    commands = typer.main.get_command(build_app()).commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
        assert [flag for flag in flags if flag not in sections[name]] == []


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        (
            "configuration",
            [
                config.Upstream,
                config.Price,
                config.ProxySettings,
                config.StoreSettings,
                config.JournalSettings,
                config.RedactSettings,
                config.ToolSettings,
                config.FindingSettings,
                *(policy.Model, policy.Route, policy.Limits, policy.HandoffSettings),
            ],
        ),
        (
            "api",
            [
                runs.Run,
                runs.Step,
                runs.Finding,
                runs.Usage,
                runs.ToolUse,
                runs.PathLink,
                runs.FanOut,
                runs.Gate,
                runs.Score,
                *(runs.Attention, runs.Resolution, runs.Stop, PolicyUse),
                *(routing.StepRoute, routing.Candidate, routing.Attempt, routing.AttemptError),
            ],
        ),
        (
            "stats",
            [stats.Stats, stats.CauseStats, stats.ToolStats, stats.GateStats, stats.CallStats, stats.VersionDetail],
        ),
        ("stats", [stats.RouteStats, stats.TargetStats]),
        ("routing", [policy.When, Rehearsal, RehearsedCall, Place]),
        (
            "replay",
            [Report, Miss, report.PlayedStep, report.Divergence, report.ChangedCall, report.Figures, report.Repeats],
        ),
        ("live-replay", [diff.Diff, diff.Parting, diff.Side]),
        ("mocks", [Mock, ProviderFault]),
        (
            "compare",
            [Estimate, comparing.Comparison, comparing.Trial, comparing.Rate, comparing.Shift, comparing.Against],
        ),
        ("experiments", [ExperimentFile, Variant, Forecast]),
        (
            "experiment-reports",
            [found.ExperimentReport, found.VariantReport, found.Change, found.Flip, found.Caveat, found.Trial],
        ),
        ("testing", [Case, CaseResult, SuiteReport]),
    ],
)
def test_every_setting_and_field_is_documented(name, kinds):
    fields = [field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)]
    assert [field for field in fields if f"`{field}`" not in page(name)] == []


@pytest.mark.parametrize(
    ("name", "table"),
    [("configuration", "prices"), ("routing", "routes"), ("limits", "limits"), ("recording", "redact")],
)
def test_the_example_configuration_loads(tmp_path, monkeypatch, name, table):
    monkeypatch.chdir(tmp_path)
    home = Home(tmp_path)
    home.config.write_text(re.search(r"```toml\n(.*?)```", page(name), re.DOTALL)[1])
    assert getattr(load_config(home, {}), table) != getattr(config.Config(), table)


def test_the_example_mocks_and_suite_load(tmp_path):
    for name in ("mocks", "testing"):
        (tmp_path / name).write_text(re.search(r"```toml\n(.*?)```", page(name), re.DOTALL)[1])
    assert [len(mock.outcomes()) for mock in load_mocks(tmp_path / "mocks").mock] == [1, 3]
    assert [case.name for case in load_cases(tmp_path / "testing")] == ["books the warmer city"]


def test_the_example_experiment_loads_and_every_warning_is_explained(tmp_path):
    (tmp_path / "file").write_text(re.search(r"```toml\n(.*?)```", page("experiments"), re.DOTALL)[1])
    assert list(read_experiment(tmp_path / "file").variants) == ["full", "no-planner", "small"]
    assert [kind for kind in get_args(found.CaveatKind) if f"`{kind}`" not in page("experiment-reports")] == []


def test_the_python_api_is_documented():
    kinds = (playhead.Tape, playhead.Replay, playhead.Step, playhead.ToolCall)
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    names += list(inspect.signature(playhead.Tape.replay).parameters)[2:]
    assert [name for name in names if f"`{name}`" not in page("testing")] == []


def test_every_link_leads_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8"))
        assert [link for link in links if not (path.parent / link).exists()] == []
