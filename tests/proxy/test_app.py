import base64
import gzip
import http.client
import json
import threading
import tracemalloc
import zlib

import brotli
import pytest

from playhead.schemas.exchange import Labels
from playhead.schemas.settings import RedactSettings
from playhead.wire.encoding import zstd
from support.http import JSON, PATIENCE, SSE, dead_port, fetch, wait_for
from support.processes import KEY
from support.provider import ANSWER, chunk, completion, model, question, says, sse

CHAT = "/up/chat/completions"
[WORD] = sse(chunk(content="word "))
END = b"".join(sse(chunk("stop"), "[DONE]"))


def test_unknown_headers_queries_and_fields_pass_and_nothing_is_added(upstream, proxy):
    replied = [("x-new", "1"), ("x-new", "2"), ("set-cookie", "a=b"), ("connection", "x-hop"), ("x-hop", "1")]
    server = upstream(lambda request: (200, replied, b"ok"))
    relay = proxy(f"{server.url}/base")
    body = b'{ "unheard_of" :1 }'
    headers = {"x-beta": "b", "x-playhead-module": "m", "connection": "x-mine", "x-mine": "1", "te": "trailers"}
    for _ in range(2):
        reply = fetch(relay.port, "PUT", "/up/a%2Fb/c%3Ad?x=%7e+1&x=&flag", body, headers)
    seen = server.seen[-1]
    assert (seen.method, seen.path, seen.body) == ("PUT", "/base/a%2Fb/c%3Ad?x=%7e+1&x=&flag", body)
    assert {name.lower() for name in seen.headers} == {"host", "content-length", "accept-encoding", "x-beta"}
    assert (reply.body, reply.headers.get_all("x-new"), reply.headers["set-cookie"]) == (b"ok", ["1", "2"], "a=b")
    assert "x-hop" not in reply.headers
    assert [len(reply.headers.get_all(name)) for name in ("date", "server", "x-playhead-step")] == [1, 1, 1]


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("DELETE", 204), ("GET", 302)])
def test_a_reply_with_no_body_passes_and_a_redirect_is_not_followed(upstream, proxy, method, status):
    server = upstream(lambda request: (status, {"location": "/elsewhere"}, b"body" * (method == "HEAD")))
    relay = proxy(server.url)
    assert fetch(relay.port, method, "/up/thing").status == status
    _, step = relay.only_call()
    assert (step.kind, step.status, step.error, len(server.seen)) == ("http", status, None, 1)


@pytest.mark.parametrize("compressed", [False, True])
def test_each_event_arrives_before_the_next_is_sent(upstream, proxy, compressed):
    heard, packer = threading.Semaphore(0), zlib.compressobj(wbits=31)
    events = [*sse(chunk(role="assistant")), WORD, WORD, END]
    if compressed:
        events = [packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events]

    def stream():
        for event in events:
            yield event
            assert heard.acquire(timeout=PATIENCE)

    relay = proxy(
        upstream(lambda request: (200, SSE | ({"content-encoding": "gzip"} if compressed else {}), stream())).url
    )
    response = relay.begin(CHAT, question(stream=True), {"accept-encoding": "gzip"}).getresponse()
    for event in events:
        assert response.read(len(event)) == event
        heard.release()
    assert response.read() == b""
    _, step = relay.only_call()
    arrivals = relay.entries[1].arrivals
    assert (step.text, step.error, step.first_token_ms) == ("word word ", None, arrivals[1][1])


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstd.compress)]
)
def test_compressed_bytes_pass_untouched_and_are_recorded_decoded_and_scrubbed(upstream, proxy, encoding, pack):
    asked, refusal = (
        pack(json.dumps(question()).encode()),
        pack(json.dumps({"error": {"message": f"bad {KEY}"}}).encode()),
    )
    server = upstream(lambda request: (401, SSE | {"content-encoding": encoding}, refusal))
    relay = proxy(server.url)
    reply = relay.post(CHAT, asked, {"content-encoding": encoding, "x-api-key": KEY})
    assert (server.seen[0].body, reply.body) == (asked, refusal)
    exchange, step = relay.only_call()
    assert (json.loads(exchange.request.body), step.error.message) == (question(), "bad [playhead:redacted]")
    assert KEY not in repr(relay.entries)


