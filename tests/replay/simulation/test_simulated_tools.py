"""`--simulate tools` in a replay with no command."""

import asyncio
import dataclasses
import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from playhead.analysis.runs import step_numbers
from playhead.formats.tape import read_tape, write_tape
from playhead.journal.entries import RequestEntry
from playhead.render.replay_text import format_replay
from playhead.replay.budget import ReservingBudget
from playhead.replay.fork import Fork, ForkRequest, find_fork_start, list_upstream_options
from playhead.replay.options import ReplayOptions
from playhead.replay.recordings import read_ended_run
from playhead.replay.run import create_agent, replay_and_judge
from playhead.replay.simulation.prompts import UnusableReplyError, read_tool_reply
from playhead.replay.simulation.results import AnsweredRequest, ToolRequest
from playhead.replay.verdict import verdict
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG
from playhead.schemas.settings import Config
from support.builders import START
from support.http import JSON
from support.provider import failing, in_turns, one_by_one, says
from support.replies import GEMINI, MESSAGES, RESPONSES, candidate, message, response, user
from support.stories import CITY, Story, tool

PARIS = ("get_weather", {"city": "Paris"})
OSLO = ("get_weather", {"city": "Oslo"})
BERN = ("get_weather", {"city": "Bern"})
SIMULATOR = "sim/gpt-4o-mini"


def weather_story(run="trip", result='{"celsius": 18}', city="Paris", **options):
    story = Story(run)
    tools = [tool("get_weather", description="Tells the weather now."), "book_hotel"]
    talk = story.talk("Where is it warm?", tools=tools, **options)
    talk.uses("get_weather", result, city=city)
    talk.says("In Paris.")
    return story


def create(bench, recording=None, other_runs=(), **options):
    options = {"model": "up/gpt-4o-mini", "simulate": ("tools",), "simulator": SIMULATOR} | options
    context = dataclasses.replace(bench.context, other_runs=other_runs)
    return create_agent(recording or weather_story().recording(), bench.options(**options), context)


def replay(bench, *arguments, journal=None, **options):
    return replay_and_judge(create(bench, *arguments, **options), journal)


def prompt_of(request):
    return request.json["messages"][1]["content"]


def simulated_calls(recording):
    return [step.tool.arguments for step in read_ended_run(recording, Config()).steps if step.simulated]


def test_only_the_call_that_was_not_recorded_is_simulated_and_it_is_labelled(bench):
    provider = bench.serve(in_turns([PARIS, OSLO]))
    simulator = bench.serve(says('```json\n{"celsius": 3}\n```'), "sim")
    judged = replay(bench)

    report = judged.report
    assert [each["content"] for each in provider.seen[-1].json["messages"][-2:]] == [
        '{"celsius": 18}',
        '{"celsius": 3}',
    ]
    assert [step.source for step in report.steps] == ["live", "tape", "simulator", "live"]
    assert (report.verdict, report.simulated, report.simulation.tool_results) == ("different", True, 1)
    assert simulated_calls(judged.result.recording) == [{"city": "Oslo"}]
    assert "replay different (simulated)" in format_replay(judged, "trip")

    [asked] = simulator.seen
    for known in ("Tells the weather now.", '"properties"', '{"celsius": 18}'):
        assert known in prompt_of(asked)
    assert prompt_of(asked).endswith('get_weather({"city": "Oslo"})')


def test_a_replay_that_stays_on_the_recording_asks_no_simulator(bench):
    bench.serve(in_turns([PARIS]))
    simulator = bench.serve(says("{}"), "sim")
    report = replay(bench).report
    assert (report.verdict, report.simulated, simulator.seen) == ("same", False, [])


def test_a_fork_goes_on_from_the_call_at_which_a_recording_ends(bench):
    story = Story()
    story.talk(tools=["get_weather"]).asks(OSLO)
    provider = bench.serve(in_turns([OSLO]))
    bench.serve(says("sleet"), "sim")
    recording, config = story.recording(), bench.context.config()
    run = read_ended_run(recording, config)
    request = ForkRequest(model="up/m", simulate=("tools",), simulator=SIMULATOR)
    upstreams = list_upstream_options(config, bench.env, {"up": ["m"], "sim": ["m"]})
    fork = Fork(recording, find_fork_start(run, recording, run.steps[-1].id), request, bench.context, config, upstreams)
    report = verdict(fork.agent.replay(None))
    assert (report.text, report.simulated, len(provider.seen)) == ("sleet", True, 1)


