"""A ClickHouse server as the store. PLAYHEAD_TEST_STORE_URL points the tests that use `server_url` at a real one."""

import contextlib
import itertools
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trustme

from playhead.config.home import Home
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, StoreSettings
from playhead.store.connection import open_clickhouse
from playhead.store.migrate import load_migrations
from support.clickhouse_server import ClickHouseServer
from support.http import wait_for
from support.journals import write
from support.processes import KEY, Workspace
from support.provider import failing, in_turns, one_by_one, question, says
from support.site import failed_booking
from support.spans import spans_at

pytestmark = pytest.mark.slow


def open_server(tmp_path, url, **settings):
    return contextlib.closing(open_clickhouse(Home(tmp_path), Config(StoreSettings(url, **settings))))


def converse_in_rotation(instances, number):
    """Hold a conversation of five turns, each through the next instance. Returns the ids of its model steps."""
    messages = question(f"Task {number}")["messages"]
    step_ids = []
    for turn in range(5):
        serve = instances[(number + turn) % len(instances)]
        with openai.OpenAI(base_url=f"http://127.0.0.1:{serve.port}/up", api_key=KEY) as client:
            response = client.chat.completions.with_raw_response.create(model="m", messages=messages)
        step_ids.append(response.headers["x-playhead-step"])
        message = response.parse().choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})
    return step_ids


def test_two_instances_behind_a_load_balancer_share_runs_and_stops(tmp_path, upstream, server_url):
    provider = upstream(in_turns(*([("look", {"n": n})] for n in range(4))))
    with Workspace(tmp_path / "a") as workspace_a, Workspace(tmp_path / "b") as workspace_b:
        a = workspace_a.serve("--upstream", f"up={provider.url}", PLAYHEAD_STORE_URL=server_url)
        b = workspace_b.serve("--upstream", f"up={provider.url}", PLAYHEAD_STORE_URL=server_url)
        assert a.api("runs")["runs"] == b.api("runs")["runs"] == []

        with ThreadPoolExecutor() as pool:
            conversations = list(pool.map(lambda number: converse_in_rotation([a, b], number), range(6)))
        a.settle()
        b.settle()
        for serve, step_ids in zip(itertools.cycle([a, b]), conversations):
            run_id = serve.api(f"steps/{step_ids[-1]}")["run"]
            model_steps = [step for step in serve.api(f"runs/{run_id}")["steps"] if step["kind"] == "model"]
            assert [step["id"] for step in model_steps] == step_ids
            assert [step["parent"] for step in model_steps] == [None, *step_ids[:-1]]
        wait_for(lambda: [(run["status"], run["step_count"]) for run in a.api("runs")["runs"]] == [("clean", 9)] * 6)

        a.post("/r/mine/up/chat/completions", question())
        workspace_a.cli("stop", "mine", PLAYHEAD_STORE_URL=server_url)
        wait_for(lambda: b.post("/r/mine/up/chat/completions", question()).status == 400)


def test_instances_that_start_at_once_all_get_a_migrated_store(tmp_path, server_url):
    all_ready = threading.Barrier(6)

    def start_instance(_):
        all_ready.wait()
        with open_server(tmp_path, server_url) as database:
            applied = database.query("SELECT DISTINCT number FROM migrations ORDER BY number")
            assert [number for (number,) in applied] == list(load_migrations())
            assert database.query("SELECT * FROM messages_view") == []

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start_instance, range(6)))


def test_doctor_creates_no_database_and_serve_recreates_a_lost_one(workspace, upstream, server_url):
    workspace.env["PLAYHEAD_STORE_URL"] = server_url
    for _ in range(2):
        output = workspace.cli("doctor", "--offline", "--port", 0, "--dashboard-port", 0).stdout
        assert "no such database" in output
    serve = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}")
    serve.api("runs")
    with open_server(workspace.folder, server_url) as database:
        database.execute(f"DROP DATABASE {server_url.rpartition('/')[2]}")
    step = serve.post("/up/chat/completions", question()).step
    assert serve.api(f"steps/{step}")["text"] == "Hi"


