"""Findings about replies, calls, crashes, gates and scores."""

import functools

import pytest

from playhead.analysis.reading import requests, steps
from playhead.schemas.config import FindingSettings, ToolSettings
from support.provider import completion
from support.stories import Story, tool

BOOKING = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "nights": {"$ref": "#/$defs/count"}},
    "required": ["city"],
    "$defs": {"count": {"type": "integer", "minimum": 1}},
}
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 9, in %s\n    go()\nRuntimeError: %s\n'


@pytest.mark.parametrize(
    ("path", "reply", "kind"),
    [
        (
            "/chat/completions",
            {"choices": [{"message": {"content": "It was"}, "finish_reason": "length"}]},
            "truncated",
        ),
        ("/v1/messages", {"content": [], "stop_reason": "max_tokens"}, "truncated"),
        ("/m:generateContent", {"candidates": [{"finishReason": "MAX_TOKENS"}]}, "truncated"),
        ("/responses", {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "truncated"),
        ("/chat/completions", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "refusal"),
        ("/chat/completions", {"choices": [{"finish_reason": "content_filter"}]}, "refusal"),
        ("/v1/messages", {"content": [], "stop_reason": "refusal"}, "refusal"),
        ("/m:generateContent", {"promptFeedback": {"blockReason": "SAFETY"}}, "refusal"),
        ("/responses", {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refusal"),
        ("/m:generateContent", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "bad_arguments"),
    ],
)
def test_how_a_reply_ended(path, reply, kind):
    story = Story()
    story.send({}, reply, path=path)
    assert (story.found(), story.run().status) == ([(kind, False)], "degraded")


def test_a_limit_of_one_token_is_meant_to_be_reached():
    story = Story()
    talk = story.talk()
    talk.body["max_tokens"] = 1
    talk.says("A", finish="length")
    assert story.found() == []


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_cut_reply_is_got_over_by_going_on_or_asking_again(goes_on):
    story = Story()
    talk = story.talk()
    talk.says("It was the", finish="length")
    talk.hears("Go on") if goes_on else talk.messages.pop()
    talk.says()
    assert story.found() == [("truncated", True)]


def test_a_request_that_was_too_long_is_got_over_by_a_shorter_one():
    story = Story()
    talk = story.talk()
    talk.uses("read", "a" * 5000, page=1)
    talk.uses("read", "b", page=2)
    talk.fails(400, "too long")
    talk.messages[2] = talk.messages[2] | {"content": "[cleared]"}
    talk.says()
    assert (story.found(), story.run().status) == ([("provider_error", True), ("history_dropped", False)], "recovered")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ('{"city": "Rome"', "book got arguments that are not JSON"),
        ('["Rome"]', "book got arguments that are not a JSON object"),
        ({"town": 7}, 'book(town=7) breaks the tool\'s schema: "city" is a required property'),
        ({"city": "Rome", "nights": 0}, "nights: 0 is less than the minimum of 1"),
    ],
)
def test_malformed_arguments(given, said):
    story = Story()
    talk = story.talk(tools=[tool("book", BOOKING)])
    asker = talk.asks(("book", given))
    talk.gets("Hm")
    talk.says()
    cause = story.run().cause
    assert (cause.kind, cause.class_, cause.tool, cause.step) == ("bad_arguments", "strategy", "book", f"{asker}~1")
    assert cause.message.endswith(said)


@pytest.mark.parametrize(
    ("offered", "given"),
    [
        (
            tool("book", {"type": "OBJECT", "properties": {"city": {"type": "STRING", "nullable": True}}}),
            {"city": None},
        ),
        (tool("book", {"type": 6, "properties": {"n": {"type": 3, "enum": ["1", "2"]}}}), {"n": 2}),
        (tool("book", {"type": "objekt"}), {}),
        (tool("book", {"$ref": "#"}), {}),
        (tool("book", None), {"any": 1}),
        (tool("book", {"properties": {"day": {"type": "string", "format": "date"}}}), {"day": "soon"}),
        (tool("book"), {"city": "\ud83d"}),
        ({"type": "custom", "custom": {"name": "book"}}, "plain text"),
    ],
    ids=["gemini", "gemini-numbers", "wrong-schema", "ring", "no-schema", "format", "half-a-character", "custom"],
)
def test_arguments_that_are_not_malformed(offered, given):
    story = Story()
    talk = story.talk(tools=[offered])
    talk.asks(("book", given))
    talk.gets("ok")
    talk.says()
    assert story.found() == []


def test_a_schema_fetches_nothing_and_its_pattern_cannot_stall(upstream):
    server = upstream(lambda request: (200, {}, {"type": "string"}))
    story = Story()
    slow = {"properties": {"q": {"pattern": "^(a+)+$"}}}
    talk = story.talk(tools=[tool("far", {"$ref": f"{server.url}/schema"}), tool("slow", slow)])
    talk.uses("far")
    talk.uses("slow", q="a" * 5000 + "!")
    talk.says()
    assert ([finding.tool for finding in story.run().findings], server.seen) == (["slow"], [])


def test_an_unknown_tool_names_the_nearest_and_is_got_over_by_that_one():
    story = Story()
    talk = story.talk(tools=["book_hotel", "search"])
    talk.uses("serch", "Error: no such tool")
    talk.uses("book_hotel")
    talk.says()
    assert story.run().cause.message == "the model called serch, which was not offered; the nearest is search"
    talk.hears("Try again")
    talk.uses("search")
    talk.says()
    assert story.found() == [("unknown_tool", True), ("tool_error", True)]


@pytest.mark.parametrize("more", [{"prompt": {"id": "p"}}, {"tools": [{"type": "tool_search"}]}, {"tools": []}])
def test_a_tool_that_the_provider_may_hold_is_not_unknown(more):
    story = Story()
    body = {"input": "Go", "tools": [{"type": "function", "name": "search"}]} | more
    story.send(body, {"output": [{"type": "function_call", "name": "book", "call_id": "1"}]}, path="/responses")
    assert story.run(minutes=0).findings == ()


def test_a_call_is_unanswered_only_once_the_run_is_quiet():
    story = Story()
    story.talk().asks(("book", {"city": "Rome"}), ("pay", {}))
    waiting, quiet = story.run(minutes=9), story.run(minutes=11)
    assert (waiting.status, waiting.cause, waiting.findings, waiting.error_path) == ("running", None, (), ())
    assert (quiet.status, quiet.cause.kind, quiet.cause.tool) == ("incomplete", "unanswered_call", "book")
    assert "answer = true under [tools.book]" in quiet.error_path[-1].text


def test_a_call_that_the_next_request_passes_over():
    story = Story()
    talk = story.talk()
    talk.asks(("book", {"city": "Rome"}), ("book", {"city": "Oslo"}))
    talk.gets("ok")
    talk.says()
    assert (story.found(), story.run().status) == ([("unanswered_call", False)], "degraded")
    talk.hears("And Oslo?")
    talk.uses("book", city="Oslo")
    talk.says()
    assert story.found() == [("unanswered_call", True)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("final_result_Trip", {}),
        ("submit", {}),
        ("Person", {"tool_choice": {"type": "function", "function": {"name": "Person"}}}),
        ("Person", {"tool_choice": "required"}),
    ],
)
def test_a_call_that_is_the_answer_waits_for_nothing(name, options):
    story = Story(tools={"submit": ToolSettings(answer=True)})
    talk = story.talk(tools=[name])
    talk.body |= options
    talk.asks((name, {}))
    run = story.run(minutes=0)
    assert (run.status, run.steps[1].tool.state) == ("clean", "answer")


