import contextlib
import socket

import pytest

from playhead.proxy import server as protocol
from playhead.proxy.access import Access
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, ProxySettings, Upstream
from support.http import PATIENCE, fetch, wait_for
from support.provider import question, says

CHAT = "/up/chat/completions"
TOKEN = "3f1c9a7e5b2d4086aa17"


@pytest.fixture
def guarded(start_proxy, upstream):
    def start(access):
        server = upstream(says("Hi"))
        return start_proxy(Config(upstreams={"up": Upstream(server.url)}), access=access), server

    return start


@pytest.mark.parametrize("path", [CHAT, "/_playhead/checks", "/_playhead/tools", "/nowhere/"])
@pytest.mark.parametrize(
    "headers", [{}, {"x-playhead-token": ""}, {"x-playhead-token": TOKEN[:-1]}, {"authorization": f"Bearer {TOKEN}"}]
)
def test_without_the_token_nothing_is_relayed_recorded_or_revealed(guarded, path, headers):
    relay, server = guarded(Access(TOKEN))
    reply = relay.post(path, question(), headers)
    assert (reply.status, server.seen, relay.entries) == (401, [], [])
    assert "x-playhead-token" in reply.json["error"]["message"]
    assert "/up" not in reply.text


def test_the_token_is_not_forwarded_and_allows_any_host_header(guarded):
    relay, server = guarded(Access(TOKEN))
    headers = {"x-playhead-token": TOKEN, "host": "playhead.example.com"}
    assert relay.post(CHAT, question(f"It is {TOKEN}"), headers).status == 200
    assert "x-playhead-token" not in server.seen[0].headers
    assert TOKEN not in repr(relay.entries)
    assert relay.post(CHAT, question(), headers | {"origin": "https://elsewhere.test"}).status == 403
    assert fetch(relay.port, "GET", "/_playhead/healthz").status == 200


@pytest.mark.parametrize(
    ("host", "closed", "opened"),
    [
        ("localhost:7410", 200, 200),
        ("named.example.com:443", 200, 200),
        ("playhead:7410", 403, 200),
        ("192.0.2.7:7410", 403, 200),
        ("[2001:db8::7]:7410", 403, 200),
        ("rebound.example.com:7410", 403, 403),
        ("rebound.example.com@localhost", 403, 403),
    ],
)
def test_with_no_token_a_name_that_another_site_could_own_is_refused(guarded, host, closed, opened):
    for no_auth, status in [(False, closed), (True, opened)]:
        relay, _ = guarded(Access.for_server({}, "127.0.0.1", no_auth, ["Named.example.com"]))
        assert relay.post(CHAT, question(), {"host": host}).status == status


@pytest.mark.parametrize(
    ("token", "host", "no_auth", "hosts", "said"),
    [
        ("", "0.0.0.0", False, [], "not loopback.*PLAYHEAD_TOKEN"),
        ("  ", "::", False, [], "not loopback"),
        ("", "", False, [], "not loopback"),
        (TOKEN, "0.0.0.0", True, [], "Drop one"),
        ("geheim\u00a0", "127.0.0.1", False, ["https://a.test"], "takes one name"),
        ("密码", "127.0.0.1", False, [], "no header can carry"),
    ],
)
def test_a_start_that_would_be_unsafe_or_useless_is_refused(token, host, no_auth, hosts, said):
    with pytest.raises(PlayheadError, match=said):
        Access.for_server({"PLAYHEAD_TOKEN": token}, host, no_auth, hosts)


def test_past_max_connections_a_new_one_is_told_to_retry_and_the_others_go_on(proxy, upstream, stalling):
    relay = proxy((server := upstream(answer := stalling())).url, proxy=ProxySettings(max_connections=2))
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(contextlib.closing(relay.begin(CHAT, question()))) for _ in range(2))
        wait_for(lambda: len(server.seen) == 2)
        refused = relay.post(CHAT, question("x" * 2**20))
        assert (refused.status, refused.headers["retry-after"], len(server.seen)) == (503, "1", 2)
        assert "max_connections" in refused.text
        answer.let_go()
        assert [(reply := one.getresponse()).read() and reply.status for one in (first, second)] == [200, 200]
        stack.enter_context(socket.create_connection(("127.0.0.1", relay.port)))
        wait_for(lambda: len(relay.server.server_state.connections) == 3)
        first.request("POST", CHAT, b'{"model": "m"}')
        assert first.getresponse().status == 200
    wait_for(lambda: not relay.server.server_state.connections)
    assert relay.post(CHAT, question()).status == 200


def test_an_endless_head_is_refused_and_a_silent_connection_is_closed(proxy, upstream, monkeypatch):
    relay = proxy(upstream(says("Hi")).url)
    assert relay.post(CHAT, question(), {"x-long": "a" * 30_000}).status == 200
    assert relay.post(CHAT, question(), {"x-long": "a" * 270_000}).status == 431
    with socket.create_connection(("127.0.0.1", relay.port), PATIENCE) as line:
        line.sendall(b"POST /up/x HTTP/1.1\r\nx-long: " + b"a" * 2**20)
        assert line.recv(100).startswith(b"HTTP/1.1 431")
    monkeypatch.setattr(protocol, "_STALL_SECONDS", 0.05)
    for start in (b"", b"POST /up/x HT", b"POST /up/x HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nhalf"):
        with socket.create_connection(("127.0.0.1", relay.port), PATIENCE) as line:
            line.sendall(start)
            assert line.recv(100) == b""
