"""Replays with no command, in which the engine plays the agent's part."""

import pytest

from playhead.replay.engine.engine import EngineAgent
from playhead.replay.options import ReplayOptions
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.builders import config_of, exchange, recording_of
from support.http import JSON
from support.provider import completion, failing, in_turns, one_by_one, question, says
from support.replies import RESPONSES, response
from support.stories import BOOK, WEATHER, Story, tool, trip

PARIS = [("book_hotel", {"city": "Paris"})]


def tool_results_in(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "tool"]


def sources(report):
    """Return one letter for each step: l for live, m for mock, and t for tape."""
    return "".join(step.source[0] for step in report.steps)


def test_each_call_gets_its_own_result_in_any_order(bench):
    provider = bench.serve(in_turns(WEATHER[::-1], BOOK))
    report = bench.engine(trip())
    assert (report.verdict, report.basis, report.text, report.answer_changed) == ("same", "tool_calls", "booked", False)
    assert sources(report) == "lttltl"
    assert tool_results_in(provider.seen[-1]) == ["24C", "18C", "booked"]
    assert provider.seen[-1].json["model"] == "other"
    assert "authorization" not in provider.seen[0].headers


@pytest.mark.parametrize(
    ("turns", "verdict", "calls", "reason"),
    [
        ([WEATHER], "different", 2, "at step 4"),
        ([BOOK, WEATHER], "different", 3, "at step 1"),
        ([WEATHER, PARIS], "inconclusive", 2, 'book_hotel(city="Paris"), for which there is no recorded result'),
        ([WEATHER[:1], PARIS], "inconclusive", 2, "no recorded result"),
        ([WEATHER] * 9, "different", 6, "at step 4"),
    ],
)
def test_the_engine_goes_on_past_a_difference_but_never_guesses_a_result(bench, turns, verdict, calls, reason):
    provider = bench.serve(in_turns(*turns))
    report = bench.engine(trip())
    assert (report.verdict, len(provider.seen)) == (verdict, calls)
    assert reason in report.reason


@pytest.mark.parametrize(("limit", "calls"), [("run_steps = 2", 2), ("run_tokens = 1", 1)])
def test_the_engine_stops_at_the_limits_of_a_run(bench, limit, calls):
    provider = bench.serve(in_turns(*[WEATHER] * 9))
    bench.configure(f"[limits]\n{limit}")
    report = bench.engine(trip())
    assert (report.verdict, len(provider.seen)) == ("inconclusive", calls)
    assert limit.replace("=", "is") in report.reason


def test_the_reason_says_that_the_answer_changed(bench):
    bench.serve(in_turns(WEATHER, BOOK))
    report = bench.engine(trip(), mocks='[[mock]]\ntool = "book_hotel"\nresult = "full"')
    assert "the same tool calls, but its answer changed" in report.reason


def test_changed_calls_with_side_effects_come_first(bench):
    bench.serve(says("No."))
    bench.configure("tools.book_hotel.side_effects = true")
    assert [call.tool for call in bench.engine(trip()).changed_calls] == ["book_hotel", "get_weather", "get_weather"]


def test_steps_mode_sends_each_recorded_request(bench):
    provider = bench.serve(in_turns(WEATHER, PARIS))
    report = bench.engine(trip(), mode="steps")
    assert (report.verdict, report.turns_agreed, report.turns) == ("different", 2, 3)
    assert tool_results_in(provider.seen[-1])[-1] == "booked"


def test_a_run_that_ends_on_a_call_needs_no_result_and_goes_on_with_a_mock(bench):
    story = Story()
    story.talk(tools=["book_hotel"]).asks(*BOOK)
    provider = bench.serve(in_turns(BOOK))
    assert bench.engine(story.recording()).verdict == "same"
    assert len(provider.seen) == 1
    assert bench.engine(story.recording(), mocks='[[mock]]\ntool = "book_hotel"\nresult = "ok"').text == "ok"


