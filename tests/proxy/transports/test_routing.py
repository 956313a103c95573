"""What a route sends, and to whom."""

import gzip
import json

import pytest

from playhead.journal.entries import EventEntry
from playhead.policy.routes import fingerprint
from support.builders import CHAT
from support.processes import KEY
from support.provider import failing, model, question, says

AUTH = {"authorization": f"Bearer {KEY}"}
OWN_KEY = "key-of-b-0123456789"
TWO = """
    [models]
    first = { upstream = "a", name = "m-a", tags = { region = "eu" } }
    spare = { upstream = "b", name = "m-b", max_output = 8192 }
    [[routes]]
    name = "r"
    when = { model = "auto" }
    candidates = ["first", "spare"]
    retries = 0
"""


def test_a_route_changes_only_the_model_and_the_output_limit(proxy_with, upstream):
    a, b = upstream(failing(503)), upstream(model)
    proxy = proxy_with(TWO, a=a, b=b)
    body = '{ "messages":[{"role":"user","content":"\\u00e9 \\"model\\": 1.50"}],\n'
    body += '"model" : "%s", "max_tokens":%d,"x":1e0}'
    reply = proxy.post(f"/a{CHAT}", (body % ("auto", 64000)).encode())
    assert (a.seen[0].text, b.seen[0].text) == (body % ("m-a", 64000), body % ("m-b", 8192))
    assert proxy.entries.exchanges()[0].request.body.decode() == body % ("auto", 64000)
    step = proxy.step(reply)
    assert (step.upstream, step.model, step.requested_model) == ("b", "m-b", "auto")
    assert step.route.reason == (
        "the route 'r' chose 'first', the first of 2 candidates; it fell back to 'spare', "
        "with the limit on output lowered to 8,192 tokens, since 'first' (503) failed"
    )
    assert json.loads(step.attempts[0].error.body) == {"error": {"message": "it is down"}}


@pytest.mark.parametrize("env", [{}, {"B_KEY": OWN_KEY}])
@pytest.mark.parametrize(
    ("path", "body", "headers", "sent_to", "carrier"),
    [
        (CHAT, question(model="auto"), AUTH | {"cookie": "a=b", "openai-organization": "org"}, CHAT, "authorization"),
        ("/v1/messages", question(model="auto"), {"x-api-key": KEY, "x-copy": KEY}, "/v1/messages", "x-api-key"),
        (
            f"/v1beta/models/auto:generateContent?key={KEY}&alt=json",
            {"contents": [{"parts": [{"text": "Hi"}]}]},
            {},
            "/v1beta/models/m-b:generateContent?alt=json",
            "x-goog-api-key",
        ),
    ],
)
def test_a_callers_key_goes_to_no_other_upstream(proxy_with, upstream, env, path, body, headers, sent_to, carrier):
    a, b = upstream(failing(500)), upstream(model)
    proxy = proxy_with(TWO, env, a=a, b=(b, {"api_key_env": "B_KEY"} if env else {}))
    assert proxy.post(f"/a{path}", body, headers).status == 200
    [first], [second] = a.seen, b.seen
    assert KEY in f"{first.path} {first.headers}"
    assert (second.path, KEY in str(second.headers)) == (sent_to, False)
    assert (second.headers["cookie"], second.headers["openai-organization"]) == (None, None)
    assert (second.headers[carrier] or "").removeprefix("Bearer ") == env.get("B_KEY", "")


def test_a_configured_key_is_not_recorded_when_an_error_quotes_it(proxy_with, upstream):
    b = upstream(failing(401, message=f"wrong key {OWN_KEY}"))
    proxy = proxy_with(TWO, {"B_KEY": OWN_KEY}, a=upstream(failing(503)), b=(b, {"api_key_env": "B_KEY"}))
    assert proxy.post(f"/a{CHAT}", question(model="auto"), AUTH).status == 401
    assert (OWN_KEY in repr(proxy.entries), KEY in repr(proxy.entries)) == (False, False)


def test_a_redirect_does_not_lead_the_callers_key_elsewhere(proxy_with, upstream):
    b = upstream(lambda request: (307, {"location": f"{b.url}/moved"}, b""))
    reply = proxy_with(TWO, a=upstream(failing(503)), b=b).post(f"/a{CHAT}", question(model="auto"), AUTH)
    assert (reply.status, reply.headers["location"]) == (307, None)


def test_with_no_candidate_left_the_call_is_refused_with_each_reason(proxy_with, upstream):
    a = upstream(model)
    proxy = proxy_with(TWO + 'require = { region = "cn" }', a=a, b=a)
    reply = proxy.post(f"/a{CHAT}", question(model="auto"))
    assert (reply.status, reply.headers["x-should-retry"], a.seen) == (400, "false", [])
    assert "'first' is out by region: the route requires cn, and it has eu. 'spare' is out by" in reply.text
    assert (proxy.step(reply).error.kind, proxy.step(reply).attempts, proxy.run().status) == (
        "no_candidate",
        (),
        "failed",
    )


def test_a_compressed_request_is_routed_too(proxy_with, upstream):
    a = upstream(model)
    body = gzip.compress(json.dumps(question(model="auto")).encode())
    proxy_with(TWO, a=a, b=a).post(f"/a{CHAT}", body, {"content-encoding": "gzip"})
    assert (a.seen[0].json, a.seen[0].headers["content-encoding"]) == (question(model="m-a"), None)


