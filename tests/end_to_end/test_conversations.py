"""A chat agent's old conversations, replayed and compared through the command line."""

import json
import sys
from pathlib import Path

import pytest

from playhead.analysis.runs import step_numbers
from playhead.formats.tape import write_tape
from support.http import JSON
from support.provider import call, completion
from support.stories import Story

pytestmark = pytest.mark.slow

TURNS = ["Hi", "Où est order 77?", "How long does a refund take?", "Thanks"]
ANSWERS = {"Hi": "Hello!", "shipped": "It has shipped.", "Thanks": "You are welcome!"}
AGENT = """
import json, os, pathlib, sys, urllib.request
turns = pathlib.Path(os.environ["PLAYHEAD_TURNS"])
pathlib.Path("seen.json").write_text(json.dumps([str(turns), turns.stat().st_mode & 0o777]))
messages = [{"role": "system", "content": "Refunds take 30 days."}]
for turn in json.loads(turns.read_text()):
    messages.append({"role": "user", "content": turn})
    while messages[-1]["role"] != "assistant":
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
        for call in messages[-1].get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "shipped"})
sys.exit(int(os.environ.get("EXIT", 0)))
"""
COMMAND = ["--", sys.executable, "agent.py"]
CHECK = ["--check", "grep -q '30 days'"]


def support(request):
    last = request.json["messages"][-1]["content"]
    if "order" in last:
        return 200, JSON, completion(calls=[call("find_order", {"order": 77})])
    return 200, JSON, completion(ANSWERS.get(last, "It takes 30 days."))


def save_chat(folder, name):
    story = Story(name)
    talk = story.talk(TURNS[0], system="You give support.")
    talk.says("Hello!")
    talk.hears(TURNS[1])
    talk.uses("find_order", "shipped", order=77)
    talk.says("It has shipped.")
    for turn, answer in [(TURNS[2], "It takes 90 days."), (TURNS[3], "You are welcome!")]:
        talk.hears(turn)
        talk.says(answer)
    recording = story.recording()
    write_tape(recording, step_numbers(recording), folder / f"{name}.jsonl")


@pytest.fixture
def provider(workspace, upstream):
    server = upstream(support)
    prices = "prices.gpt-4o-mini = { input = 1000, output = 1000 }"  # each call costs $0.11
    (workspace.folder / "playhead.toml").write_text(f'upstreams.openai.url = "{server.url}"\n{prices}\n')
    (workspace.folder / "agent.py").write_text(AGENT)
    for name in "abc":
        save_chat(workspace.folder, name)
    return server


def configure(workspace, text):
    with (workspace.folder / "playhead.toml").open("a") as file:
        file.write(text)


def compare(workspace, *arguments, **more):
    done = workspace.cli("compare", "--report", "report.json", *arguments, **more)
    return json.loads((workspace.folder / "report.json").read_text()), done.stdout


def test_a_fork_shows_the_changed_answer_and_removes_the_turns(workspace, provider):
    done = workspace.cli("replay", "a.jsonl", "--model", "recorded", *COMMAND)
    assert "1 of its 4 answers changed" in done.stderr
    assert 'to turn 3, "How long does a refund take?"' in done.stderr
    assert [each["content"] for each in provider.seen[-1].json["messages"] if each["role"] == "user"] == TURNS
    path, mode = json.loads((workspace.folder / "seen.json").read_text())
    assert (mode, Path(path).exists()) == (0o600, False)


def test_a_diff_shows_the_changed_answer(workspace, provider):
    replay = workspace.cli("replay", "a.jsonl", "--model", "recorded")
    assert replay.stdout.split("\n\n") == ["Hello!", "It has shipped.", "It takes 30 days.", "You are welcome!\n"]
    diff = json.loads(workspace.cli("diff", "a.jsonl", "last", "--json").stdout)
    assert [(each["what"], each["b_text"]) for each in diff["partings"]] == [("text", "It takes 30 days.")]


def test_the_agent_keeps_to_the_budget_and_a_higher_one_does_the_rest(workspace, provider):
    arguments = ["a.jsonl", "b.jsonl", "c.jsonl", *CHECK]
    estimate, _ = compare(workspace, *arguments, "--dry-run", *COMMAND)
    assert (estimate["calls"], estimate["cost_usd"], provider.seen) == (15, pytest.approx(1.65), [])

    first, _ = compare(workspace, *arguments, "--budget", "1.12", *COMMAND, exits=3)
    assert first["spent_usd"] == pytest.approx(0.11 * len(provider.seen))
    assert (first["spent_usd"], first["counts"]["same"], first["unjudged"]) == (pytest.approx(0.99), 1, 2)

    rest, _ = compare(workspace, *arguments, "--budget", "9", *COMMAND)
    assert (rest["id"], rest["resumed"], len(provider.seen)) == (first["id"], 1, 19)
    assert (rest["success"]["candidate"]["hits"], rest["success"]["other"]["hits"]) == (3, 0)
    assert len(json.loads(workspace.cli("runs", "--tag", "arm=candidate", "--json").stdout)["runs"]) == 4


def test_a_tool_with_side_effects_stops_the_comparison_before_the_agent_runs(workspace, provider):
    configure(workspace, "tools.find_order.side_effects = true")
    assert "--allow-tool find_order" in workspace.cli("compare", "a.jsonl", *COMMAND, exits=2).stderr
    assert not (workspace.folder / "seen.json").exists()
    workspace.cli("compare", "a.jsonl", "--allow-tool", "find_order", *COMMAND)


def test_an_agent_that_crashes_is_different_and_left_out_of_success(workspace, provider):
    report, text = compare(workspace, "a.jsonl", *CHECK, *COMMAND, exits=1, EXIT="7")
    assert (report["counts"]["different"], report["success"], report["unjudged"]) == (1, None, 1)
    assert "the replay did not finish" in text


def test_an_evaluator_judges_both_sides_and_scores_the_replay(workspace, provider):
    (workspace.folder / "checks.py").write_text("def old(run):\n    return 'It takes 90 days.' in run.answers")
    configure(workspace, 'evaluators.old.python = "checks.py:old"')
    report, text = compare(workspace, "a.jsonl", "--model", "recorded", "--evaluator", "old", exits=1)
    assert (report["success"]["candidate"]["hits"], report["success"]["other"]["hits"]) == (0, 1)
    assert "Failed the check" in text
    scores = workspace.show(report["results"][0]["trial"]["replay"])["scores"]
    assert [(score["name"], score["ok"]) for score in scores] == [("old", False)]
    assert "Did you mean old" in workspace.cli("compare", "a.jsonl", "--evaluator", "olds", *COMMAND, exits=2).stderr
