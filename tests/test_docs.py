"""What the product has, the docs name. tests/end_to_end/test_manual.py runs their examples."""

import dataclasses
import inspect
import json
import re
from typing import get_args

import msgspec
import pytest
import typer

import playhead
from playhead.cli.commands import build_app
from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.evals import compare as comparing
from playhead.evals.compare import Estimate
from playhead.evals.experiments import report as found
from playhead.evals.experiments.estimate import Forecast
from playhead.evals.experiments.experiment import ExperimentFile, Variant, read_experiment
from playhead.evals.suites.file import Case, load_cases
from playhead.evals.suites.runner import CaseResult, SuiteReport
from playhead.policy.preview import Destination, PreviewedCall, RoutePreview
from playhead.replay import diff, report
from playhead.replay.matching.misses import Miss
from playhead.replay.mocks import Mock, ProviderFault, load_mocks
from playhead.replay.report import ReplayReport
from playhead.schemas import routing, runs, stats
from playhead.schemas import settings as config
from playhead.schemas import settings as policy
from playhead.schemas.events import PolicyUse
from playhead.session.environment import SDKS
from support.manual import FENCED, PAGES, ROOT, blocks_of

SOURCE = [path for path in (ROOT / "playhead").rglob("*") if path.suffix in (".py", ".sql", ".html", ".js")]
COMMANDS = typer.main.get_command(build_app()).commands
BLOCKS = [(path.stem, block) for path in PAGES for block in blocks_of(path)]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def section(name, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", page(name), re.DOTALL | re.MULTILINE)[1]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][a-z-]*|-[a-z](?=[ `]))", text))


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def test_every_command_is_documented():
    assert set(re.findall(r"^## playhead (\S+)$", page("commands"), re.MULTILINE)) == COMMANDS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_section_has_its_flags_and_no_others(name):
    assert flags_in(section("commands", f"playhead {name}")) == flags_of(COMMANDS[name])


def test_every_flag_that_a_guide_names_exists():
    known = {flag for command in COMMANDS.values() for flag in flags_of(command)}
    known |= {"--api-key", "--build-arg", "--env-file", "--require", "-c", "-m"}  # of other programs
    for path in PAGES:
        if path.stem not in ("development", "performance"):  # these are about other programs
            spans = re.findall(r"`([^`]+)`", FENCED.sub("", path.read_text("utf-8")))
            assert (path.name, flags_in("`".join([*spans, ""])) - known) == (path.name, set())


def keys_of(kind):
    """Those of a table, or of each table in a list or a dict."""
    while not isinstance(kind, msgspec.inspect.StructType):
        kind = getattr(kind, "value_type", None) or kind.item_type
    return {field.encode_name for field in kind.fields}


def test_every_setting_is_documented_under_its_table():
    documented, table = {}, None
    for first, keys in re.findall(r"^\|(?: `\[+(\w+)[^|]*)? ?\| (`[^|]+)\|", page("configuration"), re.MULTILINE):
        table = first or table
        documented.setdefault(table, set()).update(re.findall(r"`(\w+)`", keys))
    tables = msgspec.inspect.type_info(config.Config).fields
    assert documented == {table.encode_name: keys_of(table.type) for table in tables}


def test_every_variable_is_documented():
    source = "".join(path.read_text("utf-8") for path in SOURCE)
    own = set(re.findall(r"\bPLAYHEAD_[A-Z_]*[A-Z]\b", source))
    own |= {f"PLAYHEAD_STORE_{key.upper()}" for key in config.StoreSettings.__struct_fields__}
    assert set(re.findall(r"`(PLAYHEAD_\w+)`", section("configuration", "Environment"))) == own
    clients = section("connecting", "Each client")
    assert [name for sdk in SDKS.values() for name in sdk.urls if f"`{name}`" not in clients] == []


def test_every_built_in_upstream_is_documented():
    rows = re.findall(r"^\| `(\w+)` \| `(\S+)` \|$", section("connecting", "Other providers"), re.MULTILINE)
    assert dict(rows) == config.BUILT_IN_UPSTREAMS


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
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
            "api",
            [stats.Stats, stats.CauseStats, stats.ToolStats, stats.GateStats, stats.CallStats, stats.VersionDetail],
        ),
        ("api", [stats.RouteStats, stats.TargetStats]),
        ("routing", [policy.When]),
        ("reports", [RoutePreview, PreviewedCall, Destination, Forecast, CaseResult, SuiteReport]),
        (
            "reports",
            [
                ReplayReport,
                Miss,
                report.PlayedStep,
                report.Divergence,
                report.ChangedCall,
                report.RunFigures,
                report.Repeats,
            ],
        ),
        ("reports", [diff.Diff, diff.RunDifference, diff.Side]),
        ("replay", [Mock, ProviderFault]),
        (
            "reports",
            [
                Estimate,
                comparing.Comparison,
                comparing.ComparisonTrial,
                comparing.Rate,
                comparing.MetricRatio,
                comparing.RateDifference,
            ],
        ),
        ("experiments", [ExperimentFile, Variant]),
        (
            "reports",
            [
                found.ExperimentReport,
                found.VariantReport,
                found.MetricDelta,
                found.ChangedTask,
                found.Caveat,
                found.Trial,
            ],
        ),
        ("regressions", [Case]),
    ],
)
def test_every_field_is_documented(name, kinds):
    fields = [field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)]
    assert [field for field in fields if f"`{field}`" not in page(name)] == []


def test_every_warning_of_an_experiment_is_explained():
    assert [kind for kind in get_args(found.CaveatKind) if f"`{kind}`" not in page("experiments")] == []


def test_the_python_api_is_documented():
    kinds = (playhead.Tape, playhead.Replay, playhead.Step, playhead.ToolCall)
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    names += list(inspect.signature(playhead.Tape.replay).parameters)[2:]
    assert [name for name in names if f"`{name}`" not in page("regressions")] == []
    manual = "".join(path.read_text("utf-8") for path in PAGES)
    assert [name for name in playhead.__all__ if not re.search(rf"playhead\.{name}\b", manual)] == []


@pytest.mark.parametrize("block", [pytest.param(one, id=name) for name, one in BLOCKS if one.language == "toml"])
def test_an_example_file_loads(tmp_path, monkeypatch, block):
    assert block.file, "start the block with a comment that names its file"
    monkeypatch.chdir(tmp_path)
    home = Home(tmp_path / "home")
    home.create()
    (path := tmp_path / block.file.replace("$PLAYHEAD_HOME", "home")).write_text(block.text, "utf-8")
    match path.name:
        case "playhead.toml":
            with_it = load_config(home, {})
            path.unlink()
            assert with_it != load_config(home, {})
        case "mocks.toml":
            assert [len(mock.outcomes()) for mock in load_mocks(path).mock] == [1, 3]
        case "suite.toml":
            assert load_cases(path)
        case _:
            assert list(read_experiment(path).variants) == ["full", "no-planner", "small"]


def test_no_command_hides_in_a_block_that_is_not_run():
    for name, block in BLOCKS:
        assert block.language in ("sh", "python", "toml", "csv", "json", "sql", "text"), name
        if block.language == "text":
            assert not re.search(r"^(\$ |playhead [a-z])", block.text, re.MULTILINE), name
        elif block.language == "json":
            json.loads(block.text)


def anchors_of(path):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    lost = []
    for path in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                lost.append(f"{path.name}: {file}#{anchor}")
    assert lost == []


def test_every_page_that_the_source_names_exists():
    named = {name for path in SOURCE for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [path.name for path in pages if f"](docs/{path.name})" not in readme.read_text("utf-8")] == []
