import email.utils
import http.client
import time
from types import SimpleNamespace

import anthropic
import openai
import pytest

from playhead.proxy.transports.retries import HealthRecord, RetrySchedule, parse_retry_after
from playhead.schemas.settings import Route
from support.builders import CHAT
from support.http import JSON, SSE, dead_port, wait_for
from support.processes import KEY
from support.provider import ANSWER, chunk, failing, model, one_by_one, question, sse

MESSAGES = question()["messages"]
OPENING = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 1}}}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def two(more=""):
    return f"""
        models = {{ first = {{ upstream = "a", name = "m-a" }}, spare = {{ upstream = "b", name = "m-b" }} }}
        [[routes]]
        name = "r"
        candidates = ["first", "spare"]
        backoff_seconds = 0
        {more}"""


def streaming(*events, named=False):
    return lambda request: (200, SSE, (event for event in sse(*events, named=named)))


def ways(step):
    return [(one.target, one.status) for one in step.attempts]


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
def test_a_retryable_error_is_retried_twice_before_the_fallback(proxy_with, upstream, status):
    proxy = proxy_with(two(), a=upstream(failing(status)), b=upstream(model))
    step = proxy.step(proxy.post(f"/a{CHAT}", question()))
    assert (ways(step), step.text) == ([("first", status)] * 3 + [("spare", 200)], ANSWER)
    run = proxy.run()
    assert (run.status, run.attention) == ("recovered", None)
    assert [(one.target, one.message) for one in run.findings] == [
        ("first", f"'first' failed 3 times: {status}, it is down")
    ]


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
def test_a_bad_request_or_a_refused_key_goes_straight_back(proxy_with, upstream, status):
    proxy = proxy_with(two(), a=upstream(failing(status)), b=upstream(model))
    for _ in range(4):  # and it gives the target no rest
        reply = proxy.post(f"/a{CHAT}", question())
        assert (reply.json["error"]["message"], ways(proxy.step(reply))) == ("it is down", [("first", status)])


@pytest.mark.parametrize("answer", [failing(429, code="insufficient_quota"), failing(500, {"x-should-retry": "false"})])
def test_a_lasting_error_goes_to_the_fallback_at_once(proxy_with, upstream, answer):
    proxy = proxy_with(two(), a=upstream(answer), b=upstream(model))
    assert [one.target for one in proxy.step(proxy.post(f"/a{CHAT}", question())).attempts] == ["first", "spare"]


def test_a_connection_error_and_a_timeout_are_retried(proxy_with, upstream, stalling):
    with dead_port() as port:
        nowhere = SimpleNamespace(url=f"http://127.0.0.1:{port}")
        proxy = proxy_with(two("retries = 1\ntimeout_seconds = 0.3"), a=nowhere, b=upstream(stalling()))
        reply = proxy.post(f"/a{CHAT}", question())
    assert (reply.status, reply.headers["x-should-retry"]) == (504, "false")
    assert [one.error.kind for one in proxy.step(reply).attempts] == ["unreachable"] * 2 + ["timeout"] * 2
    run = proxy.run()
    assert [link.role for link in run.error_path] == ["cause", "fallback", "end"]
    assert (run.status, run.cause.target, run.attention.kind) == ("failed", "first", "repeated_error")


def test_the_deadline_ends_all_attempts(proxy_with, upstream, stalling):
    proxy = proxy_with(two("deadline_seconds = 0.3"), a=upstream(stalling()), b=(b := upstream(model)))
    reply = proxy.post(f"/a{CHAT}", question())
    assert (reply.status, "raise deadline_seconds" in reply.text, b.seen) == (504, True, [])


@pytest.mark.parametrize("status", [429, 503])
def test_the_openai_sdk_with_its_own_retries_makes_no_more_attempts_than_the_route_allows(proxy_with, upstream, status):
    a, b = upstream(failing(status)), upstream(failing(status))
    proxy = proxy_with(two("retries = 1"), a=a, b=b)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.port}/a", api_key=KEY, max_retries=5)
    with client, pytest.raises(openai.APIStatusError, match="it is down") as raised:
        client.chat.completions.create(model="auto", messages=MESSAGES)
    assert (raised.value.status_code, len(a.seen), len(b.seen)) == (status, 2, 2)


