"""What the proxy keeps for one project is out of every other project's reach."""

import pytest

from playhead.config.key_file import KeyFile
from playhead.journal.entries import EventEntry, SpanEntry
from playhead.proxy.keys import KeyRing
from playhead.proxy.run_commands import RunCommand, append_run_command
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas.exchange import new_id, now
from playhead.schemas.keys import Key, hash_secret, new_secret
from playhead.schemas.projects import project_of
from support import otlp
from support.builders import config_of
from support.http import JSON, wait_for
from support.provider import failing, model, question

CHAT = "/a/chat/completions"
TICKET = {"x-playhead-run": "ticket-1"}
ROUTE = """
    [models]
    first = { upstream = "a", name = "m-a" }
    spare = { upstream = "b", name = "gpt-4o-mini", max_output = 4096 }
    [[routes]]
    name = "r"
    candidates = ["first", "spare"]
    retries = 0
    rest_seconds = 0
"""


def add_key(home, project):
    """Create a key, and return the header that carries it."""
    secret = new_secret()
    KeyFile(home).merge([Key(new_id(), "bot", "send", project, hash_secret(secret), now(), "owner")])
    return {"x-playhead-token": secret}


@pytest.fixture
def shop(home):
    return add_key(home, "shop")


@pytest.fixture
def hr(home):
    return add_key(home, "hr")


@pytest.fixture
def team(start_proxy, home, upstream, shop, hr):
    """Start a proxy that knows both keys, and return it with its two upstreams."""

    def start(settings="", first=model, **settings_of_b):
        a, b = upstream(first), upstream(model)
        config = config_of(settings, a={"url": a.url}, b={"url": b.url} | settings_of_b)
        return (
            start_proxy(config, stack=TransportStack(home, {}, dashboard_url="http://dashboard"), keys=KeyRing(home)),
            a,
            b,
        )

    return start


