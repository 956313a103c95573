"""Gates, scores and `reindex`, through real processes."""

import json
import subprocess
import sys

import pytest

import playhead
from support.http import JSON, PATIENCE, fetch
from support.processes import KEY
from support.provider import call, completion, question, says

pytestmark = pytest.mark.slow

AGENT = """
import json, os, urllib.request
def ask(messages):
    body = json.dumps({"model": "m", "messages": messages}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]
def book_hotel():
    if os.environ.get("CRASH"):
        raise RuntimeError("booking backend down")
    return "state=declined"
messages = [{"role": "user", "content": "Book"}]
while (message := ask(messages)).get("tool_calls"):
    messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": book_hotel()}]
"""


def booking(request):
    is_first = len(request.json["messages"]) == 1
    if is_first:
        return 200, JSON, completion(calls=[call("book_hotel", {"city": "Rome"})])
    return 200, JSON, completion("Booked")


def test_run_blames_a_crash_on_the_call_that_never_returned(workspace, upstream):
    message = workspace.record(upstream(booking), sys.executable, "-c", AGENT, exits=1, CRASH="1").stderr
    summary = message[message.index("\nrun ") :].splitlines()[1:4]
    assert " failed (exit 1): 1 model call, 1 tool call, " in summary[0]
    assert summary[1:] == [
        '  cause  step 2: book_hotel(city="Rome") never returned',
        "  stderr RuntimeError: booking backend down",
    ]


def test_settings_travel_with_the_run_and_reindex_applies_new_ones(workspace, upstream):
    workspace.record(upstream(booking), sys.executable, "-c", AGENT)
    before = workspace.show()
    numbers = [
        line["n"] for line in map(json.loads, (workspace.folder / "trip.jsonl").read_text().splitlines()) if "n" in line
    ]
    assert (before["status"], numbers) == ("clean", [1, 3])

    settings = workspace.folder / "playhead.toml"
    settings.write_text("[tools.book_hotel]\nerror_pattern = 'declined'\n[prices.'*']\ninput = 1\noutput = 1\n")
    serve = workspace.serve()
    assert "changed in 1" in workspace.cli("reindex").stderr
    after = serve.api("runs/last")
    assert (after["status"], after["cause"]["tool"], after["cost_usd"]) == (
        "degraded",
        "book_hotel",
        before["cost_usd"],
    )
    assert [step["id"] for step in after["steps"]] == [step["id"] for step in before["steps"]]

    assert " degraded: " in workspace.record(upstream(booking), sys.executable, "-c", AGENT).stderr
    settings.unlink()
    other = str(workspace.folder / "other")
    imported = workspace.cli("import", "trip.jsonl", "--json", PLAYHEAD_HOME=other)
    assert json.loads(imported.stdout)["status"] == "degraded"
    assert "read 1 run again; the status or cause changed in 0" in workspace.cli("reindex", PLAYHEAD_HOME=other).stderr


def test_a_check_does_nothing_outside_playhead_and_never_raises(workspace, monkeypatch, caplog):
    assert (playhead.check("gate", []), playhead.check("gate", "yes", object()), caplog.text) == (False, True, "")
    for url in (workspace.nowhere, "not a url"):
        monkeypatch.setenv("PLAYHEAD_URL", url)
        assert playhead.check("gate", True) is True
    assert caplog.text.count("was not recorded") == 2


def test_importing_playhead_for_a_check_loads_no_dependency(workspace):
    code = "import sys, playhead; playhead.check('a', 1); print({'msgspec', 'http.client'} & sys.modules.keys())"
    assert (
        workspace.spawn([sys.executable, "-c", code], stdout=subprocess.PIPE).communicate(timeout=PATIENCE)[0]
        == b"set()\n"
    )