def test_a_client_that_gave_up_and_retries_gets_the_rest_of_the_budget(proxy_with, upstream, stalling):
    a, b = upstream(stalling()), upstream(model)
    proxy = proxy_with(two("retries = 0"), a=a, b=b)
    impatient = proxy.begin(f"/a{CHAT}", question(), {"x-stainless-retry-count": "0"})
    wait_for(lambda: a.seen)
    impatient.close()
    wait_for(lambda: proxy.entries.exchanges()[0].fault)
    reply = proxy.post(f"/a{CHAT}", question(), {"x-stainless-retry-count": "1"})
    assert (ways(proxy.step(reply)), len(a.seen)) == ([("spare", 200)], 1)


def test_an_error_event_before_any_content_becomes_a_real_status(proxy_with, upstream):
    a = upstream(streaming(OPENING, OVERLOADED, named=True))
    proxy = proxy_with(two("retries = 0"), a=a, b=a)
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{proxy.port}/a", api_key=KEY)
    with client, pytest.raises(anthropic.APIStatusError, match="Overloaded") as raised:
        client.messages.create(model="auto", messages=MESSAGES, max_tokens=9, stream=True)
    assert (raised.value.status_code, len(a.seen)) == (529, 2)


@pytest.mark.parametrize(
    "broken",
    [
        streaming(chunk(role="assistant"), {"error": {"message": "busy", "type": "server_error"}}),
        streaming(chunk(role="assistant")),
        lambda request: (200, JSON, {"error": {"message": "busy", "code": 502}}),
    ],
)
def test_the_client_sees_nothing_of_a_stream_that_failed_before_content(proxy_with, upstream, broken):
    proxy = proxy_with(two(), a=upstream(one_by_one(broken, model)), b=upstream(model))
    reply = proxy.post(f"/a{CHAT}", question(stream=True))
    assert (reply.text.count('"role"'), "busy" in reply.text, proxy.step(reply).text) == (1, False, ANSWER)
    assert proxy.run().status == "recovered"


def test_content_is_not_held_and_a_break_after_it_is_not_retried(proxy_with, upstream):
    heard = []

    def cut():
        yield from sse(chunk(content="half"))
        wait_for(lambda: heard)
        raise ConnectionResetError

    a = upstream(lambda request: (200, SSE, cut()))
    response = (
        proxy_with(two("timeout_seconds = 600"), a=a, b=a).begin(f"/a{CHAT}", question(stream=True)).getresponse()
    )
    heard.append(response.readline())
    with response, pytest.raises(http.client.IncompleteRead):
        response.read()
    assert (b"half" in heard[0], len(a.seen)) == (True, 1)


def test_retry_after_is_waited_for(proxy_with, upstream):
    proxy = proxy_with(two(), a=upstream(one_by_one(failing(429, {"retry-after-ms": "200"}), model)), b=upstream(model))
    first, second = proxy.step(proxy.post(f"/a{CHAT}", question())).attempts
    assert (first.status, second.target, second.wait_ms > 150) == (429, "first", True)


@pytest.mark.parametrize(
    ("answer", "tried", "why"),
    [
        (failing(503), 3, "it failed 3 times in a row, last with 503"),
        (failing(429, {"retry-after": "120"}), 1, "it asked"),
    ],
)
def test_a_target_that_keeps_failing_rests(proxy_with, upstream, answer, tried, why):
    proxy = proxy_with(two("rest_seconds = 600"), a=(a := upstream(answer)), b=upstream(model))
    step = [proxy.step(proxy.post(f"/a{CHAT}", question())) for _ in range(2)][1]
    assert (len(a.seen), ways(step)) == (tried, [("spare", 200)])
    assert step.route.candidates[0].reason.startswith(f"resting: {why}")