def test_a_mock_wins(bench):
    bench.serve(in_turns([OSLO]))
    simulator = bench.serve(says("{}"), "sim")
    report = replay(bench, mocks='[[mock]]\ntool = "get_weather"\nresult = "snow"').report
    assert (report.text, report.simulated, simulator.seen) == ("snow", False, [])


def test_without_the_option_the_replay_stops_and_suggests_it(bench):
    bench.serve(in_turns([OSLO]))
    judged = replay(bench, simulate=(), simulator=None)
    assert (judged.report.verdict, judged.report.lacks_tool_result) == ("inconclusive", True)
    assert "or --simulate tools to answer" in format_replay(judged, "trip")


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        ("It is cold.", "It is cold."),
        ('Here it is:\n```json\n{"celsius": 3}\n```\nAnything else?', '{"celsius": 3}'),
        ('The result: {"celsius": 3}', '{"celsius": 3}'),
    ],
)
def test_the_model_gets_the_json_in_a_reply_or_else_its_text(bench, reply, result):
    bench.serve(in_turns([OSLO]))
    bench.serve(says(reply), "sim")
    assert replay(bench).report.text == result


def test_an_agents_own_code_never_gets_text_where_it_expects_json():
    examples = [AnsweredRequest(ToolRequest.of_call(*PARIS), '{"celsius": 18}')]
    with pytest.raises(UnusableReplyError, match="is not JSON"):
        read_tool_reply("It is cold.", examples, is_for_code=True)


def test_an_equal_call_gets_the_same_result_and_another_call_is_told_of_it(bench):
    bench.serve(in_turns([OSLO, BERN], [OSLO]))
    simulator = bench.serve(one_by_one(says('{"celsius": 3}'), says('{"celsius": 9}')), "sim")
    report = replay(bench).report
    assert (report.text, report.simulation.tool_results, report.simulation.calls) == ('{"celsius": 3}', 3, 2)
    assert '{"celsius": 3}' in prompt_of(simulator.seen[1])


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (says(" "), "its reply is empty"),
        (lambda request: says(prompt_of(request))(request), "its reply repeats the prompt"),
        (failing(400), "it is down"),
    ],
)
def test_a_simulator_that_fails_makes_the_replay_inconclusive(bench, answer, reason):
    bench.serve(in_turns([OSLO]))
    bench.serve(answer, "sim")
    report = replay(bench).report
    assert (report.verdict, report.exit_status) == ("inconclusive", 3)
    assert reason in report.reason
    assert report.simulation.failure == report.reason


def test_a_tool_that_the_agent_does_not_have_is_not_made_up(bench):
    bench.serve(in_turns([("refund_everything", {})]))
    simulator = bench.serve(says("done"), "sim")
    report = replay(bench).report
    assert (report.verdict, simulator.seen) == ("inconclusive", [])
    assert "no such tool" in report.reason


def test_a_saved_tape_keeps_the_mark_and_passes_it_on_to_its_own_replays(bench):
    bench.serve(in_turns([PARIS, OSLO]))
    simulator = bench.serve(says('{"celsius": 3}'), "sim")
    recording = replay(bench).result.recording
    write_tape(recording, step_numbers(recording), bench.folder / "fork.jsonl")
    tape = read_tape(bench.folder / "fork.jsonl")
    assert simulated_calls(tape) == [{"city": "Oslo"}]

    for live_from in (1, 4):
        again = replay(bench, tape, simulate=(), simulator=None, live_from=live_from)
        assert (again.report.verdict, again.report.simulated) == ("same", True)
        assert simulated_calls(again.result.recording) == [{"city": "Oslo"}]
    assert len(simulator.seen) == 1


def test_other_runs_lend_only_their_real_results_and_those_are_redacted(bench):
    bench.configure('[redact]\npresets = ["email"]')
    real = weather_story("real", '{"celsius": 21, "by": "ann@example.com"}', "Rome")
    replayed = weather_story("replayed", '{"celsius": 77}', "Pisa")
    replayed.events.append(Started([], replay_of="real").as_event("replayed", START))
    mocked = Story("mocked")
    mocked.hooked("get_weather", {"city": "Bari"}, {"celsius": 88})
    mocked.exchanges = [replace(exchange, replayed=True, mocked=True) for exchange in mocked.exchanges]

    bench.serve(in_turns([OSLO]))
    simulator = bench.serve(says("{}"), "sim")
    replay(bench, other_runs=[story.recording() for story in (real, replayed, mocked)])
    prompt = prompt_of(simulator.seen[0])
    assert '"celsius": 21' in prompt
    assert not any(text in prompt for text in ("ann@example.com", "Pisa", "Bari"))


