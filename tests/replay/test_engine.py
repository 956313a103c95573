"""A replay with no agent."""

import pytest

from playhead.replay.engine.engine import EngineReplay
from playhead.replay.options import ReplayOptions
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.builders import config_of, exchange, recording_of
from support.http import JSON
from support.provider import completion, failing, in_turns, one_by_one, question, says
from support.replies import RESPONSES, response
from support.stories import BOOK, WEATHER, Story, tool, trip

PARIS = [("book_hotel", {"city": "Paris"})]


def results_in(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "tool"]


def sources(report):
    return "".join(step.source[0] for step in report.steps)


def test_each_call_gets_its_own_result_in_any_order(bench):
    up = bench.serve(in_turns(WEATHER[::-1], BOOK))
    report = bench.engine(trip())
    assert (report.verdict, report.basis, report.text, report.answer_changed) == ("same", "tool_calls", "booked", False)
    assert (results_in(up.seen[-1]), up.seen[-1].json["model"], sources(report)) == (
        ["24C", "18C", "booked"],
        "other",
        "lttltl",
    )
    assert "authorization" not in up.seen[0].headers


@pytest.mark.parametrize(
    ("turns", "verdict", "calls", "said"),
    [
        ([WEATHER], "different", 2, "at step 4"),
        ([BOOK, WEATHER], "different", 3, "at step 1"),
        ([WEATHER, PARIS], "inconclusive", 2, 'book_hotel(city="Paris"), for which there is no recorded result'),
        ([WEATHER[:1], PARIS], "inconclusive", 2, "no recorded result"),
        ([WEATHER] * 9, "different", 6, "at step 4"),
    ],
)
def test_it_goes_on_past_a_difference_but_never_guesses(bench, turns, verdict, calls, said):
    up = bench.serve(in_turns(*turns))
    report = bench.engine(trip())
    assert (report.verdict, len(up.seen), said in report.reason) == (verdict, calls, True)


def test_a_changed_answer_is_in_the_headline_and_side_effects_come_first(bench):
    bench.serve(in_turns(WEATHER, BOOK))
    assert (
        "same calls, answer changed"
        in bench.engine(trip(), mocks='[[mock]]\ntool = "book_hotel"\nresult = "full"').reason
    )
    bench.serve(says("No."))
    bench.configure("tools.book_hotel.side_effects = true")
    assert [one.tool for one in bench.engine(trip()).changed_calls] == ["book_hotel", "get_weather", "get_weather"]


def test_steps_mode_sends_each_recorded_context(bench):
    up = bench.serve(in_turns(WEATHER, PARIS))
    report = bench.engine(trip(), mode="steps")
    assert (report.verdict, report.turns_agreed, report.turns, results_in(up.seen[-1])[-1]) == (
        "different",
        2,
        3,
        "booked",
    )


def test_a_run_that_ends_on_a_call_is_the_same_without_a_result(bench):
    (story := Story()).talk(tools=["book_hotel"]).asks(*BOOK)
    up = bench.serve(in_turns(BOOK))
    assert (bench.engine(story.recording()).verdict, len(up.seen)) == ("same", 1)
    assert bench.engine(story.recording(), mocks='[[mock]]\ntool = "book_hotel"\nresult = "ok"').text == "ok"


@pytest.mark.parametrize(("said", "verdict"), [('{"b": 2,"a":1.0}', "same"), ('{"a": 1}', "different")])
def test_a_run_with_no_call_is_judged_by_its_text(bench, said, verdict):
    (story := Story()).talk().says('{"a": 1, "b": 2}')
    bench.serve(says(said))
    report = bench.engine(story.recording())
    assert (report.basis, report.verdict) == ("text", verdict)


def test_an_answer_tools_arguments_are_the_answer(bench):
    talk = (story := Story()).talk(tools=["book_hotel", "final_answer"])
    talk.uses("book_hotel", city="Rome")
    talk.asks(("final_answer", {"text": "Booked."}))
    bench.serve(in_turns(BOOK, [("final_answer", {"text": "Done."})]))
    report = bench.engine(story.recording())
    assert (report.verdict, report.answer_changed, report.text) == ("same", True, '{"text":"Done."}')


def test_a_chain_is_judged_stage_by_stage_and_only_leaves_the_judge_alone(bench):
    story = Story()
    story.talk("Write").says("A draft", module="writer")
    story.talk("Judge: A draft").says("Good", module="judge")
    up = bench.serve(says("Another draft"))
    assert "each was judged on its recorded input" in bench.engine(story.recording()).notes[0]
    assert up.seen[1].json["messages"][0]["content"] == "Judge: A draft"
    assert (sources(bench.engine(story.recording(), only=("writer",))), len(up.seen)) == ("lt", 3)
    with pytest.raises(PlayheadError, match="Did you mean writer"):
        bench.engine(story.recording(), only=("writr",))


def test_after_a_handoff_the_model_gets_the_prompt_and_tools_that_followed(bench):
    talk = (story := Story()).talk(system="Triage", tools=["to_billing"])
    talk.uses("to_billing")
    talk.system, talk.tools = "Billing", [tool("refund")]
    talk.says("ok")
    up = bench.serve(in_turns([("to_billing", {})]))
    assert bench.engine(story.recording()).verdict == "same"
    assert (up.seen[1].json["messages"][0]["content"], up.seen[1].json["tools"]) == ("Billing", [tool("refund")])


