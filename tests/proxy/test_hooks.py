"""`playhead.tool` and `playhead.labels` in this process, and the routes behind them."""

import asyncio
import contextlib
import dataclasses
import functools
import http.client
import inspect
import json
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import playhead
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import ProxySettings
from support.builders import steps_of
from support.http import PATIENCE, SSE, begin, dead_port, wait_for
from support.processes import KEY
from support.provider import question, says


@pytest.fixture
def recording(proxy, monkeypatch):
    started = proxy("http://127.0.0.1:1", proxy=ProxySettings(max_body_mb=1))
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{started.port}")
    return started


def book(city: str, nights: int = 1, **more) -> dict:
    """Book a room."""
    return {"city": city, "nights": nights}


async def book_later(city: str) -> str:
    await asyncio.sleep(0)
    raise ConnectionError(f"no rooms in {city}")


def test_it_keeps_what_frameworks_look_at_and_does_nothing_outside_playhead():
    for function in (book, book_later):
        hooked = playhead.tool(function)
        assert inspect.signature(hooked) == inspect.signature(function)
        assert (hooked.__name__, hooked.__doc__) == (function.__name__, function.__doc__)
        assert inspect.iscoroutinefunction(hooked) == inspect.iscoroutinefunction(function)
    assert playhead.tool(book)("Rome") == {"city": "Rome", "nights": 1}


def test_using_it_outside_playhead_imports_nothing_heavy():
    code = "import sys, playhead; playhead.tool(len)([]); playhead.labels(run=1); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(imported).isdisjoint({"msgspec", "asyncio", "http.client", "json", "logging", "pydantic"})


def test_a_call_is_recorded_by_its_parameters_names(recording, caplog):
    class Desk:
        @playhead.tool(name="reserve", ignore=["log"])
        def book(self, city, nights=1, *rooms, log=None, **more):
            return (city, nights)

    assert Desk().book("Rome", log=sys.stderr, api_key=KEY, db=sys.stdout) == ("Rome", 1)
    exchange, step = recording.only_call()
    given = {"city": "Rome", "nights": 1, "rooms": [], "api_key": "[playhead:redacted]"}
    assert (step.tool.name, step.tool.result) == ("reserve", '["Rome",1]')
    assert step.tool.arguments == given | {"db": f"<{type(sys.stdout).__name__}>"}
    assert json.loads(exchange.request.body)["uncompared"] == ["db"]
    assert "'db' has no plain data" in caplog.text
    assert step.latency_ms == json.loads(exchange.response.body)["duration_ms"]


@pytest.mark.parametrize("disguised", [False, True])
def test_an_exception_is_recorded_and_raised(recording, disguised):
    function = functools.wraps(book_later)(lambda city: book_later(city)) if disguised else book_later
    with pytest.raises(ConnectionError, match="no rooms in Rome"):
        asyncio.run(playhead.tool(function)("Rome"))
    _, step = recording.only_call()
    assert (step.error.message, step.tool.guess) == ("ConnectionError: no rooms in Rome", False)
    assert "in book_later" in step.tool.result


def test_an_exception_that_takes_no_attributes_passes_as_it_is(recording):
    @dataclasses.dataclass(frozen=True)
    class FullError(Exception):
        city: str

    @playhead.tool
    def book_a_room():
        raise FullError("Rome")

    with pytest.raises(FullError):
        book_a_room()
    assert recording.only_call()[1].error.message == "FullError: Rome"


def test_a_key_in_an_exceptions_url_is_scrubbed(recording):
    @playhead.tool
    def search():
        raise OSError(f"Max retries exceeded with url: /search?q=Rome&api_key={KEY} (Caused by a timeout)")

    with pytest.raises(OSError, match=KEY):
        search()
    assert KEY not in repr(recording.only_call())


@pytest.mark.parametrize(
    "value",
    [
        {"openai_api_key": KEY},
        {"token": KEY, "text": "x" * 100_000},
        [{"secret_key": KEY}],
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        f"postgresql://app:{KEY}@db/hotels",
    ],
    ids=["name", "long", "list", "header", "url"],
)
@pytest.mark.parametrize("place", ["argument", "result", "exception"])
def test_a_credential_among_a_tools_values_is_scrubbed(recording, value, place):
    @playhead.tool
    def connect(settings):
        if place == "exception":
            error = OSError("refused")
            error.settings = value
            raise error
        return value if place == "result" else None

    with contextlib.suppress(OSError):
        connect(value if place == "argument" else None)
    assert KEY not in repr(recording.only_call())


