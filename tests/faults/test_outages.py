"""A store that is down or hangs, a journal at its cap, and a disk that is full."""

import json
import signal
import sys

import psutil
import pytest

from support.clickhouse_server import ClickHouseServer
from support.http import begin, wait_for
from support.processes import living
from support.provider import question, says

pytestmark = pytest.mark.slow
CHAT = "/up/chat/completions"


@pytest.fixture
def store(workspace):
    with ClickHouseServer(workspace.folder / "server") as store:
        yield store


@pytest.fixture
def start_serve(workspace, upstream):
    flag = f"up={upstream(says('Hi')).url}"
    return lambda **env: workspace.serve("--upstream", flag, **env)


def stored_step_ids(serve):
    return [step["id"] for step in serve.api("runs/mine")["steps"]]


def test_a_store_that_is_down_does_not_affect_traffic_and_catches_up(workspace, store, start_serve):
    store.up = False
    serve = start_serve(PLAYHEAD_STORE_URL=store.url)
    sent = [serve.post(f"/r/mine{CHAT}", question(str(n))).step for n in range(5)]
    health = serve.get("/healthz")
    assert (health.status, health.json) == (503, {"pending": 5, "dropped": 0})
    page = serve.get("/")
    assert page.status == 503
    assert "wait in the journal" in page.text
    store.up = True
    assert stored_step_ids(serve) == sent

    store.up = False
    sent.append(serve.post(f"/r/mine{CHAT}", question("订\\酒店")).step)
    assert serve.stop() == 0
    store.up = True
    found = workspace.cli("runs", "-q", "订\\酒", "--json", PLAYHEAD_STORE_URL=store.url).stdout
    assert [run["step_count"] for run in json.loads(found)["runs"]] == [6]
    workspace.cli("reindex", PLAYHEAD_STORE_URL=store.url)
    figures = json.loads(workspace.cli("stats", "--json", PLAYHEAD_STORE_URL=store.url).stdout)
    assert [model["calls"] for model in figures["models"]] == [6]


def test_a_store_that_hangs_blocks_neither_traffic_nor_the_health_check_nor_shutdown(store, start_serve):
    store.answers.clear()
    serve = start_serve(PLAYHEAD_STORE_URL=store.url)
    sent = [serve.post(f"/r/mine{CHAT}", question(str(n))).step for n in range(3)]
    page = serve.get("/")
    assert page.status == 503
    assert "does not answer" in page.text
    metrics = serve.metrics()
    assert [metrics[f"playhead_{name}"] for name in ("store_up", "journal_pending_entries")] == [0, 3]
    assert metrics["playhead_journal_lag_seconds"] > 5
    store.answers.set()
    assert stored_step_ids(serve) == sent

    store.answers.clear()
    hanging_pages = [begin(serve.dashboard_port, "GET", "/") for _ in range(50)]
    sent.append(serve.post(f"/r/mine{CHAT}", question("more")).step)
    assert serve.get("/healthz").json == {"pending": 1, "dropped": 0}
    assert serve.stop(signal.SIGTERM) == 0
    assert living(serve.process.pid) == []
    for connection in hanging_pages:
        connection.close()
    store.answers.set()
    assert stored_step_ids(start_serve(PLAYHEAD_STORE_URL=store.url)) == sent


def test_at_the_journals_cap_calls_are_relayed_counted_and_shown(workspace, store, start_serve):
    workspace.configure("[journal]\nmax_mb = 1\n")
    store.up = False
    serve = start_serve(PLAYHEAD_STORE_URL=store.url)
    responses = [serve.post(f"/r/mine{CHAT}", question(f"{n} " + "x" * 100_000)) for n in range(20)]
    assert {response.status for response in responses} == {200}
    assert serve.get("/healthz").json == {"pending": 11, "dropped": 9}
    store.up = True
    assert stored_step_ids(serve) == [response.step for response in responses[:11]]
    page = serve.get("/").text
    assert "9 calls could not be recorded" in page
    assert "at its cap of 1 MB" in page
    assert serve.metrics()["playhead_dropped_calls_total"] == 9
    wait_for(lambda: serve.post(f"/r/mine{CHAT}", question()).step in stored_step_ids(serve))


@pytest.mark.skipif(sys.platform != "linux", reason="it changes another process's limit on the size of files")
def test_on_a_full_disk_calls_are_relayed_counted_and_shown(start_serve):
    serve = start_serve()
    sent = [serve.post(f"/r/mine{CHAT}", question("before")).step]
    proxy = psutil.Process(serve.process.pid)
    soft_limit, hard_limit = proxy.rlimit(psutil.RLIMIT_FSIZE)
    for max_file_bytes, dropped in [(130, 3), (0, 6)]:  # at 0, not even their count can be written
        proxy.rlimit(psutil.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
        assert {serve.post(f"/r/mine{CHAT}", question("lost")).status for _ in range(3)} == {200}
        wait_for(lambda: serve.get("/healthz").json["dropped"] == dropped)  # noqa: B023
    assert "6 calls could not be recorded" in serve.get("/").text
    proxy.rlimit(psutil.RLIMIT_FSIZE, (soft_limit, hard_limit))
    sent.append(serve.post(f"/r/mine{CHAT}", question("after")).step)
    assert stored_step_ids(serve) == sent
    assert serve.metrics()["playhead_journal_damaged_entries"] == 0