def test_a_check_under_run_is_scrubbed_and_on_the_tape(workspace, upstream):
    code = "import os, playhead; playhead.check('auth', False, ValueError('bad key ' + os.environ['OPENAI_API_KEY']))"
    message = workspace.record(upstream(booking), sys.executable, "-c", AGENT + code).stderr
    assert "cause  step 3: the gate 'auth' failed: ValueError: bad key [playhead:redacted]" in message
    assert workspace.files_holding(KEY) == []
    assert '"kind":"check"' in (workspace.folder / "trip.jsonl").read_text()


def test_a_check_through_serve_finds_its_run_by_label_or_step(served, monkeypatch):
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{served.port}/")
    labelled = served.post("/openai/chat/completions", question("One"), {"x-playhead-run": "gated"})
    loose = served.post("/openai/chat/completions", question("Two"))
    playhead.check("长度", False, "too long \ud83d" + "x" * 10**6, run="gated")
    playhead.check("长度", True, step=loose.step)
    playhead.check("长度", True)
    assert served.api("runs/gated")["cause"]["step"] == labelled.step
    assert [gate["ok"] for gate in served.api(f"runs/{served.api(f'steps/{loose.step}')['run']}")["gates"]] == [True]
    assert [(gate["name"], gate["passed"], gate["checks"]) for gate in served.api("stats")["gates"]] == [("长度", 2, 3)]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("checks", b"name=a", 400, "not a JSON object"),
        ("checks", {"name": "a", "passed": True}, 400, "'passed' is not a field"),
        ("checks", {"name": "a", "ok": "false"}, 400, "Expected `bool`"),
        ("checks", {"name": "", "ok": True}, 400, "length >= 1"),
        ("check", {"name": "a", "ok": True}, 404, "POST /_playhead/checks"),
    ],
)
def test_a_wrong_check_is_refused(served, path, body, status, message):
    reply = served.post(f"/_playhead/{path}", body)
    assert reply.status == status
    assert message in reply.json["error"]["message"]


def test_a_score_from_the_api_or_the_terminal(workspace, upstream):
    serve = workspace.serve("--upstream", f"up={upstream(says('Oslo')).url}")
    serve.post("/r/a%2Fb/up/chat/completions", question())

    def post(body, run="a%2Fb", headers=JSON):
        return fetch(serve.dashboard_port, "POST", f"/api/runs/{run}/scores", body, headers)

    reply = post({"ok": False, "note": "<b>wrong</b> city", "value": 0.2})
    assert (reply.status, reply.json["status"], reply.json["passed"]) == (201, "failed", False)
    assert "&lt;b&gt;wrong" in serve.get("/runs/a%2Fb").text
    assert "cause  the run was scored as failed (0.2): <b>wrong</b> city" in workspace.cli("show", "last").stdout
    refused = post({"note": "x"}), post({"ok": True}, "nope"), post({"ok": True}, headers={"origin": "https://a.test"})
    assert [reply.status for reply in refused] == [400, 404, 403]

    assert "give --pass, --fail, --value or --remove" in workspace.cli("score", "last", exits=2).stderr
    assert "--value" in workspace.cli("score", "last", "--pass", "--value", "nan", exits=2).stderr
    assert json.loads(workspace.cli("score", "a/", "--pass", "--json").stdout)["status"] == "clean"
    workspace.cli("export", "last", "-o", "scored.jsonl")
    assert (workspace.folder / "scored.jsonl").read_text().count('"kind":"score"') == 2


def test_a_key_that_a_gate_quotes_from_an_error_is_not_stored_by_serve(workspace, upstream):
    refusing = upstream(lambda request: (401, JSON, {"error": {"message": f"Incorrect API key: {KEY}"}}))
    serve = workspace.serve("--upstream", f"up={refusing.url}")
    error = serve.post("/r/a/up/chat/completions", question(), {"authorization": f"Bearer {KEY}"}).text
    assert serve.post("/r/a/_playhead/checks", {"name": "answered", "ok": False, "evidence": error}).status == 204
    assert "Incorrect API key: [playhead:redacted]" in serve.api("runs/a")["gates"][0]["evidence"]
    too_long = iter([b'{"evidence": "', b"x" * 2**20, b'"}'])
    assert serve.post("/_playhead/checks", too_long).status == 413
