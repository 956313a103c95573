"""`playhead demo`, from start to finish."""

import os
import signal
import sys
from collections import Counter
from subprocess import DEVNULL

import pytest

from support.http import PATIENCE, wait_for
from support.processes import living

pytestmark = pytest.mark.slow


def test_the_demo_fills_a_home_of_its_own_once(workspace):
    interrupted = workspace.start(["demo", "--port", 0, "--dashboard-port", 0], stdout=DEVNULL, stderr=DEVNULL)
    wait_for(lambda: list(workspace.home.glob("demo/journal/*/*.log")))
    os.killpg(interrupted.pid, signal.SIGINT)
    wait_for(lambda: interrupted.poll() is not None and not living(interrupted.pid))

    demo, home = workspace.demo(), str(workspace.home / "demo")
    wait_for((workspace.home / "demo" / "demo-measured").exists, 20 * PATIENCE)
    [found] = demo.api("experiments")["experiments"]
    assert found["trials"] == 1200
    assert "simulation" in found["description"]
    assert {name: variant["verdict"] for name, variant in found["variants"].items()} == {
        "full": "baseline",
        **dict.fromkeys(("no-planner", "no-memory", "no-router"), "keep"),
        "no-reflection": "harmful",
        "no-reranker": "remove",
    }
    runs, everything = demo.api("runs?real=true")["runs"], demo.api("runs?limit=100&batches=false")["runs"]
    assert Counter(run["status"] for run in runs) == {"clean": 24, "recovered": 6, "degraded": 9, "failed": 7}
    assert {run["cause"]["kind"] for run in runs if run["cause"]} == {
        *("tool_error", "provider_error", "unanswered_call", "loop", "repeated_side_effect"),
        *("gate_failed", "refusal", "truncated", "failed_score", "limit", "bad_arguments"),
    }
    assert {run["tags"]["data"] for run in runs} == {"demo"}
    chats = [run for run in runs if run["user"]]
    assert (len(chats), [run["id"] for run in chats if not run["passed"]]) == (8, ["chat-07"])
    wrong_chat = demo.api("runs/chat-07")
    [blamed] = [step for step in wrong_chat["steps"] if step["id"] == wrong_chat["cause"]["step"]]
    assert "cancel for free" in blamed["text"]
    assert [score["unsure"] for score in demo.api("runs/chat-04")["scores"]] == [True]
    assert "Demo data" in demo.get("/").text
    assert sorted(path.name for path in workspace.home.iterdir()) == ["demo", "playhead.toml"]
    for run in runs:
        assert demo.get(f"/runs/{run['id']}").status == 200

    assert [(row["route"], row["fallbacks"]) for row in demo.api("stats")["routes"]] == [("stay-in-eu", 1)]
    assert [run["attention"]["kind"] for run in runs if run["stopped"]] == ["limit"]
    assert [tool["name"] for tool in demo.api("stats")["tools"] if tool["flagged"]] == ["book_hotel"]
    typo = demo.api("versions?module=travel-agent")["versions"][0]["id"]
    assert "+ Give hotel and nigths." in workspace.cli("versions", typo[:8], PLAYHEAD_HOME=home).stdout

    [crashed] = [run for run in runs if run["cause"] and run["cause"]["kind"] == "unanswered_call"]
    workspace.cli("replay", crashed["id"], "--", *crashed["command"], PLAYHEAD_HOME=home, exits=2)
    workspace.cli("replay", crashed["id"], "--allow-tool", "book_hotel", "--", *crashed["command"], PLAYHEAD_HOME=home)
    live = [sys.executable, "-m", "playhead.demo", "trip", "Book 2 nights in Turin."]
    assert "Grand Turin" in workspace.cli("run", "--", *live, PLAYHEAD_HOME=home).stdout
    assert (demo.stop(), living(demo.process.pid)) == (0, [])

    again = workspace.demo()
    assert len(again.api("runs?limit=100&batches=false")["runs"]) == len(everything) + 2
    assert "has its result" in again.log.read_text()


def test_the_demo_leaves_a_folder_that_is_not_its_own(workspace):
    (workspace.home / "demo").mkdir()
    (workspace.home / "demo" / "playhead.toml").write_text("# mine")
    assert "not the demo's" in workspace.cli("demo", "--port", 0, exits=2).stderr