def test_a_client_that_leaves_closes_the_upstream_and_leaves_one_partial_step(upstream, proxy):
    closed = threading.Event()

    def endless():
        try:
            while not closed.wait(0.01):
                yield WORD
        finally:
            closed.set()

    relay = proxy(upstream(lambda request: (200, SSE, endless())).url)
    connection = relay.begin(CHAT, question(stream=True))
    with connection.getresponse() as response:
        response.read(2 * len(WORD))
    connection.close()
    assert closed.wait(PATIENCE)
    _, step = relay.only_call()
    assert (step.error.kind, step.text[:10]) == ("abandoned", "word word ")


def test_a_client_that_leaves_before_any_reply_is_recorded(upstream, proxy):
    release = threading.Event()
    server = upstream(lambda request: (release.wait(PATIENCE), (200, JSON, b""))[1])
    relay = proxy(server.url)
    connection = relay.begin(CHAT, question())
    wait_for(lambda: server.seen)
    connection.close()
    _, step = relay.only_call()
    release.set()
    assert (step.error.kind, step.status) == ("abandoned", None)


def test_the_reply_is_recorded_before_its_terminal_event_and_leaving_then_is_no_error(upstream, proxy):
    release = threading.Event()

    def lingering():
        yield WORD + END
        release.wait(PATIENCE)

    relay = proxy(upstream(lambda request: (200, SSE, lingering())).url)
    connection = relay.begin(CHAT, question(stream=True))
    with connection.getresponse() as response:
        response.read(len(WORD + END))
        assert relay.entries.exchanges()[0].response.body == WORD + END
    connection.close()
    exchange, step = relay.only_call()
    release.set()
    assert (exchange.fault, step.error) == (None, None)


