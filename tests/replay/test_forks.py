"""Forks and mocks under an agent, whose tools are hooked or behind HTTP."""

import asyncio
import dataclasses
import json

import openai
import pytest
from msgspec.structs import replace

import playhead
from playhead.journal.entries import INTERRUPTED
from playhead.replay.diff import diff_of
from playhead.replay.recordings import has_missed, read_ended_run
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, Rules
from support.builders import CHAT, recording_of
from support.http import JSON, fetch
from support.provider import failing, in_turns, question, says
from support.stories import BOOK, WEATHER, Story, trip


@pytest.fixture
def agent(bench, monkeypatch):
    """Runs a tool loop under a plan. `ran` has the tools that really ran."""

    def book_hotel(city):
        ran.append("book_hotel")
        if play.is_broken:
            raise ConnectionError("the booking service is down")
        return "booked"

    def loop(run, task):
        tools = {"book_hotel": playhead.tool(book_hotel)}
        tools["get_weather"] = lambda city: fetch(run.port, "GET", f"/weather/now?q={city}").text
        messages = [{"role": "user", "content": task}]
        with openai.OpenAI(base_url=f"{run.url}/openai", api_key="k") as client:
            while (said := client.chat.completions.create(model="m", messages=messages).choices[0].message).tool_calls:
                messages.append(said)
                for call in said.tool_calls:
                    result = tools[call.function.name](**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return said.content

    def play(recording=None, task="Book", **plan):
        ran.clear()
        provider.seen.clear()
        with bench.agent(recording, **plan) as run:
            monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            try:
                run.said = loop(run, task)
            except Exception as error:
                run.said, run.exit_code = error, 1
        run.ran, run.paid = list(ran), len(provider.seen)
        return run

    ran, play.is_broken = [], False
    provider = play.provider = bench.serve(in_turns(WEATHER, BOOK), "openai")
    bench.serve(lambda request: (200, {}, ran.append("get_weather") or b"warm"), "weather")
    return play


def test_a_mock_goes_live_at_the_miss_and_the_fork_replays_offline(agent):
    run = agent(agent().recording, live_from="miss", mocks='[[mock]]\ntool = "book_hotel"\nresult = "full"')
    assert (run.said, run.ran, run.paid, run.report.verdict, run.report.cause) == ("full", [], 1, "same", None)
    assert [step.source for step in run.report.steps] == ["tape"] * 4 + ["mock", "live"]
    again = agent(run.recording)
    assert (again.said, again.paid, again.report.verdict) == ("full", 0, "same")


def test_offline_a_mock_that_changes_a_request_is_a_miss(agent):
    run = agent(agent().recording, mocks='[[mock]]\ntool = "book_hotel"\nresult = "full"')
    assert (run.report.verdict, run.paid, has_missed(run.recording)) == ("different", 0, True)
    assert "--live-from miss" in str(run.said)


def test_a_miss_before_the_playhead_fails_and_one_at_it_goes_live(agent):
    recording = agent().recording
    assert [
        (one.paid, bool(one.report.misses)) for n in (4, 1) for one in [agent(recording, "Other", live_from=n)]
    ] == [(0, True), (3, False)]
    run = agent(recording, live_from=4)
    assert (run.paid, run.ran, run.report.reason) == (2, [], "same calls, same answer (2 live turns)")


def test_once_live_only_what_the_tape_cannot_answer_runs(agent, bench):
    bench.configure("tools.book_hotel.side_effects = true")
    recording = agent().recording
    agent.provider.answer = in_turns(
        WEATHER, BOOK, BOOK, [("book_hotel", {"city": "Oslo"}), ("get_weather", {"city": "Oslo"})]
    )
    run = agent(recording, live_from=1)
    assert (run.ran, run.report.verdict) == (["book_hotel", "get_weather"], "different")


def test_the_report_says_what_became_of_the_failure(agent):
    healthy = agent().recording
    agent.is_broken = True
    broken = agent().recording
    agent.is_broken = False
    reports = [
        agent(broken, live_from=1).report,
        agent(broken, live_from=5, live_tools=("book_hotel",)).report,
        agent(healthy, live_from="miss", mocks='[[mock]]\ntool = "book_hotel"\nerror = "no"').report,
    ]
    assert [(one.cause, one.exit_status) for one in reports] == [("reproduced", 0), ("gone", 0), ("new", 1)]


def test_an_agent_that_does_nothing_has_not_cured_a_failure(agent, bench):
    agent.is_broken = True
    with bench.agent(agent().recording, live_from="miss") as run:
        pass
    assert (run.report.cause, run.report.exit_status) == (None, 1)


@pytest.mark.parametrize(("kept", "ran", "paid"), [(5, ["book_hotel"], 1), (6, [], 1)])
def test_an_interrupted_run_is_resumed_without_its_side_effects(agent, kept, ran, paid):
    *done, last = list(agent().recording.exchanges())[:kept]
    run = agent(recording_of(*done, replace(last, response=None, fault=INTERRUPTED)), live_from="miss")
    assert (run.said, run.ran, run.paid) == ("booked", ran, paid)


def test_an_http_tool_is_mocked_by_the_models_name_for_it(agent):
    recording = agent().recording
    agent.provider.answer = in_turns([("get_weather", {"city": "Oslo"})])
    run = agent(recording, live_from=1, mocks='[[mock]]\ntool = "get_weather"\nwhen.city = "Oslo"\nerror = "503: fog"')
    assert (run.said, run.ran) == ("503: fog", [])
    assert [call.response.status for call, _ in run.recording.calls()] == [200, 503, 200]


def test_the_sdk_retries_an_injected_fault_into_the_tape(agent):
    run = agent(
        agent().recording,
        mocks="fault = [{ status = 429, nth = 1 }, { cut = true, nth = 3 }, { status = 500, nth = 99 }]",
    )
    assert (run.said, run.report.verdict, run.report.unfired_mocks) == ("booked", "same", ["the fault 500, call 99"])


@dataclasses.dataclass
class Room:
    price: int


def test_a_hooks_mock_has_its_type_its_exception_and_a_delay_that_a_timeout_can_end(bench, monkeypatch):
    @playhead.tool
    async def room():
        return Room(90)

    async def three():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(room(), 0.05)
        with pytest.raises(KeyError):
            await room()
        return await room()

    with bench.agent() as run:
        monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
        asyncio.run(room())
    mocks = """[[mock]]
        tool = "room"
        sequence = [{ result = 0, delay_ms = 3_600_000 }, { error = "x", raises = "KeyError" }, '{"price": 5}']"""
    with bench.agent(run.recording, mocks=mocks) as run:
        monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
        assert asyncio.run(three()) == Room(5)


def test_a_tool_with_no_hook_cannot_be_mocked(bench):
    with (
        pytest.raises(PlayheadError, match=r"@playhead\.tool.*leave out the command"),
        bench.agent(trip(), mocks='mock = [{ tool = "book_hotel", result = "" }]'),
    ):
        pass


def test_a_fork_keeps_to_the_routes_and_limits_and_calls_no_webhook(bench, upstream):
    (story := Story()).talk().says()
    named, inside, hook = bench.serve(says("us"), "openai"), bench.serve(says("eu")), upstream(says(""))
    bench.configure(f"""
        models.eu = {{ upstream = "up", name = "m" }}
        routes = [{{ name = "r", candidates = ["eu"] }}]
        limits.run_steps = 1
        handoff.webhook = "{hook.url}"
    """)
    with bench.agent(story.recording(), live_from="miss") as run:
        assert [fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON).status for _ in range(2)] == [200, 400]
    assert ([len(one.seen) for one in (named, inside, hook)], run.report.cause) == ([0, 1, 0], "new")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "no [[mock]]"),
        ('[[mock]]\ntool = "a"\nreslt = 1', "Did you mean result"),
        ('[[mock]]\ntool = "a"', "does nothing"),
        ('[[mock]]\ntool = "a"\nresult = 1\nerror = "x"', "both result and error"),
        ('[[mock]]\ntool = "a"\nsequence = [{ error = "x", dely_ms = 1 }]', "sequence[1].dely_ms"),
        ('[[mock]]\ntool = "a"\npython = "none.py:f"', "no file"),
        ("[[fault]]\nstatus = 200", "fault[1].status"),
    ],
)
def test_a_wrong_mocks_file_is_refused_with_its_cause(bench, text, said):
    with pytest.raises(PlayheadError) as raised:
        bench.plan(mocks=text or " ")
    assert said in str(raised.value)


