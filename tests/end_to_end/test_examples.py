"""Each example agent, on its real SDK: recorded under `run` and through `serve`, and replayed offline."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

from support.http import JSON, PATIENCE, Upstream
from support.processes import KEY, Workspace
from support.provider import ANSWER, call, completion, model

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), KEY)
BASE_URL_VARIABLES = {
    "OPENAI_BASE_URL": "openai",
    "ANTHROPIC_BASE_URL": "anthropic",
    "GOOGLE_GEMINI_BASE_URL": "gemini",
}
ALL_REVIEWS_STARTED = threading.Barrier(3, timeout=PATIENCE)


class Expected(NamedTuple):
    """An example's last line of output, its run's status, and the run as `outline` describes it."""

    answer: str
    status: str
    outline: list[str]


EXPECTED = {
    "chain_with_gates": Expected(
        "Rome.",
        "recovered",
        ["sql-writer", "sql-writer after 1", "explainer", "sql runs at 1: False", "sql runs at 2: True"],
    ),
    "router": Expected("In five days.", "clean", ["model", "choose_desk after 1", "model"]),
    "fan_out": Expected("All fine.", "clean", ["model", "model", "model", "model", "3 of 3"]),
    "orchestrator": Expected(
        "Both are fine.",
        "clean",
        ["model", "delegate after 1", "delegate after 1", "model under 2", "model under 3", "model after 1"],
    ),
    "evaluator_optimizer": Expected("Wake by the sea.", "clean", ["model", "model", "model after 1", "model"]),
    "tool_loop": Expected(ANSWER, "clean", ["model", "get_weather after 1", "model after 1"]),
}


def scripted_provider(request):
    if b"get_weather" in request.body:
        return model(request)
    responders = {"completions": respond_as_chat, "responses": respond_as_responses, "messages": respond_as_anthropic}
    respond = responders.get(request.path.split("/")[-1], respond_as_gemini)
    return 200, JSON, respond(request.json)


def respond_as_chat(body):
    first = body["messages"][0]["content"]
    last = body["messages"][-1]["content"]
    if first.startswith("Write one SQLite"):
        return completion("SELECT city FROM bookings" if last.startswith("That failed") else "SELEKT 1")
    if first.startswith("Review"):
        ALL_REVIEWS_STARTED.wait()
        return completion(f"Fine: {last[-9:]}")
    return completion("Rome." if "rows" in last else "All fine.")


def respond_as_responses(body):
    is_orchestrator = "tools" in body
    if is_orchestrator and len(body["input"]) == 1:
        calls = [call("delegate", {"question": f"What is {city} like?"}) for city in ("Porto", "Seville")]
        return {"output": [{"type": "function_call", "call_id": call["id"]} | call["function"] for call in calls]}
    content = [{"type": "output_text", "text": "Both are fine." if is_orchestrator else "Sunny."}]
    return {"output": [{"type": "message", "role": "assistant", "content": content}]}


def respond_as_anthropic(body):
    if "tools" in body:
        return {"content": [{"type": "tool_use", "id": "toolu_1", "name": "choose_desk", "input": {"desk": "billing"}}]}
    return {"content": [{"type": "text", "text": "In five days."}]}


def respond_as_gemini(body):
    is_editor = "APPROVED" in json.dumps(body["systemInstruction"])
    last = body["contents"][-1]["parts"][0]["text"]
    if is_editor:
        text = "APPROVED" if last == "Wake by the sea." else "Give one picture."
    else:
        text = "Wake by the sea." if "picture" in last else "The best holidays."
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}]}


def outline(run):
    """Describe each step, fan-out and gate of a run in a few words."""
    numbers = {step["id"]: step["n"] for step in run["steps"]}
    lines = []
    for step in run["steps"]:
        line = step["tool"]["name"] if step["tool"] else step["module"] or step["kind"]
        if step["parent"]:
            line += f" after {numbers[step['parent']]}"
        if step["spawned_by"]:
            line += f" under {numbers[step['spawned_by']]}"
        lines.append(line)
    lines += [f"{fan_out['finished']} of {len(fan_out['branches'])}" for fan_out in run["fan_outs"]]
    lines += [f"{gate['name']} at {numbers[gate['step']]}: {gate['ok']}" for gate in run["gates"]]
    return lines


@pytest.fixture(scope="module")
def provider():
    with Upstream(scripted_provider) as provider:
        yield provider


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("examples")) as workspace:
        yield workspace


@pytest.fixture(scope="module")
def serve(workspace, provider):
    urls = {"openai": f"{provider.url}/v1", "anthropic": provider.url, "gemini": provider.url}
    return workspace.serve(*(f"--upstream={name}={url}" for name, url in urls.items()))


def test_every_example_is_tested():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_is_recorded_alike_by_run_and_serve_and_replays_offline(workspace, provider, serve, name):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    expected = EXPECTED[name]

    printed = workspace.record(provider, *command).stdout
    run = serve.api("runs/last")
    assert Expected(printed.splitlines()[-1], run["status"], outline(run)) == expected

    labelled = f"http://127.0.0.1:{serve.port}/r/{name}"
    env = KEYS | {"PLAYHEAD_URL": labelled}
    env |= {variable: f"{labelled}/{upstream}" for variable, upstream in BASE_URL_VARIABLES.items()}
    assert workspace.spawn(command, env, stdout=subprocess.DEVNULL).wait(PATIENCE) == 0
    run = serve.api(f"runs/{name}")
    assert (run["status"], outline(run)) == (expected.status, expected.outline)

    request_count = len(provider.seen)
    assert workspace.cli("replay", "trip.jsonl", "--", *command).stdout == printed
    assert len(provider.seen) == request_count
