"""A saved fix must pass with the changed agent, and fail with the unchanged one."""

import asyncio
import io
import json
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from playhead.evals.suites.file import load_cases
from playhead.evals.why.fix_change import describe_change
from playhead.evals.why.fix_report import PassingReplay
from playhead.evals.why.fix_tape import FixTest
from playhead.evals.why.fix_wording import PassedResult, reword
from playhead.formats.tape import read_tape
from playhead.replay.budget import ReservingBudget
from playhead.replay.engine.engine import EngineAgent
from playhead.schemas.errors import PlayheadError
from support import sdk_agent
from support.bench import Bench
from support.http import JSON
from support.processes import KEY
from support.provider import in_turns, model, says
from support.stories import Story

UPSTREAMS = {"openai-chat": "openai", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}
SUPPORT = Path(sdk_agent.__file__).parent


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    bench = Bench(workspace, upstream)
    bench.configure('prices."*" = { input = 1, output = 1 }\n')
    return bench


def fix_test(bench, failed, change, replay=None, simulated=False, **reported):
    """Build the test of a change. Without `replay`, the engine makes one, under a budget that limits its output."""
    if replay is None:
        agent = EngineAgent(failed, change, bench.context, bench.context.config())
        budget = ReservingBudget(100, SimpleNamespace(spent=0, reserve=lambda _: None, settle=lambda *_: None))
        replay = asyncio.run(agent.replay_async(None, budget=budget)).recording
    reported = {"verdict": "helps", "evaluators": (), "change": describe_change(change)} | reported
    report = SimpleNamespace(test=PassingReplay(replay.run, simulated), **reported)
    return FixTest(report, replay, failed, change, bench.context)