def test_an_old_error_hides_no_dead_upstream_and_no_new_crash(agent, bench):
    failing_tool = '[[mock]]\ntool = "get_weather"\nerror = "503: fog"'
    degraded = agent(mocks=failing_tool, recording=agent().recording, live_from="miss").recording
    agent.provider.answer = failing(401)
    assert agent(degraded, live_from=4).report.exit_status == 3
    agent.provider.answer = in_turns(WEATHER, [("no_such_tool", {})])
    assert agent(degraded, live_from=4).report.cause == "new"


def test_what_the_agent_really_does_counts_beside_what_the_model_asks(bench, monkeypatch):
    charge = playhead.tool(lambda amount: "paid", name="charge")
    bench.serve(says("Hi"), "openai")

    def play(recording, *amounts, asks=1, **plan):
        with bench.agent(recording, **plan) as run:
            monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            for _ in range(asks):
                fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON)
            list(map(charge, amounts))
        return run

    recording = play(None, 1).recording
    assert play(recording, 1, live_from=1).report.verdict == "same"
    more = play(recording, 999, live_from="miss")
    assert more.report.reason == "the agent called charge(amount=999), which the recording has not"
    assert play(recording, live_from=1).report.reason == "the agent never called charge(amount=1)"
    assert "no model call" in play(recording, 1, asks=0, model="recorded").report.reason
    assert play(recording, 1, live_from="miss", system="New.").report.verdict == "inconclusive"
    assert play(play(None, asks=2).recording, live_from=1).report.verdict == "different"
    runs = ((read_ended_run(one, Config()), one) for one in (recording, more.recording))
    assert [one.what for one in diff_of(*runs, [], Rules()).partings] == ["deed", "deed"]


