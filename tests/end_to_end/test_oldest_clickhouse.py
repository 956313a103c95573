"""The migrations and the main queries on the oldest ClickHouse that is supported, which `make test-slow` installs."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote_plus

import pytest

from playhead.config.home import Home
from playhead.store.migrate import OLDEST_VERSION
from support.clickhouse_server import ClickHouseServer
from support.figures import check_figures
from support.http import wait_for
from support.journals import write
from support.provider import question, says
from support.site import failed_booking

pytestmark = pytest.mark.slow

ENGINE = Path(sys.prefix) / "oldest-clickhouse"
DOCTOR = ("doctor", "--offline", "--port", 0, "--dashboard-port", 0)
ROUTE = '[models]\none = { upstream = "openai", name = "m" }\n[[routes]]\nname = "all"\ncandidates = ["one"]\n'


@pytest.fixture
def oldest_server(workspace, tmp_path):
    """Point the workspace at a stand-in server that runs the oldest engine."""
    if not ENGINE.is_dir():
        pytest.skip("`make test-slow` installs the oldest engine")
    env = {"PYTHONPATH": f"{ENGINE}:{Path(__file__).parents[1]}"}
    command = [sys.executable, "-m", "support.clickhouse_server", tmp_path / "server"]
    server = workspace.spawn(command, env, stdout=subprocess.PIPE, text=True)
    workspace.env["PLAYHEAD_STORE_URL"] = f"{server.stdout.readline().strip()}/playhead"


def test_all_pages_and_commands_work_on_the_oldest_clickhouse(oldest_server, workspace, upstream):
    workspace.configure(ROUTE)
    for label in ("one", "two"):
        story = failed_booking(label, f"Book a room in Zürich {'and so on ' * 20}")
        story.check("has a room", False)
        story.score(False, note="the wrong city")
        write(Home(workspace.home), *story.exchanges, events=story.events)
    serve = workspace.serve("--upstream", f"openai={upstream(says('Hi')).url}")
    labels = {"x-playhead-user": "user-1", "x-playhead-session": "chat-1"}
    step = serve.post("/r/three/openai/chat/completions", question(), labels).step
    assert serve.api(f"steps/{step}")["text"] == "Hi"
    assert "ClickHouse {}.{}.".format(*OLDEST_VERSION) in workspace.cli(*DOCTOR).stdout

    run = serve.api("runs/one")
    assert (run["status"], run["step_count"], run["usage"]["input_tokens"]) == ("failed", 5, 300)
    for query in ("q=zürich", "q=wrong city", "status=failed", "tool=book_hotel", f"cause={run['cause']['signature']}"):
        found = serve.api("runs?" + quote_plus(query, safe="="))["runs"]
        assert sorted(listed["id"] for listed in found) == ["one", "two"], query
    stats = serve.api("stats?by=team")
    assert (sum(row["calls"] for row in stats["models"]), [row["calls"] for row in stats["routes"]]) == (7, [1])
    routes = [path for path, methods in serve.api("openapi.json")["paths"].items() if "get" in methods]
    need_runs = {"/api/diff": "a=one&b=two", "/api/saved-test": "run=one"}
    lists = [f"{path}?since=9999w&id=chat-1" for path in routes if "{" not in path and path not in need_runs]
    lists += [f"{path}?{query}" for path, query in need_runs.items()]
    pages = ["/", "/overview", "/failures", "/tools", "/routes", "/versions", "/experiments", "/runs/one"]
    pages += ["/review", "/review?queue=judged", "/evaluators", "/users", "/sessions", "/session?id=chat-1"]
    pages += [f"/calls?kind={kind}&q=room" for kind in ("model", "tool", "attempt", "check")]
    pages += ["/calls?sort=cost&live=true&ruled_out=one&reason=no&without=tag:team&score=scored&cursor=1-aa"]
    pages += ["/?match=either&since=9999w&origin=real&sort=cost", "/?evaluator=polite&verdict=agreed&cause_message=a"]
    for page in ("/tools", "/routes"):
        assert check_figures(page, lambda url: serve.get(url).text) > 5
    version = run["steps"][0]["version"]
    for path in [*lists, *pages, f"/steps/{step}", f"/versions/{version}"]:
        assert serve.get(path).status == 200, path

    views = {"runs": 3, "steps": 7, "tool_calls": 4, "messages": 12}
    assert {view: int(workspace.sql(f"SELECT count() FROM {view}")[0][0]) for view in views} == views
    workspace.cli("reindex")
    workspace.cli("export", "one", "-o", "one.jsonl")
    workspace.cli("delete", "one", "--yes")
    assert [listed["id"] for listed in json.loads(workspace.cli("runs", "--json").stdout)["runs"]] == ["three", "two"]


class RewritingServer(ClickHouseServer):
    """Rewrites some statements, to stand in for a server that is too old or that refuses them."""

    def __init__(self, folder):
        self.rewrites = {}
        super().__init__(folder)

    def _run(self, request):
        for old, new in self.rewrites.items():
            request.body = request.body.replace(old, new)
        return super()._run(request)


@pytest.mark.parametrize(
    ("is_set_up", "rewrites", "message"),
    [
        (False, {b"version()": b"'25.3.2.39'"}, "is ClickHouse 25.3.2.39, and Playhead needs 25.8 or later"),
        (False, {b"CREATE TABLE IF NOT EXISTS steps": b"CREATE NOTHING"}, "Syntax error"),
        (True, {b"INSERT INTO": b"INSERT NOTHING"}, "Syntax error"),
    ],
)
def test_healthz_and_doctor_report_a_store_that_accepts_no_writes(workspace, tmp_path, is_set_up, rewrites, message):
    with RewritingServer(tmp_path / "server") as server:
        workspace.env["PLAYHEAD_STORE_URL"] = f"{server.url}/playhead"
        if is_set_up:
            workspace.cli("runs")
        server.rewrites = rewrites
        serve = workspace.serve()
        assert serve.get("/healthz").status == 503
        assert message in workspace.cli(*DOCTOR, exits=1).stdout
        server.rewrites = {}
        assert wait_for(lambda: serve.get("/healthz").status == 200)
        serve.stop()
