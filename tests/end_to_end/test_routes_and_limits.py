"""Routes, limits and handoffs through real processes and the store."""

import contextlib
import json
import subprocess
import sys

import pytest

from support.builders import CHAT
from support.http import JSON, begin, fetch, wait_for
from support.processes import EXAMPLE_AGENT, KEY
from support.provider import failing, model, question

pytestmark = pytest.mark.slow

ROUTES = """
[models]
first = { upstream = "a", name = "m-a" }
spare = { upstream = "b", name = "m-b" }
[prices]
m-b = { input = 10_000, output = 0 }
[[routes]]
name = "r"
when = { model = "auto" }
candidates = ["first", "spare"]
retries = 0
rest_seconds = 0
"""
AGENT = """
import json, os, sys, urllib.error, urllib.request, playhead

for turn in range(int(sys.argv[1])):
    body = json.dumps({"model": "auto", "messages": [{"role": "user", "content": f"Turn {turn}"}]}).encode()
    try:
        urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
playhead.handoff("please check")
"""


def settings(workspace, text, **upstreams):
    urls = "".join(f'{name} = {{ url = "{server.url}" }}\n' for name, server in upstreams.items())
    (workspace.folder / "playhead.toml").write_text(f"[upstreams]\n{urls}{text}")


def taking(request):
    return 200, JSON, {}


def test_serve_routes_counts_by_tag_and_reloads(workspace, upstream, stalling):
    a = upstream(lambda request: (failing(503) if b"hard" in request.body else model)(request))
    b, slow = upstream(model), upstream(waiting := stalling())
    settings(workspace, ROUTES, a=a, b=b, slow=slow)
    serve = workspace.serve()
    for tier in ("easy", "easy", "hard"):
        reply = serve.post(f"/r/{tier}/a{CHAT}", question(tier, model="auto"), {"x-playhead-tags": f"tier={tier}"})
    stats, step = serve.api("stats?by=tier"), serve.api(f"steps/{reply.step}")
    assert [
        (one["tag"], one["calls"], one["success_rate"], one["fallbacks"], one["cost_usd"]) for one in stats["routes"]
    ] == [
        ("easy", 2, 1, 0, None),
        ("hard", 1, 1, 1, 1),
    ]
    assert [(one["tag"], one["target"], one["success_rate"], one["cost_usd"]) for one in stats["targets"]] == [
        ("easy", "first", 1, None),
        ("hard", "first", 0, None),
        ("hard", "spare", 1, 1),
    ]
    assert 'name = "m-b"' in serve.api(f"policies/{step['route']['policy']}")["text"]
    assert "it fell back to &#39;spare&#39;" in serve.get("/runs/hard").text

    assert "0 of 3 model calls" in workspace.cli("route", "easy", "hard").stdout
    swapped = ROUTES.replace('["first", "spare"]', '["spare", "first"]')
    (workspace.folder / "new.toml").write_text(swapped)
    said = workspace.cli("route", "--since", "1h", "--config", "new.toml").stdout
    assert ("2 calls: first (m-a on a) → spare (m-b on b)" in said, len(a.seen), len(b.seen)) == (True, 3, 1)

    with contextlib.closing(begin(serve.port, "POST", f"/slow{CHAT}", question(), JSON)) as in_flight:
        wait_for(lambda: slow.seen)
        settings(workspace, swapped, a=a, b=b)
        wait_for(lambda: "reloaded" in serve.log.read_text())
        settings(workspace, ROUTES + "retrys = 1", a=a, b=b)
        wait_for(lambda: "The settings stay" in serve.log.read_text())
        waiting.let_go()
        assert in_flight.getresponse().status == 200
    assert serve.post(f"/a{CHAT}", question(model="auto")).json["model"] == "m-b"
    assert len(serve.api("policies")["policies"]) == 2


