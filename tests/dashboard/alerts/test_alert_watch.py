"""Alerts against a real store: what each metric counts, where its link leads, and who sends a notice."""

import itertools
from datetime import timedelta
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from msgspec.structs import replace

from playhead.dashboard.alerts import watch as watch_module
from playhead.dashboard.alerts.monitor import AlertMonitor
from playhead.dashboard.alerts.watch import AlertWatch
from playhead.dashboard.routes import alerts, calls, run_list
from playhead.dashboard.services import LatestStatus, Services
from playhead.journal.writer import JournalWriter
from playhead.proxy.access import Access
from playhead.proxy.webhooks import Webhook, WebhookQueue
from playhead.recorder.recorder import Recorder
from playhead.schemas.alerts import AlertNotice, AlertSettings
from playhead.schemas.budgets import BudgetUse
from playhead.schemas.callers import OWNER
from playhead.schemas.events import Started
from playhead.schemas.exchange import Fault, now
from playhead.schemas.runs import TRIAL_TAG
from playhead.schemas.settings import Config
from playhead.schemas.webhooks import Delivery
from playhead.store.alerts import list_notices, write_notice
from playhead.store.database import StoreError
from support.http import wait_for
from support.journals import append, write
from support.provider import completion
from support.store import database, drain, engine, home, tag_calls  # noqa: F401
from support.stories import Story

pytestmark = pytest.mark.slow

USAGE = {"prompt_tokens": 1_000_000, "completion_tokens": 0}


@pytest.fixture
def lab(database, drain, home):  # noqa: F811
    """Stores stories, builds watches, and follows links."""
    database.execute("TRUNCATE TABLE alert_notices")
    app = FastAPI()
    recorder = SimpleNamespace(current_database=lambda: database, config=Config())
    app.state.services = Services(
        recorder, None, LatestStatus(False), Access(), environment={}, is_demo=False, known_caller=OWNER
    )
    app.include_router(calls.routes.router)
    app.include_router(run_list.routes.router)

    def store(*stories):
        for story in stories:
            write(home, *story.exchanges, events=story.events)
        drain()

    def watch(metric, above=None, instance="a", budgets=(), **settings):
        alert = AlertSettings(name="watch", metric=metric, above=above, webhook="http://127.0.0.1:1", **settings)
        queue = WebhookQueue(home.path / instance, Webhook.from_settings(alert, {}), AlertNotice)
        return AlertWatch(alert, queue, "https://playhead.example", lambda _: budgets)

    def check(watch, seconds_ahead=0):
        watch.evaluate(database, now() + timedelta(seconds=seconds_ahead))
        return watch.status

    def follow(path):
        """Return the run of each row that a link lists."""
        page, _, query = path.partition("?")
        if page == "/calls":
            return sorted(call["run"] for call in client.get(f"/api/calls?{query}").json()["calls"])
        return sorted(run["id"] for run in client.get(f"/api/runs?{query}").json()["runs"])

    with TestClient(app) as client:
        yield SimpleNamespace(store=store, watch=watch, check=check, follow=follow, database=database, home=home)


def story_of(label, seconds_ago=60, action=lambda talk: talk.says(), model="gpt-4o-mini", **tags):
    story = Story(label)
    story.clock = now() - timedelta(seconds=seconds_ago)
    talk = story.talk(f"The task of {label}", tools=["book"])
    talk.body["model"] = model
    action(talk)
    tag_calls(story, **tags)
    return story


def fail(talk):
    talk.fails(500, "down")


def queued(watch):
    return sorted(watch.queue.pending(), key=lambda notice: notice.time)


def test_the_error_rate_counts_real_recent_calls_in_its_scope(lab):
    replay = story_of("replay", action=fail)
    replay.note(Started([], replay_of="bad"))
    lab.store(
        story_of("bad", action=fail, flow="support"),
        story_of("@shop:bad", action=fail, model="other"),
        story_of("good"),
        story_of("old", 600, fail),
        story_of("refused", action=lambda talk: talk.fails(400, "spent", fault=Fault("budget", "spent"))),
        story_of("trial", action=fail, **{TRIAL_TAG: "1"}),
        replay,
    )
    status = lab.check(lab.watch("error_rate", 0.5))
    assert (status.state, status.message) == ("firing", "2 of 3 model calls failed in the last 5m (67%).")
    assert lab.follow(status.path) == ["@shop:bad", "bad"]
    for scope, run in [
        ({"project": "shop"}, "@shop:bad"),
        ({"model": "other"}, "@shop:bad"),
        ({"tags": {"flow": "support"}}, "bad"),
    ]:
        status = lab.check(lab.watch("error_rate", 0.5, **scope))
        assert (status.value, lab.follow(status.path)) == (1, [run])


