"""Puts keys and private text in every part of the traffic, and searches for them in all that Playhead writes."""

import base64
import contextlib
import gzip
import json
import re
import sys
import zipfile
from urllib.parse import quote

import pytest

from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from support.http import JSON, SSE, fetch, wait_for
from support.journals import everything_in
from support.processes import KEY
from support.provider import call, chunk, completion, question, sse

pytestmark = pytest.mark.slow
PLACES = "bearer x_api_key azure google query cookie set_cookie userinfo basic own mcp tool flag variable token webhook"
KEYS = {place: f"sk-9f{number:02d}e7c1b5a3{place.replace('_', '')}" for number, place in enumerate(PLACES.split())}
MAIL = "planted.person@example.com"
ACCOUNT = "ACC-73915284"
PRIVATE = f"{MAIL} has {ACCOUNT}"
SETTINGS = """
keyed = {{ url = "{url}", api_key_env = "OWN_KEY" }}
basic = {{ url = "{with_user}" }}
gone = {{ url = "{nowhere}?key={query}" }}
[models]
broken = {{ upstream = "keyed", name = "fail" }}
sound = {{ upstream = "keyed", name = "gpt-4o-mini" }}
[[routes]]
name = "both"
when = {{ model = "routed" }}
candidates = ["broken", "sound"]
retries = 0
[handoff]
webhook = "{url}/hook/{webhook}"
[redact]
presets = ["email"]
patterns = ['ACC-\\d{{8}}']
"""
AGENT = """
import json, os, sys, urllib.request, playhead

@playhead.tool
def look_up(who, api_key):
    raise ValueError(f"{who} was refused with {api_key} and {os.environ['SERVICE_TOKEN']}")

body = json.dumps({"model": "m", "messages": [{"role": "user", "content": " ".join(sys.argv)}]}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
playhead.check(sys.argv[1], False, os.environ["SERVICE_TOKEN"])
look_up(sys.argv[1], sys.argv[3])
"""


def provider(request):
    """Echo everything that it was sent: in an error, in its headers, and a few letters at a time."""
    echo = f"{request.path} {request.headers} {PRIVATE}"
    headers = {"set-cookie": f"id={KEYS['set_cookie']}", "x-account": ACCOUNT, "location": f"/next?key={KEYS['query']}"}
    if b"fail" in request.body:
        return 500, JSON | headers, {"error": {"message": echo}}
    if b'"stream"' in request.body:
        text = request.json["messages"][-1]["content"]
        words = [chunk(content=text[at : at + 3]) for at in range(0, len(text), 3)]
        return 200, SSE | headers, b"".join(sse(*words, chunk("stop"), "[DONE]"))
    if b"jsonrpc" in request.body:
        return 200, JSON, {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": request.text}]}}
    answer = completion(PRIVATE, [call("mail", {"to": MAIL, ACCOUNT: 1})])
    return 200, JSON | headers | {"content-encoding": "gzip"}, gzip.compress(json.dumps(answer).encode())


def plant(serve):
    """Send calls that have a key or private text in every header, URL and field that can hold one."""
    ours = {"x-playhead-token": KEYS["token"], "x-playhead-run": f"for {MAIL}", "x-playhead-module": ACCOUNT}
    ours |= {"x-playhead-tags": f"who={MAIL},{ACCOUNT}=1", "x-playhead-reason": PRIVATE}
    keyed = {"authorization": f"Bearer {KEYS['bearer']}", "x-api-key": KEYS["x_api_key"], "api-key": KEYS["azure"]}
    keyed |= {
        "x-goog-api-key": KEYS["google"],
        "cookie": f"a={KEYS['cookie']}",
        "x-who": MAIL,
        f"x-{MAIL.replace('@', '%40')}": "1",
    }
    text = " ".join([PRIVATE, *(KEYS[place] for place in PLACES.split()[:6]), KEYS["token"]])
    tools = [{"type": "function", "function": {"name": "mail", "description": PRIVATE}}]
    history = [
        {"role": "system", "content": PRIVATE},
        {"role": "assistant", "tool_calls": [call("mail", {"to": MAIL})]},
    ]
    history += [{"role": "tool", "content": f"Error: {PRIVATE}"}, {"role": "user", "content": text}]
    request_body = question(messages=history, tools=tools, user=MAIL)
    query = f"?key={KEYS['query']}&for={quote(MAIL)}"

    def post(path, body, headers=None):
        return serve.post(path, body, ours | (headers or {})).status

    for name in ("up", "keyed", "gone"):
        for body in (
            request_body,
            request_body | {"stream": True},
            request_body | {"model": "fail"},
            request_body | {"model": "routed"},
        ):
            post(f"/{name}/chat/completions{query}", body, keyed)
    escaped = json.dumps(request_body).replace("@", "\\u0040").encode()
    basic = base64.b64encode(f"me:{KEYS['basic']}".encode()).decode()
    server = {"type": "mcp", "server_url": "https://mcp.test", "headers": {"Authorization": f"Bearer {KEYS['mcp']}"}}
    rpc = {"name": "find", "arguments": {"who": MAIL, "api_key": KEYS["tool"]}}
    assert [
        post(f"/up/chat/completions{query}", gzip.compress(escaped), keyed | {"content-encoding": "gzip"}),
        post("/basic/chat/completions", question("fail")),
        post("/up/chat/completions", question("fail"), {"authorization": f"Basic {basic}"}),
        post(
            "/up/responses",
            {"model": "m", "input": PRIVATE, "prompt": {"variables": {"id": ACCOUNT}}, "tools": [server]},
        ),
        post("/up/v1/messages", question(PRIVATE, system=PRIVATE)),
        post("/up/models/m:generateContent", {"contents": [{"parts": [{"text": PRIVATE}]}]}),
        post(
            f"/up/people/{quote(MAIL)}",
            f"who={quote(MAIL)}".encode(),
            {"content-type": "application/x-www-form-urlencoded"},
        ),
        post("/up/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": rpc}),
        post("/_playhead/checks", {"name": ACCOUNT, "ok": False, "evidence": text}),
        post("/_playhead/handoffs", {"reason": text}),
        post(f"/{ACCOUNT}/x{query}", b""),
    ] == [200, 500, 500, 200, 200, 200, 200, 200, 204, 204, 404]


