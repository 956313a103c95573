import pytest

from playhead.proxy.server import listen
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import ProxySettings
from support.provider import question, says

CHAT = "/up/chat/completions"


@pytest.mark.parametrize(
    ("path", "headers", "status", "said"),
    [
        ("/v1/chat/completions", {}, 404, "/up. Add another under [upstreams]"),
        ("/", {}, 404, "no upstream is named"),
        ("/up/../admin", {}, 400, "may not leave"),
        ("/up/%2e%2E/admin", {}, 400, "may not leave"),
        (f"/r/last{CHAT}", {}, 400, "reserved"),
        (CHAT, {"x-playhead-run": "x" * 201}, 400, "1 to 200"),
        (CHAT, {"origin": "https://elsewhere.test"}, 403, "another site"),
        (CHAT, {"origin": "http://127.0.0.1.elsewhere.test"}, 403, "another site"),
        (CHAT, {"origin": "null"}, 403, "another site"),
        (CHAT, {"sec-fetch-site": "cross-site"}, 403, "another site"),
        (CHAT, {"host": "elsewhere.test:7410"}, 403, "not loopback"),
        (CHAT, {"connection": "Upgrade", "upgrade": "websocket"}, 426, "Use HTTP"),
        (CHAT, {"content-length": str(2**30)}, 413, "limit of 128 MB"),
    ],
)
def test_a_refusal_says_why_and_reaches_no_upstream(upstream, proxy, path, headers, status, said):
    server = upstream(says("Hi"))
    reply = proxy(server.url).post(path, None, headers)
    assert (reply.status, server.seen) == (status, [])
    assert said in reply.json["error"]["message"]


@pytest.mark.parametrize("headers", [{"host": "localhost:1"}, {"host": "[::1]:1"}, {"origin": "http://localhost:3000"}])
def test_loopback_by_any_name_is_let_in(upstream, proxy, headers):
    assert proxy(upstream(says("Hi")).url).post(CHAT, question(), headers).status == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_too_much_still_gets_its_413(upstream, proxy, chunked):
    relay = proxy(upstream(says("Hi")).url, proxy=ProxySettings(max_body_mb=1))
    assert relay.post(CHAT, bytes(2**20)).status == 200
    assert relay.post(CHAT, iter([bytes(2**20)] * 20) if chunked else bytes(20 * 2**20)).status == 413


def test_only_a_free_port_is_listened_on():
    with listen("127.0.0.1", 0) as taken, pytest.raises(PlayheadError, match=r"in use.*--port"):
        listen(*taken.getsockname())
