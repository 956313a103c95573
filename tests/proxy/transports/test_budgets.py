import contextlib
import gzip
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import anthropic
import openai
import pytest

from playhead.proxy.spending_ledger import LedgerEntry, SpendingLedger
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas.budgets import Account, DaySpending, period_end
from playhead.schemas.exchange import now
from support.builders import CHAT, config_of
from support.http import JSON, SSE, wait_for
from support.processes import KEY
from support.provider import chunk, completion, failing, model, one_by_one, question, sse

UP = f"/up{CHAT}"
PRICED = '[prices]\n"*" = { input = 10_000, output = 0 }\n'  # a dollar a call
PROJECT = "[budgets.projects.default]\n"
DEFAULT = Account("default", "project", "default")


@pytest.fixture
def ledger(home):
    with contextlib.closing(SpendingLedger(home.spending)) as ledger:
        yield ledger


@pytest.fixture
def serve(start_proxy, home, ledger):
    """Start a proxy as `serve` does, and say that its recorder has found nothing in the store."""

    def start(settings, **upstreams):
        config = config_of(settings, **{name: {"url": server.url} for name, server in upstreams.items()})
        proxy = start_proxy(config, stack=TransportStack(home, {}, look_up=lambda steps: {}))
        ledger.mark_synced(config.budgets.digest, time.time())
        return proxy

    return start


def statuses(proxy, times, headers=None, **more):
    return [proxy.post(UP, question(f"Turn {n}", **more), headers).status for n in range(times)]


def spent(ledger, account=DEFAULT):
    return sum(day.usd for day in ledger.history(account, now().date()).days)


@pytest.mark.parametrize("period", ["day", "month"])
@pytest.mark.parametrize("more", [{}, {"stream": True, "stream_options": {"include_usage": True}}])
def test_calls_without_a_label_are_refused_once_the_budget_is_spent(serve, upstream, period, more):
    proxy = serve(f"{PRICED}{PROJECT}{period}_usd = 2", up=(up := upstream(model)))
    assert (statuses(proxy, 4, **more), len(up.seen)) == ([200, 200, 400, 400], 2)

    refusal = proxy.post(UP, question())
    resets_at = period_end(period, now().date())
    cause = f"the {period} budget of project 'default' is spent: $2.00 of $2.00. It resets at {resets_at:%F} 00:00 UTC"
    assert cause in refusal.json["error"]["message"]
    assert (refusal.headers["x-should-retry"], refusal.json["error"]["code"]) == ("false", "budget_exceeded")
    assert proxy.step(refusal).error.kind == "budget"
    run = proxy.run()
    assert [(finding.kind, finding.message) for finding in run.findings] == [("limit", cause)]
    assert (run.status, run.attention, run.stopped) == ("failed", None, False)


@pytest.mark.parametrize(
    ("path", "status"),
    [("/batches", 400), ("/v1/complete", 400), ("/realtime/client_secrets", 400), ("/batches/1/cancel", 200)],
)
def test_a_spent_budget_refuses_whatever_would_spend_the_servers_key(start_proxy, home, ledger, upstream, path, status):
    up = upstream(lambda request: (200, JSON, {}))
    config = config_of(f"{PRICED}{PROJECT}day_usd = 0", up={"url": up.url, "api_key_env": "UP_KEY"})
    proxy = start_proxy(config, stack=TransportStack(home, {"UP_KEY": KEY}, look_up=lambda steps: {}))
    ledger.mark_synced(config.budgets.digest, time.time())
    assert (proxy.post(f"/up{path}", {"input_file_id": "file-1"}).status, len(up.seen)) == (status, status == 200)


def test_sdks_show_a_refusal_and_do_not_retry_it(serve, upstream):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 0", up=upstream(model))
    url = f"http://127.0.0.1:{proxy.port}/up"
    with openai.OpenAI(base_url=url, api_key=KEY) as client, pytest.raises(openai.BadRequestError, match="is spent"):
        client.chat.completions.create(**question())
    with anthropic.Anthropic(base_url=url, api_key=KEY) as client, pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**question(max_tokens=10))
    assert raised.value.body["type"] == "error"
    assert len(proxy.entries.exchanges()) == 2


