"""Matching routes, ruling candidates out, and ranking the rest."""

from collections import Counter

import pytest
from msgspec.structs import replace

from playhead.policy.decision import decide
from playhead.policy.routes import Policy, build_query, find_route, fingerprint
from playhead.schemas.exchange import Labels
from playhead.schemas.routing import Health, TargetHealth
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader, read_requirements
from support.builders import CHAT, config_of, exchange
from support.provider import question
from support.stories import tool

URL = {"url": "http://127.0.0.1:1/v1"}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def build_policy(route="", one="", two="", more=""):
    text = f"""
        [models.one]
        upstream = "openai"
        name = "m-1"
        {one}
        [models.two]
        upstream = "other"
        name = "m-2"
        {two}
        [[routes]]
        name = "r"
        candidates = ["one", "two"]
        {route}
        {more}"""
    return Policy.from_config(config_of(text, openai=URL, other=URL | {"api": ["openai-chat", "openai-responses"]}))


def decide_call(policy, body=None, health=None, path=CHAT, key=None, **labels):
    """Return the decision for a call, or None if no route takes it."""
    sent = exchange(body or question(), path=path, labels=Labels(**labels))
    api = detect_api(sent.request)
    query = build_query(sent, api, {}, key)
    route = find_route(policy.routes, query)
    if route is None:
        return None
    return decide(policy, route, query, read_requirements(PromptReader(), api, sent.request), health or Health())


def order(decision):
    return [candidate.target for candidate in decision.ranked_candidates]


@pytest.mark.parametrize(
    ("when", "call", "fits"),
    [
        ('model = "GPT-*"', {}, True),
        ('model = ["o3", "claude-*"]', {}, False),
        ('upstream = "openai"', {}, True),
        ('upstream = "other"', {}, False),
        ('module = "plan*"', {"module": "planner"}, True),
        ('module = "*"', {}, False),
        ('tags = { region = ["eu", "uk"] }', {"tags": {"region": "uk", "tier": "1"}}, True),
        ('tags = { region = "eu", tier = "2" }', {"tags": {"region": "eu"}}, False),
        (f'key = "{fingerprint("sk-a")}"', {"key": fingerprint("sk-a")}, True),
        (f'key = "{fingerprint("sk-a")}"', {"key": fingerprint("sk-b")}, False),
        ('api = "anthropic"', {}, False),
        ("", {"path": "/embeddings", "body": {"model": "e", "input": "x"}}, False),
        ('model = "e"', {"path": "/embeddings", "body": {"model": "e", "input": "x"}}, True),
    ],
)
def test_a_route_takes_a_call_that_matches_all_of_its_when(when, call, fits):
    assert bool(decide_call(build_policy(f"when = {{ {when} }}"), **call)) == fits


@pytest.mark.parametrize(
    ("route", "one", "body", "key"),
    [
        ('require = { region = "eu" }', 'tags = { region = "us" }', question(), "region"),
        ('require = { region = "eu" }', "", question(), "region"),
        ("", "can = []", question(tools=[tool("search")]), "tools"),
        ("", 'can = ["tools"]', question(IMAGE), "images"),
        ("", 'can = ["tools"]', question(response_format={"type": "json_schema"}), "json"),
        ("", "context = 1000", question("word " * 800), "context"),
        ("", "context = 1000", question("字" * 1300), "context"),
    ],
)
def test_a_constraint_rules_out_before_any_preference(route, one, body, key):
    prices = "[prices]\nm-1 = { input = 0, output = 0 }\nm-2 = { input = 9, output = 9 }"
    policy = build_policy(f'{route}\npick = "cheapest"', one, 'tags = { region = ["eu", "uk"] }', prices)
    decision = decide_call(policy, body)
    assert (order(decision), decision.candidates[0].reason.partition(":")[0]) == (["two"], key)
    assert decision.reason == f"the route 'r' ruled out 'one' ({key}), and chose 'two', the only one left"