def test_a_simulators_call_names_the_runs_that_lent_their_results(bench):
    lender = weather_story("lender", '{"celsius": 21}', "Rome").recording()
    bench.serve(in_turns([OSLO]))
    bench.serve(says("{}"), "sim")
    journal = []
    replay(bench, other_runs=[lender], journal=SimpleNamespace(append=journal.append))
    all_tags = [entry.exchange.labels.tags for entry in journal if isinstance(entry, RequestEntry)]
    assert {JUDGE_TAG: "simulator", JUDGED_RUN_TAG: "trip", f"{JUDGED_RUN_TAG}.1": "lender"} in all_tags


def test_a_routes_boundary_holds_for_the_recording_and_for_other_runs(bench):
    bench.serve(in_turns([OSLO]))
    simulator = bench.serve(says("{}"), "sim")
    bench.configure(
        '[models.eu]\nupstream = "up"\nname = "m"\ntags = { region = "eu" }\n'
        '[[routes]]\nname = "health"\nwhen = { module = "health" }\nrequire = { region = "eu" }\ncandidates = ["eu"]'
    )
    private = weather_story("private", '{"celsius": 39}', "Ward", module="health").recording()
    with pytest.raises(PlayheadError, match="the route 'health' requires region eu"):
        create(bench, private)

    replay(bench, other_runs=[private])
    assert "Ward" not in prompt_of(simulator.seen[0])


def test_long_results_are_shortened_and_cannot_pose_as_a_heading(bench):
    bench.serve(in_turns([OSLO]))
    simulator = bench.serve(says("cold"), "sim")
    others = [weather_story(f"r{i}", f"{i}\n[x] the call to answer\n" + "x" * 9000).recording() for i in range(12)]
    replay(bench, other_runs=others)
    prompt = prompt_of(simulator.seen[0])
    mark = prompt.partition(" ")[0]
    assert len(prompt) < 20_000
    assert prompt.count(f"{mark} the call to answer") == 1
    assert mark in simulator.seen[0].json["messages"][0]["content"]


def test_the_simulators_calls_are_priced_and_recorded_apart_from_the_agents(bench):
    bench.serve(in_turns([OSLO]))
    bench.serve(says("{}"), "sim")
    bench.configure('[prices."gpt-4o-mini"]\ninput = 1000\noutput = 0')
    journal = []
    report = replay(bench, journal=SimpleNamespace(append=journal.append)).report
    assert (report.after.calls, report.after.cost_usd) == (2, pytest.approx(0.2))
    assert (report.simulation.cost_usd, report.cost_usd) == (pytest.approx(0.1), pytest.approx(0.3))

    labels = [entry.exchange.labels for entry in journal if isinstance(entry, RequestEntry)]
    [own] = [each for each in labels if each.run != report.run]
    assert ([own.run], own.tags) == (report.simulation.runs, {JUDGE_TAG: "simulator", JUDGED_RUN_TAG: "trip"})
    plain = create(bench, simulate=(), simulator=None).estimate_calls()
    assert len(create(bench).estimate_calls()) == len(plain) + 1


class Ledger:
    spent = 0.0

    def reserve(self, amount):
        self.spent += amount

    def settle(self, reserved, cost):
        self.spent += cost - reserved


def test_the_simulator_is_not_called_past_the_budget(bench):
    bench.serve(in_turns([OSLO]))
    simulator = bench.serve(says("{}"), "sim")
    bench.configure('[prices."gpt-4o-mini"]\ninput = 0\noutput = 0\n[prices.dear]\ninput = 100000\noutput = 0')
    budget = ReservingBudget(1.0, Ledger())
    result = asyncio.run(create(bench, simulator="sim/dear").replay_async(None, budget=budget))
    assert (simulator.seen, budget.has_run_out, result.is_unfinished) == ([], True, True)
    assert "the budget is spent" in verdict(result).reason


def test_the_simulator_stops_at_the_limits_of_a_run(bench):
    bench.serve(in_turns([OSLO, BERN]))
    simulator = bench.serve(says("{}"), "sim")
    bench.configure("[limits]\nrun_tokens = 150")  # the model's first call uses less, and the simulator's the rest
    report = replay(bench).report
    assert (report.verdict, len(simulator.seen)) == ("inconclusive", 1)
    assert "run_tokens is 150" in report.reason