def test_a_rest_ends_and_one_more_failure_renews_it():
    clock = [0]
    record = HealthRecord(lambda: clock[0])
    for _ in range(3):
        assert not record.snapshot(False).resting
        record.record_failure("503", 30)
    assert record.snapshot(False).resting.endswith("another 30.0 s")
    clock[0] = 31
    assert not record.snapshot(False).resting
    record.record_failure("503", 30)
    assert record.snapshot(False).resting
    record.record_success(False, 40)
    assert (record.snapshot(False).resting, record.snapshot(False).latency_ms, record.snapshot(True).latency_ms) == (
        None,
        40,
        None,
    )


def test_backoff_doubles_with_jitter_up_to_a_cap():
    budget, waits = RetrySchedule(Route(name="r", candidates=("a",), retries=6), ["a"], lambda: 0), []
    for _ in range(6):
        budget.record_failure()
        waits.append(budget.wait_seconds)
    shares = [wait / plain for wait, plain in zip(waits, (0.5, 1, 2, 4, 8, 8), strict=True)]
    assert (min(shares) >= 0.75, max(shares) <= 1.25, len(set(shares))) == (True, True, 6)
    budget.record_failure()
    assert budget.candidate is None


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "2"}, b"", 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, b"", 1.5),
        ({"retry-after": email.utils.formatdate(time.time() - 60, usegmt=True)}, b"", 0),
        ({"retry-after": "nan"}, b"", None),
        ({"retry-after": "-1"}, b"", None),
        ({}, b'{"retryDelay": "7s"}', 7),
    ],
)
def test_retry_after_is_read_from_headers_and_the_body(headers, body, seconds):
    assert parse_retry_after(tuple(headers.items()), body) == seconds


def test_fastest_tries_a_broken_target_once_and_then_last(proxy_with, upstream):
    proxy = proxy_with(two('pick = "fastest"'), a=upstream(model), b=upstream(failing(404)))
    assert [proxy.post(f"/a{CHAT}", question()).status for _ in range(5)] == [200, 404, 200, 200, 200]


def test_an_error_after_content_counts_against_the_target(proxy_with, upstream):
    broken = streaming(chunk(content="Hi"), {"error": {"message": "overloaded"}})
    proxy = proxy_with(two(), a=upstream(broken), b=upstream(model))
    steps = [proxy.step(proxy.post(f"/a{CHAT}", question(stream=True))) for _ in range(4)]
    assert [step.attempts[-1].target for step in steps] == ["first"] * 3 + ["spare"]
    assert "was not retried" in steps[0].route.reason


def test_a_stream_with_no_content_is_cut_at_the_deadline(proxy_with, upstream, stalling, monkeypatch):
    monkeypatch.setattr("playhead.proxy.transports.attempts._HOLD_SECONDS", 0.01)
    proxy = proxy_with(two("deadline_seconds = 2"), a=upstream(stalling(chunk(role="assistant"))), b=upstream(model))
    with pytest.raises(http.client.IncompleteRead):
        proxy.post(f"/a{CHAT}", question(stream=True))
    assert "deadline_seconds" in proxy.only_call()[1].error.message


def test_one_callers_rate_limit_rests_the_target_for_that_caller_alone(proxy_with, upstream):
    limited = failing(429, {"retry-after": "300"})
    a = upstream(lambda request: (limited if "poor" in request.headers["authorization"] else model)(request))
    proxy = proxy_with(two(), a=a, b=upstream(model))
    replies = [
        proxy.post(f"/a{CHAT}", question(), {"authorization": f"Bearer {key}"}) for key in ("poor", "poor", "rich")
    ]
    assert [ways(proxy.step(one)) for one in replies] == [
        [("first", 429), ("spare", 200)],
        [("spare", 200)],
        [("first", 200)],
    ]


def test_an_error_in_an_unknown_encoding_reaches_the_client_as_it_was(proxy_with, upstream):
    proxy = proxy_with(two(), a=upstream(lambda request: (400, {"content-encoding": "odd"}, b"abc")), b=upstream(model))
    reply = proxy.post(f"/a{CHAT}", question())
    assert (reply.status, reply.headers["content-encoding"], reply.body) == (400, "odd", b"abc")
