"""With no token, another OS user can neither read runs nor spend keys. Only root can act as another user."""

import json
import os
import socket
import subprocess
import sys

import pytest

from playhead.proxy.peer import Peer
from support.builders import exchange, recording_of, save_tape
from support.http import wait_for
from support.processes import KEY
from support.provider import completion, question, says

pytestmark = pytest.mark.slow

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")

AS_NOBODY = """
import encodings.idna, http.client, json, os, sys
os.setuid(65534)
port, path, body, headers = json.loads(sys.argv[1])
connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
print(connection.getresponse().status)
"""
OWN_KEY = {"authorization": "Bearer a-key-of-their-own"}


def status_for_nobody(port, path, body=None, headers=None):
    request = json.dumps([port, path, body, headers or {}])
    return int(subprocess.check_output([sys.executable, "-c", AS_NOBODY, request]))


@pytest.fixture
def provider(workspace, upstream):
    server = upstream(says("Hi"))
    (workspace.folder / "playhead.toml").write_text(f"""
        [upstreams]
        paid = {{ url = "{server.url}", api_key_env = "PAID_API_KEY" }}
        in-url = {{ url = "{server.url}?api_key={KEY}" }}
        free = {{ url = "{server.url}" }}
        [models]
        paid = {{ upstream = "paid", name = "large" }}
        [[routes]]
        name = "large"
        when = {{ model = "large" }}
        candidates = ["paid"]
    """)
    workspace.env["PAID_API_KEY"] = KEY
    return server


def check_no_key_is_spent(port, provider):
    def post(upstream, headers=None, **more):
        return status_for_nobody(port, f"/{upstream}/chat/completions", question(**more), headers)

    assert [post("paid"), post("in-url", OWN_KEY), post("free", model="large")] == [403, 403, 400]
    assert post("paid", OWN_KEY) == 200
    assert [request.headers["authorization"] for request in provider.seen] == [OWN_KEY["authorization"]]
    assert not any(name.startswith("x-playhead") for name in provider.seen[0].headers)


@needs_root
def test_serve_relays_another_users_calls_only_on_their_own_key_and_shows_them_no_run(workspace, provider):
    serve = workspace.serve()
    check_no_key_is_spent(serve.port, provider)
    paths = ["/", "/api/runs", "/api/runs/last", "/healthz", "/metrics"]
    assert [status_for_nobody(serve.dashboard_port, path) for path in paths] == [403, 403, 403, 200, 200]
    assert serve.api(f"steps/{serve.post('/paid/chat/completions', question()).step}")["status"] == 200
    assert provider.seen[-1].headers["authorization"] == f"Bearer {KEY}"


@needs_root
def test_no_auth_lets_another_user_in(workspace):
    assert status_for_nobody(workspace.serve("--no-auth").dashboard_port, "/api/runs") == 200


def private_port(workspace, *arguments, **env):
    workspace.start([*arguments, "--", "sh", "-c", "echo $PLAYHEAD_URL > u; mv u url; sleep 600"], env)
    wait_for((workspace.folder / "url").exists)
    return int((workspace.folder / "url").read_text().rpartition(":")[2])


@needs_root
def test_run_relays_another_users_calls_only_on_their_own_key(workspace, provider):
    check_no_key_is_spent(private_port(workspace, "run"), provider)


@needs_root
def test_the_proxy_of_a_run_gives_another_user_no_way_into_serve(workspace, provider):
    serve = workspace.serve()
    port = private_port(workspace, "run", OPENAI_BASE_URL=f"http://127.0.0.1:{serve.port}/paid")
    assert (status_for_nobody(port, "/openai/chat/completions", question()), provider.seen) == (403, [])


@needs_root
def test_a_replay_shows_another_user_nothing_of_its_tape(workspace):
    save_tape(recording_of(exchange(question(), completion("Hi"))), workspace.folder / "trip.jsonl")
    port = private_port(workspace, "replay", "trip.jsonl")
    assert status_for_nobody(port, "/openai/chat/completions", question()) == 403


@pytest.mark.parametrize("can_ask_linux", [True, False])
def test_an_own_socket_is_the_owners_until_it_is_closed(monkeypatch, can_ask_linux):
    if not can_ask_linux:
        monkeypatch.setattr(Peer, "_ask_linux", lambda peer: None)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        accepted, address = server.accept()
        with accepted:
            assert Peer(address, server.getsockname()).is_owner_blocking()
            client.close()
            assert not Peer(address, server.getsockname()).is_owner_blocking()
