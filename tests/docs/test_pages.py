"""The written pages agree with the code. tests/end_to_end/test_manual.py runs their examples."""

import json
import re
from typing import get_args, get_type_hints

import pytest
import typer

from playhead.cli.commands import build_app
from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.evals.experiments.file import read_experiment
from playhead.evals.experiments.report import CaveatKind
from playhead.evals.suites.file import load_cases
from playhead.replay.mocks import load_mocks
from playhead.schemas.runs import Run
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, StoreSettings
from playhead.session.environment import SDKS
from support.manual import FENCED, PAGES, ROOT, WRITTEN_PAGES, read_blocks

SOURCE_FILES = [path for path in (ROOT / "playhead").rglob("*") if path.suffix in (".py", ".sql", ".html", ".js")]
BLOCKS = [(page.stem, block) for page in WRITTEN_PAGES for block in read_blocks(page)]


def read_prose(path):
    return FENCED.sub("", path.read_text("utf-8"))


def read_section(page, heading):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[1]


def code_spans(text):
    return set(re.findall(r"`([^`]+)`", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_option_that_a_page_names_exists(page):
    known = {"--help", "--api-key", "--build-arg", "--env-file", "--strict"}  # mostly those of other programs
    known |= {"--full-trace", "--playhead-record", "--playhead-update"}  # pytest's
    app = typer.main.get_command(build_app())
    for command in (app, *app.commands.values(), *app.commands["keys"].commands.values()):
        for parameter in command.params:
            known.update(parameter.opts)
    spans = " ".join(code_spans(read_prose(page)))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", spans)) - known == set()


def test_every_environment_variable_is_documented():
    source = "".join(path.read_text("utf-8") for path in SOURCE_FILES)
    variables = set(re.findall(r"\bPLAYHEAD_[A-Z_]*[A-Z]\b", source))
    variables |= {f"PLAYHEAD_STORE_{key.upper()}" for key in StoreSettings.__struct_fields__}
    assert set(re.findall(r"`(PLAYHEAD_\w+)`", read_section("configuration.md", "Environment"))) == variables


@pytest.mark.parametrize(
    ("page", "heading", "names"),
    [
        ("connecting.md", "Client settings", [name for sdk in SDKS.values() for name in sdk.urls]),
        ("connecting.md", "Use another provider", BUILT_IN_UPSTREAMS),
        ("runs.md", "Status", get_args(get_type_hints(Run)["status"])),
        ("reference/reports.md", "playhead experiment", get_args(CaveatKind)),
    ],
)
def test_a_section_lists_every_value(page, heading, names):
    assert names
    assert set(names) - code_spans(read_section(page, heading)) == set()


@pytest.mark.parametrize("block", [pytest.param(block, id=name) for name, block in BLOCKS if block.language == "toml"])
def test_an_example_file_loads(tmp_path, monkeypatch, block):
    assert block.file, "start the block with a comment that names its file"
    monkeypatch.chdir(tmp_path)
    home = Home(tmp_path / "home")
    home.create()
    defaults = load_config(home, {})
    path = tmp_path / block.file.replace("$PLAYHEAD_HOME", "home")
    path.write_text(block.text, "utf-8")
    match path.name:
        case "playhead.toml":
            assert load_config(home, {}) != defaults
        case "mocks.toml":
            assert load_mocks(path).mock
        case "suite.toml":
            assert load_cases(path)
        case _:
            assert list(read_experiment(path).variants) == ["full", "no-hint", "small"]


def test_no_command_hides_in_a_block_that_is_not_run():
    for name, block in BLOCKS:
        assert block.language in ("sh", "console", "python", "js", "toml", "csv", "diff", "json", "sql", "text"), name
        if block.language == "text":
            assert not re.search(r"^(\$ |playhead [a-z])", block.text, re.MULTILINE), name
        if block.language == "js":
            assert block.file, name
        if block.language == "json":
            json.loads(block.text)


def find_anchors(path):
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_every_page_that_the_source_names_exists():
    source = "".join(path.read_text("utf-8") for path in SOURCE_FILES)
    assert [name for name in re.findall(r"docs/[\w/-]+\.md", source) if not (ROOT / name).exists()] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    text = readme.read_text("utf-8")
    assert [page.name for page in pages if f"]({page.relative_to(ROOT).as_posix()})" not in text] == []
