"""A sealed replay under a command: it follows the tape up to its step, and no tool runs."""

import pytest

import playhead
from playhead.replay import sealing
from playhead.replay.sealing import check_provider_tools
from playhead.schemas.errors import PlayheadError
from support.builders import CHAT
from support.http import JSON, fetch
from support.provider import question, says
from support.stories import Story, tool, trip

SEALED = {"is_sealed": True, "model": "recorded"}


class Till:
    """An agent that asks its model before each sale, and makes the sale in one of three ways."""

    def __init__(self, bench, monkeypatch):
        self.sales = []
        self.provider = bench.serve(says("Sell it"), "openai")
        self._bench = bench
        self._monkeypatch = monkeypatch
        bench.serve(self._serve_sales, "shop")

    def run(self, way, items, recording=None, offered=(), **options):
        self.sales.clear()
        self.provider.seen.clear()
        with self._bench.agent(recording, **options) as run:
            self._monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            sell = getattr(self, way)(run)
            run.results = []
            for number, item in enumerate(items):
                request = question(f"Customer {number}", tools=[tool(name) for name in offered])
                fetch(run.port, "POST", f"/openai{CHAT}", request, JSON)
                run.results.append(sell(item))
        return run

    def _serve_sales(self, request):
        self.sales.append(request.path)
        return 200, JSON, {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "sold"}]}}

    def hook(self, run):
        @playhead.tool
        def sell(item):
            self.sales.append(item)
            return "sold"

        def try_to_sell(item):
            try:
                return sell(item)
            except Exception as error:
                return str(error)

        return try_to_sell

    def mcp(self, run):
        def sell(item):
            params = {"name": "sell", "arguments": {"item": item}}
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return fetch(run.port, "POST", "/shop/mcp", body, JSON).text

        return sell

    def http(self, run):
        return lambda item: fetch(run.port, "POST", "/shop/sales", {"item": item}, JSON).text


@pytest.fixture
def till(bench, monkeypatch):
    return Till(bench, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["hook", "mcp", "http"])
def test_a_new_call_is_refused_and_a_repeated_one_is_played_again(till, way):
    recording = till.run(way, ["tea"]).recording
    run = till.run(way, ["tea", "tea", "cake"], recording, **SEALED)
    assert till.sales == []
    assert ["sold" in result for result in run.results] == [True, True, False]
    assert run.report.lacks_tool_result
    assert "no recorded result and no mock" in run.report.reason


@pytest.mark.slow
def test_an_allowed_tool_may_run(till):
    recording = till.run("hook", ["tea"]).recording
    till.run("hook", ["cake"], recording, allow_tools=("sell",), **SEALED)
    assert till.sales == ["cake"]


@pytest.mark.slow
def test_a_mock_applies_only_from_the_live_step(till):
    recording = till.run("hook", ["tea", "jam"]).recording
    mocks = '[[mock]]\ntool = "sell"\nresult = "mocked"'
    run = till.run("hook", ["tea", "cake"], recording, mocks=mocks, live_from=3, **SEALED)
    assert (run.results, till.sales, len(till.provider.seen)) == (["sold", "mocked"], [], 1)


@pytest.mark.slow
@pytest.mark.parametrize(("offered", "calls"), [("sell", 1), ("refund", 0)])
def test_the_model_is_never_offered_a_tool_without_a_hook(till, monkeypatch, offered, calls):
    monkeypatch.setattr(sealing, "HOOK_TIMEOUT_SECONDS", 0)
    recording = till.run("hook", ["tea"], offered=[offered]).recording
    run = till.run("hook", ["tea"], recording, offered=[offered], **SEALED)
    assert len(till.provider.seen) == calls
    assert ("--allow-tool refund" in run.report.reason) == (not calls)


def test_a_recorded_tool_without_a_hook_is_refused_before_the_command_starts(bench):
    bench.serve(says("Hi"), "openai")
    with pytest.raises(PlayheadError, match="add --allow-tool get_weather --allow-tool book_hotel"):
        bench.agent(trip(), **SEALED).__enter__()


def test_tools_that_the_provider_runs_are_named_and_its_mcp_servers_are_refused():
    def offering(kind):
        story = Story()
        story.talk(tools=[{"type": kind}]).says()
        return story.recording()

    assert check_provider_tools(trip(), ()) == []
    assert "web_search" in check_provider_tools(offering("web_search"), ())[0]
    with pytest.raises(PlayheadError, match="--allow-tool mcp"):
        check_provider_tools(offering("mcp"), ())
    assert check_provider_tools(offering("mcp"), ["mcp"]) == []