def test_the_agents_own_keys_are_scrubbed_and_a_files_name_is_none(recording, monkeypatch):
    monkeypatch.setenv("HOTELS_TOKEN", KEY)
    monkeypatch.setenv("API_HEADERS", '{"Authorization": "Bearer b7c1f0b9e4d2a6835"}')
    url = "https://files.test/get?key=reports/2025/q1.pdf"
    playhead.tool(lambda url: f"{KEY} and b7c1f0b9e4d2a6835")(url)
    tool = recording.only_call()[1].tool
    assert (tool.arguments, tool.result) == ({"url": url}, "[playhead:redacted] and [playhead:redacted]")


def test_a_value_that_only_has_a_credentials_name_stays(recording):
    said = {
        "booking_token": "b7c1f0b9e4d2a6835",
        "password": ["This field is required.", "password_hash"],
        "secret": "refrigerator",
        "cookie": "flavour=chocolate-chip",
        "authorization": "Approved by-the-manager",
    }
    playhead.tool(lambda: said)()
    assert json.loads(recording.only_call()[1].tool.result) == said


def test_a_credential_that_a_tool_returned_is_scrubbed_from_the_next_prompt(recording):
    result = playhead.tool(lambda: {"password": KEY})()
    recording.post("/up/chat/completions", question(f"The tool said {result['password']}"))
    assert (len(recording.entries.exchanges()), KEY in repr(recording.entries)) == (2, False)


def test_an_async_hook_adds_no_place_at_which_to_be_cancelled(recording):
    @playhead.tool
    async def book_at_once():
        return "booked"

    with pytest.raises(StopIteration, match="booked"):
        book_at_once().send(None)


def test_a_proxy_that_is_stopping_takes_a_running_tools_outcome_and_cuts_mcp_streams(proxy, upstream, monkeypatch):
    over = threading.Event()

    def stream():
        yield b": open\n\n"
        over.wait(PATIENCE)

    relay = proxy(upstream(lambda request: (200, SSE, stream())).url, grace=PATIENCE * 2)
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{relay.port}")
    listening = begin(relay.port, "GET", "/up", headers={"mcp-session-id": "s"}).getresponse()

    @playhead.tool
    def slow():
        relay.server.stop()
        with pytest.raises(http.client.IncompleteRead):
            listening.read()
        return "booked"

    slow()
    relay.thread.join(PATIENCE)
    over.set()
    assert (relay.thread.is_alive(), steps_of(*relay.entries.exchanges())[1].tool.result) == (False, "booked")


def test_many_open_calls_hold_few_connections_and_are_all_recorded(recording):
    async def agent():
        all_began, sockets = asyncio.Barrier(201), len(psutil.Process().net_connections())

        @playhead.tool
        async def wait(number):
            await all_began.wait()
            await asyncio.Event().wait()

        calls = [asyncio.ensure_future(wait(number)) for number in range(200)]
        await all_began.wait()
        assert len(psutil.Process().net_connections()) - sockets < 150  # the proxy's ends are in this process too
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)

    asyncio.run(agent())
    wait_for(lambda: sum(one.fault is not None for one in recording.entries.exchanges()) == 200)


def test_a_proxy_that_hangs_is_waited_for_once(monkeypatch):
    monkeypatch.setattr("playhead.client.reporter._TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/r/hangs")
        assert [playhead.tool(len)("Rome") for _ in range(3)] == [4] * 3
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_an_interrupted_call_is_closed(recording):
    @playhead.tool
    def wait():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wait()
    assert recording.only_call()[1].error.kind == "abandoned"


def test_what_is_over_the_limit_still_reaches_the_agent(recording, caplog):
    echo = playhead.tool(lambda text, times: text * times)
    assert len(echo("x", 3_000_000)) == 3_000_000
    assert recording.only_call()[0].response.clipped
    assert len(echo("x" * 3_000_000, 1)) == 3_000_000
    assert "was not recorded" in caplog.text


def test_a_proxy_that_is_down_breaks_no_recording_and_lets_no_replay_run(proxy, monkeypatch, caplog):
    ran = []
    hooked = playhead.tool(lambda: ran.append(1))
    with dead_port() as port:
        monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{port}")
        hooked(), hooked()
        assert (len(ran), caplog.text.count("was not recorded")) == (2, 1)
        monkeypatch.setenv("PLAYHEAD_REPLAY", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy('http://127.0.0.1:1').port}")  # as a .env may
        with pytest.raises(playhead.ReplayError, match="was not run"):
            hooked()
    assert len(ran) == 2


@pytest.mark.parametrize(
    ("use", "said"),
    [
        (lambda: playhead.tool("search"), "give a name as name="),
        (lambda: playhead.tool(lambda: (yield)), "cannot record the generator"),
        (lambda: playhead.tool(book_later, ignore=["town"]), "no parameter 'town'"),
    ],
)
def test_a_wrong_use_is_told_at_once(use, said):
    with pytest.raises(TypeError, match=said):
        use()