@pytest.mark.slow
def test_a_burst_waits_for_the_real_costs(serve, upstream):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 2.5", up=(up := upstream(model)))
    with ThreadPoolExecutor(50) as pool:
        replies = list(pool.map(lambda n: proxy.post(UP, question(f"Turn {n}")), range(50)))
    assert (len(up.seen), sorted(reply.status for reply in replies)) == (3, [200] * 3 + [400] * 47)


def test_an_estimate_that_is_too_high_refuses_nothing(serve, upstream):
    prices = '[prices]\n"*" = { input = 0, output = 1000 }\n'
    proxy = serve(f"{prices}{PROJECT}day_usd = 0.5", up=upstream(model))
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda n: statuses(proxy, 1, max_tokens=100_000)[0], range(5))) == [200] * 5


def test_each_end_user_has_a_budget_however_the_call_names_them(serve, upstream):
    users = "[budgets.projects.default.users]\nvip = { day_usd = 2 }\nstaff = {}\n"
    redact = '[redact]\npresets = ["email"]\n'
    proxy = serve(f"{PRICED}{redact}[budgets]\neach_user = {{ day_usd = 1 }}\n{users}", up=upstream(model))
    assert statuses(proxy, 1, {"x-playhead-user": "user1@example.com"}) == [200]
    assert statuses(proxy, 1, user="user1@example.com") == [400]
    zipped = gzip.compress(json.dumps(question(user="user1@example.com")).encode())
    assert proxy.post(UP, zipped, {"content-encoding": "gzip"}).status == 400
    assert "user1@example.com" not in repr(proxy.entries.exchanges())

    assert statuses(proxy, 2, metadata={"user_id": "user2@example.com"}) == [200, 400]
    assert statuses(proxy, 3, user="vip") == [200, 200, 400]
    assert statuses(proxy, 3, user="staff") + statuses(proxy, 3) == [200] * 6


def test_a_model_without_a_price_is_refused_unless_the_settings_allow_it(serve, upstream):
    proxy = serve(f"{PROJECT}day_usd = 5", up=(up := upstream(model)))
    refusal = proxy.post(UP, question(model="home-made"))
    assert 'add its price under [prices."home-made"]' in refusal.json["error"]["message"]
    assert proxy.post("/up/audio/speech", {"model": "home-made", "input": "Hi"}).status == 400
    assert "it names no model" in proxy.post("/up/images/generations", {"prompt": "A cat"}).text
    assert not up.seen

    proxy = serve(f'[budgets]\nunpriced = "allow"\n{PROJECT}day_usd = 5', up=up)
    assert statuses(proxy, 2, model="home-made") == [200, 200]
    [finding] = proxy.run().findings
    assert finding.message == "the budgets cannot count the calls to home-made in full, since a price is missing"


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": 5, "user": {}, "metadata": 1, "messages": 2}'])
def test_a_malformed_request_is_passed_on_and_costs_nothing(serve, upstream, ledger, body):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 5", up=upstream(failing(422)))
    assert (proxy.post(UP, body).status, spent(ledger)) == (422, 0)


def test_a_stream_without_usage_is_sent_unchanged_and_counts_by_a_high_estimate(serve, upstream, ledger):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 5", up=(up := upstream(model)))
    body = json.dumps(question(stream=True)).encode()
    assert (proxy.post(UP, body).status, up.seen[0].body) == (200, body)
    assert 1 < wait_for(lambda: spent(ledger)) < 2
    [finding] = proxy.run().findings
    assert finding.message == "gpt-4o-mini reported no usage, so the budgets count a high estimate"
    assert "stream_usage = true under [upstreams.up]" in finding.evidence