def test_a_decision_given_as_a_call_is_only_advice_and_a_discarded_reply_nothing():
    story = Story()
    story.talk(system="Route.").asks(("route", {"to": "billing"}))
    desk = story.talk(system="Billing.")
    desk.asks(("refund", {}))
    desk.messages.pop()
    desk.says()
    run = story.run()
    assert (run.status, [(one.tool, one.class_) for one in run.findings]) == ("clean", [("route", "advice")])


def test_a_crash_is_tied_to_the_open_call_in_its_traceback():
    story = Story()
    talk = story.talk()
    talk.uses("search", "Error: nothing found")
    talk.asks(("get_weather", {}), ("book_hotel", {"city": "Rome"}))
    story.exits(1, stderr := TRACEBACK % ("book_hotel", "backend down"))
    run = story.run()
    assert [(one.kind, one.tool) for one in run.findings[1:]] == [
        ("unanswered_call", "book_hotel"),
        ("crash", "book_hotel"),
    ]
    assert (run.status, run.cause.message) == ("failed", 'book_hotel(city="Rome") never returned')
    assert (run.cause.evidence, run.cause.guess) == (stderr, False)


def test_a_crash_among_calls_that_it_does_not_name_is_a_guess():
    story = Story()
    story.talk().asks(("get_weather", {}), ("book_hotel", {}))
    story.exits(137)
    assert story.run().cause.guess