@pytest.mark.slow
@pytest.mark.parametrize("has_command", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", sdk_agent.AGENTS)
def test_the_tape_fits_only_the_changed_agent_on_each_sdk(bench, monkeypatch, api, stream, has_command):
    def run_agent(recording=None, **options):
        with bench.agent(recording, **options) as run:
            sdk_agent.AGENTS[api](stream, base_url=f"{run.url}/{UPSTREAMS[api]}", api_key=KEY)
        return run

    bench.serve(model, UPSTREAMS[api])
    failed = run_agent().recording
    # The new text has the old one in it, so a request that is edited twice does not match.
    options = {"model": "recorded", "live_from": 3, "replacements": (("weather in", "real weather in"),)}
    if api == "gemini":  # its tool's description has the text too
        options["replacements"] = (("is the weather", "is the weather now"),)
    replay = run_agent(failed, **options).recording if has_command else None
    test = fix_test(bench, failed, bench.options(**options), replay)
    tape = read_tape(test.save(bench.folder / "suite.toml"))

    with pytest.raises(Exception, match="not on the tape"):
        run_agent(tape)
    monkeypatch.setattr(sdk_agent, "TASK", sdk_agent.TASK.replace(*options["replacements"][0]))
    report = run_agent(tape).report
    assert report.verdict == "same", report.reason


def test_a_new_model_parameter_and_description_are_in_every_request(bench):
    bench.serve(in_turns([("book", {})]))
    story = Story()
    talk = story.talk(tools=["book"])
    talk.uses("book")
    talk.says()
    change = bench.options(model="up/better", live_from=3, parameters={"seed": 7}, descriptions={"book": "Books."})
    tape = read_tape(fix_test(bench, story.recording(), change).save(bench.folder / "suite.toml"))
    bodies = [json.loads(exchange.request.body) for exchange in tape.exchanges()]
    assert [set(body) for body in bodies] == [{"model", "messages", "tools", "seed"}] * 2
    assert {(body["model"], body["seed"], body["tools"][0]["function"]["description"]) for body in bodies} == {
        ("better", 7, "Books.")
    }


def test_the_suite_says_what_is_simulated_or_made_up_and_holds_no_key(bench):
    bench.serve(in_turns([("book", {"city": "Oslo"})]), "openai")
    story = Story()
    talk = story.talk(system="Book.", tools=["book"])
    talk.uses("book", city="Rome")
    talk.says()
    key = "sk-proj-" + "a1B2c3D4" * 6
    change = bench.options('[[mock]]\ntool = "book"\nresult = "ok"', model="recorded", system=f"Use\x01 {key}")
    test = fix_test(bench, story.recording(), change, simulated=True, verdict="not_established")

    archive = zipfile.ZipFile(io.BytesIO(test.build_zip()[1]))
    tape, suite = (archive.read(name).decode() for name in archive.namelist())
    assert "# It is not established" in suite
    assert "# The tape has simulated steps" in suite
    assert "made up a result of book. That tool has no hook" in suite
    assert key not in tape + suite

    test.save(bench.folder / "suite.toml")
    with pytest.raises(PlayheadError, match="already has this test"):
        test.save(bench.folder / "suite.toml")


def test_the_case_keeps_the_evaluators_that_cost_nothing(bench):
    bench.serve(says("Done."), "openai")
    bench.configure('evaluators.exact.command = ["true"]\nevaluators.kind = { judge = "Kind?", model = "openai/m" }')
    story = Story()
    story.talk().says()
    change = bench.options(model="recorded", system="Be kind.")
    fix_test(bench, story.recording(), change, evaluators=("exact", "kind")).save(bench.folder / "suite.toml")
    [case] = load_cases(bench.folder / "suite.toml")
    assert case.evaluators == ("exact",)


@pytest.mark.parametrize(
    ("passed_on", "wording"),
    [
        ('{"a": 1}', '{"b": [true]}'),
        ('{"a":1}', '{"b":[true]}'),
        ("{'a': 1}", "{'b': [True]}"),
        ("a is 1", '{ "b":[true] }'),
    ],
)
def test_a_made_up_result_is_written_as_the_agent_writes_real_ones(passed_on, wording):
    assert reword('{ "b":[true] }', [PassedResult('{"a":1}', passed_on)]) == wording


class Services:
    """The model and the services of `tool_agent.py`. With the new prompt, the model makes `changed_calls`."""

    def __init__(self, upstream, changed_calls):
        first = [("get_weather", {"city": "Rome"}), ("note", {"text": "warm"})]
        recorded = in_turns(first, [("mcp__hotels__book", {"city": "Rome"})])
        changed = in_turns(first, changed_calls)
        self.provider = upstream(lambda request: (changed if b"cheap" in request.body else recorded)(request))
        weather = upstream(lambda request: (200, {}, b"24C"))
        hotels = upstream(self._hotels)
        self.env = {"WEATHER_URL": f"{weather.url}/", "WEATHER_KEY": KEY, "HOTELS_URL": f"{hotels.url}/mcp"}

    @staticmethod
    def _hotels(request):
        results = {
            "tools/list": {"tools": [{"name": "book"}]},
            "tools/call": {"content": [{"type": "text", "text": "booked"}]},
        }
        return (
            200,
            JSON,
            {"jsonrpc": "2.0", "id": request.json["id"], "result": results.get(request.json["method"], {})},
        )


def record_and_fix(bench, workspace, upstream, changed_calls):
    services = Services(upstream, changed_calls)
    (workspace.folder / "agent.py").write_text((SUPPORT / "tool_agent.py").read_text())
    options = ["--via", "WEATHER_URL", "--via", "HOTELS_URL"]
    workspace.record(services.provider, sys.executable, "agent.py", options=options, **services.env)
    bench.urls["openai"] = services.provider.url
    results = {"note": '{"noted": "moved"}'}  # the agent passes this to its model as Python writes it
    mocks = "".join(f"[[mock]]\ntool = '{name}'\nresult = '{results.get(name, 'done')}'\n" for name, _ in changed_calls)
    change = bench.options(
        mocks, model="recorded", live_from=4, is_sealed=True, replacements=(("a hotel", "a cheap hotel"),)
    )
    return fix_test(bench, read_tape(workspace.folder / "trip.jsonl"), change)


@pytest.mark.slow
def test_playhead_test_passes_once_an_agent_with_http_mcp_and_hooked_tools_has_the_change(bench, workspace, upstream):
    changed_calls = [("mcp__hotels__book", {"city": "Ostia"}), ("note", {"text": "moved"})]
    record_and_fix(bench, workspace, upstream, changed_calls).save(workspace.folder / "suite.toml")
    bench.configure("tools.note.side_effects = true\ntools.book.side_effects = true")
    assert "cheap" in workspace.cli("test", "suite.toml", exits=1, WEATHER_KEY=KEY).stdout

    agent = workspace.folder / "agent.py"
    agent.write_text(agent.read_text().replace("a hotel", "a cheap hotel"))
    workspace.cli("test", "suite.toml", WEATHER_KEY=KEY)


@pytest.mark.slow
def test_a_made_up_http_call_is_refused_because_only_the_agent_can_write_it(bench, workspace, upstream):
    with pytest.raises(PlayheadError, match=r"get_weather.*command after --"):
        record_and_fix(bench, workspace, upstream, [("get_weather", {"city": "Ostia"})])