def test_too_few_calls_neither_fire_nor_read_as_ok(lab):
    lab.store(story_of("bad", action=fail))
    watch = lab.watch("error_rate", 0.5, min_count=2)
    assert (lab.check(watch).state, queued(watch)) == ("unknown", [])


def test_calls_that_fail_after_they_have_left_the_window_count(lab):
    lab.store(story_of("timeout", 610, lambda talk: talk.fails(504, "timed out", seconds=600)))
    status = lab.check(lab.watch("error_rate", 0.5, window="1m"))
    assert (status.state, lab.follow(status.path)) == ("firing", ["timeout"])


def test_calls_that_hang_keep_an_outage_from_clearing_and_raise_the_latency(lab):
    lab.store(story_of("bad", 50, fail), story_of("good", 10))
    errors = lab.watch("error_rate", 0.4, window="1m")
    assert lab.check(errors).state == "firing"
    with JournalWriter(lab.home) as journal:
        for label in ("a", "b"):
            append(journal, *story_of(label, 10, lambda talk: talk.send(None)).exchanges)
        recorder = Recorder(lab.home, lab.database, Config())
        while recorder.take_batch():
            pass
        statuses = [lab.check(errors, seconds) for seconds in (30, 50, 200, 400)]
        latency = lab.check(lab.watch("p95_ms", 5000, instance="b", project="default"))
        assert (latency.state, lab.follow(latency.path)) == ("firing", ["a", "b"])
    assert {status.state for status in statuses} == {"unknown"}
    assert "still waiting for 2 calls" in statuses[-1].message
    assert [notice.state for notice in queued(errors)] == ["firing"]


def test_the_latency_is_that_of_successful_calls(lab):
    lab.store(story_of("slow", action=lambda talk: talk.says(seconds=9)), story_of("bad", action=fail))
    status = lab.check(lab.watch("p95_ms", 5000))
    assert (status.state, status.value, lab.follow(status.path)) == ("firing", 9000, ["slow"])


def test_an_unknown_cost_is_not_ok_but_a_known_part_can_fire(lab):
    lab.store(story_of("priced", action=lambda talk: talk.says(usage=USAGE)))
    assert lab.check(lab.watch("cost_usd", 100)).state == "ok"
    unpriced = completion("Hi", model="home-made")
    lab.store(story_of("unpriced", action=lambda talk: talk.send(unpriced), model="home-made"))
    status = lab.check(lab.watch("cost_usd", 100))
    assert (status.state, status.value) == ("unknown", None)
    status = lab.check(lab.watch("cost_usd", 0.01))
    assert (status.state, lab.follow(status.path)) == ("firing", ["priced", "unpriced"])
    assert "at least" in status.message


def test_the_fail_rate_goes_by_when_a_score_was_given(lab):
    stories = []
    for label, seconds_ago, name, ok in [
        ("rude", 9, "polite", False),
        ("kind", 9, "polite", True),
        ("wrong", 9, "right", False),
        ("old", 900, "polite", False),
    ]:
        story = story_of(label, 3600)
        story.clock = now() - timedelta(seconds=seconds_ago)
        story.score(ok, name=name)
        stories.append(story)
    lab.store(*stories)
    status = lab.check(lab.watch("fail_rate", 0.4))
    assert (status.message, lab.follow(status.path)) == (
        "2 of 3 runs scored in the last 5m failed (67%).",
        ["rude", "wrong"],
    )
    status = lab.check(lab.watch("fail_rate", 0.4, evaluator="polite"))
    assert (status.value, lab.follow(status.path)) == (0.5, ["rude"])


def test_each_new_cause_is_reported_once_and_quotes_no_run(lab):
    lab.store(story_of("old", 3 * 86_400, fail), story_of("known", action=fail))
    watch = lab.watch("new_cause")
    assert lab.check(watch).state == "ok"
    lab.store(story_of("first", action=lambda talk: talk.fails(400, "zebrafinch is not allowed")))
    lab.check(watch)
    lab.store(story_of("second", action=lambda talk: talk.fails(401, "bad key")))
    lab.check(watch)
    lab.check(lab.watch("new_cause"))
    assert [lab.follow(notice.path) for notice in queued(watch)] == [["first"], ["first", "second"]]
    assert "zebrafinch" not in str(queued(watch))


def test_each_budget_is_reported_once(lab):
    use = BudgetUse(
        project="shop",
        scope="key",
        name="bot",
        period="day",
        limit_usd=10,
        spent_usd=9,
        share=0.9,
        inexact_calls=0,
        resets_at=now(),
    )
    budgets = [use]
    watch = lab.watch("budget_used", 0.8, budgets=budgets)
    lab.check(watch)
    budgets.append(replace(use, scope="user", name="zebrafinch"))
    lab.check(watch)
    lab.check(watch)
    first, second = queued(watch)
    assert first.message == "Spending has reached 90% of the day budget of key 'bot' ($9.00 of $10.00)."
    assert second.message.startswith("Spending has reached 90% of the day budget of an end user")