@pytest.mark.parametrize(
    ("label", "run"),
    [
        ("ticket-1", "@shop:ticket-1"),
        ("@shop:ticket-1", "@shop:ticket-1"),
        ("@hr:ticket-1", "@shop:@hr:ticket-1"),
        ("x" * 200, "@shop:" + "x" * 200),
        ("x" * 201, None),
        ("@shop:", None),
        ("@shop:..", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_label_names_a_run_of_the_callers_project(team, shop, label, run):
    proxy, _, _ = team()
    replies = [proxy.post(CHAT, question(), shop | {"x-playhead-run": label})]
    replies.append(proxy.post(f"/r/{label}{CHAT}", question(), shop))
    if run:
        assert [proxy.step(reply).run for reply in replies] == [run, run]
    else:
        assert [reply.status for reply in replies] == [400, 400]


def test_no_header_moves_a_call_or_a_span_out_of_its_project(team, shop):
    proxy, _, _ = team()
    claims = {"x-playhead-project": "hr", "x-playhead-tags": "project=hr"}
    assert project_of(proxy.step(proxy.post(CHAT, question(), shop | claims)).run) == "shop"
    assert project_of(proxy.step(proxy.post(CHAT, question(), {"x-playhead-run": "@shop:one"})).run) == "default"

    proxy.post("/r/@hr:one/v1/traces", otlp.export(otlp.chat(1)), shop | claims)
    proxy.post("/_playhead/checks", {"name": "fits", "ok": True, "step": "0123456789abcdef"}, shop | claims)
    [span, gate] = [entry for entry in proxy.entries if isinstance(entry, SpanEntry | EventEntry)]
    assert (span.run, span.project, gate.project) == ("@shop:@hr:one", "shop", "shop")


def test_another_projects_running_tool_looks_like_none(team, shop, hr):
    proxy, _, _ = team()
    step = proxy.post("/_playhead/tools", {"name": "book"}, shop).step
    refused = proxy.post(f"/_playhead/tools/{step}", {"result": "forged"}, hr)
    assert proxy.post(f"/_playhead/tools/{step}", {"result": "booked"}, shop).status == 204
    unknown = proxy.post(f"/_playhead/tools/{step}", {"result": "late"}, hr)
    assert (refused.status, refused.text) == (400, unknown.text)
    assert proxy.only_call()[1].tool.result == "booked"


def test_what_one_project_calls_a_secret_stays_in_anothers_runs(team, shop, hr):
    proxy, _, _ = team()
    text = "order-4711-of-mrs-smith"
    tool = proxy.post("/_playhead/tools", {"name": "book"}, hr).step
    proxy.post(f"/_playhead/tools/{tool}", {"result": text}, hr | {"x-playhead-secrets": f'["{text}"]'})
    steps = [proxy.step(proxy.post(CHAT, question(text), key)) for key in (shop, hr)]
    assert [text in step.task for step in steps] == [True, False]


def test_limits_and_stops_hold_for_one_projects_run(team, home, shop, hr):
    proxy, _, _ = team("[limits]\nrun_steps = 2")
    assert [proxy.post(CHAT, question(), shop | TICKET).status for _ in range(3)] == [200, 200, 400]
    append_run_command(home.run_commands, RunCommand("@shop:ticket-1", "stop", now()))
    assert "--note WHY @shop:ticket-1" in proxy.post(CHAT, question(), shop | TICKET).text
    assert [proxy.post(CHAT, question(), key | TICKET).status for key in (hr, {})] == [200, 200]


def test_an_unlabelled_conversation_counts_only_towards_its_own_projects_limit(team, shop, hr):
    proxy, _, _ = team("[limits]\nrun_steps = 1")
    follow_up = question()
    follow_up["messages"] += [proxy.post(CHAT, question(), shop).json["choices"][0]["message"], *question()["messages"]]
    assert [proxy.post(CHAT, follow_up, key).status for key in (hr, shop)] == [200, 400]


def test_only_its_own_project_is_sent_to_where_a_response_is_kept(team, shop, hr):
    proxy, a, _ = team(ROUTE, first=failing(503))
    first = proxy.post("/a/responses", {"input": "Hi"}, shop).json
    a.answer = model
    follow_up = {"input": "More", "previous_response_id": first["id"]}
    for one in (proxy, team(ROUTE)[0]):  # the second has only the file
        steps = [one.step(one.post("/a/responses", follow_up, key)) for key in (shop, hr, {})]
        assert [step.upstream for step in steps] == ["b", "a", "a"]


def test_only_its_own_project_can_continue_a_translated_response(team, shop, hr):
    proxy, a, b = team(f"{ROUTE}translate = true", first=failing(503), api="anthropic")
    first = proxy.post("/a/responses", {"input": "The order of Mrs Smith"}, shop).json
    follow_up = {"input": "More", "previous_response_id": first["id"]}
    assert [proxy.post("/a/responses", follow_up, key).status for key in (hr, {})] == [503, 503]
    assert ["Smith" in sent.text for sent in (*a.seen, *b.seen)] == [True, False, False, True]
    assert proxy.post("/a/responses", follow_up, shop).status == 200
    assert "Smith" in b.seen[-1].text


def test_each_projects_run_gets_a_notice_of_its_own(team, upstream, shop, hr):
    webhook = upstream(lambda request: (200, JSON, {}))
    proxy, _, _ = team(f'[handoff]\nwebhook = "{webhook.url}"')
    for reason, key in [("parcel", shop), ("salary", hr), ("parcel again", shop)]:
        assert proxy.post("/_playhead/handoffs", {"reason": reason}, key | TICKET).status == 204
    wait_for(lambda: not list(proxy.stack.webhook_queue.pending()))
    assert sorted((sent.json["run"], sent.json["cause"]) for sent in webhook.seen) == [
        ("@hr:ticket-1", "salary"),
        ("@shop:ticket-1", "parcel"),
    ]