def crawl(serve):
    """Return every page that the dashboard links to, by path."""
    headers = {"authorization": f"Bearer {KEYS['token']}"}
    seen = {}
    todo = ["/", "/metrics", "/api/stats"]
    while todo:
        if (path := todo.pop()) not in seen:
            seen[path] = (reply := serve.get(path, headers)).body
            links = re.findall(rb'(?:href|data-[\w-]+)="(/(?!static)[^"#?]*)', reply.body)
            todo += [link.decode() for link in links]
    assert sum(path.endswith("/request") for path in seen) > 15
    return seen


def leaks(written):
    """Quote each secret that is in what was written, with its surroundings."""
    secrets = [*KEYS.values(), KEY, "planted.person", ACCOUNT[4:]]
    secrets += [base64.b64encode(f"me:{KEYS[place]}".encode()).decode() for place in ("basic", "userinfo")]
    found = []
    for place, data in written.items():
        lowered = data.lower()
        for secret in secrets:
            position = lowered.find(secret.encode().lower())
            if position >= 0:
                found.append(f"{place}: {data[max(0, position - 60) : position + 40]}")
    return "\n".join(found)


def files_in(workspace):
    found = {}
    for path in workspace.folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and path.name != "playhead.toml":
                found[path] = str(path).encode() + path.read_bytes()
    return found


def test_no_key_and_no_match_is_in_any_file_table_log_span_or_page(workspace, upstream, monkeypatch):
    up = upstream(provider)
    collector = upstream(lambda request: (200, {}, b""))
    with_user = up.url.replace("://", f"://me:{KEYS['userinfo']}@")
    workspace.configure(SETTINGS.format(url=up.url, with_user=with_user, nowhere=workspace.nowhere, **KEYS))
    env = {"PLAYHEAD_TOKEN": KEYS["token"], "OWN_KEY": KEYS["own"], "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    env |= {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    down = workspace.nowhere.replace("://", f"://me:{KEY}@")
    serve = workspace.serve("--upstream", f"up={up.url}", **env, PLAYHEAD_STORE_URL=down)
    plant(serve)
    command = [sys.executable, "-c", AGENT, PRIVATE, "--api-key", KEYS["flag"]]
    workspace.record(up, *command, options=["--tag", f"who={MAIL}"], exits=1, SERVICE_TOKEN=KEYS["variable"])
    written = {"the page of an outage": serve.get("/", {"authorization": f"Bearer {KEYS['token']}"}).body}
    written["doctor"] = workspace.cli("doctor", exits=1, **env, PLAYHEAD_STORE_URL=down).stdout.encode()
    serve.stop()
    written |= {f"{path}, before it was stored": data for path, data in files_in(workspace).items()}
    assert sum(len(data) for path, data in files_in(workspace).items() if "journal" in path.parts) > 50_000

    serve = workspace.serve("--upstream", f"up={up.url}", **env)
    serve.settle()
    [(run,)] = workspace.sql("SELECT id FROM runs WHERE exit_code IS NULL")
    workspace.cli("score", run, "--fail", "--name", ACCOUNT, "--note", f"{PRIVATE} {KEY}", OPENAI_API_KEY=KEY)
    workspace.cli("stop", run, "--note", PRIVATE)
    assert serve.post("/up/x", b"", {"x-playhead-token": KEYS["token"], "x-playhead-run": f"for {MAIL}"}).status == 400
    path = f"/api/runs/{quote(run, safe='')}/resolve"
    headers = {"authorization": f"Bearer {KEYS['token']}"}
    assert fetch(serve.dashboard_port, "POST", path, {"note": f"{PRIVATE} {KEYS['token']}"}, headers).status == 201
    written |= crawl(serve)
    written["show"] = workspace.cli("show", run).stdout.encode()
    workspace.cli("export", "--all", "-o", "all.zip")
    serve.stop()
    with zipfile.ZipFile(workspace.folder / "all.zip") as backup:
        written |= {name: backup.read(name) for name in backup.namelist()}
    written["spans"] = b"".join(request.body for request in collector.seen)
    written["webhook"] = wait_for(lambda: b"".join(one.body for one in up.seen if one.path.startswith("/hook/")))
    written |= files_in(workspace)
    with contextlib.closing(open_clickhouse(Home(workspace.home), Config())) as database:
        written["tables"] = everything_in(database)
    assert [
        place for place in ("spans", "webhook", "tables", "show") if b"playhead:redacted" not in written[place]
    ] == []
    assert not (found := leaks(written)), found
