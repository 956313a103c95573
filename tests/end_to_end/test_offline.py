"""An offline replay reaches only loopback. The outside is a test's server on another of this machine's addresses."""

import ipaddress
import itertools
import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from support.builders import exchange, recording_of, save_tape
from support.http import JSON, PATIENCE, Upstream
from support.processes import KEY, PLAYHEAD, SMALL_AGENT, support_program
from support.provider import completion, in_turns, question, says

pytestmark = pytest.mark.slow

CLIENTS = {
    "socket": "import socket; socket.socket().connect((HOST, PORT))",
    "datagram": "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', (HOST, PORT))",
    "urllib": "import urllib.request; urllib.request.urlopen(URL)",
    "httpx": "import httpx2; httpx2.get(URL, trust_env=False)",
    "asyncio": "import asyncio; asyncio.run(asyncio.open_connection(HOST, PORT))",
    "a child with no variables": "import subprocess, sys; "
    "subprocess.run([sys.executable, '-c', f'import socket; socket.socket().connect({HOST, PORT})'], env={})",
    "uvloop": "import asyncio, uvloop; uvloop.run(asyncio.open_connection(HOST, PORT))",
}
PROGRAMS = {
    "python -I": [sys.executable, "-I", "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"],
    "curl": ["curl", "--silent"],
    "curl through a tunnel": ["curl", "--silent", "--proxytunnel"],
    "node fetch": ["node", "-e", "fetch(process.argv[1])"],
    **{
        f"node, in a child from {start}": [
            "node",
            "-e",
            f"child_process.{start}(process.execPath, ['-e', `fetch('${{process.argv[1]}}')`], {{env: {{}}}})",
        ]
        for start in ("spawn", "spawnSync")
    },
    "node http": ["node", "-e", "require('http').get(process.argv[1], (reply) => reply.resume())"],
}


@pytest.fixture
def outside():
    """A server of our own, on an address of this machine that is not loopback."""
    interfaces = itertools.chain.from_iterable(psutil.net_if_addrs().values())
    addresses = [interface.address for interface in interfaces if interface.family == socket.AF_INET]
    own = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    if not own:
        pytest.skip("this machine has no address but loopback")
    with Upstream(lambda request: (200, JSON, {}), host=own[0]) as server:
        server.host_and_port = server.url.removeprefix("http://")
        yield server


@pytest.fixture
def replay(workspace):
    """Replays an agent that asks its one question, and then runs a command whose failure it swallows."""
    save_tape(recording_of(exchange(question(), completion("Hi"))), workspace.folder / "trip.jsonl")

    def run(command, *flags, exits, **env):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not installed")
        agent = ["sh", "-c", f'{" ".join(SMALL_AGENT)} Hello; "$@"; true', "sh", *command]
        done = workspace.cli("replay", "trip.jsonl", "--report", "r.json", *flags, "--", *agent, exits=exits, **env)
        return json.loads((workspace.folder / "r.json").read_text()) | {"stdout": done.stdout}

    return run


def python(code, server):
    host, port = server.server_address
    return [sys.executable, "-c", f"HOST, PORT, URL = {host!r}, {port}, {server.url!r}; {code}"]


