"""Work that an earlier version began must resume. The pinned values are what commit e93ceed gives."""

import json

import pytest

from playhead.analysis.runs import step_numbers
from playhead.evals.experiments.experiment import Experiment
from playhead.evals.resume import fingerprint_edits, read_progress
from playhead.formats.tape import write_tape
from playhead.replay.options import ReplayContext
from playhead.replay.progress_file import append_progress
from support.stories import trip

# Nothing here sends a request, so the upstreams can have a fixed address that does not exist.
RELEASED_UPSTREAMS = ("openai", "anthropic", "gemini", "deepseek", "dashscope", "openrouter")
UPSTREAMS = "".join(f'upstreams.{name}.url = "http://provider.invalid"\n' for name in RELEASED_UPSTREAMS)
SETTINGS = """
upstreams.local = { url = "http://local.invalid", api = "openai-chat", max_concurrent = 2, queue_seconds = 5 }
models.small = { upstream = "local", name = "tiny", max_output = 99 }
limits = { run_steps = 9, run_cost_usd = 2 }
prices.tiny = { input = 1, output = 2.5, cached = 0.1 }
routes = [{ name = "all", candidates = ["small"] }]
"""
MOCKS = """
[[mock]]
tool = "get_weather"
when = { city = "Rome" }
sequence = ["sunny", { error = "down", delay_ms = 5 }]

[[mock]]
tool = "book_hotel"
error = "sold out"
raises = "TimeoutError"
nth = [1, 3]

[[fault]]
status = 429
nth = 2
"""
EXPERIMENT = """
command = ["echo", "{input}"]
tasks = "tasks.csv"
check = ["true"]
reset = ["true", "{id}"]
env = { SHARED = 1, FLAG = true }

[variants.plain]

[variants.switched]
env = { PLANNER = "0", DEPTH = 2 }

[variants.swapped]
model = "small"
only = ["planner"]
system = "system.txt"
replace = { "it's" = "é" }
set = { temperature = 0.5 }
mocks = "mocks.toml"
"""


@pytest.fixture
def folder(workspace, monkeypatch):
    files = {
        "home/playhead.toml": UPSTREAMS + SETTINGS,
        "mocks.toml": MOCKS,
        "system.txt": "Be brief.\n",
        "tasks.csv": "id,tier,input\n1,easy,café\n2,hard,tea\n",
        "x.toml": EXPERIMENT,
    }
    for name, text in files.items():
        (workspace.folder / name).write_text(text, "utf-8")
    monkeypatch.chdir(workspace.folder)
    return workspace.folder


def test_an_experiment_keeps_the_fingerprints_of_the_release(folder, workspace):
    experiment = Experiment(folder / "x.toml", ReplayContext(workspace.env))
    assert experiment.fixed_fingerprints() == {
        "the tasks": "b9991f11880c",
        "the routing policy": "f7a28f04a258",
        "the list of variants": "2abd56ca4fab",
        "the variant plain": "d4a298e01049",
        "the variant switched": "77a95eb3a1f7",
        "the variant swapped": "23b94109a02e",
        "the seed": "0",
        "the reset": "aa6e53882c50",
        "what measures success": "check exact",
    }
    assert experiment.watched_fingerprints() == {
        "the check": "b5bea41b6c62",
        "the timeout": "600",
        "the shared env": "509587020467",
        "the limits or the prices": "712cf38373a2",
        "an upstream's host": "a8bc0409c424",
    }


def test_edits_keep_the_fingerprint_of_the_release():
    edits = fingerprint_edits("Be brief.", [("a", "b")], {"temperature": 0})
    assert edits == "('Be brief.', [('a', 'b')], {'temperature': 0})"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--model local/tiny", "026442368c5c"),
        ("--model local/tiny --mode loop", "1b3432fcbf7b"),
        ("--model small --mode steps --system system.txt --replace a=b --set temperature=0.5", "4264d337398a"),
        ("--model small --only gpt* --mocks mocks.toml --mock a=b --ignore x+ --check true", "80c80b80c773"),
    ],
)
def test_a_comparison_finds_the_progress_file_of_the_release(folder, workspace, flags, name):
    recording = trip()
    write_tape(recording, step_numbers(recording), folder / "trip.jsonl")
    finished = {"run": "trip", "trial": {"verdict": "same", "reason": "", "replay": "r"}}
    append_progress(workspace.home / "comparisons" / f"{name}.jsonl", finished)
    workspace.cli("compare", "trip.jsonl", *flags.split(), "--dry-run", "--report", "report.json")
    assert json.loads((folder / "report.json").read_text())["resumed"] == 1


def test_a_line_that_was_cut_short_loses_no_other(tmp_path):
    path = tmp_path / "progress.jsonl"
    append_progress(path, {"n": 1})
    path.write_bytes(path.read_bytes() + b'\n{"n"')
    append_progress(path, {"n": 3})
    assert list(read_progress(path, dict)) == [{"n": 1}, {"n": 3}]