def test_a_person_is_told_and_acts_by_command_api_or_form(workspace, upstream):
    people, a, down = upstream(taking), upstream(model), upstream(failing(500))
    settings(workspace, f'[limits]\nrun_steps = 3\n[handoff]\nwebhook = "{people.url}"', a=a, down=down)
    serve = workspace.serve()

    def act(path, body, headers=JSON):
        return fetch(serve.dashboard_port, "POST", path, body, headers)

    def call(run="job-12"):
        return serve.post(f"/r/{run}/a{CHAT}", question()).status

    stuck, *_ = [serve.post(f"/down{CHAT}", question("Stuck")) for _ in range(3)]
    unlabelled = serve.post(f"/a{CHAT}", question("Refund"))
    serve.post("/_playhead/handoffs", {"reason": "<b>approve</b>", "step": unlabelled.step})
    assert [call() for _ in range(4)] == [200, 200, 200, 400]
    runs = [serve.api(f"steps/{reply.step}")["run"] for reply in (stuck, unlabelled)]
    wait_for(lambda: len(people.seen) == 3)
    told = {one.json["run"]: one.json for one in people.seen}
    assert [told[run]["kind"] for run in (*runs, "job-12")] == ["repeated_error", "handoff", "limit"]
    assert told["job-12"]["link"] == f"http://127.0.0.1:{serve.dashboard_port}/runs/job-12"
    assert "&lt;b&gt;approve" in serve.get(f"/runs/{runs[1]}").text

    assert act("/runs/job-12", b"action=resume&note=+", {}).status == 400
    assert act("/runs/job-12", b"action=resume&note=x", {"origin": "http://elsewhere.example"}).status == 403
    assert (act("/runs/job-12", b"action=resume&note=looks+%C3%B6k", {}).status, call()) == (303, 200)
    assert act(f"/api/runs/{runs[0]}/resolve", {"note": "an outage"}).json["attention"] is None
    assert [run["id"] for run in serve.api("runs?attention=true")["runs"]] == [runs[1]]
    assert act(f"/api/runs/{runs[1]}/stop", b"").json["id"] == runs[1]

    assert "whole label" in workspace.cli("stop", "job-1", exits=2).stderr
    workspace.cli("stop", "job-12", "--note", "enough")
    assert (call(), call("job-1")) == (400, 200)
    run = json.loads(workspace.cli("resolve", "job-12", "--note", "fine", "--resume", "--json").stdout)
    assert (run["stopped"], call()) == (False, 200)
    assert [one["note"] for one in serve.api("runs/job-12")["resolutions"]] == ["looks ök", "fine"]
    assert (serve.stop(), len(people.seen)) == (0, 3)


def test_routes_and_limits_apply_to_run_and_not_to_its_replay(workspace, upstream):
    people, a, b = upstream(taking), upstream(failing(503)), upstream(model)
    more = f'[limits]\nrun_steps = 2\n[handoff]\nwebhook = "{people.url}"\n'
    settings(workspace, ROUTES + more, a=a, b=b)
    agent = [sys.executable, "-c", AGENT]
    for turns, code, kind in ((1, 0, "handoff"), (3, 1, "limit")):
        said = workspace.record(a, *agent, str(turns), exits=code).stderr
        assert ("it needs a person" in said, people.seen[-1].json["kind"]) == (True, kind)
        sent = len(a.seen), len(b.seen), len(people.seen)
        workspace.cli("replay", "trip.jsonl", "--", *agent, str(turns))
        assert (len(a.seen), len(b.seen), len(people.seen)) == sent
    assert "cause  step 3: this run has made 2 model calls" in said
    imported = json.loads(workspace.cli("route", "trip.jsonl", "--json").stdout)
    assert (imported["total"], imported["changed"], len(people.seen), workspace.files_holding(KEY)) == (2, 0, 2, [])


def test_stop_reaches_the_private_proxy_of_a_command(workspace, upstream, stalling):
    a = upstream(stalling())
    command = ["run", "--", sys.executable, "-c", AGENT, "1"]
    process = workspace.start(command, {"OPENAI_BASE_URL": a.url}, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: a.seen)
    workspace.cli("stop", "last")
    assert "cause  step 1: a person stopped this run" in process.communicate()[1]
    assert "has ended" in workspace.cli("stop", "last", exits=2).stderr
    down = workspace.cli("stop", "job", PLAYHEAD_STORE_URL=workspace.nowhere)
    assert ("whole id" in down.stderr, '"job"' in (workspace.home / "orders.jsonl").read_text()) == (True, True)


def test_a_call_through_run_and_serve_is_routed_once(workspace, upstream):
    provider = upstream(model)
    (workspace.folder / "playhead.toml").write_text("""
        models = { eu = { upstream = "openai", name = "m-eu" }, us = { upstream = "openai", name = "m-us" } }
        routes = [{ name = "eu", when.tags.region = "eu", candidates = ["eu"] }, { name = "all", candidates = ["us"] }]
    """)
    serve = workspace.serve(f"--upstream=openai={provider.url}/v1")
    through = {"OPENAI_BASE_URL": f"http://127.0.0.1:{serve.port}/openai", "OPENAI_API_KEY": KEY}
    workspace.cli("run", "--tag", "region=eu", "--", *EXAMPLE_AGENT, **through)
    assert {request.json["model"] for request in provider.seen} == {"m-eu"}


def test_a_runs_tags_choose_the_route_in_a_fork_of_its_fork_too(workspace, upstream):
    provider = upstream(model)
    (workspace.folder / "playhead.toml").write_text("""
        models = { eu = { upstream = "openai", name = "m-eu" }, us = { upstream = "openai", name = "m-us" } }
        routes = [{ name = "eu", when.tags.region = "eu", candidates = ["eu"] }, { name = "all", candidates = ["us"] }]
    """)
    workspace.record(provider, *EXAMPLE_AGENT, options=["--tag", "region=eu"])
    live = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": KEY}
    for source, fork in (("trip.jsonl", "fork.jsonl"), ("fork.jsonl", "again.jsonl")):
        workspace.cli("replay", source, "--live-from", 1, "--save", fork, "--", *EXAMPLE_AGENT, **live)
    assert [request.json["model"] for request in provider.seen] == ["m-eu"] * 6
    assert workspace.show()["tags"] == {}