@pytest.mark.parametrize(("answer", "verdict"), [('{"b": 2,"a":1.0}', "same"), ('{"a": 1}', "different")])
def test_a_run_with_no_tool_call_is_judged_by_its_text(bench, answer, verdict):
    story = Story()
    story.talk().says('{"a": 1, "b": 2}')
    bench.serve(says(answer))
    report = bench.engine(story.recording())
    assert (report.basis, report.verdict) == ("text", verdict)


def test_the_arguments_of_an_answer_tool_are_the_answer(bench):
    story = Story()
    talk = story.talk(tools=["book_hotel", "final_answer"])
    talk.uses("book_hotel", city="Rome")
    talk.asks(("final_answer", {"text": "Booked."}))
    bench.serve(in_turns(BOOK, [("final_answer", {"text": "Done."})]))
    report = bench.engine(story.recording())
    assert (report.verdict, report.answer_changed, report.text) == ("same", True, '{"text":"Done."}')


def writer_and_judge():
    story = Story()
    story.talk("Write").says("A draft", module="writer")
    story.talk("Judge: A draft").says("Good", module="judge")
    return story.recording()


def test_each_stage_of_a_chain_gets_its_recorded_input(bench):
    provider = bench.serve(says("Another draft"))
    assert "each was judged on its recorded input" in bench.engine(writer_and_judge()).notes[0]
    assert provider.seen[1].json["messages"][0]["content"] == "Judge: A draft"


def test_only_sends_the_selected_module_live(bench):
    provider = bench.serve(says("Another draft"))
    assert sources(bench.engine(writer_and_judge(), only=("writer",))) == "lt"
    assert len(provider.seen) == 1
    with pytest.raises(PlayheadError, match="Did you mean writer"):
        bench.engine(writer_and_judge(), only=("writr",))


def test_after_an_agent_transfer_the_model_gets_the_new_prompt_and_tools(bench):
    story = Story()
    talk = story.talk(system="Triage", tools=["to_billing"])
    talk.uses("to_billing")
    talk.system = "Billing"
    talk.tools = [tool("refund")]
    talk.says("ok")
    provider = bench.serve(in_turns([("to_billing", {})]))
    assert bench.engine(story.recording()).verdict == "same"
    second_request = provider.seen[1].json
    assert (second_request["messages"][0]["content"], second_request["tools"]) == ("Billing", [tool("refund")])


def test_a_prompt_or_a_parameter_is_tried_on_the_recorded_model(bench):
    provider = bench.serve(in_turns(WEATHER, BOOK), "openai")
    bench.env["OPENAI_API_KEY"] = "sk-from-the-environment"
    bench.engine(trip(), "recorded", replacements=(("tirps", "tirps and trips"),), parameters={"temperature": 0})

    bodies = [request.json for request in provider.seen]
    sent = {(body["model"], body["messages"][0]["content"], body["temperature"]) for body in bodies}
    assert sent == {("gpt-4o-mini", "You book tirps and trips.", 0)}
    assert provider.seen[0].headers["authorization"] == "Bearer sk-from-the-environment"
    with pytest.raises(PlayheadError, match="no request that would be sent has 'trisp'"):
        bench.engine(trip(), "recorded", replacements=(("trisp", "trips"),))


@pytest.mark.parametrize(("live_from", "expected"), [(4, "tttlml"), ("miss", "ttttml")])
def test_the_tape_answers_until_the_replay_goes_live(bench, live_from, expected):
    bench.serve(in_turns(WEATHER, BOOK))
    report = bench.engine(trip(), live_from=live_from, mocks='[[mock]]\ntool = "book_hotel"\nerror = "full"')
    assert (sources(report), report.text, report.turns) == (expected, "full", expected.count("l"))


def test_mocks_work_by_arguments_number_sequence_and_function(bench):
    (bench.folder / "mocks.py").write_text("def book(city):\n    raise LookupError(f'no {city}')")
    provider = bench.serve(in_turns(WEATHER, WEATHER, WEATHER, BOOK))
    mocks = """mock = [
        { tool = "get_weather", when = { city = "Rome" }, nth = 2, result = { c = 9 }, delay_ms = 1 },
        { tool = "get_weather", when = { city = "Paris" }, sequence = ["fog", { error = "down" }] },
        { tool = "book_hotel", python = "mocks.py:book" },
        { tool = "refund", result = "never" },
    ]"""
    assert bench.engine(trip(), mocks=mocks).unfired_mocks == ["refund"]
    assert tool_results_in(provider.seen[-1]) == ["fog", "24C", "down", '{"c":9}', "down", "24C", "no Rome"]


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("playhead.replay.engine.client._BACKOFF_SECONDS", (0, 0))