def test_a_prompt_is_not_held_while_its_reply_streams(upstream, proxy):
    release, size = threading.Event(), 8 * 2**20

    def slow():
        yield WORD
        release.wait(PATIENCE)

    relay = proxy(upstream(lambda request: (200, SSE, slow())).url)
    tracemalloc.start()
    try:
        connection = relay.begin(CHAT, question("x" * size, stream=True))
        with connection.getresponse() as response:
            response.read(len(WORD))
            relay.entries.clear()
            held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/playhead/proxy/*")])
    finally:
        tracemalloc.stop()
        release.set()
    connection.close()
    assert 0 < sum(trace.size for trace in held.traces) < size


def test_a_reset_reaches_the_client_as_a_broken_stream_after_all_that_came(upstream, proxy):
    def breaking():
        yield from [WORD] * 3
        raise ConnectionResetError

    server = upstream(lambda request: (200, SSE, breaking()))
    relay = proxy(server.url)
    with pytest.raises(http.client.IncompleteRead) as raised:
        relay.post(CHAT, question(stream=True))
    _, step = relay.only_call()
    assert (raised.value.partial, step.text, step.error.kind, len(server.seen)) == (
        WORD * 3,
        "word " * 3,
        "stream_cut",
        1,
    )


@pytest.mark.parametrize(
    ("path", "shape"),
    [("/chat/completions", "code"), ("/v1/messages", "type"), ("/models/g:generateContent", "status")],
)
def test_an_upstream_that_is_down_is_a_recorded_502_in_the_callers_shape(proxy, path, shape):
    with dead_port() as port:
        relay = proxy(f"http://me:{KEY}@127.0.0.1:{port}")
        reply = relay.post(f"/up{path}?key={KEY}", question())
    exchange, step = relay.only_call()
    assert (reply.status, reply.step, step.status, step.error.kind) == (502, step.id, 502, "unreachable")
    assert shape in reply.json["error"]
    assert f"127.0.0.1:{port} could not be reached: connection refused" in reply.json["error"]["message"]
    assert exchange.response.body == reply.body
    assert KEY not in repr(relay.entries) + reply.text


def test_labels_come_from_headers_or_the_path(upstream, proxy):
    server = upstream(says("Hi"))
    relay = proxy(server.url)
    relay.post(CHAT, question(), {"x-playhead-run": "a", "x-playhead-module": "plan", "x-playhead-tags": "k=v=w, x"})
    relay.post(f"/r/%E8%AE%A2%2F1{CHAT}", question())
    assert [call.labels for call in relay.entries.exchanges()] == [
        Labels("a", "plan", {"k": "v=w", "x": ""}),
        Labels("订/1"),
    ]
    assert {request.path for request in server.seen} == {"/chat/completions"}


@pytest.mark.parametrize(
    ("name", "base", "path", "arrives"),
    [
        ("up", "/v1", "/v1/models", "/v1/models"),
        ("up", "/v1/", "/models", "/v1/models"),
        ("up", "/v1", "/v1beta/models", "/v1/v1beta/models"),
        ("up", "/mcp/?a=1", "", "/mcp/?a=1"),
        ("up", "/x?a=1", "/y?b=2", "/x/y?a=1&b=2"),
        ("up", "", "//elsewhere.test/x", "/elsewhere.test/x"),
        ("anthropic", "", "/messages", "/v1/messages"),
        ("anthropic", "/gateway", "/messages", "/gateway/messages"),
    ],
)
def test_a_path_is_joined_to_the_upstreams_url(upstream, proxy, name, base, path, arrives):
    server = upstream(says("Hi"))
    proxy(server.url + base, name).post(f"/{name}{path}", {})
    assert server.seen[0].path == arrives


def test_userinfo_in_an_upstreams_url_becomes_basic_auth(upstream, proxy):
    server = upstream(says("Hi"))
    proxy(server.url.replace("//", "//me:p%40ss@")).post(CHAT, question())
    assert server.seen[0].headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_proxy_in_the_environment_is_used_but_never_for_loopback(upstream, proxy, monkeypatch):
    company, local = upstream(says("from afar")), upstream(says("near"))
    monkeypatch.setenv("HTTP_PROXY", company.url)
    assert b"from afar" in proxy("http://provider.test").post(CHAT, question()).body
    assert b"near" in proxy(local.url).post(CHAT, question()).body
    assert [request.path for request in company.seen] == ["http://provider.test/chat/completions"]


def test_an_offer_of_http2_and_a_chunked_body_lose_nothing(upstream, proxy):
    server = upstream(says("Hi"))
    relay = proxy(server.url)
    relay.post(CHAT, question(), {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"})
    relay.post(CHAT, iter([b'{"a"', b": 1}"]), {"expect": "100-continue"})
    assert [request.json for request in server.seen] == [question(), {"a": 1}]


def test_stream_usage_is_asked_for_recorded_and_hidden(upstream, proxy):
    server = upstream(model)
    relay = proxy(server.url, stream_usage=True)
    reply = relay.post(CHAT, question(stream=True))
    exchange, step = relay.only_call()
    assert server.seen[0].json["stream_options"] == {"include_usage": True}
    assert reply.body == fetch(server.server_port, "POST", CHAT, question(stream=True)).body
    assert (json.loads(exchange.request.body), step.text, step.usage.input_tokens) == (
        question(stream=True),
        ANSWER,
        100,
    )
    assert b"prompt_tokens" in relay.post(CHAT, question(stream=True, stream_options={"include_usage": True})).body


def test_a_plain_reply_has_its_first_token_with_its_body(upstream, proxy):
    relay = proxy(upstream(lambda request: (200, JSON, completion("Hi"))).url)
    relay.post(CHAT, question())
    _, step = relay.only_call()
    assert 0 < step.first_token_ms <= step.latency_ms
    assert not step.streamed


def test_redaction_changes_the_record_and_not_the_traffic(proxy, upstream):
    events = sse(chunk(content="ada@exam"), chunk(content="ple.com"), chunk("stop"), "[DONE]")
    provider = upstream(lambda request: (200, SSE, (event for event in events)))
    relay = proxy(provider.url, redact=RedactSettings(presets=("email",)))
    reply = relay.post("/up/chat/completions", question("I am ada@example.com"))
    assert (reply.body, b"ada@example.com" in provider.seen[0].body) == (b"".join(events), True)
    step = relay.only_call()[1]
    assert (step.text, step.redacted, "ada@" in repr(relay.entries)) == ("[playhead:redacted]", True, False)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
def test_a_call_is_not_sent_again_when_its_connection_drops(proxy, upstream, method):
    def drop_the_second(request):
        if request.path == "/second":
            raise ConnectionResetError
        return 200, JSON, {}

    server = upstream(drop_the_second)
    port = proxy(server.url).port
    assert [fetch(port, method, path).status for path in ("/up/first", "/up/second")] == [200, 502]
    assert [request.path for request in server.seen] == ["/first", "/second"]
