"""Bodies that are too large or too deep, and clients that are too slow, on a real `serve`."""

import gzip
import json
import threading

import psutil
import pytest

from support.http import JSON, SSE, begin, wait_for
from support.provider import call, completion, question, says
from support.site import site_in

pytestmark = pytest.mark.slow
CHAT = "/openai/chat/completions"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), "[proxy]\nmax_body_mb = 2\n") as site:
        yield site


def memory_of(site):
    return psutil.Process(site.serve.process.pid).memory_info().rss


def test_a_client_that_does_not_read_holds_back_its_upstream(site):
    sent, has_ended, block = [], threading.Event(), b": " + b"x" * 2**16 + b"\n\n"

    def stream():
        for _ in range(4096):
            sent.append(len(block))
            yield block
        has_ended.set()

    def has_stalled():
        before = len(sent)
        for _ in range(20):  # each is a whole turn of the proxy's loop, in which it could have read on
            site.serve.post("/nowhere/", b"")
        return before == len(sent)

    site.answers_with(lambda request: (200, SSE, stream()))
    before = memory_of(site)
    response = begin(site.serve.port, "POST", CHAT, question(stream=True), JSON).getresponse()
    wait_for(has_stalled)
    assert not has_ended.is_set()
    assert sum(sent) < 2**26
    assert sum(map(len, iter(lambda: response.read(2**20), b""))) == 4096 * len(block)
    assert memory_of(site) - before < 2**26


def test_a_body_that_decompresses_past_the_limit_is_relayed_and_stored_as_is(site):
    bomb, packed = gzip.compress(bytes(2**29), 1)[: 2**20], JSON | {"content-encoding": "gzip"}
    site.answers_with(lambda request: (200, packed, bomb))
    before, response = memory_of(site), site.serve.post(CHAT, bomb, packed)
    assert (response.body, site.provider.seen[0].body) == (bomb, bomb)
    assert memory_of(site) - before < 2**26
    assert site.api(f"steps/{response.step}")["status"] == 200
    assert [site.get(f"/api/steps/{response.step}/{side}").body for side in ("request", "response")] == [bomb, bomb]


def test_a_body_over_the_limit_is_refused_before_it_is_sent_and_counted(site):
    site.answers_with(says("Hi"))
    assert site.serve.post(CHAT, None, {"content-length": str(2**21 + 1)}).status == 413
    wait_for(lambda: site.serve.metrics().get('playhead_proxy_refusals_total{reason="request_too_large"}') == 1)


@pytest.mark.parametrize("depth", [90, 150, 300, 490, 700, 950, 990, 2000, 100_000])
def test_json_of_any_depth_is_stored_shown_and_exported(site, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    tool_call = call() | {"function": {"name": "f", "arguments": deep}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": "DEEP"}}]
    messages = [{"role": "user", "content": ["DEEP"]}, {"role": "assistant", "tool_calls": [tool_call]}]
    deep_answer = json.dumps(completion(calls=[tool_call]) | {"more": "DEEP"}).replace('"DEEP"', deep[: 10**5]).encode()
    plain_answer = json.dumps(completion(calls=[tool_call])).encode()
    if depth > 10**4:
        messages, tools = messages[:1], []
    for place, answer in enumerate([deep_answer, plain_answer]):
        site.answers_with(lambda request, answer=answer: (200, JSON, answer))
        body = json.dumps(question(messages=messages, tools=tools)).replace('"DEEP"', deep).encode()
        response = site.serve.post(f"/r/deep-{depth}-{place}{CHAT}", body)
        assert site.api(f"steps/{response.step}")["status"] == 200
        assert [site.get(f"/api/steps/{response.step}/{side}").body for side in ("request", "response")] == [
            body,
            answer,
        ]
        for page in (
            f"/runs/deep-{depth}-{place}",
            f"/steps/{response.step}",
            f"/api/runs/deep-{depth}-{place}/test.zip",
        ):
            assert site.get(page).status == 200
    assert "Traceback" not in site.serve.log.read_text()