def test_what_led_to_a_crash_is_its_cause():
    malformed, delegating = Story(), Story()
    malformed.talk(tools=[tool("book", BOOKING)]).asks(("book", {"town": "Rome"}))
    delegating.talk().asks(("delegate", {"q": "Find the best season"}))
    delegating.talk("Find the best season").fails(401, "bad key")
    for story in (malformed, delegating):
        story.exits(1, "Error: stopped")
    assert [story.run().cause.kind for story in (malformed, delegating)] == ["bad_arguments", "provider_error"]
    assert delegating.run().error_path[1].text == "delegate, which had started this sub-agent, never returned"


@pytest.mark.parametrize(
    ("first", "status"), [("booked", "degraded"), ("Error: timed out", "degraded"), ("Error: no rooms", "recovered")]
)
def test_a_side_effect_twice(first, status):
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talk = story.talk()
    talk.uses("book", first, city="Rome", nights=2)
    talk.uses("book", "booked it", city="Oslo", nights=2)
    again = talk.uses("book", "booked again", nights=2, city="Rome")
    talk.says()
    run = story.run()
    assert [one.step for one in run.findings if one.kind == "repeated_side_effect"] == [f"{again}~1"]
    assert run.status == status


def test_a_gate_is_got_over_when_it_passes():
    story = Story()
    talk = story.talk()
    first = talk.says("SELEKT 1")
    story.check("sql parses", False, "near SELEKT: syntax error")
    story.check("is polite", True)
    cause = story.run().cause
    assert (cause.kind, cause.gate, cause.step) == ("gate_failed", "sql parses", first)
    talk.hears("Again")
    second = talk.says("SELECT 1")
    story.check("sql parses", True)
    run = story.run()
    assert (run.status, run.findings[0].recovered_by, len(run.gates)) == ("recovered", second, 3)


def test_the_latest_score_of_each_name_counts():
    story = Story()
    story.talk().says("Oslo")
    length = story.run().duration_ms
    story.score(False, note="wrong city")
    story.score(True, name="tone")
    run = story.run()
    assert (run.status, run.passed, run.cause.kind, run.cause.evidence) == (
        "failed",
        False,
        "failed_score",
        "wrong city",
    )
    story.score(True)
    run = story.run()
    assert (run.status, run.passed, run.findings, run.duration_ms) == ("clean", True, (), length)


def test_the_path_of_a_call_leads_through_its_retries_and_fallbacks():
    story = Story()
    talk = story.talk()
    talk.fails(429)
    talk.fails(429)
    talk.body["model"] = "small"
    talk.fails(500, "boom")
    assert [(link.role, link.text) for link in story.run().error_path] == [
        ("cause", "429, slow down"),
        ("retry", "429, slow down"),
        ("fallback", "fell back to small on openai: 500, boom"),
        ("end", "the run ended on a failed call"),
    ]