def test_an_error_that_the_provider_says_to_retry_is_retried(proxy_with, upstream):
    a = upstream(lambda request: (400, {"x-should-retry": "true"}, {"error": {"message": "not yet"}}))
    reply = proxy_with(TWO, a=a, b=upstream(model)).post(f"/a{CHAT}", question(model="auto"), AUTH)
    assert (reply.status, bool(a.seen)) == (200, True)


def test_a_call_that_no_route_takes_says_so_and_is_not_retried(proxy_with, upstream):
    a = upstream(failing(503))
    proxy = proxy_with(TWO, a=a, b=a)
    reply = proxy.post(f"/a{CHAT}", question(), AUTH)
    step = proxy.step(reply)
    assert (len(a.seen), reply.headers["x-should-retry"], step.route.rule) == (1, None, None)
    assert (step.route.reason, step.route.key) == (
        "no route matched, so the call went to 'a' as it was",
        fingerprint(KEY),
    )
    assert [(one.target, one.status, one.error.message) for one in step.attempts] == [("a", 503, "it is down")]


def test_with_no_routes_the_relay_reads_no_body(proxy_with, upstream, monkeypatch):
    monkeypatch.setattr("playhead.proxy.transports.routing.Router.route", None)
    proxy = proxy_with("", a=upstream(model))
    route = proxy.step(proxy.post(f"/r/job/a{CHAT}", question())).route
    assert (route.policy, route.reason) == (None, "no route is configured, so the call went to 'a' as it was")


def test_an_agents_own_reason_is_shown_and_not_forwarded(proxy_with, upstream):
    a = upstream(model)
    proxy, said = proxy_with(TWO, a=a, b=a), {"x-playhead-reason": "a short question"}
    own, routed = (proxy.step(proxy.post(f"/a{CHAT}", question(model=name), said)).route for name in ("m", "auto"))
    assert (own.reason, routed.agent_reason, a.seen[0].headers["x-playhead-reason"]) == (
        *["a short question"] * 2,
        None,
    )
    assert routed.reason.endswith("; the agent said: a short question")


def test_the_policys_text_is_journaled_once(proxy_with, upstream):
    proxy = proxy_with(TWO, a=(a := upstream(model)), b=a)
    steps = [proxy.step(proxy.post(f"/a{CHAT}", question(model="auto"))) for _ in range(3)]
    [noted] = [entry.event for entry in proxy.entries if isinstance(entry, EventEntry)]
    assert ({step.route.policy for step in steps}, 'name = "m-b"' in noted.data["text"]) == ({noted.id}, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_continued_where_it_is_kept_even_after_a_restart(proxy_with, upstream, stream):
    a, b = upstream(failing(503)), upstream(model)
    proxy = proxy_with(TWO, a=a, b=b)
    text = proxy.post("/a/responses", {"model": "auto", "input": "Hi", "stream": stream}).text
    a.answer, id = model, text[text.index("resp_") :].partition('"')[0]
    for one in (proxy, proxy_with(TWO, a=a, b=b)):
        step = one.step(one.post("/a/responses", {"model": "auto", "input": "More", "previous_response_id": id}))
        assert ([attempt.target for attempt in step.attempts], len(a.seen)) == (["spare"], 1)
        assert step.route.candidates[0].reason == "previous_response_id: what it names is kept by the upstream 'b'"


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/completions", "/embeddings", "/responses/compact"])
def test_a_prompt_that_no_route_can_move_stays_inside_the_boundary(proxy_with, upstream, path):
    inside, outside = upstream(says("Hi")), upstream(says("Hi"))
    settings = TWO.replace('model = "auto"', 'tags = { region = "eu" }') + 'require = { region = "eu" }'
    proxy, tagged = proxy_with(settings, a=inside, b=outside), {"x-playhead-tags": "region=eu"}
    refused = proxy.post(f"/b{path}", question(), tagged)
    assert (refused.status, "requires region eu" in refused.text, outside.seen) == (400, True, [])
    assert proxy.step(refused).attempts == ()
    assert (proxy.post(f"/a{path}", question(), tagged).status, proxy.post(f"/b{path}", question()).status) == (
        200,
        200,
    )


@pytest.mark.parametrize("path", ["/files", "/messages/batches", "/conversations/c_1/items", "/a/new/route"])
@pytest.mark.parametrize("when", ['tags = { region = "eu" }', 'tags = { region = "eu" }, model = "auto"'])
def test_any_body_for_a_provider_stays_inside_the_boundary(proxy_with, upstream, path, when):
    inside, outside, tool = (upstream(says("Hi")) for _ in range(3))
    proxy = proxy_with(
        TWO.replace('model = "auto"', when) + 'require = { region = "eu" }', a=inside, b=outside, tool=tool
    )
    body, tagged = {"text": "a patient's record"}, {"x-playhead-tags": "region=eu"}
    assert [proxy.post(f"/{name}{path}", body, tagged).status for name in ("a", "b")] == [200, 400]
    assert (proxy.post("/tool/search", body, tagged).status, outside.seen) == (200, [])
