"""How a command reaches a server's store, and what it says when it cannot."""

import ssl
from collections.abc import Iterator
from contextlib import closing
from typing import Any, get_type_hints

import msgspec
import pytest
import trustme

from playhead.formats.recording import Recording
from playhead.operations.address import find_server_url
from playhead.operations.catalog import PERMISSIONS
from playhead.operations.messages import VERSION_HEADER, ReceivedBody, write_message
from playhead.operations.server import ServerStore
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.session.environment import without_server_access
from playhead.store.database import StoreError
from playhead.store.runs import resolve_run
from support.http import JSON, dead_port
from support.site import long_story

TOKEN = "phk_5d2f48e6a0b47c1e9a3b"
PLAYHEAD = JSON | {VERSION_HEADER: "9.0"}


def error(message):
    return {"error": {"message": message}}


def ask(url, token=TOKEN):
    with closing(ServerStore(url, token)) as store:
        return store.read(resolve_run, "last")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("playhead.example.com:7411", "must start with https://"),
        ("https://", "no valid host"),
        ("https://host:port", "no valid host"),
        ("https://[::1", "no valid host"),
        ("https://user1:secret@host", "Put your key in PLAYHEAD_TOKEN"),
        ("https://host/playhead", "Set it to https://host,"),
        ("https://host/?token=secret", "takes no path"),
    ],
)
def test_a_wrong_url_is_explained_and_not_quoted(url, advice):
    with pytest.raises(PlayheadError, match=advice) as raised:
        find_server_url({"PLAYHEAD_SERVER": url})
    assert "secret" not in str(raised.value)


def test_an_empty_variable_means_this_machine():
    assert find_server_url({"PLAYHEAD_SERVER": " "}) is None
    assert find_server_url({"PLAYHEAD_SERVER": "http://host:7411/\n"}) == "http://host:7411"


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        ((302, {"location": "/oauth2/start?state=secret"}, b""), "If a sign-on proxy"),
        ((308, {"location": "/api/commands"}, b""), "set PLAYHEAD_SERVER to it"),
        ((200, {}, b"<html>"), "not as a Playhead dashboard"),
        ((502, {}, b"Bad Gateway"), "is running behind it"),
        ((401, JSON | {"content-security-policy": "x"}, error("log in")), "too old"),
    ],
)
def test_a_stranger_never_gets_the_token(upstream, answer, advice):
    stranger = upstream(lambda request: answer)
    with pytest.raises(PlayheadError, match=advice):
        ask(stranger.url)
    [greeting] = stranger.seen
    assert "authorization" not in greeting.headers


def test_a_later_redirect_is_not_followed(upstream):
    elsewhere = upstream(lambda request: (200, {}, b""))
    answers = {"GET": (401, PLAYHEAD, error("no")), "POST": (307, {"location": elsewhere.url}, b"")}
    with pytest.raises(PlayheadError, match="never sends your token after a redirect"):
        ask(upstream(lambda request: answers[request.method]).url)
    assert not elsewhere.seen


@pytest.mark.parametrize(
    ("status", "body", "kind", "advice"),
    [
        (404, error("there is no run"), NotFoundError, "there is no run"),
        (503, error("the store is down"), StoreError, "the store is down"),
        (400, error(f"what is {TOKEN}?"), PlayheadError, r"what is \[PLAYHEAD_TOKEN\]"),
        (422, error("unknown."), PlayheadError, "The server has Playhead 9.0"),
        (200, b'{"value":7,"blocks":0}\n', PlayheadError, "The server has Playhead 9.0"),
        (500, b"Internal Server Error", PlayheadError, "the server's log"),
    ],
)
def test_a_servers_error_keeps_its_kind(upstream, status, body, kind, advice):
    with pytest.raises(kind, match=advice):
        ask(upstream(lambda request: (status, PLAYHEAD, body)).url)


def test_a_connection_that_fails_is_explained(upstream):
    with dead_port() as port, pytest.raises(PlayheadError, match="unset it to use this machine's runs"):
        ask(f"http://127.0.0.1:{port}")
    plain = upstream(lambda request: (200, {}, b""))
    with pytest.raises(PlayheadError, match="cannot start TLS"):
        ask(plain.url.replace("http:", "https:"))


def test_a_teams_own_authority_must_be_named(upstream, tmp_path, monkeypatch):
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = upstream(lambda request: (200, PLAYHEAD, b"".join(write_message("ticket-9"))), tls)
    with pytest.raises(PlayheadError, match="set SSL_CERT_FILE"):
        ask(server.url)

    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert ask(server.url) == "ticket-9"


def test_recordings_and_rows_arrive_whole_or_not_at_all():
    story, _ = long_story("long", 5, result="a\u2028b")
    recording = Recording("long")
    for exchange in story.exchanges:
        recording.add(exchange)
    body = b"".join(write_message([recording, iter([["\ud83d", 1]]), iter([])]))

    message = ReceivedBody(body[start : start + 7] for start in range(0, len(body), 7))
    copy, rows, no_rows = message.convert(message.value, tuple[Recording, Iterator[list[Any]], Iterator[list[Any]]])
    assert list(copy.exchanges()) == list(recording.exchanges())
    assert (list(rows), list(no_rows)) == ([["\ud83d", 1]], [])
    with pytest.raises(ValueError, match="ends too early"):
        ReceivedBody([body[:-1]])


def test_every_operation_has_its_own_name_and_types_that_can_be_sent():
    assert len({function.__name__ for function in PERMISSIONS}) == len(PERMISSIONS)
    for function in PERMISSIONS:
        _, *types = get_type_hints(function).values()
        assert all(map(msgspec.json.Decoder, types))


def test_a_replayed_agent_gets_a_placeholder_for_the_servers_token():
    local = {"PLAYHEAD_TOKEN": TOKEN, "OPENAI_API_KEY": TOKEN}
    remote = local | {"PLAYHEAD_SERVER": "https://host"}
    assert without_server_access(local, is_offline=True) == local
    assert TOKEN not in without_server_access(remote, is_offline=True).values()
    live = without_server_access(remote, is_offline=False)
    assert live == {"PLAYHEAD_TOKEN": "no-token-in-a-replay", "OPENAI_API_KEY": TOKEN}