def test_a_runs_span_is_sent_once_and_covers_all_instances(tmp_path, upstream, server_url):
    provider = upstream(one_by_one(says("Hi"), failing(500)))
    collector = upstream(lambda request: (200, {}, b""))
    env = {"PLAYHEAD_STORE_URL": server_url, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    caller_span = "b" * 16
    first_headers = {"plain": {}, "traced": {"traceparent": f"00-{'a' * 32}-{caller_span}-01"}}
    with Workspace(tmp_path / "a") as workspace_a, Workspace(tmp_path / "b") as workspace_b:
        a = workspace_a.serve("--upstream", f"up={provider.url}", **env)
        b = workspace_b.serve("--upstream", f"up={provider.url}", **env)
        for run, headers in first_headers.items():
            a.post(f"/r/{run}/up/chat/completions", question(f"{run} at a"), headers)
            a.settle()
            b.post(f"/r/{run}/up/chat/completions", question(f"{run} at b"))
            b.settle()
        assert a.stop() == b.stop() == 0

    spans = spans_at(collector)
    [root] = [span for span in spans if not span["parent"]]
    assert (root["playhead.run"], root["playhead.status"]) == ("plain", "failed")
    parents = [span["parent"] for span in spans if span is not root]
    assert parents == [root["id"], root["id"], caller_span, caller_span]


def test_a_newer_store_is_refused_and_calls_wait_for_an_upgrade(workspace, upstream, server_url):
    with open_server(workspace.folder, server_url) as database:
        database.execute("INSERT INTO migrations (number) VALUES (9999)")
        assert "newer Playhead" in workspace.cli("runs", exits=2, PLAYHEAD_STORE_URL=server_url).stderr
        serve = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}", PLAYHEAD_STORE_URL=server_url)
        assert serve.post("/up/chat/completions", question()).status == 200
        assert "newer Playhead" in serve.get("/").text
        assert (serve.get("/healthz").json["pending"], database.query("SELECT count() FROM steps")) == (1, [(0,)])


def test_a_backup_moves_an_embedded_store_to_a_server_where_sql_and_delete_work(workspace, server_url):
    for label in ("one", "two"):
        story = failed_booking(label)
        story.score(False, note="no room")
        write(Home(workspace.home), *story.exchanges, events=story.events)
    before = workspace.show("two")
    workspace.cli("export", "--all", "-o", "all.zip")
    workspace.env["PLAYHEAD_STORE_URL"] = server_url
    for _ in range(2):
        assert "2 runs" in workspace.cli("import", "all.zip").stderr
        assert workspace.show("two") == before
        workspace.cli("delete", "two", "--yes")
        assert workspace.sql("SELECT run, count() FROM messages GROUP BY run") == [("one", 5)]
    assert "reads only the store" in workspace.cli("sql", "DROP TABLE runs", exits=2).stderr


def test_a_server_can_require_a_password_and_a_client_certificate(tmp_path):
    authority = trustme.CA()
    ca_file = str(tmp_path / "ca.pem")
    cert_file = str(tmp_path / "me.pem")
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(cert_file)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_OPTIONAL

    with ClickHouseServer(tmp_path / "server", tls, "me:p@ss/w#rd") as server:
        url = server.url.replace("://", "://me@")
        for settings, message in [
            ({"password": "p@ss/w#rd"}, "not trusted.*ca_file"),
            ({"password": "wrong", "ca_file": ca_file}, "refused the user or the password"),
            ({"ca_file": "nowhere.pem"}, "cannot read nowhere.pem"),
        ]:
            with pytest.raises(PlayheadError, match=message), open_server(tmp_path, url, **settings):
                pass

        url_with_password = url.replace("me@", "me:p%40ss%2Fw%23rd@")
        with open_server(tmp_path, url_with_password, ca_file=ca_file) as database:
            assert database.query("SELECT count() FROM runs") == [(0,)]

        tls.verify_mode = ssl.CERT_REQUIRED
        with Workspace(tmp_path / "user") as user:
            user.configure(f'[store]\nurl = "{url}"\nca_file = "{ca_file}"\ncert_file = "{cert_file}"\n')
            assert json.loads(user.cli("runs", "--json", PLAYHEAD_STORE_PASSWORD="p@ss/w#rd").stdout)["runs"] == []


def test_a_store_on_loopback_is_not_reached_through_the_http_proxy(workspace, upstream, server_url):
    company_proxy = upstream(lambda request: (502, {}, b""))
    workspace.cli("runs", PLAYHEAD_STORE_URL=server_url, HTTP_PROXY=company_proxy.url)
    assert company_proxy.seen == []