@pytest.mark.parametrize(("more", "at_least", "at_most"), [({}, 20, 10_000), ({"max_tokens": 12}, 12, 12)])
def test_the_wait_for_a_stream_without_usage_counts_as_reasoning(serve, upstream, ledger, more, at_least, at_most):
    def think(request):
        time.sleep(0.1)
        return model(request)

    a_dollar_a_token = '[prices]\n"*" = { input = 0, output = 1_000_000 }\n'
    proxy = serve(f"{a_dollar_a_token}{PROJECT}day_usd = 5", up=upstream(think))
    assert statuses(proxy, 2, stream=True, **more) == [200, 400]
    assert at_least <= spent(ledger) <= at_most


def test_embeddings_without_usage_count_every_input(serve, upstream, ledger):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 5", up=upstream(lambda _: (200, JSON, {"data": []})))
    assert proxy.post("/up/embeddings", {"model": "embedder", "input": ["word" * 100] * 10}).status == 200
    assert wait_for(lambda: spent(ledger)) > 10


@pytest.mark.parametrize("largest_call", [None, LedgerEntry(call_usd=3)])
def test_cheap_calls_under_a_small_budget_run_at_the_same_time(serve, upstream, ledger, largest_call):
    all_have_arrived = threading.Barrier(8, timeout=10)

    def answer_together(request):
        all_have_arrived.wait()
        return model(request)

    if largest_call:
        ledger.add(now().date(), {DEFAULT: largest_call})
    proxy = serve(f"{PROJECT}day_usd = 1", up=upstream(answer_together))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: statuses(proxy, 1)[0], range(8))) == [200] * 8


def test_a_cheap_call_in_flight_would_not_count_as_the_most_expensive_one(serve, upstream, stalling, ledger):
    ledger.add(now().date(), {DEFAULT: LedgerEntry(call_usd=3)})
    proxy = serve(f"{PROJECT}day_usd = 5", up=(up := upstream(stalling())))
    with contextlib.closing(proxy.begin(UP, question())):
        wait_for(lambda: up.seen)
        ledger.recover(now().date())
        assert 0 < spent(ledger) < 0.05


def test_midnight_resets_the_day_and_not_the_month(serve, upstream, monkeypatch):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 2\nmonth_usd = 3", up=upstream(model))
    outcomes = []
    for month, day in [(3, 30), (3, 31), (4, 1)]:
        moment = datetime(2099, month, day, tzinfo=UTC)
        monkeypatch.setattr("playhead.proxy.transports.budgets.now", lambda moment=moment: moment)
        outcomes.append(statuses(proxy, 3))
    assert outcomes == [[200, 200, 400], [200, 400, 400], [200, 200, 400]]


@pytest.mark.parametrize("surprise", [{"model": "renamed-by-the-host"}, {"service_tier": "offpeak"}])
def test_a_response_with_no_price_counts_at_the_rates_of_its_request(serve, upstream, surprise):
    proxy = serve(f"{PROJECT}day_usd = 0.000001", up=upstream(lambda _: (200, JSON, completion("Hi") | surprise)))
    assert statuses(proxy, 2) == [200, 400]


def test_a_cut_stream_counts_and_an_error_does_not(serve, upstream):
    def cut(request):
        return 200, SSE, (event for event in sse(chunk(content="Half")))

    proxy = serve(f"{PRICED}{PROJECT}day_usd = 0.01", up=upstream(one_by_one(failing(500), failing(429), cut)))
    assert statuses(proxy, 4, stream=True) == [500, 429, 200, 400]


def test_a_call_that_its_client_abandons_counts(serve, upstream, stalling, ledger):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 5", up=(up := upstream(stalling())))
    with contextlib.closing(proxy.begin(UP, question())):
        wait_for(lambda: up.seen)
    assert 0 < wait_for(lambda: spent(ledger)) < 1