def test_any_language_can_hook_with_two_posts(recording):
    begun = recording.post("/_playhead/tools", {"name": "search", "arguments": {"q": "Rome"}})
    assert (begun.status, begun.json) == (202, {"step": begun.step})
    route = f"/_playhead/tools/{begun.step}"
    for wrong, said in [
        ({}, "neither a result"),
        ({"reslt": 1}, "'reslt' is not a field"),
        (b"[", "not a JSON object"),
    ]:
        assert said in recording.post(route, wrong).json["error"]["message"]
    assert recording.post(route, {"result": None, "duration_ms": 12.5}).status == 204
    assert recording.post(route, {"result": 2}).status == 400
    _, step = recording.only_call()
    assert (step.tool.arguments, step.tool.result, step.latency_ms) == ({"q": "Rome"}, "null", 12.5)
    assert recording.post("/_playhead/tools", {"arguments": {}}).status == 400


@pytest.mark.parametrize(
    "given",
    [
        {"run": "T-1", "module": "planner", "tags": {"tier": "50%41"}},
        {"run": "订单 1", "module": " é", "tags": {"a=b": "c,d\r\n"}},
    ],
)
def test_labels_arrive_as_they_were_given(proxy, upstream, given):
    headers, server = playhead.labels(**given), upstream(says("Hello"))
    assert all(value.isascii() and value.isprintable() for value in headers.values())
    relay = proxy(server.url)
    relay.post("/up/chat/completions", question(), headers)
    assert relay.only_call()[0].labels == Labels(**given)
    assert not [name for name in server.seen[0].headers if name.startswith("x-playhead")]


def test_labels_are_the_documented_headers():
    assert playhead.labels() == {}
    assert playhead.labels(run=7, tags={"a": 1, "b": "x"}) == {"x-playhead-run": "7", "x-playhead-tags": "a=1,b=x"}
    with pytest.raises(ValueError, match="other than 'last'"):
        playhead.labels(run="last")


def test_a_failed_mcp_call_is_sent_once_and_its_error_passes_whole(proxy, upstream):
    error = b'{"jsonrpc": "2.0", "id": 4, "error": {"code": -32000, "message": "busy", "data": {"_meta": 1}}}'
    server = upstream(lambda request: (503, {"retry-after": "0", "mcp-session-id": "s1"}, error))
    relay, call = (
        proxy(f"{server.url}/mcp"),
        {"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": {"name": "book"}},
    )
    reply = relay.post("/up", call, {"mcp-name": "book"})
    assert (reply.status, reply.body, reply.headers["mcp-session-id"]) == (503, error, "s1")
    assert [(seen.path, seen.json, seen.headers["mcp-name"]) for seen in server.seen] == [("/mcp", call, "book")]
    assert relay.only_call()[1].error.message == "MCP error -32000: busy"


def test_an_mcp_server_that_is_down_gives_an_error_that_its_client_can_pair(proxy):
    with dead_port() as port:
        relay = proxy(f"http://127.0.0.1:{port}")
        reply = relay.post("/up", {"jsonrpc": "2.0", "id": "a", "method": "tools/call", "params": {"name": "book"}})
    assert (reply.status, reply.json["id"], reply.json["error"]["code"]) == (502, "a", -32603)
    wait_for(relay.only_call)
    assert "could not be reached" in steps_of(*relay.entries.exchanges())[0].error.message


def test_an_async_hook_lets_its_loop_go_on_while_the_proxy_is_slow(upstream, monkeypatch):
    turns = threading.Semaphore(0)

    def when_the_loop_has_turned(request):
        while turns.acquire(blocking=False):
            pass
        answered.append(turns.acquire(timeout=3))
        return (202, {"x-playhead-step": "1"}, {}) if request.path.endswith("/tools") else (204, {}, b"")

    async def look_up():
        return "sunny"

    async def main():
        task = asyncio.create_task(playhead.tool(look_up)())
        while not task.done():
            await asyncio.sleep(0.001)
            turns.release()
        return task.result()

    answered = []
    monkeypatch.setenv("PLAYHEAD_URL", upstream(when_the_loop_has_turned).url)
    assert (asyncio.run(main()), answered) == ("sunny", [True, True])


def test_async_hooks_start_in_the_order_in_which_they_were_called(recording):
    @playhead.tool
    async def note(n):
        started.append(n)

    async def main():
        await asyncio.gather(*map(note, range(20)))

    started = []
    asyncio.run(main())
    assert started == list(range(20))