def test_a_restart_or_a_second_instance_repeats_nothing_and_the_delivery_is_stored(lab):
    lab.store(story_of("bad", action=fail))
    first, second = (lab.watch("error_rate", 0.5, instance) for instance in "ab")
    assert [lab.check(watch).state for watch in (first, second)] == ["firing", "firing"]
    [notice] = queued(first)
    first.queue.record_try(notice, "status 500")
    restarted = lab.watch("error_rate", 0.5, "a")
    lab.check(restarted)
    assert [row.delivery for row in list_notices(lab.database, 9)] == [Delivery("retrying", "status 500")]
    assert (queued(restarted), queued(second)) == ([notice], [])


def test_of_two_instances_that_fire_at_once_only_the_first_sends(lab, monkeypatch):
    lab.store(story_of("bad", action=fail))
    first, second = (lab.watch("error_rate", 0.5, instance) for instance in "ab")
    written = []

    def write_and_note(store, stored):
        written.append(stored.notice.id)
        write_notice(store, stored)

    def read_and_then_fall_behind(*arguments):
        history = list_notices(*arguments)
        monkeypatch.setattr(watch_module, "list_notices", list_notices)
        lab.check(first)
        return history

    monkeypatch.setattr(watch_module, "write_notice", write_and_note)
    monkeypatch.setattr(watch_module, "list_notices", read_and_then_fall_behind)
    lab.check(second)
    assert written == [queued(first)[0].id] * 2
    assert (queued(second), len(list_notices(lab.database, 9))) == ([], 1)


def test_a_notice_whose_sender_has_died_is_sent_by_another_instance(lab, monkeypatch):
    lab.store(story_of("bad", action=fail))
    dead, alive = (lab.watch("error_rate", 0.5, instance) for instance in "ab")
    lab.check(dead)
    monkeypatch.setattr(watch_module, "_TAKE_OVER_AFTER", timedelta(0))
    lab.check(alive)
    assert queued(alive) == queued(dead)


def test_an_alert_is_unknown_while_the_store_is_down(home):  # noqa: F811
    def refuse():
        raise StoreError("ClickHouse cannot be reached.")

    alert = AlertSettings(name="outage", metric="error_rate", above=0.5, webhook_env="HOOK")
    budgets = SimpleNamespace(list_use=None)
    recorder = SimpleNamespace(config=Config(alerts=(alert,)), home=home, budgets=budgets, current_database=refuse)
    monitor = AlertMonitor()
    monitor.configure(recorder, {}, "http://127.0.0.1:1")
    [watch] = monitor.watches
    wait_for(lambda: watch.status.checked_at)
    monitor.stop()
    assert (watch.status.state, watch.status.webhook_problem) == ("unknown", "HOOK is not set")
    assert "cannot be reached" in watch.status.message


def test_an_alert_sees_the_calls_that_ended_while_the_one_before_it_was_evaluated(home, monkeypatch):  # noqa: F811
    window_ends = []
    monkeypatch.setattr(AlertWatch, "evaluate", lambda watch, store, until: window_ends.append(until))
    clock = (now() + timedelta(seconds=seconds) for seconds in itertools.count())
    monkeypatch.setattr("playhead.dashboard.alerts.monitor.now", lambda: next(clock))
    both = tuple(AlertSettings(name=name, metric="cost_usd", above=1, webhook_env="HOOK") for name in "ab")
    recorder = SimpleNamespace(
        config=Config(alerts=both),
        home=home,
        budgets=SimpleNamespace(list_use=None),
        current_database=lambda: None,
        problem=None,
        lag=lambda: 0,
    )
    monitor = AlertMonitor()
    monitor.configure(recorder, {}, "http://127.0.0.1:1")
    wait_for(lambda: len(window_ends) >= 2)
    monitor.stop()
    assert window_ends[0] < window_ends[1]


def test_the_page_does_not_show_an_earlier_ok_once_the_store_is_down(lab):
    def refuse():
        raise StoreError("ClickHouse does not answer.")

    watch = lab.watch("cost_usd", 100)
    assert lab.check(watch).state == "ok"
    monitor = SimpleNamespace(watches=[watch], dashboard_url="")
    view = alerts.alerts(SimpleNamespace(database=refuse, alerts=monitor, caller=OWNER))
    assert ([status.state for status in view.alerts], view.history) == (["unknown"], None)
