"""Budgets with real servers: across a crash, a deletion, an outage of the store and two instances."""

import contextlib
import html
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.config.home import Home
from playhead.proxy.spending_ledger import SpendingLedger
from support.builders import CHAT
from support.http import JSON, fetch, wait_for
from support.processes import Workspace
from support.provider import failing, model, one_by_one, question

pytestmark = pytest.mark.slow

UP = f"/up{CHAT}"
PROJECT_BUDGET = "[budgets.projects.default]\nday_usd = 4\n"


def settings_for(provider):
    """Each call costs a dollar."""
    return f'[upstreams.up]\nurl = "{provider.url}"\n[prices]\n"*" = {{ input = 10_000, output = 0 }}\n'


def statuses(serve, times, headers=None, **more):
    return [serve.post(UP, question(f"Turn {n}", **more), headers).status for n in range(times)]


def spending(serve, headers=None):
    budgets = serve.get("/api/budgets", headers).json["budgets"]
    return {(use["project"], use["scope"], use["name"]): use["spent_usd"] for use in budgets}


def test_a_new_budget_counts_earlier_calls_and_outlasts_a_deletion_and_a_crash(workspace, upstream):
    workspace.configure(settings_for(upstream(model)))
    serve = workspace.serve()
    assert "No budgets" in serve.get("/budgets").text
    assert statuses(serve, 2, {"x-playhead-run": "early"}, user="user1") == [200, 200]

    workspace.configure(f"[budgets]\neach_user = {{ month_usd = 3 }}\n{PROJECT_BUDGET}")
    wait_for(lambda: spending(serve))
    assert statuses(serve, 2, {"x-playhead-run": "early"}, user="user1") == [200, 400]
    assert spending(serve) == {("default", "user", "user1"): 3, ("default", "project", "default"): 3}
    links = re.findall(r'class="title" dir="auto" href="/\?([^"]+)"', serve.get("/budgets").text)
    listed = [serve.get(f"/api/runs?{html.unescape(query)}").json["runs"] for query in links]
    assert [[run["id"] for run in runs] for runs in listed] == [["early"], ["early"]]

    workspace.cli("delete", "early", "--yes")
    page = serve.get("/budgets").text
    assert "(deleted or redacted" in page
    assert ">user1<" not in page
    serve.stop(signal.SIGKILL)
    serve = workspace.serve()
    assert statuses(serve, 1, user="user1") + statuses(serve, 2, user="user2") == [400, 200, 400]
    assert spending(serve)["default", "project", "default"] == 4


def test_a_key_has_its_own_budget_and_a_viewer_sees_only_their_project(workspace, upstream):
    def new_key(name, role, project, *more):
        done = workspace.cli("keys", "create", name, "--role", role, "--project", project, *more, "--json")
        return {"x-playhead-token": json.loads(done.stdout)["key"]}

    workspace.configure(f"{settings_for(upstream(model))}[budgets]\neach_user = {{ day_usd = 1 }}\n")
    shop = new_key("bot", "send", "shop", "--day-budget", "2")
    hr = new_key("bot", "send", "hr", "--month-budget", "9")
    viewer = new_key("lead", "view", "shop")
    serve = workspace.serve(PLAYHEAD_TOKEN="a-token-that-is-long-enough-for-a-test")
    assert statuses(serve, 2, hr, user="user1") + statuses(serve, 2, shop, user="user1") == [200, 400, 200, 400]
    assert statuses(serve, 2, shop) + statuses(serve, 1, hr) == [200, 400, 200]
    as_viewer = {"authorization": f"Bearer {viewer['x-playhead-token']}"}
    assert spending(serve, as_viewer) == {("shop", "key", "bot"): 2, ("shop", "user", "user1"): 1}