def test_a_fault_is_retried(bench, no_backoff):
    bench.serve(in_turns(WEATHER, BOOK))
    report = bench.engine(trip(), mocks="fault = [{ status = 429, nth = 1 }, { cut = true, nth = 2 }]")
    assert (report.verdict, sources(report)[:3]) == ("same", "mml")


def test_a_provider_that_fails_three_times_is_inconclusive(bench, no_backoff):
    provider = bench.serve(failing(503))
    assert bench.engine(trip()).verdict == "inconclusive"
    assert len(provider.seen) == 3


def test_a_401_without_a_key_says_how_to_give_one(bench):
    bench.serve(failing(401))
    assert "set api_key_env under [upstreams.up]" in bench.engine(trip()).reason


def test_a_parameter_that_the_model_refuses_is_dropped_unless_the_user_set_it(bench):
    def refuse_temperature(request):
        if "temperature" in request.json:
            return 400, JSON, {"error": {"message": "Unsupported value: 'temperature'"}}
        return says("Hi")(request)

    recording = recording_of(exchange(question(temperature=0), completion("Hi")))
    provider = bench.serve(refuse_temperature)
    report = bench.engine(recording)
    assert (report.verdict, len(provider.seen)) == ("same", 2)
    assert [change.what for change in report.changes] == ["temperature, which the model refused"]
    assert bench.engine(recording, parameters={"temperature": 1}).verdict == "inconclusive"


def test_a_call_that_failed_for_good_is_sent_to_the_other_model(bench):
    story = Story()
    story.talk().fails(400, "the prompt is too long")
    bench.serve(one_by_one(says("It fits here.")))
    assert bench.engine(story.recording()).text == "It fits here."


@pytest.mark.parametrize("path", [".other.test/chat/completions", "/../../chat/completions", "@x/chat/completions"])
def test_a_tape_cannot_choose_where_a_call_goes(bench, path):
    provider = bench.serve(says("Hi"))
    with pytest.raises(PlayheadError, match="not safe to send"):
        bench.engine(recording_of(exchange(question(), completion("Hi"), path=path)))
    assert provider.seen == []


def test_a_run_from_a_local_model_is_not_sent_to_the_provider_by_default(bench):
    config = config_of("", openai={"url": BUILT_IN_UPSTREAMS["openai"]})
    with pytest.raises(PlayheadError, match=r"recorded on 127.0.0.1:1.*--upstream openai=URL"):
        EngineAgent(trip(), ReplayOptions(model="recorded"), bench.context, config)


def test_a_call_that_the_agent_skipped_does_not_stop_a_later_fork(bench):
    story = Story()
    talk = story.talk(tools=["get_weather"])
    talk.asks(*WEATHER)
    del talk.messages[-1]["tool_calls"][1]
    talk.gets("18C")
    talk.says("18C")
    bench.serve(in_turns(WEATHER))
    report = bench.engine(story.recording(), live_from=4)
    assert (report.verdict, sources(report)) == ("same", "ttl")


def test_a_background_request_is_sent_in_the_foreground(bench):
    story = Story()
    finished = response("Nine.", background=True)
    queued = finished | {"status": "queued", "output": [], "usage": None}
    story.send({"model": "gpt-5", "input": "How many?", "background": True}, queued, path=RESPONSES)
    story.http(f"{RESPONSES}/{finished['id']}", finished, upstream="openai")
    provider = bench.serve(lambda request: (200, JSON, response("Nine.")))
    report = bench.engine(story.recording())
    assert (report.verdict, report.recorded_text) == ("same", "Nine.")
    assert "background" not in provider.seen[0].json
