"""`playhead.tool` and `playhead.labels` against a real proxy in this process."""

import asyncio
import contextlib
import dataclasses
import functools
import http.client
import json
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


async def book_later(city: str) -> str:
    await asyncio.sleep(0)
    raise ConnectionError(f"no rooms in {city}")


def test_a_call_is_recorded_by_its_parameters_names(recording, caplog):
    class Desk:
        @playhead.tool(name="reserve", ignore=["log"])
        def book(self, city, nights=1, *rooms, log=None, **more):
            return (city, nights)

    assert Desk().book("Rome", log=sys.stderr, api_key=KEY, db=sys.stdout) == ("Rome", 1)
    exchange, step = recording.only_call()
    given = {"city": "Rome", "nights": 1, "rooms": [], "api_key": "[playhead:redacted]"}
    assert step.tool.name == "reserve"
    assert step.tool.result == '["Rome",1]'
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
    assert step.error.message == "ConnectionError: no rooms in Rome"
    assert step.tool.guess is False
    assert "in book_later" in step.tool.result


def test_a_frozen_exception_passes_through_the_hook(recording):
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


def test_the_agents_keys_are_scrubbed_but_a_file_name_in_a_url_stays(recording, monkeypatch):
    monkeypatch.setenv("HOTELS_TOKEN", KEY)
    monkeypatch.setenv("API_HEADERS", '{"Authorization": "Bearer b7c1f0b9e4d2a6835"}')
    url = "https://files.test/get?key=reports/2025/q1.pdf"
    playhead.tool(lambda url: f"{KEY} and b7c1f0b9e4d2a6835")(url)
    tool = recording.only_call()[1].tool
    assert tool.arguments == {"url": url}
    assert tool.result == "[playhead:redacted] and [playhead:redacted]"


def test_a_value_that_only_has_a_credentials_name_stays(recording):
    result = {
        "booking_token": "b7c1f0b9e4d2a6835",
        "password": ["This field is required.", "password_hash"],
        "secret": "refrigerator",
        "cookie": "flavour=chocolate-chip",
        "authorization": "Approved by-the-manager",
    }
    playhead.tool(lambda: result)()
    assert json.loads(recording.only_call()[1].tool.result) == result


def test_a_credential_that_a_tool_returned_is_scrubbed_from_the_next_prompt(recording):
    result = playhead.tool(lambda: {"password": KEY})()
    recording.post("/up/chat/completions", question(f"The tool said {result['password']}"))
    assert len(recording.entries.exchanges()) == 2
    assert KEY not in repr(recording.entries)


def test_an_async_hook_with_no_event_loop_never_suspends(recording):
    @playhead.tool
    async def book_at_once():
        return "booked"

    with pytest.raises(StopIteration, match="booked"):
        book_at_once().send(None)


def test_a_stopping_proxy_accepts_a_running_tools_outcome_and_closes_mcp_streams(proxy, upstream, monkeypatch):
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
    assert not relay.thread.is_alive()
    assert steps_of(*relay.entries.exchanges())[1].tool.result == "booked"


def test_many_open_calls_hold_few_connections_and_are_all_recorded(recording):
    async def agent():
        all_began = asyncio.Barrier(201)
        sockets = len(psutil.Process().net_connections())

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
        hooked()
        hooked()
        assert len(ran) == 2
        assert caplog.text.count("was not recorded") == 1
        monkeypatch.setenv("PLAYHEAD_REPLAY", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy('http://127.0.0.1:1').port}")  # as a .env may
        with pytest.raises(playhead.ReplayError, match="was not run"):
            hooked()
    assert len(ran) == 2


def test_any_language_can_hook_with_two_posts(recording):
    begun = recording.post("/_playhead/tools", {"name": "search", "arguments": {"q": "Rome"}})
    assert begun.status == 202
    assert begun.json == {"step": begun.step}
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
    assert step.tool.arguments == {"q": "Rome"}
    assert step.tool.result == "null"
    assert step.latency_ms == 12.5
    assert recording.post("/_playhead/tools", {"arguments": {}}).status == 400


@pytest.mark.parametrize(
    "given",
    [
        {"run": "T-1", "module": "planner", "tags": {"tier": "50%41"}},
        {"user": "Zoë 50%", "session": "chat-7"},
        {"run": "订单 1", "module": " é", "tags": {"a=b": "c,d\r\n"}},
    ],
)
def test_labels_arrive_as_they_were_given(proxy, upstream, given):
    headers = playhead.labels(**given)
    server = upstream(says("Hello"))
    assert all(value.isascii() and value.isprintable() for value in headers.values())
    relay = proxy(server.url)
    relay.post("/up/chat/completions", question(), headers)
    assert relay.only_call()[0].labels == Labels(**given)
    assert not [name for name in server.seen[0].headers if name.startswith("x-playhead")]


def test_a_failed_mcp_call_is_sent_once_and_its_error_passes_whole(proxy, upstream):
    error = b'{"jsonrpc": "2.0", "id": 4, "error": {"code": -32000, "message": "busy", "data": {"_meta": 1}}}'
    server = upstream(lambda request: (503, {"retry-after": "0", "mcp-session-id": "s1"}, error))
    relay = proxy(f"{server.url}/mcp")
    call = {"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": {"name": "book"}}
    reply = relay.post("/up", call, {"mcp-name": "book"})
    assert reply.status == 503
    assert reply.body == error
    assert reply.headers["mcp-session-id"] == "s1"
    assert [(seen.path, seen.json, seen.headers["mcp-name"]) for seen in server.seen] == [("/mcp", call, "book")]
    assert relay.only_call()[1].error.message == "MCP error -32000: busy"


def test_an_mcp_server_that_is_down_gives_an_error_that_its_client_can_pair(proxy):
    with dead_port() as port:
        relay = proxy(f"http://127.0.0.1:{port}")
        reply = relay.post("/up", {"jsonrpc": "2.0", "id": "a", "method": "tools/call", "params": {"name": "book"}})
    assert reply.status == 502
    assert reply.json["id"] == "a"
    assert reply.json["error"]["code"] == -32603
    wait_for(relay.only_call)
    assert "could not be reached" in steps_of(*relay.entries.exchanges())[0].error.message


def test_async_hooks_start_in_the_order_in_which_they_were_called(recording):
    @playhead.tool
    async def note(n):
        started.append(n)

    async def main():
        await asyncio.gather(*map(note, range(20)))

    started = []
    asyncio.run(main())
    assert started == list(range(20))
