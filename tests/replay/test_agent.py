"""Replays under a command whose tools are hooked or behind HTTP: forks, mocks and what becomes of a failure."""

import asyncio
import dataclasses
import json
from pathlib import Path

import openai
import pytest
from msgspec.structs import replace

import playhead
from playhead.journal.entries import INTERRUPTED
from playhead.replay.diff import DiffInput, RunDiffer
from playhead.replay.recordings import has_missed, read_ended_run
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, Rules
from support.builders import CHAT, recording_of
from support.http import JSON, fetch
from support.provider import failing, in_turns, question, says
from support.stories import BOOK, WEATHER, Story, trip

HOTEL_IS_FULL = '[[mock]]\ntool = "book_hotel"\nresult = "full"'


class TripAgent:
    """A tool loop on OpenAI's SDK. `book_hotel` is hooked, and `get_weather` calls a service."""

    def __init__(self, bench, monkeypatch):
        self.booking_is_down = False
        self.provider = bench.serve(in_turns(WEATHER, BOOK), "openai")
        self._bench = bench
        self._monkeypatch = monkeypatch
        self._tools_run = []
        bench.serve(self._serve_weather, "weather")

    def record(self):
        return self.replay(None).recording

    def replay(self, recording, task="Book", **options):
        """Return the run, with its `answer` or exception, the `tools_run` for real, and its number of `live_calls`."""
        self._tools_run = []
        self.provider.seen.clear()
        with self._bench.agent(recording, **options) as run:
            self._monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            try:
                run.answer = self._loop(run, task)
            except Exception as error:
                run.answer = error
                run.exit_code = 1
        run.tools_run = self._tools_run
        run.live_calls = len(self.provider.seen)
        return run

    def _serve_weather(self, request):
        self._tools_run.append("get_weather")
        return 200, {}, b"warm"

    def _loop(self, run, task):
        @playhead.tool
        def book_hotel(city):
            self._tools_run.append("book_hotel")
            if self.booking_is_down:
                raise ConnectionError("the booking service is down")
            return "booked"

        def get_weather(city):
            return fetch(run.port, "GET", f"/weather/now?q={city}").text

        tools = {"book_hotel": book_hotel, "get_weather": get_weather}
        messages = [{"role": "user", "content": task}]
        with openai.OpenAI(base_url=f"{run.url}/openai", api_key="k") as client:
            while True:
                message = client.chat.completions.create(model="m", messages=messages).choices[0].message
                if not message.tool_calls:
                    return message.content
                messages.append(message)
                for call in message.tool_calls:
                    result = tools[call.function.name](**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


@pytest.fixture
def agent(bench, monkeypatch):
    return TripAgent(bench, monkeypatch)


@pytest.fixture
def failed_recording(agent):
    """A run that died because the booking service was down. The service is up again."""
    agent.booking_is_down = True
    recording = agent.record()
    agent.booking_is_down = False
    return recording


def ask(run, text="Hello"):
    return fetch(run.port, "POST", f"/openai{CHAT}", question(text), JSON)


def one_question():
    story = Story()
    story.talk("Hello").says()
    return story.recording()


def diff_of(*recordings):
    a, b = (DiffInput(read_ended_run(recording, Config()), recording) for recording in recordings)
    return RunDiffer(a, b, [], Rules()).diff


@pytest.mark.parametrize(
    ("options", "settings"),
    [({"tool_choice": {"type": "function", "function": {"name": "label"}}}, ""), ({}, "tools.label.answer = true")],
    ids=["forced", "configured"],
)
def test_offline_the_arguments_of_an_answer_tool_are_the_text(bench, options, settings):
    story = Story()
    talk = story.talk(tools=["label"])
    talk.body |= options
    talk.asks(("label", {"city": "Rome"}))
    bench.configure(settings)
    with bench.agent(story.recording()) as run:
        fetch(run.port, "POST", f"/openai{CHAT}", story.exchanges[0].request.body, JSON)
    assert run.report.verdict == "same"
    assert run.report.text == run.report.recorded_text == '{"city":"Rome"}'


def test_a_fork_goes_live_after_a_mock_and_then_replays_offline(agent):
    fork = agent.replay(agent.record(), live_from="miss", mocks=HOTEL_IS_FULL)
    assert (fork.answer, fork.tools_run, fork.live_calls) == ("full", [], 1)
    assert (fork.report.verdict, fork.report.cause) == ("same", None)
    assert [step.source for step in fork.report.steps] == ["tape"] * 4 + ["mock", "live"]

    again = agent.replay(fork.recording)
    assert (again.answer, again.live_calls, again.report.verdict) == ("full", 0, "same")


def test_offline_a_mock_that_changes_a_request_causes_a_miss(agent):
    run = agent.replay(agent.record(), mocks=HOTEL_IS_FULL)
    assert (run.report.verdict, run.live_calls) == ("different", 0)
    assert has_missed(run.recording)
    assert "--live-from miss" in str(run.answer)


def test_a_miss_fails_before_the_live_step_and_goes_live_at_it(agent):
    recording = agent.record()

    too_early = agent.replay(recording, "Other", live_from=4)
    assert too_early.live_calls == 0
    assert too_early.report.misses

    at_the_step = agent.replay(recording, "Other", live_from=1)
    assert (at_the_step.live_calls, at_the_step.report.misses) == (3, [])

    unchanged = agent.replay(recording, live_from=4)
    assert (unchanged.live_calls, unchanged.tools_run) == (2, [])
    assert unchanged.report.reason == "the model made the same tool calls and gave the same answer (2 live turns)"


def test_once_live_a_tool_runs_only_if_the_tape_cannot_answer(agent, bench):
    bench.configure("tools.book_hotel.side_effects = true")
    recording = agent.record()
    new_calls = [("book_hotel", {"city": "Oslo"}), ("get_weather", {"city": "Oslo"})]
    agent.provider.answer = in_turns(WEATHER, BOOK, BOOK, new_calls)
    run = agent.replay(recording, live_from=1)
    assert (run.tools_run, run.report.verdict) == (["book_hotel", "get_weather"], "different")


def test_the_report_says_what_became_of_the_failure(agent, failed_recording):
    reproduced = agent.replay(failed_recording, live_from=1).report
    assert (reproduced.cause, reproduced.exit_status) == ("reproduced", 0)

    gone = agent.replay(failed_recording, live_from=5, live_tools=("book_hotel",)).report
    assert (gone.cause, gone.exit_status) == ("gone", 0)

    new = agent.replay(agent.record(), live_from="miss", mocks='[[mock]]\ntool = "book_hotel"\nerror = "no"').report
    assert (new.cause, new.exit_status) == ("new", 1)


def test_an_agent_that_does_nothing_has_not_fixed_a_failure(bench, failed_recording):
    with bench.agent(failed_recording, live_from="miss") as run:
        pass
    assert (run.report.cause, run.report.exit_status) == (None, 1)


def test_a_failure_is_reproduced_although_the_recording_has_no_exit_code(agent, failed_recording):
    without_exit_code = recording_of(*failed_recording.exchanges())
    assert agent.replay(without_exit_code, live_from="miss").report.cause == "reproduced"


def test_the_first_call_of_a_live_tool_counts_as_a_miss(agent, failed_recording):
    without_exit_code = recording_of(*failed_recording.exchanges())
    assert agent.replay(without_exit_code, live_from="miss", live_tools=("book_hotel",)).report.cause == "gone"


def test_an_old_error_hides_neither_a_failing_upstream_nor_a_new_crash(agent):
    failing_tool = '[[mock]]\ntool = "get_weather"\nerror = "503: fog"'
    degraded = agent.replay(agent.record(), mocks=failing_tool, live_from="miss").recording

    agent.provider.answer = failing(401)
    assert agent.replay(degraded, live_from=4).report.exit_status == 3

    agent.provider.answer = in_turns(WEATHER, [("no_such_tool", {})])
    assert agent.replay(degraded, live_from=4).report.cause == "new"


def test_a_provider_error_that_the_recording_had_too_is_reproduced(bench):
    story = Story()
    story.talk("Hello").fails(404, "it is down")
    bench.serve(failing(404), "openai")
    with bench.agent(story.recording(), live_from=1) as run:
        ask(run)
    assert run.report.cause == "reproduced"


@pytest.mark.parametrize(("interrupted_step", "tools_run"), [(5, ["book_hotel"]), (6, [])])
def test_an_interrupted_run_resumes_without_repeating_what_had_ended(agent, interrupted_step, tools_run):
    *ended, last = list(agent.record().exchanges())[:interrupted_step]
    interrupted = recording_of(*ended, replace(last, response=None, fault=INTERRUPTED))
    run = agent.replay(interrupted, live_from="miss")
    assert (run.answer, run.tools_run, run.live_calls) == ("booked", tools_run, 1)


def test_an_http_tool_is_mocked_by_the_models_name_for_it(agent):
    recording = agent.record()
    agent.provider.answer = in_turns([("get_weather", {"city": "Oslo"})])
    mocks = '[[mock]]\ntool = "get_weather"\nwhen.city = "Oslo"\nerror = "503: fog"'
    run = agent.replay(recording, live_from=1, mocks=mocks)
    assert (run.answer, run.tools_run) == ("503: fog", [])
    assert [call.response.status for call, _ in run.recording.calls()] == [200, 503, 200]


def test_the_sdks_retry_after_a_fault_gets_the_recorded_response(agent):
    mocks = "fault = [{ status = 429, nth = 1 }, { cut = true, nth = 3 }, { status = 500, nth = 99 }]"
    run = agent.replay(agent.record(), mocks=mocks)
    assert (run.answer, run.report.verdict) == ("booked", "same")
    assert run.report.unfired_mocks == ["the fault 500, call 99"]


@dataclasses.dataclass
class Room:
    price: int


def test_a_hooked_function_gets_a_mocked_delay_exception_and_typed_result(bench, monkeypatch):
    @playhead.tool
    async def room():
        return Room(90)

    async def call_three_times():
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
        assert asyncio.run(call_three_times()) == Room(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mocks": 'mock = [{ tool = "book_hotel", result = "" }]'}, r"@playhead\.tool.*leave out the command"),
        ({"mocks": 'mock = [{ tool = "refund", result = "" }]', "live_from": 1}, "--allow-tool refund"),
        ({"live_tools": ("book",), "live_from": 1}, "no tool of that name"),
    ],
    ids=["mock of an unhooked tool", "mock of an unseen tool with side effects", "unknown live tool"],
)
def test_a_mock_or_a_live_tool_that_may_not_work_is_refused(bench, options, message):
    bench.configure("tools.refund.side_effects = true")
    with pytest.raises(PlayheadError, match=message), bench.agent(trip(), **options):
        pass


