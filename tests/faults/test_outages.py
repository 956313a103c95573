"""A store that is down or silent, a journal at its cap, and a disk that is full."""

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
def start(workspace, upstream):
    flag = f"up={upstream(says('Hi')).url}"
    return lambda **env: workspace.serve("--upstream", flag, **env)


def stored(serve):
    return [step["id"] for step in serve.api("runs/mine")["steps"]]


def test_a_store_that_is_down_touches_no_traffic_and_catches_up(workspace, store, start):
    store.up = False
    serve = start(PLAYHEAD_STORE_URL=store.url)
    sent = [serve.post(f"/r/mine{CHAT}", question(str(n))).step for n in range(5)]
    health = serve.get("/healthz")
    assert (health.status, health.json) == (503, {"pending": 5, "dropped": 0})
    page = serve.get("/")
    assert (page.status, "wait in the journal" in page.text) == (503, True)
    store.up = True
    assert stored(serve) == sent

    store.up = False
    sent.append(serve.post(f"/r/mine{CHAT}", question("订\\酒店")).step)
    assert serve.stop() == 0
    store.up = True
    found = workspace.cli("runs", "-q", "订\\酒", "--json", PLAYHEAD_STORE_URL=store.url).stdout
    assert [run["step_count"] for run in json.loads(found)["runs"]] == [6]
    workspace.cli("reindex", PLAYHEAD_STORE_URL=store.url)
    figures = json.loads(workspace.cli("stats", "--json", PLAYHEAD_STORE_URL=store.url).stdout)
    assert [model["calls"] for model in figures["models"]] == [6]


def test_a_store_that_never_answers_holds_up_neither_traffic_nor_the_health_check_nor_a_stop(store, start):
    store.answers.clear()
    serve = start(PLAYHEAD_STORE_URL=store.url)
    sent = [serve.post(f"/r/mine{CHAT}", question(str(n))).step for n in range(3)]
    page = serve.get("/")
    assert (page.status, "does not answer" in page.text) == (503, True)
    metrics = serve.metrics()
    assert [metrics[f"playhead_{name}"] for name in ("store_up", "journal_pending_entries")] == [0, 3]
    assert metrics["playhead_journal_lag_seconds"] > 5
    store.answers.set()
    assert stored(serve) == sent

    store.answers.clear()
    pages = [begin(serve.dashboard_port, "GET", "/") for _ in range(50)]
    sent.append(serve.post(f"/r/mine{CHAT}", question("more")).step)
    assert serve.get("/healthz").json == {"pending": 1, "dropped": 0}
    assert (serve.stop(signal.SIGTERM), living(serve.process.pid), len(pages)) == (0, [], 50)
    store.answers.set()
    assert stored(start(PLAYHEAD_STORE_URL=store.url)) == sent


def test_at_the_journals_cap_calls_are_relayed_counted_and_shown(workspace, store, start):
    workspace.configure("[journal]\nmax_mb = 1\n")
    store.up = False
    serve = start(PLAYHEAD_STORE_URL=store.url)
    replies = [serve.post(f"/r/mine{CHAT}", question(f"{n} " + "x" * 100_000)) for n in range(20)]
    assert {reply.status for reply in replies} == {200}
    assert serve.get("/healthz").json == {"pending": 11, "dropped": 9}
    store.up = True
    assert stored(serve) == [reply.step for reply in replies[:11]]
    assert "9 calls could not be recorded" in (page := serve.get("/").text)
    assert "at its cap of 1 MB" in page
    assert serve.metrics()["playhead_dropped_calls_total"] == 9
    wait_for(lambda: serve.post(f"/r/mine{CHAT}", question()).step in stored(serve))


@pytest.mark.skipif(sys.platform != "linux", reason="it changes another process's limit on the size of files")
def test_on_a_full_disk_calls_are_relayed_counted_and_shown(start):
    serve = start()
    sent = [serve.post(f"/r/mine{CHAT}", question("before")).step]
    proxy = psutil.Process(serve.process.pid)
    usual = proxy.rlimit(psutil.RLIMIT_FSIZE)
    for room, dropped in [(130, 3), (0, 6)]:  # with none, not even their count can be written
        proxy.rlimit(psutil.RLIMIT_FSIZE, (room, usual[1]))
        assert {serve.post(f"/r/mine{CHAT}", question("lost")).status for _ in range(3)} == {200}
        wait_for(lambda: serve.get("/healthz").json["dropped"] == dropped)  # noqa: B023
    assert "6 calls could not be recorded" in serve.get("/").text
    proxy.rlimit(psutil.RLIMIT_FSIZE, usual)
    sent.append(serve.post(f"/r/mine{CHAT}", question("after")).step)
    assert stored(serve) == sent
    assert serve.metrics()["playhead_journal_damaged_entries"] == 0