@pytest.mark.parametrize("client", CLIENTS)
def test_python_is_blocked_at_the_socket(replay, outside, client):
    report = replay(python(CLIENTS[client], outside), exits=3)
    assert (report["blocked_hosts"], outside.seen) == ([outside.host_and_port], [])
    assert f"--allow-network {outside.host_and_port}" in report["reason"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_other_programs_are_blocked_unless_their_host_is_allowed(replay, outside, program):
    command = [*PROGRAMS[program], outside.url]
    report = replay(command, "--allow-network", "other.test", exits=3)
    assert (report["blocked_hosts"], outside.seen) == ([outside.host_and_port], [])

    replay(command, "--allow-network", outside.host_and_port, exits=0)
    assert [request.path for request in outside.seen] == ["/"]


def test_python_is_blocked_even_if_its_path_is_replaced(replay, outside):
    command = ["env", "PYTHONPATH=.", *python(CLIENTS["httpx"], outside)]
    assert (replay(command, exits=3)["blocked_hosts"], outside.seen) == ([outside.host_and_port], [])


def test_a_name_is_blocked_before_it_is_looked_up(replay, outside):
    code = "import socket; socket.create_connection(('bank.invalid', 443))"
    assert replay(python(code, outside), exits=3)["blocked_hosts"] == ["bank.invalid:443"]


def test_a_bare_flag_allows_any_host_and_keys_stay_hidden(replay, outside):
    code = f"{CLIENTS['httpx']}; import os; print(*map(os.getenv, ['GROQ_API_KEY', 'COPY', 'MAP_API_KEY']))"
    keys = {"OPENAI_API_KEY": KEY, "GROQ_API_KEY": "short", "COPY": f"key={KEY}", "MAP_API_KEY": "of-a-tool"}
    printed = replay(python(code, outside), "--allow-network", exits=0, **keys)["stdout"]
    assert (printed, len(outside.seen)) == ("Hi\nplayhead-offline-replay key=playhead-offline-replay of-a-tool\n", 1)


def test_an_allowed_host_is_still_reached_through_the_users_proxy(replay, outside, upstream):
    company = upstream(lambda request: (200, JSON, {}))
    proxy = company.url.replace("//", "//ann:secret@")
    replay([*PROGRAMS["curl"], outside.url], "--allow-network", outside.host_and_port, exits=0, http_proxy=proxy)
    [request] = company.seen
    assert (request.path, request.headers["proxy-authorization"]) == (f"{outside.url}/", "Basic YW5uOnNlY3JldA==")


def test_loopback_is_open_except_for_a_providers_port(replay, upstream):
    local = upstream(says("Hi"))
    replay(python(CLIENTS["urllib"], local), exits=0)
    report = replay(python(CLIENTS["urllib"], local), exits=3, OPENAI_BASE_URL=local.url)
    assert (report["blocked_hosts"], len(local.seen)) == ([f"127.0.0.1:{local.server_port}"], 1)


def test_the_agents_own_sitecustomize_still_runs(workspace, replay):
    (workspace.folder / "site").mkdir()
    (workspace.folder / "site" / "sitecustomize.py").write_text("MARK = 'its own'")
    command = [sys.executable, "-c", "import sitecustomize; print(sitecustomize.MARK)"]
    assert replay(command, exits=0, PYTHONPATH=str(workspace.folder / "site"))["stdout"] == "Hi\nits own\n"


def test_a_recorded_redirect_is_not_followed(workspace, upstream):
    target = upstream(lambda request: (200, JSON, {}))
    moved = upstream(lambda request: (302, {"location": f"{target.url}/pay"}, b""))
    agent = [sys.executable, "-c", "import os, urllib.request as r; r.urlopen(os.environ['BANK_URL'])"]
    workspace.record(moved, *agent, options=["--via", "BANK_URL"], BANK_URL=moved.url)
    output = workspace.cli("replay", "trip.jsonl", "--", *agent, exits=1).stderr
    assert f"tried to reach 127.0.0.1:{target.server_port}" in output
    assert len(target.seen) == 1


def test_the_url_of_serve_is_answered_from_the_tape(workspace, upstream):
    provider = upstream(says("Hi"))
    serve = workspace.serve("--upstream", f"openai={provider.url}")
    url = f"http://127.0.0.1:{serve.port}/r/job/openai/chat/completions"
    agent = ["curl", "--silent", "--fail", "--data", json.dumps(question()), url]
    assert workspace.spawn(agent, stdout=subprocess.DEVNULL).wait(PATIENCE) == 0
    assert '"Hi"' in workspace.cli("replay", "job", "--", *agent).stdout
    assert (len(provider.seen), serve.api("runs/job")["step_count"]) == (1, 1)


PAYING = f"""
import json, os, pathlib, subprocess, sys, urllib.request, playhead

def pay():
    pathlib.Path("paid").touch()

if os.environ["BY"] == "mcp":
    shim = [] if os.environ.get("LOST") else {[*PLAYHEAD, "mcp", "bank", "--"]}
    server = subprocess.Popen(shim + {support_program("line_server")}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(id, method, **params):
        server.stdin.write(json.dumps(dict(jsonrpc="2.0", id=id, method=method, params=params)).encode() + b"\\n")
        server.stdin.flush()
        server.stdout.readline()

    def pay():
        ask(2, "tools/call", name="pay", arguments=dict())
        if not shim:
            pathlib.Path("paid").touch()

    ask(1, "tools/list")
elif not os.environ.get("LOST"):
    pay = playhead.tool(pay)
question = json.dumps(dict(model="m", messages=[dict(role="user", content="Pay")])).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", question)
pay()
"""


@pytest.mark.parametrize("by", ["hook", "mcp"])
def test_a_tool_that_has_lost_its_hook_does_not_run(workspace, upstream, by):
    workspace.configure("[tools.pay]\nside_effects = true\n")
    agent = [sys.executable, "-c", PAYING]
    paid = workspace.folder / "paid"
    workspace.record(upstream(in_turns([("pay", {})])), *agent, BY=by)
    paid.unlink(missing_ok=True)
    workspace.cli("replay", "trip.jsonl", "--", *agent, BY=by)
    output = workspace.cli("replay", "trip.jsonl", "--", *agent, BY=by, LOST="1", exits=1).stderr
    assert "replay different: pay has side effects and has lost its" in output
    assert not paid.exists()

    workspace.cli("replay", "trip.jsonl", "--allow-tool", "pay", "--", *agent, BY=by, LOST="1", exits=1)
    assert paid.exists()


@pytest.mark.parametrize(("setting", "exits"), [("", 3), ("allow_network = true", 0), ("allow_network = ['HOST']", 0)])
def test_a_suite_takes_allow_network(workspace, replay, outside, setting, exits):
    command = ["sh", "-c", f"{' '.join(SMALL_AGENT)} Hello; {' '.join(PROGRAMS['curl'])} {outside.url}; true"]
    setting = setting.replace("HOST", outside.host_and_port)
    suite = f"command = {json.dumps(command)}\n[[case]]\ntape = 'trip.jsonl'\n{setting}"
    (workspace.folder / "suite.toml").write_text(suite)
    workspace.cli("test", "suite.toml", exits=exits)
    assert len(outside.seen) == (0 if exits else 1)


TESTS = """
import asyncio, contextlib, os, urllib.request
import openai, playhead, pytest

AT_IMPORT, ASYNC_AT_IMPORT = openai.OpenAI(), openai.AsyncOpenAI()
pay = playhead.tool(lambda: "paid", name="pay")

def ask(client):
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])

def reach_out():
    with contextlib.suppress(OSError):
        urllib.request.urlopen(os.environ["OUTSIDE"])

@pytest.mark.playhead
def test_clients_from_import():
    assert ask(AT_IMPORT).choices[0].message.content == "Hi"
    assert asyncio.run(ask(ASYNC_AT_IMPORT)).choices[0].message.content == "Hi"
    pay()

@pytest.mark.playhead
def test_blocked():
    ask(AT_IMPORT)
    reach_out()

@pytest.mark.playhead(allow_network=True)
def test_allowed():
    ask(AT_IMPORT)
    reach_out()

def test_unmarked():
    reach_out()
"""


def test_pytest_answers_clients_from_import_and_blocks_only_marked_tests(workspace, upstream, outside):
    workspace.configure("[tools.pay]\nside_effects = true\n")
    (workspace.folder / "test_agent.py").write_text(TESTS)
    provider = upstream(says("Hi"))
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": KEY, "OUTSIDE": outside.url}

    def run_pytest(*flags):
        process = workspace.spawn([sys.executable, "-m", "pytest", *flags], env, stdout=subprocess.PIPE, text=True)
        return process.communicate(timeout=PATIENCE)[0]

    assert "4 passed" in run_pytest("--playhead-record")
    assert (len(provider.seen), len(outside.seen)) == (4, 3)
    output = run_pytest()
    assert "1 failed, 3 passed" in output
    assert f'add allow_network=["{outside.host_and_port}"] to the mark' in output
    assert (len(provider.seen), len(outside.seen)) == (4, 5)


def test_pytest_blocks_a_connection_that_was_open_before_the_test(workspace, replay, outside):
    (workspace.folder / "test_bank.py").write_text(
        "import contextlib, socket, subprocess, pytest\n"
        f"BANK = socket.create_connection({outside.server_address})\n"
        "@pytest.mark.playhead('trip.jsonl')\n"
        "def test_pay():\n"
        f"    subprocess.run({[*SMALL_AGENT, 'Hello']}, check=True)\n"
        "    with contextlib.suppress(OSError):\n"
        "        BANK.sendall(b'GET /pay HTTP/1.0\\r\\n\\r\\n')\n"
    )
    process = workspace.spawn([sys.executable, "-m", "pytest"], {}, stdout=subprocess.PIPE, text=True)
    assert f"tried to reach {outside.host_and_port}" in process.communicate(timeout=PATIENCE)[0]
    assert (process.returncode, outside.seen) == (1, [])
