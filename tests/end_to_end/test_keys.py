"""Keys with real processes: the SDKs and Playhead's own clients, several instances, an outage and a backup."""

import json
import subprocess
import sys

import pytest

from support.clickhouse_server import ClickHouseServer
from support.http import JSON, PATIENCE, Upstream, fetch, wait_for
from support.processes import KEY, SDK_AGENT, Workspace, support_program
from support.provider import ANSWER, model, question

pytestmark = pytest.mark.slow

TOKEN = "token-6b1f4d9a2c8e7035b6d1a4f9c2e8"
HOOKED = """
import playhead

@playhead.tool
def look(city):
    return "24C"

look("Rome")
playhead.check("polite", True)
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def create(workspace, name, *options):
    return json.loads(workspace.cli("keys", "create", name, *options, "--json").stdout)["key"]


def start(workspace):
    return workspace.serve(PLAYHEAD_TOKEN=TOKEN, UP_KEY=KEY)


def lend_key(workspace, provider):
    workspace.configure(f'up = {{ url = "{provider.url}/v1", api_key_env = "UP_KEY" }}\n')
    workspace.configure(f'other = {{ url = "{provider.url}", api_key_env = "UP_KEY" }}\n')


def status_with(serve, key):
    return serve.post("/up/chat/completions", question(), bearer(key)).status


class Team:
    """A server that holds the provider's key, and a sending key that was created before it started."""

    def __init__(self, workspace, provider):
        self.workspace = workspace
        self.provider = provider
        lend_key(workspace, provider)
        self.key = create(workspace, "shop-bot", "--project", "shop")
        self.serve = start(workspace)

    def url(self, run):
        return f"http://127.0.0.1:{self.serve.port}/r/{run}"

    def sdk_variables(self, run):
        urls = dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), f"{self.url(run)}/other")
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), self.key)
        return urls | keys | {"OPENAI_BASE_URL": f"{self.url(run)}/up"}

    def read_run(self, label):
        self.serve.settle()
        return self.serve.get(f"/api/runs/@shop:{label}", bearer(TOKEN)).json

    def post(self, path, body, key=TOKEN):
        return fetch(self.serve.dashboard_port, "POST", path, body, JSON | bearer(key))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("team")) as workspace, Upstream(model) as provider:
        yield Team(workspace, provider)


def execute(workspace, command, env, stdin="", exits=0):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = workspace.spawn(command, env, encoding="utf-8", **pipes)
    out, err = process.communicate(stdin, timeout=3 * PATIENCE)
    assert process.returncode == exits, err
    return out


@pytest.mark.parametrize("api", ["openai-chat", "anthropic", "gemini"])
def test_a_real_sdk_takes_a_key_as_its_api_key(team, workspace, api):
    team.provider.seen.clear()
    assert execute(workspace, [*SDK_AGENT, api, "stream"], team.sdk_variables(api)).strip() == ANSWER
    heads = [f"{seen.path} {seen.headers}" for seen in team.provider.seen]
    assert [(KEY in head, team.key in head) for head in heads] == [(True, False)] * 2
    assert team.read_run(api)["model_calls"] == 2
    assert team.workspace.files_holding(team.key) == []


def test_playhead_run_passes_a_key_on_to_the_server(team, workspace):
    env = team.sdk_variables("laptop") | {"PLAYHEAD_URL": team.url("laptop")}
    done = workspace.cli("run", "--save", "trip.jsonl", "--", *SDK_AGENT, "openai-chat", **env)
    assert done.stdout.strip() == ANSWER
    assert team.read_run("laptop")["model_calls"] == 2
    assert workspace.files_holding(team.key) == []


def test_the_hook_a_gate_and_the_mcp_shim_report_with_a_key(team, workspace):
    env = {"PLAYHEAD_URL": team.url("tools"), "PLAYHEAD_TOKEN": team.key}
    execute(workspace, [sys.executable, "-c", HOOKED], env)
    params = {"name": "release", "arguments": {"text": "a"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    shim = [sys.executable, "-m", "playhead", "mcp", "lines", "--", *support_program("line_server")]
    execute(workspace, shim, env, json.dumps(call) + "\n", exits=3)  # That server always exits with 3.
    run = team.read_run("tools")
    assert [step["tool"]["name"] for step in run["steps"] if step["kind"] == "tool"] == ["look", "release"]
    assert "polite" in json.dumps(run)


def test_an_admin_manages_only_the_keys_of_their_project(team):
    admin = team.post("/api/keys", {"name": "hr-lead", "role": "admin", "project": "hr"}).json["key"]
    created = team.post("/api/keys", {"name": "hr-bot", "day_budget_usd": 2.5}, admin)
    assert (created.status, created.json["project"], created.json["created_by"]) == (201, "hr", "hr-lead")
    assert status_with(team.serve, created.json["key"]) == 200

    listed = team.serve.get("/api/keys", bearer(admin))
    assert [key["name"] for key in listed.json["keys"]] == ["hr-lead", "hr-bot"]
    assert "phk_" not in listed.text
    assert team.post("/api/keys", {"name": "spy", "project": "shop"}, admin).status == 403
    assert team.post("/api/keys", {"name": "spy", "role": "root"}, admin).status == 400
    assert team.post("/api/keys/shop-bot/revoke", b"", admin).status == 404
    assert team.post("/api/keys", {"name": "more"}, team.key).status == 403
    assert team.serve.get("/api/keys", bearer(team.key)).status == 403

    assert team.post("/api/keys/hr-bot/revoke", b"", admin).json["revoked_at"]
    wait_for(lambda: status_with(team.serve, created.json["key"]) == 401)
    team.serve.settle()
    entries = team.serve.get("/api/audit", bearer(admin)).json["entries"]
    assert [(entry["by"], entry["action"]) for entry in entries if entry["target"] == "hr-bot"] == [
        ("hr-lead", "revoke_key"),
        ("hr-lead", "create_key"),
    ]


def test_a_backup_carries_keys_to_another_home(team, workspace):
    assert status_with(team.serve, team.key) == 200
    team.workspace.cli("export", "--all", "-o", workspace.folder / "backup.zip")
    assert "shop-bot" in workspace.cli("import", "backup.zip").stderr
    assert "shop-bot" in workspace.cli("keys", "list").stdout


def test_instances_share_keys_and_keep_them_through_an_outage_and_a_restart(tmp_path, upstream):
    provider = upstream(model)
    with ClickHouseServer(tmp_path / "server") as store, Workspace(tmp_path / "a") as a, Workspace(tmp_path / "b") as b:
        for workspace in (a, b):
            lend_key(workspace, provider)
            workspace.env["PLAYHEAD_STORE_URL"] = f"{store.url}/playhead"
        kept = create(a, "kept")
        leaked = create(a, "leaked")
        serve_a = start(a)
        serve_b = start(b)
        wait_for(lambda: status_with(serve_b, leaked) == 200)

        store.up = False
        serve_b.stop()
        serve_b = start(b)
        assert status_with(serve_b, kept) == 200
        assert "The change holds on this instance now" in a.cli("keys", "revoke", "leaked").stderr
        wait_for(lambda: status_with(serve_a, leaked) == 401)

        store.up = True
        wait_for(lambda: status_with(serve_b, leaked) == 401)
        assert status_with(serve_a, kept) == status_with(serve_b, kept) == 200