def test_a_fork_obeys_routes_and_limits_and_calls_no_webhook(bench, upstream):
    named_upstream = bench.serve(says("us"), "openai")
    routed_upstream = bench.serve(says("eu"))
    webhook = upstream(says(""))
    bench.configure(f"""
        models.eu = {{ upstream = "up", name = "m" }}
        routes = [{{ name = "r", candidates = ["eu"] }}]
        limits.run_steps = 1
        handoff.webhook = "{webhook.url}"
    """)
    story = Story()
    story.talk().says()
    with bench.agent(story.recording(), live_from="miss") as run:
        assert [ask(run).status, ask(run).status] == [200, 400]
    assert [len(server.seen) for server in (named_upstream, routed_upstream, webhook)] == [0, 1, 0]
    assert run.report.cause == "new"


def test_a_fork_is_judged_by_what_the_agent_really_does_too(bench, monkeypatch):
    charge = playhead.tool(lambda amount: "paid", name="charge")
    bench.serve(says("Hi"), "openai")

    def play(recording, charges=(), questions=1, **options):
        with bench.agent(recording, **options) as run:
            monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)
            for _ in range(questions):
                ask(run)
            for amount in charges:
                charge(amount)
        return run

    recording = play(None, [1]).recording
    assert play(recording, [1], live_from=1).report.verdict == "same"

    overcharged = play(recording, [999], live_from="miss")
    assert overcharged.report.reason == "the agent called charge(amount=999), which is not in the recording"
    assert [found.what for found in diff_of(recording, overcharged.recording).partings] == ["deed", "deed"]

    assert play(recording, live_from=1).report.reason == "the agent never called charge(amount=1)"
    assert "no model call" in play(recording, [1], questions=0, model="recorded").report.reason
    assert play(recording, [1], live_from="miss", system="New.").report.verdict == "inconclusive"

    two_questions = play(None, questions=2).recording
    assert play(two_questions, live_from=1).report.verdict == "different"


