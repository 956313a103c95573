"""A ClickHouse server as the store. PLAYHEAD_TEST_STORE_URL points those with `server_url` at a real one."""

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


def opened(tmp_path, url, **more):
    return contextlib.closing(open_clickhouse(Home(tmp_path), Config(StoreSettings(url, **more))))


def test_two_instances_behind_a_load_balancer_make_one_run_of_each_conversation(tmp_path, upstream, server_url):
    provider = upstream(in_turns(*([("look", {"n": n})] for n in range(4))))
    with Workspace(tmp_path / "a") as one, Workspace(tmp_path / "b") as other:
        pair = [each.serve("--upstream", f"up={provider.url}", PLAYHEAD_STORE_URL=server_url) for each in (one, other)]
        assert [serve.api("runs")["runs"] for serve in pair] == [[], []]

        def converse(number):
            messages, steps = question(f"Task {number}")["messages"], []
            for serve in itertools.islice(itertools.cycle(pair), number, number + 5):
                with openai.OpenAI(base_url=f"http://127.0.0.1:{serve.port}/up", api_key=KEY) as client:
                    raw = client.chat.completions.with_raw_response.create(model="m", messages=messages)
                steps.append(raw.headers["x-playhead-step"])
                said = raw.parse().choices[0].message
                messages += [
                    said,
                    *({"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in said.tool_calls or ()),
                ]
            return steps

        with ThreadPoolExecutor() as pool:
            sent = list(pool.map(converse, range(6)))
        for serve in pair:
            serve.settle()
        for serve, steps in zip(itertools.cycle(pair), sent):
            run = serve.api(f"runs/{serve.api(f'steps/{steps[-1]}')['run']}")
            models = [(step["id"], step["parent"]) for step in run["steps"] if step["kind"] == "model"]
            assert models == list(zip(steps, [None, *steps], strict=False))
        wait_for(
            lambda: [(run["status"], run["step_count"]) for run in pair[0].api("runs")["runs"]] == [("clean", 9)] * 6
        )

        pair[0].post("/r/mine/up/chat/completions", question())
        one.cli("stop", "mine", PLAYHEAD_STORE_URL=server_url)
        wait_for(lambda: pair[1].post("/r/mine/up/chat/completions", question()).status == 400)


def test_instances_that_start_at_once_migrate_once(tmp_path, server_url):
    def start(_):
        together.wait()
        with opened(tmp_path, server_url) as database:
            return database.query("SELECT DISTINCT number FROM migrations ORDER BY number"), database.query(
                "SELECT * FROM messages_view"
            )

    together = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(start, range(6))) == [([(number,) for number in load_migrations()], [])] * 6


def test_the_doctor_makes_nothing_and_serve_makes_a_lost_database_again(workspace, upstream, server_url):
    workspace.env["PLAYHEAD_STORE_URL"] = server_url
    for _ in range(2):
        said = workspace.cli("doctor", "--offline", "--port", 0, "--dashboard-port", 0).stdout
        assert "no such database" in said
    serve = workspace.serve("--upstream", f"up={upstream(says('Hi')).url}")
    serve.api("runs")
    with opened(workspace.folder, server_url) as database:
        database.execute(f"DROP DATABASE {server_url.rpartition('/')[2]}")
    assert serve.api(f"steps/{serve.post('/up/chat/completions', question()).step}")["text"] == "Hi"


def test_a_runs_span_is_sent_once_and_tells_of_all_instances(tmp_path, upstream, server_url):
    provider, collector = upstream(one_by_one(says("Hi"), failing(500))), upstream(lambda request: (200, {}, b""))
    env = {"PLAYHEAD_STORE_URL": server_url, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with Workspace(tmp_path / "a") as one, Workspace(tmp_path / "b") as other:
        pair = [each.serve("--upstream", f"up={provider.url}", **env) for each in (one, other)]
        for run, first in [("plain", {}), ("traced", {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})]:
            for serve, headers in zip(pair, [first, {}], strict=True):
                serve.post(f"/r/{run}/up/chat/completions", question(f"{run} {serve.port}"), headers)
                serve.settle()
        assert [serve.stop() for serve in pair] == [0, 0]
    spans = spans_at(collector)
    [root] = [span for span in spans if not span["parent"]]
    assert (root["playhead.run"], root["playhead.status"]) == ("plain", "failed")
    assert [span["parent"] for span in spans if span is not root] == [root["id"]] * 2 + ["b" * 16] * 2


def test_a_newer_store_is_refused_and_calls_wait_for_an_upgrade(workspace, upstream, server_url):
    with opened(workspace.folder, server_url) as database:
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


def test_a_server_with_a_password_and_certificates_on_both_sides(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_OPTIONAL
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(
        cert_file := str(tmp_path / "me.pem")
    )
    with ClickHouseServer(tmp_path / "server", tls, "me:p@ss/w#rd") as server:
        url = server.url.replace("://", "://me@")
        for more, said in [
            ({"password": "p@ss/w#rd"}, "not trusted.*ca_file"),
            ({"password": "wrong", "ca_file": ca_file}, "refused the user or the password"),
            ({"ca_file": "nowhere.pem"}, "cannot read nowhere.pem"),
        ]:
            with pytest.raises(PlayheadError, match=said), opened(tmp_path, url, **more):
                pass
        with opened(tmp_path, url.replace("me@", "me:p%40ss%2Fw%23rd@"), ca_file=ca_file) as database:
            assert database.query("SELECT count() FROM runs") == [(0,)]
        tls.verify_mode = ssl.CERT_REQUIRED
        with Workspace(tmp_path / "user") as user:
            user.configure(f'[store]\nurl = "{url}"\nca_file = "{ca_file}"\ncert_file = "{cert_file}"\n')
            assert json.loads(user.cli("runs", "--json", PLAYHEAD_STORE_PASSWORD="p@ss/w#rd").stdout)["runs"] == []


def test_a_store_on_loopback_is_not_reached_through_the_http_proxy(workspace, upstream, server_url):
    company_proxy = upstream(lambda request: (502, {}, b""))
    workspace.cli("runs", PLAYHEAD_STORE_URL=server_url, HTTP_PROXY=company_proxy.url)
    assert company_proxy.seen == []