def test_the_path_of_a_tool_leads_through_its_echo_to_the_answer():
    story = Story()
    talk = story.talk()
    talk.uses("book", "Error: full", city="Rome")
    talk.uses("book", "Error: full", city="Oslo")
    talk.uses("waitlist", "listed")
    talk.says("You are booked!")
    run = story.run()
    assert [(link.role, run.numbers[link.step], link.text) for link in run.error_path] == [
        ("cause", 2, 'book(city="Rome") failed (a guess): Error: full'),
        ("echo", 3, "the model was told the error, and it stayed in the history for 2 more turns"),
        ("retry", 4, 'book(city="Oslo") failed in the same way'),
        ("fallback", 6, "the model turned to another tool: waitlist() returned “listed”"),
        ("end", 7, "the run ended with “You are booked!”"),
    ]


def test_a_long_path_is_folded():
    story = Story()
    talk = story.talk()
    for _ in range(30):
        talk.fails(503)
    assert [link.text for link in story.run().error_path[3:5]] == ["26 more tries", "503, slow down"]


def signature_of(error, name="book", **arguments):
    story = Story()
    talk = story.talk()
    talk.uses(name, error, **arguments)
    talk.send(completion("Sorry"))
    return story.run().cause.signature


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Error: no rooms in Rome for 2 nights", "Error: no rooms in New York for 14 nights"),
        ("Error: req_8Fk2Lq9Z timed out after 30.1s", "Error: req_Zp01xWv7 timed out after 8 s"),
        ("Error: at 2026-12-24T10:00:01Z /tmp/a/b.txt is gone", "Error: at 2027-01-02T23:59:59Z /var/x/y.csv is gone"),
        ("KeyError: 'ann'", "KeyError: 'bob'"),
        ('{"code": 500, "msg": "订单 8812 不存在"}', '{"code": 500, "msg": "订单 17 不存在"}'),
        (TRACEBACK % ("one", "GET https://a.test/1 failed"), TRACEBACK % ("two", "GET https://b.test/x?y failed")),
    ],
)
def test_the_same_failure_has_one_signature(one, other):
    assert signature_of(one, city="Rome") == signature_of(other, city="New York")


def test_other_failures_have_other_signatures():
    errors = ["Error: HTTP 404", "Error: HTTP 503", "Error: full", '{"error": "closed"}', '{"error": "declined"}']
    assert len({*map(signature_of, errors), signature_of("Error: full", "pay")}) == 6


def test_a_new_question_does_not_get_over_a_cut_reply():
    story = Story()
    talk = story.talk("Write an essay")
    talk.says("It was the", finish="length")
    talk.hears("What is the baggage limit?")
    talk.says("4")
    assert story.found() == [("truncated", False)]


def test_the_next_document_does_not_get_over_one_that_was_too_long():
    story = Story()
    story.talk("Check this contract. " * 100 + "a" * 9000).fails(400, "prompt is too long")
    story.talk("Check this contract. " * 100 + "b").says()
    assert story.found() == [("provider_error", False)]


def test_no_credit_is_no_passing_rate_limit():
    broke, limited = Story(), Story()
    broke.talk().send({"error": {"message": "slow down", "code": "insufficient_quota"}}, status=429)
    limited.talk().fails()
    assert [story.run().cause.class_ for story in (broke, limited)] == ["fatal", "retryable"]
    assert broke.run().cause.signature != limited.run().cause.signature


@pytest.mark.parametrize("depth", [2, 7, 40])
def test_a_tree_of_unions_is_judged_without_listing_its_every_error(depth):
    operators = ("add", "sub", "mul", "div")
    term = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in operators), {"type": "number"}]}
    kinds = {name: {"type": "object", "properties": {"left": term, "op": {"const": name}}} for name in operators}
    given = functools.reduce(lambda inner, _: {"left": inner, "op": "div"}, range(depth), "x")
    story = Story()
    story.talk(tools=[tool("calc", {"properties": {"e": term}, "$defs": kinds})]).asks(("calc", {"e": given}))
    assert [one.kind for one in story.run(minutes=0).findings] == ["bad_arguments"] * (depth < 8)


@pytest.mark.parametrize(
    ("name", "nights", "status"),
    [
        ("book", "2", "recovered"),
        ("book", "two", "degraded"),
        ("final_result", "2.5", "degraded"),
        ("final_result", None, "degraded"),
        ("final_result", "2", "recovered"),
    ],
)
def test_a_number_in_quotes_is_got_over_if_the_call_works(name, nights, status):
    story = Story()
    talk = story.talk(tools=[tool(name, BOOKING)])
    talk.asks((name, {"city": "Rome", "nights": nights}))
    if name == "book":
        talk.gets("ok")
        talk.says()
    assert story.run().status == status