@pytest.mark.slow
@pytest.mark.parametrize("first_times_out", [False, True])
def test_a_fallback_counts_with_the_attempts_that_were_billed(serve, upstream, stalling, ledger, first_times_out):
    route = """
        [models]
        a = { upstream = "up", name = "a" }
        b = { upstream = "spare", name = "b" }
        [[routes]]
        name = "all"
        candidates = ["a", "b"]
        retries = 0
    """
    first = failing(500)
    if first_times_out:
        route += "timeout_seconds = 0.3"
        first = stalling()
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 0.5\n{route}", up=upstream(first), spare=upstream(model))
    assert statuses(proxy, 2) == [200, 400]
    assert (spent(ledger) > 1) is first_times_out


def test_what_was_spent_elsewhere_counts_and_yesterday_does_not(serve, upstream, ledger):
    today = now().date()
    ledger.set_spent_elsewhere([DaySpending(DEFAULT, today - timedelta(1), 50), DaySpending(DEFAULT, today, 1)])
    assert statuses(serve(f"{PRICED}{PROJECT}day_usd = 2", up=upstream(model)), 2) == [200, 400]


def test_a_call_waits_for_another_instances_calls_in_flight(serve, upstream, ledger):
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 2", up=(up := upstream(model)))
    ledger.set_other_instances(1, {DEFAULT: 2})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(statuses, proxy, 1)
        wait_for(lambda: proxy.entries)
        ledger.set_spent_elsewhere([DaySpending(DEFAULT, now().date(), 2)])
        assert (waiting.result(), up.seen) == ([400], [])


def test_an_instance_takes_only_its_share_at_once(serve, upstream, ledger, monkeypatch):
    monkeypatch.setattr("playhead.proxy.transports.budgets._RECENT_SECONDS", 600)
    proxy = serve(f"{PRICED}{PROJECT}day_usd = 6", up=(up := upstream(model)))
    ledger.set_other_instances(2, {})
    assert statuses(proxy, 2) == [200, 200]
    with ThreadPoolExecutor() as pool:
        entries = len(proxy.entries)
        waiting = pool.submit(statuses, proxy, 1)
        wait_for(lambda: len(proxy.entries) > entries)
        ledger.set_spent_elsewhere([DaySpending(DEFAULT, now().date(), 4)])
        assert (waiting.result(), len(up.seen)) == ([400], 2)


def test_a_call_in_flight_counts_after_the_proxy_has_died(serve, upstream, ledger):
    ledger.add(now().date(), {DEFAULT: LedgerEntry(reserved_usd=9, pending_usd=1)})
    assert statuses(serve(f"{PRICED}{PROJECT}day_usd = 2", up=upstream(model)), 2) == [200, 400]


def test_budgets_hold_in_memory_if_their_file_is_damaged(start_proxy, home, upstream, caplog, monkeypatch):
    monkeypatch.setattr("playhead.proxy.transports.budgets._SYNC_WAIT_SECONDS", 0)
    home.spending.write_text("This is no database. " * 100)
    config = config_of(f"{PRICED}{PROJECT}day_usd = 2", up={"url": upstream(model).url})
    proxy = start_proxy(config, stack=TransportStack(home, {}, look_up=lambda steps: {}))
    assert statuses(proxy, 3) == [200, 200, 400]
    assert "alone and in memory" in caplog.text


def test_a_call_without_a_budget_is_not_read_or_counted(start_proxy, home, upstream):
    config = config_of("[budgets.projects.other]\nday_usd = 0", up={"url": upstream(model).url})
    proxy = start_proxy(config, stack=TransportStack(home, {}, look_up=lambda steps: {}))
    assert statuses(proxy, 1) == [200]
    assert not proxy.only_call()[0].budgeted
    assert not home.spending.exists()


@pytest.mark.parametrize(
    ("period", "today", "expected"),
    [
        ("day", date(2028, 2, 28), (2028, 2, 29)),
        ("month", date(2027, 1, 31), (2027, 2, 1)),
        ("month", date(2027, 12, 1), (2028, 1, 1)),
    ],
)
def test_a_period_ends_at_midnight_in_utc(period, today, expected):
    assert period_end(period, today) == datetime(*expected, tzinfo=UTC)
