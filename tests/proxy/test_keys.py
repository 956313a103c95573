"""Keys on the proxy's port."""

import pytest
from msgspec.structs import replace

from playhead.config.key_file import KeyFile
from playhead.proxy.access import Access
from playhead.proxy.keys import KeyRing
from playhead.proxy.transports.stack import TransportStack
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id, now
from playhead.schemas.keys import Key, hash_secret, new_secret
from support.builders import config_of
from support.provider import question, says

CHAT = "/up/chat/completions"
TOKEN = "3f1c9a7e5b2d4086aa17"
SERVERS_KEY = "sk-server-5d0c8e1b7a3f9246"
OWN_KEY = "sk-caller-90b3e6a1c47d2f58"
LOCAL_ROUTE = """
models.small = { upstream = "bare", name = "small" }
routes = [{ name = "local", candidates = ["small"] }]
"""
EVERY_KIND_OF_PATH = [
    CHAT,
    "/r/one/up/mcp",
    "/_playhead/checks",
    "/_playhead/handoffs",
    "/_playhead/tools",
    "/_playhead/tools/0123456789abcdef",
    "/_playhead/mcp/files",
    "/v1/traces",
]


def add_key(home, role="send"):
    secret = new_secret()
    KeyFile(home).merge([Key(new_id(), "bot", role, "shop", hash_secret(secret), now(), "owner")])
    return secret


def revoke_all(home):
    file = KeyFile(home)
    file.merge(replace(key, revoked_at=now()) for key in file.read())


@pytest.fixture
def ring(home):
    return KeyRing(home)


@pytest.fixture
def provider(upstream):
    return upstream(says("Hi"))


@pytest.fixture
def team(start_proxy, home, ring, provider):
    """Start a proxy that has a key for the upstream `up`, has none for `bare`, and lacks the variable for `unset`."""

    def start(token=TOKEN, settings="", keys=ring, **options):
        upstreams = {
            "up": {"url": provider.url, "api_key_env": "UP_KEY"},
            "bare": {"url": provider.url},
            "unset": {"url": provider.url, "api_key_env": "UNSET_KEY"},
        }
        stack = TransportStack(home, {"UP_KEY": SERVERS_KEY})
        return start_proxy(config_of(settings, **upstreams), stack=stack, access=Access(token), keys=keys, **options)

    return start


def describe(seen):
    return f"{seen.path} {seen.headers}"


@pytest.mark.parametrize("token", [TOKEN, None])
def test_a_key_works_wherever_an_sdk_puts_it_and_is_neither_forwarded_nor_recorded(team, home, provider, token):
    relay = team(token)
    secret = add_key(home)  # The proxy has not looked at the file since.
    places = [
        ("", {"x-playhead-token": secret}),
        ("", {"authorization": f"Bearer {secret}"}),
        ("", {"x-api-key": secret}),
        ("", {"x-goog-api-key": secret}),
        ("", {"api-key": secret}),
        (f"?alt=json&key={secret}", {}),
    ]
    for query, headers in places:
        assert relay.post(CHAT + query, question(), headers | {"x-playhead-run": "one"}).status == 200
        assert SERVERS_KEY in describe(provider.seen[-1])
        assert secret not in describe(provider.seen[-1])
    labels = {(call.labels.key, call.labels.project, call.labels.run) for call in relay.entries.exchanges()}
    assert labels == {("bot", "shop", "@shop:one")}
    assert secret not in repr(relay.entries)


@pytest.mark.parametrize("token", [TOKEN, None])
def test_every_path_refuses_a_viewer_and_an_unknown_or_revoked_key(team, home, ring, provider, token):
    revoked = add_key(home)
    relay = team(token)
    assert relay.post(CHAT, question(), {"x-playhead-token": revoked}).status == 200
    revoke_all(home)
    viewer = add_key(home, "view")
    ring.refresh()
    for path in EVERY_KIND_OF_PATH:
        for secret, status in [(viewer, 403), (revoked, 401), (new_secret(), 401), (viewer[:-1], 401)]:
            for headers in ({"x-playhead-token": secret}, {"authorization": f"Bearer {secret}"}):
                reply = relay.post(path, question(), headers)
                assert (reply.status, secret in reply.text) == (status, False), path
    assert len(provider.seen) == len(relay.entries.exchanges()) == 1


def test_a_viewer_may_score(team, home):
    headers = {"x-playhead-token": add_key(home, "view"), "x-playhead-run": "one"}
    assert team().post("/_playhead/scores", {"ok": True}, headers).status == 204