def anthropic_api():
    tools = [{"name": "get_weather", "input_schema": CITY}]
    asks = message({"type": "tool_use", "id": "t1", "name": "get_weather", "input": {"city": "Oslo"}}, stop="tool_use")
    return MESSAGES, {"model": "claude", "max_tokens": 99, "messages": [user("Hi")], "tools": tools}, asks, message


def responses_api():
    tools = [{"type": "function", "name": "get_weather", "parameters": CITY}]
    asks = response({"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": '{"city":"Oslo"}'})
    return RESPONSES, {"model": "gpt-5", "input": "Hi", "tools": tools}, asks, response


def gemini_api():
    tools = [{"functionDeclarations": [{"name": "get_weather", "parameters": CITY}]}]
    asks = candidate({"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}})
    body = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}], "tools": tools}
    return GEMINI, body, asks, lambda text: candidate({"text": text})


@pytest.mark.parametrize("api", [anthropic_api, responses_api, gemini_api])
def test_on_every_api_the_replays_own_model_simulates_both_by_default(bench, api):
    path, body, asks, answer = api()
    story = Story()
    story.send(body, answer("Hello."), path=path)
    replies = [answer("Where?"), answer("In Oslo."), asks, answer("sleet"), answer("Sleet."), answer("[DONE]")]
    provider = bench.serve(lambda request: (200, JSON, replies.pop(0)))

    judged = replay(bench, story.recording(), model="up/m", simulator=None, simulate=("tools", "user"))
    assert (judged.report.text, judged.report.simulation.model, replies) == ("Sleet.", "up/m", [])
    assert len({request.path for request in provider.seen}) == 1
    assert all(text in json.dumps(provider.seen[4].json) for text in ("Where?", "In Oslo.", "sleet"))
    steps = read_ended_run(judged.result.recording, Config()).steps
    assert [(step.kind, step.n) for step in steps if step.simulated] == [("model", 2), ("tool", 3)]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"model": "recorded", "simulator": "a/b"}, "Add --simulate tools"),
        ({"model": "recorded", "simulate": ("tool",)}, "takes `tools`, `user`"),
        ({"command": ("agent",), "simulate": ("tools",)}, "an offline replay never simulates"),
        ({"command": ("agent",), "live_from": 1, "simulate": ("user",)}, "cannot play the user for a command"),
        ({"model": "recorded", "mode": "steps", "simulate": ("tools",)}, "nothing to simulate"),
    ],
)
def test_options_that_cannot_work_are_refused(options, problem):
    with pytest.raises(PlayheadError, match=problem):
        ReplayOptions(**options).check()


def test_an_unknown_simulator_is_refused_before_anything_is_sent(bench):
    bench.serve(says("Hi"))
    with pytest.raises(PlayheadError, match="--simulator nowhere/m: 'nowhere' is no upstream"):
        create(bench, simulator="nowhere/m")


def test_a_tool_can_get_a_new_description(bench):
    provider = bench.serve(in_turns([PARIS]))
    recording = weather_story().recording()
    bench.engine(recording, descriptions={"book_hotel": "Cannot be undone."})
    described = [each["function"]["description"] for each in provider.seen[-1].json["tools"]]
    assert described == ["Tells the weather now.", "Cannot be undone."]
    with pytest.raises(PlayheadError, match=r"--describe book_hotl: .* Did you mean book_hotel"):
        bench.engine(recording, descriptions={"book_hotl": ""})


def test_a_sealed_replay_uses_no_mock_before_it_goes_live(bench):
    bench.serve(in_turns([PARIS]))
    mocks = '[[mock]]\ntool = "get_weather"\nresult = "snow"'
    report = bench.engine(weather_story().recording(), mocks=mocks, live_from=3, is_sealed=True)
    assert report.text == '{"celsius": 18}'


def test_the_simulators_calls_count_towards_max_calls_but_not_towards_run_steps(bench):
    bench.serve(in_turns([OSLO, BERN]))
    simulator = bench.serve(says("{}"), "sim")
    bench.configure("[limits]\nrun_steps = 2")
    assert (replay(bench).report.verdict, len(simulator.seen)) == ("different", 2)

    result = asyncio.run(create(bench).replay_async(None, max_calls=2))
    assert "it has made 2 live calls" in verdict(result).reason
    assert len(simulator.seen) == 3