def test_a_side_effect_is_not_repeated_because_its_request_has_a_fresh_id(bench):
    story = Story()
    story.talk("Hello").asks(*BOOK)
    story.http("/book", b"booked", {"city": "Rome", "key": "1735084800"}, "POST")
    service = bench.serve(says("again"), "trip")
    bench.configure("tools.book_hotel.side_effects = true")
    with bench.agent(story.recording(), live_from="miss", allow_tools=("book_hotel",)) as run:
        ask(run)
        assert fetch(run.port, "POST", "/trip/book", {"city": "Rome", "key": "1735084801"}).text == "booked"
    assert (service.seen, run.report.changed_calls) == ([], [])
    assert "--ignore" in run.report.notes[0]


def test_a_conversation_inside_a_tool_is_not_expected_if_the_tape_answers_for_the_tool(bench, monkeypatch):
    bench.serve(says("A summary"), "openai")

    def play(recording, **options):
        with bench.agent(recording, **options) as run:
            monkeypatch.setenv("PLAYHEAD_REPLAY", run.url)

            def summarize(text):
                return ask(run, text).json["choices"][0]["message"]

            playhead.tool(summarize)("A long page")
            ask(run, "Well?")
        return run

    recording = play(None).recording
    fork = play(recording, model="recorded")
    assert (fork.report.verdict, fork.report.before.calls) == ("same", 1)
    assert diff_of(recording, fork.recording).same
    assert play(recording, model="recorded", live_tools=("summarize",)).report.turns_agreed == 2


def test_a_fork_remembers_the_keys_that_only_a_dotenv_file_had(bench):
    bench.serve(says("Hi"), "openai")
    dotenv = bench.folder / ".env"
    dotenv.write_text("SEARCH_API_KEY=dummy-4f9a1c7e2b6d")
    with bench.agent(one_question(), live_from=1) as fork:
        ask(fork)
    dotenv.unlink()
    with bench.agent(fork.recording) as again:
        assert again.env.get("SEARCH_API_KEY") == "playhead-offline-replay"


def test_an_offline_command_finds_the_users_turns(bench):
    story = Story()
    talk = story.talk("Hi")
    talk.says("Hello!")
    talk.hears("Thanks")
    talk.says("Bye.")
    with bench.agent(story.recording()) as run:
        turns = Path(run.env["PLAYHEAD_TURNS"])
        assert json.loads(turns.read_text()) == ["Hi", "Thanks"]
    assert not turns.exists()
    assert run.report.answers == []  # the command asked for none of them