def test_a_last_call_may_be_the_answer_where_only_calls_are_allowed():
    story = Story()
    talk = story.talk(tools=["search", tool("Report", BOOKING)])
    talk.body["tool_choice"] = "required"
    talk.uses("search")
    talk.uses("Report", "Error: no city")
    talk.asks(("Report", {"city": "Rome"}))
    assert (story.run().status, story.run().findings[-1].class_) == ("recovered", "advice")
    talk.gets("Noted")
    talk.hears("Now Oslo")
    talk.asks(("search", {}))
    assert story.run().status == "incomplete"
    assert story.run().error_path[-1].text.endswith("after that same call had returned 1 time")


def test_nothing_waits_for_a_call_beside_the_answer():
    story = Story()
    story.talk().asks(("final_result", {}), ("search", {}))
    assert story.run().status == "clean"


def test_a_sub_agents_error_is_got_over_when_its_tool_works_later():
    story = Story()
    lead = story.talk()
    for result in ("Error: it failed", "Spring"):
        lead.asks(("delegate", {"q": f"Find the best season: {result}"}))
        worker = story.talk(f"Find the best season: {result}")
        worker.says() if result == "Spring" else worker.fails(500)
        lead.gets(result)
    lead.says()
    assert story.found() == [("provider_error", True), ("tool_error", True)]


@pytest.mark.parametrize(("stderr", "cause"), [("ZeroDivisionError: x", "crash"), ("APITimeoutError: x", "stream_cut")])
def test_a_call_that_a_crash_cut_off_is_not_its_cause(stderr, cause):
    story = Story()
    story.talk().is_left()
    story.exits(1, stderr)
    assert story.run().cause.kind == cause


def test_a_limit_on_turns_blames_no_tool():
    story = Story()
    story.talk().asks(("search", {}))
    story.exits(1, "agents.exceptions.MaxTurnsExceeded: Max turns (3) exceeded")
    assert (story.run().cause.kind, story.run().cause.tool) == ("crash", None)


def test_a_whole_number_is_the_same_argument_however_it_is_spelled():
    story = Story(tools={"pay": ToolSettings(side_effects=True)})
    talk = story.talk()
    for amount in (100, 100.05, 100.0):
        talk.uses("pay", amount=amount)
    talk.says()
    assert story.found() == [("repeated_side_effect", False)]


def test_a_fault_in_looking_for_findings_costs_nothing_else(monkeypatch):
    for module, function in ((steps, "weight_notes"), (requests, "results_in")):
        monkeypatch.setattr(module, function, lambda *arguments: 1 / 0)
    story = Story(None)
    talk = story.talk()
    talk.uses("search")
    talk.says()
    assert (story.run().model_calls, story.run().status) == (2, "clean")


def test_a_tool_that_has_really_failed_is_no_way_to_answer():
    story = Story()
    talk = story.talk(tools=["search", "book"])
    talk.body["tool_choice"] = "required"
    talk.uses("book", "Error: full")
    talk.uses("book", "Error: no text", city=7)
    talk.asks(("book", {}))
    assert (story.run().status, {recovered for _, recovered in story.found()}) == ("incomplete", {False})


def test_a_crash_is_not_blamed_on_an_earlier_answer_or_on_advice():
    answered, advised = Story(), Story(findings=FindingSettings(advice=("tool_error",)))
    talk = answered.talk(tools=["search", "Invoice"])
    talk.body["tool_choice"] = "required"
    talk.asks(("Invoice", {}))
    answered.talk("Write the mail").says()
    talk = advised.talk()
    talk.uses("book", "Error: full")
    talk.asks(("book", {}))
    for story in (answered, advised):
        story.exits(1, "OSError: down")
    assert [story.run().cause.kind for story in (answered, advised)] == ["crash", "unanswered_call"]