def test_instances_overshoot_a_shared_budget_by_at_most_one_call_each(workspace, upstream, server_url, tmp_path):
    provider = upstream(model)
    with Workspace(tmp_path / "other") as other:
        for place in (workspace, other):
            place.configure(f"{settings_for(provider)}[budgets.projects.default]\nday_usd = 20.5\n")
        first = workspace.serve(PLAYHEAD_STORE_URL=server_url)
        assert statuses(first, 2) == [200, 200]
        assert spending(first) == {("default", "project", "default"): 2}

        second = other.serve(PLAYHEAD_STORE_URL=server_url)
        for place in (workspace, other):
            with contextlib.closing(SpendingLedger(Home(place.home).spending)) as ledger:
                wait_for(lambda: ledger.count_instances() == 2)
        with ThreadPoolExecutor(60) as pool:
            list(pool.map(lambda serve: statuses(serve, 1), [first, second] * 30))
        assert 21 <= len(provider.seen) <= 22

        wait_for(lambda: spending(first) == spending(second) == {("default", "project", "default"): len(provider.seen)})
        assert statuses(first, 1) + statuses(second, 1) == [400, 400]


def test_a_budget_holds_while_the_store_is_down(workspace, upstream):
    workspace.configure(settings_for(upstream(model)) + PROJECT_BUDGET)
    serve = workspace.serve(PLAYHEAD_STORE_URL=workspace.nowhere)
    assert statuses(serve, 5) == [200] * 4 + [400]
    serve.stop(signal.SIGKILL)

    serve = workspace.serve()
    assert statuses(serve, 1) == [400]
    assert spending(serve) == {("default", "project", "default"): 4}


def test_a_backup_carries_the_spending_to_another_store_and_counts_it_once(workspace, upstream, tmp_path):
    settings = settings_for(upstream(model))
    workspace.configure(settings)
    serve = workspace.serve()
    assert statuses(serve, 1) == [200]
    workspace.configure(PROJECT_BUDGET)
    wait_for(lambda: spending(serve))
    assert statuses(serve, 2) == [200, 200]
    serve.stop()
    backup = str(tmp_path / "backup.zip")
    workspace.cli("export", "--all", "-o", backup)

    with Workspace(tmp_path / "other") as other:
        other.configure(settings + PROJECT_BUDGET)
        for _ in range(2):
            other.cli("import", backup)
        serve = other.serve()
        assert spending(serve) == {("default", "project", "default"): 3}
        assert statuses(serve, 2) == [200, 400]


def test_a_replay_counts_for_its_project_and_not_for_the_end_user(workspace, upstream):
    budgets = "[budgets.projects.default]\nday_usd = 2\neach_user = { day_usd = 5 }\n"
    workspace.configure(settings_for(upstream(model)) + budgets)
    serve = workspace.serve()
    step = serve.post(UP, question(user="user1")).step

    def replay():
        return fetch(serve.dashboard_port, "POST", f"/api/steps/{step}/replay", {"model": "up/other"}, JSON)

    assert replay().status < 300
    wait_for(lambda: spending(serve)["default", "project", "default"] == 2)
    assert spending(serve)["default", "user", "user1"] == 1
    assert "the day budget of project 'default' is spent" in replay().text
    assert statuses(serve, 1) == [400]


def test_the_dashboards_jobs_count_for_the_admins_key(workspace, upstream):
    workspace.configure(settings_for(upstream(one_by_one(model, failing(500), model, model))))
    options = ["--role", "admin", "--project", "shop", "--day-budget", "3", "--json"]
    secret = json.loads(workspace.cli("keys", "create", "lead", *options).stdout)["key"]
    admin = {"authorization": f"Bearer {secret}"}
    serve = workspace.serve(PLAYHEAD_TOKEN="a-token-that-is-long-enough-for-a-test")
    step = serve.post(UP, question(), {"x-playhead-token": secret}).step
    serve.post(UP, question("Fail"), {"x-playhead-token": secret, "x-playhead-run": "broken"})

    def start_job(path):
        return fetch(serve.dashboard_port, "POST", path, {"model": "up/other"}, JSON | admin)

    assert start_job(f"/api/steps/{step}/replay").status < 300
    wait_for(lambda: spending(serve, admin) == {("shop", "key", "lead"): 2})
    assert start_job("/api/runs/broken/why/judge").status < 300
    wait_for(lambda: spending(serve, admin) == {("shop", "key", "lead"): 3})
    assert "the day budget of key 'lead' is spent" in start_job(f"/api/steps/{step}/replay").text