def test_a_prompt_or_a_parameter_is_tried_on_the_recorded_model(bench):
    up = bench.serve(in_turns(WEATHER, BOOK), "openai")
    bench.env["OPENAI_API_KEY"] = "sk-from-the-environment"
    bench.engine(trip(), "recorded", replacements=(("tirps", "tirps and trips"),), parameters={"temperature": 0})
    sent = {(one.json["model"], one.json["messages"][0]["content"], one.json["temperature"]) for one in up.seen}
    assert sent == {("gpt-4o-mini", "You book tirps and trips.", 0)}
    assert up.seen[0].headers["authorization"] == "Bearer sk-from-the-environment"
    with pytest.raises(PlayheadError, match="no request that would be sent has 'trisp'"):
        bench.engine(trip(), "recorded", replacements=(("trisp", "trips"),))


@pytest.mark.parametrize(("live_from", "played"), [(4, "tttlml"), ("miss", "ttttml")])
def test_it_pays_only_from_the_playhead_on(bench, live_from, played):
    bench.serve(in_turns(WEATHER, BOOK))
    report = bench.engine(trip(), live_from=live_from, mocks='[[mock]]\ntool = "book_hotel"\nerror = "full"')
    assert (sources(report), report.text, report.turns) == (played, "full", played.count("l"))


def test_mocks_by_arguments_number_sequence_and_function(bench):
    (bench.folder / "mocks.py").write_text("def book(city):\n    raise LookupError(f'no {city}')")
    up = bench.serve(in_turns(WEATHER, WEATHER, WEATHER, BOOK))
    mocks = """mock = [
        { tool = "get_weather", when = { city = "Rome" }, nth = 2, result = { c = 9 }, delay_ms = 1 },
        { tool = "get_weather", when = { city = "Paris" }, sequence = ["fog", { error = "down" }] },
        { tool = "book_hotel", python = "mocks.py:book" },
        { tool = "refund", result = "never" },
    ]"""
    assert bench.engine(trip(), mocks=mocks).unfired_mocks == ["refund"]
    assert results_in(up.seen[-1]) == ["fog", "24C", "down", '{"c":9}', "down", "24C", "no Rome"]


def test_a_fault_is_retried_and_a_failing_provider_is_inconclusive(bench, monkeypatch):
    monkeypatch.setattr("playhead.replay.engine.client._BACKOFFS", (0, 0))
    bench.serve(in_turns(WEATHER, BOOK))
    report = bench.engine(trip(), mocks="fault = [{ status = 429, nth = 1 }, { cut = true, nth = 2 }]")
    assert (report.verdict, sources(report)[:3]) == ("same", "mml")
    up = bench.serve(failing(503))
    assert (bench.engine(trip()).verdict, len(up.seen)) == ("inconclusive", 3)
    bench.serve(failing(401))
    assert "set api_key_env under [upstreams.up]" in bench.engine(trip()).reason


def test_a_field_that_the_model_refuses_is_given_up_unless_it_is_being_tried(bench):
    recording = recording_of(exchange(question(temperature=0), completion("Hi")))
    refusal = 400, JSON, {"error": {"message": "Unsupported value: 'temperature'"}}
    up = bench.serve(lambda request: refusal if "temperature" in request.json else says("Hi")(request))
    report = bench.engine(recording)
    assert (report.verdict, [one.what for one in report.changes], len(up.seen)) == (
        "same",
        ["temperature, which the model refused"],
        2,
    )
    assert bench.engine(recording, parameters={"temperature": 1}).verdict == "inconclusive"


def test_a_call_that_failed_for_good_may_get_an_answer_elsewhere(bench):
    (story := Story()).talk().fails(400, "the prompt is too long")
    bench.serve(one_by_one(says("It fits here.")))
    assert bench.engine(story.recording()).text == "It fits here."


@pytest.mark.parametrize("path", [".other.test/chat/completions", "/../../chat/completions", "@x/chat/completions"])
def test_a_tape_cannot_choose_where_a_call_goes(bench, path):
    up = bench.serve(says("Hi"))
    with pytest.raises(PlayheadError, match="not sent live"):
        bench.engine(recording_of(exchange(question(), completion("Hi"), path=path)))
    assert up.seen == []


def test_a_run_from_a_local_model_is_not_sent_to_the_provider_by_default(bench):
    config = config_of("", openai={"url": BUILT_IN_UPSTREAMS["openai"]})
    with pytest.raises(PlayheadError, match=r"recorded on 127.0.0.1:1.*--upstream openai=URL"):
        EngineReplay(trip(), ReplayOptions(model="recorded"), bench.surroundings, config)


def test_a_call_that_the_agent_passed_over_does_not_stop_a_later_fork(bench):
    talk = (story := Story()).talk(tools=["get_weather"])
    talk.asks(*WEATHER)
    del talk.messages[-1]["tool_calls"][1]
    talk.gets("18C")
    talk.says("18C")
    bench.serve(in_turns(WEATHER))
    report = bench.engine(story.recording(), live_from=4)
    assert (report.verdict, sources(report)) == ("same", "ttl")


def test_a_background_response_is_asked_for_at_once(bench):
    story, done = Story(), response("Nine.", background=True)
    body = {"model": "gpt-5", "input": "How many?", "background": True}
    story.send(body, done | {"status": "queued", "output": [], "usage": None}, path=RESPONSES)
    story.http(f"{RESPONSES}/{done['id']}", done, upstream="openai")
    up = bench.serve(lambda request: (200, JSON, response("Nine.")))
    report = bench.engine(story.recording())
    assert (report.verdict, report.recorded_text, "background" in up.seen[0].json) == ("same", "Nine.", False)