def test_a_refusal_has_the_shape_of_the_api_that_was_called(team, home):
    relay = team()
    unknown = relay.post("/up/v1/messages", question(), {"x-api-key": new_secret(), "anthropic-version": "2023-06-01"})
    assert (unknown.json["type"], unknown.json["error"]["type"]) == ("error", "authentication_error")
    viewer = relay.post(f"/up/v1beta/models/m:generateContent?key={add_key(home, 'view')}", {})
    assert viewer.json["error"]["status"] == "PERMISSION_DENIED"
    assert "has the role view" in viewer.json["error"]["message"]
    assert unknown.headers["x-should-retry"] == viewer.headers["x-should-retry"] == "false"


def test_playheads_own_header_decides_who_calls(team, home):
    relay = team()
    as_api_key = {"authorization": f"Bearer {add_key(home)}"}
    assert relay.post(CHAT, question(), as_api_key | {"x-playhead-token": add_key(home, "view")}).status == 403
    assert relay.post(CHAT, question(), as_api_key | {"x-playhead-token": "wrong"}).status == 401
    assert relay.post(CHAT, question(), as_api_key | {"x-playhead-token": TOKEN}).status == 200
    assert relay.only_call()[0].labels.key is None


@pytest.mark.parametrize(("name", "advice"), [("bare", "api_key_env under [upstreams.bare]"), ("unset", "UNSET_KEY")])
def test_an_upstream_without_a_key_takes_the_callers_own_and_never_playheads(team, home, provider, name, advice):
    relay = team()
    secret = add_key(home, "admin")
    path = f"/{name}/chat/completions"
    refused = relay.post(path, question(), {"authorization": f"Bearer {secret}"})
    assert (refused.status, provider.seen) == (400, [])
    assert advice in refused.json["error"]["message"]

    with_own_key = {"authorization": f"Bearer {OWN_KEY}", "x-playhead-token": secret}
    assert relay.post(path, question(), with_own_key).status == 200
    assert provider.seen[0].headers["authorization"] == f"Bearer {OWN_KEY}"
    assert secret not in describe(provider.seen[0])


def test_a_key_in_any_other_header_is_not_forwarded_either(team, home, provider):
    secret = add_key(home)
    reply = team().post(CHAT, question(), {"x-playhead-token": secret, "x-gateway": f"id={secret}"})
    assert (reply.status, provider.seen) == (400, [])


def test_a_route_to_an_upstream_without_a_key_leaves_playheads_behind(team, home, provider):
    relay = team(settings=LOCAL_ROUTE)
    secret = add_key(home)
    assert relay.post(CHAT, question(), {"authorization": f"Bearer {secret}"}).status == 200
    assert provider.seen[0].json["model"] == "small"
    assert secret not in describe(provider.seen[0])


def test_the_proxy_of_a_command_sends_a_key_only_to_the_teams_server(team, provider, monkeypatch):
    headers = {"authorization": f"Bearer {new_secret()}"}
    monkeypatch.delenv("PLAYHEAD_URL", raising=False)
    refused = team(None, keys=None).post("/bare/chat/completions", question(), headers)
    assert (refused.status, provider.seen) == (400, [])
    assert "set PLAYHEAD_URL" in refused.json["error"]["message"]

    monkeypatch.setenv("PLAYHEAD_URL", provider.url)
    relay = team(None, keys=None, upstream=UpstreamTransport())
    assert relay.post("/bare/chat/completions", question(), headers).status == 200
    assert provider.seen[0].headers["authorization"] == headers["authorization"]


def test_any_key_is_redacted_wherever_it_turns_up(team, provider):
    secret = new_secret()
    provider.answer = says(f"You sent {secret}.")
    relay = team(None)
    relay.post(CHAT, question(f"see https://example.test/?next=%20{secret}x"), {"x-playhead-tags": f"a={secret}"})
    relay.only_call()
    assert secret.encode() in provider.seen[0].body
    assert secret[4:] not in repr(relay.entries)


def test_a_lookup_needs_no_file_and_a_stale_or_damaged_file_undoes_nothing(home, ring, caplog):
    revoked = add_key(home)
    stale = home.keys.read_bytes()
    revoke_all(home)
    active = add_key(home)
    ring.refresh()
    for content in (stale, b"{", None):
        home.keys.unlink()
        if content:
            home.keys.write_bytes(content)
        ring.refresh()
        assert (ring.find(revoked), ring.find(active).name) == (None, "bot")
    assert "keys.json is damaged" in caplog.text


def test_a_key_cannot_be_a_servers_token():
    with pytest.raises(PlayheadError, match="PLAYHEAD_TOKEN holds a key"):
        Access.for_server({"PLAYHEAD_TOKEN": new_secret()}, "127.0.0.1", False, [])
