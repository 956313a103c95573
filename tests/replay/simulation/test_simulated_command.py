"""`--simulate tools` under a command, whose tools are hooked, on an MCP server or behind HTTP."""

import json

import pytest

import playhead
from playhead.replay.recordings import read_ended_run
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from support.builders import CHAT
from support.http import JSON, fetch
from support.provider import failing, question, says
from support.stories import Story, trip

SIMULATE = {"live_from": "miss", "simulate": ("tools",), "simulator": "sim/m"}


class Shop:
    """An agent that asks its model once, and then asks for an item's price in one of three ways."""

    def __init__(self, bench, monkeypatch):
        self.real_calls = []
        self._bench = bench
        self._monkeypatch = monkeypatch
        bench.serve(says("Hi"), "openai")
        bench.serve(self._serve_prices, "prices")

    def run(self, way, items, recording=None, **options):
        self.real_calls.clear()
        with self._bench.agent(recording, **options) as run:
            self._monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON)
            run.results = [getattr(self, way)(run, item) for item in items]
        return run

    def _serve_prices(self, request):
        self.real_calls.append(request.path)
        if request.path.startswith("/mcp"):
            result = {"content": [{"type": "text", "text": '{"usd": 5}'}]}
            return 200, JSON, {"jsonrpc": "2.0", "id": 1, "result": result}
        return 200, JSON, {"usd": 5}

    def hook(self, run, item):
        @playhead.tool
        def price(item):
            self.real_calls.append(item)
            return {"usd": 5}

        try:
            return price(item)
        except Exception as error:
            return str(error)

    def mcp(self, run, item):
        params = {"name": "price", "arguments": {"item": item}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        reply = json.loads(fetch(run.port, "POST", "/prices/mcp", body, JSON).text)
        return json.loads(reply["result"]["content"][0]["text"])

    def http(self, run, item):
        return json.loads(fetch(run.port, "GET", f"/prices/price?item={item}&api_key=hush-hush-12345").text)


@pytest.fixture
def shop(bench, monkeypatch):
    return Shop(bench, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["hook", "mcp", "http"])
def test_a_new_call_is_simulated_and_no_tool_runs(bench, shop, way):
    simulator = bench.serve(says('{"usd": 9}'), "sim")
    recording = shop.run(way, ["tea"]).recording
    run = shop.run(way, ["tea", "cake", "cake", "tea"], recording, **SIMULATE)

    assert (run.results, shop.real_calls) == ([{"usd": 5}, {"usd": 9}, {"usd": 9}, {"usd": 5}], [])
    assert [step.source for step in run.report.steps[1:]] == ["tape", "simulator", "simulator", "tape"]
    assert (run.report.verdict, run.report.simulated) == ("different", True)
    [asked] = simulator.seen
    assert "tea" in asked.body.decode()
    assert "hush-hush" not in asked.body.decode()

    offline = shop.run(way, ["tea", "cake", "cake", "tea"], run.recording)
    assert (offline.report.verdict, offline.report.simulated, len(simulator.seen)) == ("same", True, 1)
    assert sum(step.simulated for step in read_ended_run(offline.recording, Config()).steps) == 2


@pytest.mark.slow
def test_a_simulated_error_is_raised_by_the_hook(bench, shop):
    bench.serve(says("ERROR: no such item"), "sim")
    run = shop.run("hook", ["cake"], shop.run("hook", ["tea"]).recording, **SIMULATE)
    assert run.results == ["no such item"]


@pytest.mark.slow
def test_if_the_simulator_fails_the_tool_still_does_not_run(bench, shop):
    bench.serve(failing(400), "sim")
    run = shop.run("hook", ["cake"], shop.run("hook", ["tea"]).recording, **SIMULATE)
    assert (run.report.verdict, run.report.exit_status, shop.real_calls) == ("inconclusive", 3, [])
    assert "the simulator did not write the result of price" in run.report.reason


@pytest.mark.slow
def test_a_live_tool_is_not_simulated(bench, shop):
    simulator = bench.serve(says("{}"), "sim")
    shop.run("hook", ["cake"], shop.run("hook", ["tea"]).recording, live_tools=("price",), **SIMULATE)
    assert (shop.real_calls, simulator.seen) == (["cake"], [])


def test_an_agent_whose_tools_playhead_cannot_see_is_refused(bench, shop):
    bench.serve(says("{}"), "sim")
    with pytest.raises(PlayheadError, match="get_weather, book_hotel cannot be simulated"):
        shop.run("hook", [], trip(), **SIMULATE)


def test_a_recording_with_no_model_call_is_refused(bench, shop):
    story = Story()
    story.hooked("price", {"item": "tea"}, 5)
    with pytest.raises(PlayheadError, match="needs a recording with a model call"):
        shop.run("hook", [], story.recording(), **SIMULATE)