def test_a_side_effect_with_a_fresh_id_is_not_had_again(bench):
    talk = (story := Story()).talk("Hello")
    talk.asks(*BOOK)
    story.http("/book", b"booked", {"city": "Rome", "key": "1735084800"}, "POST")
    service = bench.serve(says("again"), "trip")
    bench.configure("tools.book_hotel.side_effects = true")
    with bench.agent(story.recording(), live_from="miss", allow_tools=("book_hotel",)) as run:
        fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON)
        assert fetch(run.port, "POST", "/trip/book", {"city": "Rome", "key": "1735084801"}).text == "booked"
    assert (service.seen, "--ignore" in run.report.notes[0], run.report.changed_calls) == ([], True, [])


def test_a_mock_or_a_live_tool_that_may_not_hold_is_refused(bench):
    bench.configure("tools.refund.side_effects = true")
    for plan, said in (
        ({"mocks": 'mock = [{ tool = "refund", result = "" }]'}, "--allow-tool refund"),
        ({"live_tools": ("book",)}, "no tool of that name"),
    ):
        with pytest.raises(PlayheadError, match=said), bench.agent(trip(), live_from=1, **plan):
            pass


def test_a_conversation_inside_a_tool_that_the_tape_answers_for_is_not_missed(bench, monkeypatch):
    bench.serve(says("A summary"), "openai")

    def play(recording, **plan):
        with bench.agent(recording, **plan) as run:
            monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)

            def ask(text):
                return fetch(run.port, "POST", f"/openai{CHAT}", question(text), JSON).json["choices"][0]["message"]

            playhead.tool(ask)("A long page")
            ask("Well?")
        return run

    fork = play(recording := play(None).recording, model="recorded")
    assert (fork.report.verdict, fork.report.before.calls) == ("same", 1)
    assert diff_of(*((read_ended_run(one, Config()), one) for one in (recording, fork.recording)), [], Rules()).same
    assert play(recording, model="recorded", live_tools=("ask",)).report.turns_agreed == 2


def test_a_live_tool_is_a_miss_and_a_run_with_no_exit_code_may_have_died_too(agent):
    agent.is_broken = True
    served = recording_of(*agent().recording.exchanges())
    agent.is_broken = False
    assert agent(served, live_from="miss").report.cause == "reproduced"
    assert agent(served, live_from="miss", live_tools=("book_hotel",)).report.cause == "gone"


def test_a_refusal_that_the_recording_had_too_is_no_outage(bench):
    (story := Story()).talk("Hello").fails(404, "it is down")
    bench.serve(failing(404), "openai")
    with bench.agent(story.recording(), live_from=1) as run:
        fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON)
    assert run.report.cause == "reproduced"


def test_a_fork_remembers_the_keys_that_only_a_dotenv_file_had(bench):
    (story := Story()).talk("Hello").says()
    bench.serve(says("Hi"), "openai")
    (dotenv := bench.folder / ".env").write_text("SEARCH_API_KEY=dummy-4f9a1c7e2b6d")
    with bench.agent(story.recording(), live_from=1) as fork:
        fetch(fork.port, "POST", f"/openai{CHAT}", question(), JSON)
    dotenv.unlink()
    with bench.agent(fork.recording) as again:
        assert again.env.get("SEARCH_API_KEY") == "playhead-offline-replay"
