"""Opt-in and slow: PLAYHEAD_TEST_MODEL_URL=http://127.0.0.1:8080/v1 names a server that speaks Chat Completions."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG
from support.builders import save_tape
from support.evaluators import support_chat
from support.processes import EXAMPLE_AGENT

URL = os.environ.get("PLAYHEAD_TEST_MODEL_URL")
WEAK_URL = os.environ.get("PLAYHEAD_TEST_WEAK_MODEL_URL")
MODEL = {"MODEL": os.environ.get("PLAYHEAD_TEST_MODEL", "local")}


@pytest.mark.skipif(not URL, reason="set PLAYHEAD_TEST_MODEL_URL to record and replay a real model")
def test_a_real_model_is_recorded_shown_and_replayed_without_it(workspace):
    live = MODEL | {"OPENAI_BASE_URL": WEAK_URL or URL, "OPENAI_API_KEY": "unused"}  # the weak one ends its loop
    recorded = workspace.cli("run", "--save", "trip.jsonl", "--", *EXAMPLE_AGENT, **live)

    serve = workspace.serve()
    run = serve.api("runs/last")
    assert (run["exit_code"], run["title"]) == (0, "What is the weather in Rome?")
    assert {finding["kind"] for finding in run["findings"]} <= {"truncated"}  # a small model may talk up to its limit
    assert [step["parent"] for step in run["steps"]] == [None, *(step["id"] for step in run["steps"][:-1])]
    for step in run["steps"]:
        assert step["text"] or step["tool_calls"]
        assert min(step["usage"]["input_tokens"], step["usage"]["output_tokens"], step["latency_ms"]) > 0
    assert run["title"] in serve.get(f"/runs/{run['id']}").text
    serve.stop()

    # The model's URL is on the tape, but a replay never uses it; here it is nowhere else.
    replayed = workspace.cli("replay", "trip.jsonl", "--report", "report.json", "--", *EXAMPLE_AGENT, **MODEL)
    report = json.loads((workspace.folder / "report.json").read_text("utf-8"))
    assert (replayed.stdout, report["verdict"], len(report["steps"])) == (recorded.stdout, "same", len(run["steps"]))


@pytest.mark.skipif(not URL, reason="set PLAYHEAD_TEST_MODEL_URL to swap a real model")
def test_one_call_is_the_same_through_each_api_and_different_on_a_weak_model(workspace):
    code = (
        "import openai, os; from support.sdk_agent import SCHEMA, TASK; openai.OpenAI().chat.completions.create("
        "model=os.environ['MODEL'], temperature=0, messages=[{'role': 'user', 'content': TASK}], tools=[{'type': "
        "'function', 'function': {'name': 'get_weather', 'description': 'Get the weather', 'parameters': SCHEMA}}])"
    )
    live = MODEL | {"OPENAI_BASE_URL": URL, "OPENAI_API_KEY": "unused", "PYTHONPATH": str(Path(__file__).parents[1])}
    workspace.cli("run", "--save", "call.jsonl", "--", sys.executable, "-c", code, **live)
    targets = [(URL, api, 0) for api in ("openai-chat", "openai-responses", "anthropic")]
    if WEAK_URL:
        targets.append((WEAK_URL, "openai-chat", 1))
    for url, api, exits in targets:
        (workspace.folder / "playhead.toml").write_text(f'upstreams.real = {{ url = "{url}", api = "{api}" }}')
        workspace.cli(
            "replay", "call.jsonl", "--model", f"real/{MODEL['MODEL']}", "--report", "report.json", exits=exits
        )
        report = json.loads((workspace.folder / "report.json").read_text("utf-8"))
        assert report["basis"] == "tool_calls"
        assert [call["change"] for call in report["changed_calls"]] == (["removed"] if exits else [])


@pytest.mark.skipif(
    not (URL and WEAK_URL), reason="set both PLAYHEAD_TEST_MODEL_URL and …_WEAK_MODEL_URL for an experiment"
)
def test_an_experiment_compares_two_real_models(workspace):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "experiment", workspace.folder, dirs_exist_ok=True)
    file = workspace.folder / "quiz.toml"
    file.write_text(
        file.read_text().replace("openai/gpt-4.1-nano", "weak/m").replace('"python"', json.dumps(sys.executable))
    )
    live = MODEL | {"OPENAI_BASE_URL": URL, "OPENAI_API_KEY": "unused"}
    options = ["--limit", 3, "-j", 1, "--json"]
    done = workspace.cli("experiment", file, f"--upstream=weak={WEAK_URL}", *options, exits=3, **live)
    full, lean, weak = json.loads(done.stdout)["variants"].values()
    assert [(one["trials"], one["crashed"], one["same_requests"]) for one in (full, lean, weak)] == [(3, 0, False)] * 3
    assert 0 < lean["mean_tokens"] < full["mean_tokens"]
    assert weak["models"] != full["models"]


@pytest.mark.skipif(not URL, reason="set PLAYHEAD_TEST_MODEL_URL to have a real model judge a run")
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_a_real_judge_gives_a_grounded_score_or_none(workspace, api):
    """A small model is a poor judge, so this does not ask that its verdict is right."""
    save_tape(support_chat().recording(), workspace.folder / "chat.jsonl")
    workspace.cli("import", "chat.jsonl")
    workspace.configure(f"""real = {{ url = "{URL}", api = "{api}" }}
[models]
small = {{ upstream = "real", name = "{MODEL["MODEL"]}", context = 4096, max_output = 300 }}
[evaluators]
supported = {{ judge = "claims_supported", model = "small", timeout_seconds = 300 }}
""")
    exit_code = workspace.start(["evaluate", "last"]).wait(600)

    runs = json.loads(workspace.cli("runs", "--json").stdout)["runs"]
    [judging] = [run for run in runs if JUDGE_TAG in run["tags"]]
    assert min(judging["usage"]["input_tokens"], judging["usage"]["output_tokens"]) > 0
    scores = workspace.show(judging["tags"][JUDGED_RUN_TAG])["scores"]
    assert [score["ok"] for score in scores] == {0: [True], 1: [False], 3: []}[exit_code]
    assert all(score["quotes"] or score["unsure"] for score in scores)