def test_an_upstream_of_another_api_is_ruled_out():
    decision = decide_call(build_policy(), question(max_tokens=5), path="/v1/messages")
    assert (order(decision), decision.candidates[1].reason[:26]) == (["one"], "api: the call is anthropic")


def test_a_limit_on_output_is_lowered_and_the_candidate_says_so():
    decision = decide_call(build_policy(two="max_output = 8192"), question(max_tokens=64_000))
    assert [candidate.output_limit for candidate in decision.candidates] == [None, 8192]
    assert "lowered from 64,000 to 8,192" in decision.candidates[1].reason


def test_a_budget_for_thinking_cannot_be_lowered():
    body = question(max_tokens=64_000, thinking={"type": "enabled", "budget_tokens": 10_000})
    assert (
        decide_call(build_policy(one="max_output = 8192"), body, path="/v1/messages").candidates[0].reason[:10]
        == "max_output"
    )


@pytest.mark.parametrize(("holder", "expected"), [("other", ["two"]), (None, ["one"])])
def test_a_request_stays_with_the_upstream_that_keeps_its_history(holder, expected):
    body = {"model": "m", "input": "Go on", "previous_response_id": "resp_1"}
    assert order(decide_call(build_policy(), body, Health(holder=holder), "/responses")) == expected


def test_the_cheapest_goes_first_and_one_with_no_price_last():
    for prices in (
        "m-1 = { input = 2, output = 2 }\nm-2 = { input = 1, output = 1 }",
        "m-2 = { input = 9, output = 9 }",
    ):
        assert order(decide_call(build_policy('pick = "cheapest"', more=f"[prices]\n{prices}"))) == ["two", "one"]


@pytest.mark.parametrize(("latencies", "first"), [({"one": 90, "two": 40}, "two"), ({"one": 1}, "two"), ({}, "one")])
def test_the_fastest_goes_first_once_all_are_measured(latencies, first):
    health = Health({name: TargetHealth(latency_ms=ms) for name, ms in latencies.items()})
    assert order(decide_call(build_policy('pick = "fastest"'), health=health))[0] == first


def test_a_weighted_draw_follows_its_weights_and_sticks():
    policy = build_policy('pick = "weighted"\nweights = { one = 3 }\nsticky = "user"')
    firsts = Counter(order(decide_call(policy, question(f"Task {n}")))[0] for n in range(1000))
    assert 700 < firsts["one"] < 800
    for n in range(20):
        later = question(f"Task {n}")
        later["messages"] += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More"}]
        assert order(decide_call(policy, later)) == order(decide_call(policy, question(f"Task {n}")))
        assert order(decide_call(policy, later, run=f"r{n}")) == order(decide_call(policy, run=f"r{n}"))
        user = {"user": str(n)}
        assert order(decide_call(policy, run="a", tags=user)) == order(decide_call(policy, run="b", tags=user))


def test_a_weighted_draw_goes_by_the_task_and_not_by_a_coding_agents_boilerplate():
    policy = build_policy('pick = "weighted"')
    context = {"role": "user", "content": "<environment_context>\n  <cwd>/srv/calc</cwd>\n</environment_context>"}
    for n in range(20):
        body = question(f"Task {n}")
        body["messages"].insert(0, context)
        assert order(decide_call(policy, body)) == order(decide_call(policy, question(f"Task {n}")))


def test_a_resting_target_is_passed_over_unless_all_are():
    resting = TargetHealth("it failed 3 times in a row")
    assert order(decide_call(build_policy(), health=Health({"one": resting}))) == ["two"]
    assert order(decide_call(build_policy(), health=Health({"one": resting, "two": resting}))) == ["one", "two"]


def test_a_policys_version_depends_only_on_settings_that_affect_decisions():
    plain = build_policy()
    assert build_policy("# why", more='[models.unused]\nupstream = "other"\nname = "x"').version == plain.version
    assert len({plain.version, build_policy("retries = 1").version, build_policy(one="context = 9").version}) == 3
    assert "127.0.0.1" not in plain.document.text
    assert replace(config_of(plain.document.text.partition("[upstreams")[0]), upstreams={}).routes == plain.routes
