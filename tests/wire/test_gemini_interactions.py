"""Gemini's Interactions API: reading its calls, linking them, and pricing them."""

import json

import pytest
from msgspec.structs import replace

from playhead.analysis.runs import read_run
from playhead.journal.scrub import Scrubber
from playhead.schemas.exchange import Request
from playhead.schemas.messages import MediaPart, Message, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.settings import Config
from playhead.schemas.steps import Usage
from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import detect_api, get_translation
from playhead.wire.responses import parse_response
from playhead.wire.translation.edits import replace_user_text
from playhead.wire.translation.translator import parse_request
from support.builders import START, exchange, recording_of, steps_of
from support.http import as_bytes
from support.interactions_server import (
    ANSWER,
    CALL,
    MODEL,
    OUTPUT,
    TASK,
    THOUGHT,
    TOOL,
    USAGE,
    encode,
    events_of,
    interaction,
    stream_of,
)

API = "gemini-interactions"
PATH = "/v1beta/interactions"
QUESTION = {"model": MODEL, "input": TASK, "tools": [TOOL]}
ASKED = {"type": "user_input", "content": [{"type": "text", "text": TASK}]}
RESULT = {"type": "function_result", "call_id": CALL["id"], "name": "get_weather", "result": {"celsius": 24}}
CALLING = interaction(THOUGHT, CALL, status="requires_action")


def create(request, reply):
    return exchange(request, reply, path=PATH)


def fetch(path, reply, method="GET"):
    return replace(exchange(b"", reply), request=Request(method, PATH + path), upstream="gemini")


def run_of(*exchanges):
    return read_run(recording_of(*exchanges), Config(), START.replace(year=2030))


@pytest.mark.parametrize(
    ("body", "api"), [(QUESTION, API), ({"agent": "deep-research", "input": "x"}, API), ({"agent": "user1"}, None)]
)
def test_a_call_is_recognized_by_its_path_and_its_body(body, api):
    assert detect_api(Request("POST", PATH, (), as_bytes(body))) == api


def test_a_stream_reads_as_the_whole_response_does():
    document = interaction(THOUGHT, OUTPUT, CALL, status="requires_action")
    whole = parse_response(API, as_bytes(document))
    assert whole.message.parts == (
        ThinkingPart("I need the weather.", "c2lnbmVk"),
        TextPart(ANSWER),
        ToolCallPart(CALL["id"], "get_weather", {"city": "Rome"}),
    )
    assert whole.usage == Usage(100, 40, reasoning_tokens=30)
    assert parse_response(API, stream_of(document)) == replace(whole, streamed=True)


def test_a_stream_that_is_cut_or_fails_is_an_error():
    opening = list(events_of(interaction(OUTPUT)))[:-1]
    error = {"event_type": "error", "error": {"code": "resource_exhausted", "message": "Slow down"}}
    cut, failed = steps_of(create(QUESTION, encode(opening)), create(QUESTION, encode([*opening, error])))
    assert (cut.text, cut.error.kind) == (ANSWER, "stream_cut")
    assert (failed.error.kind, failed.error.message) == ("rate_limited", "Slow down")


def test_diagnostics_are_an_error_only_if_the_interaction_failed():
    errors = [{"code": "internal", "message": "A sandbox broke"}]
    assert parse_response(API, as_bytes(interaction(OUTPUT, errors=errors))).error is None
    assert parse_response(API, as_bytes(interaction(status="failed", errors=errors))).error.message == "A sandbox broke"


def test_a_call_that_google_ran_is_not_the_clients():
    response = parse_response(API, as_bytes(interaction(CALL, RESULT, OUTPUT)))
    assert (response.message.calls, response.message.text) == ([], ANSWER)


@pytest.mark.parametrize(
    ("follow_up", "linked_by"),
    [
        ({"input": [RESULT], "previous_interaction_id": "v1_first"}, "state"),
        ({"input": [ASKED, THOUGHT, CALL, RESULT], "store": False}, "history"),
    ],
)
def test_a_tool_loop_is_linked(follow_up, linked_by):
    run = run_of(create(QUESTION, CALLING), create(QUESTION | follow_up, interaction(OUTPUT, id="v1_second")))
    asking, tool, answering = run.steps
    assert (answering.parent, answering.linked_by, run.status) == (asking.id, linked_by, "clean")
    assert json.loads(tool.tool.result) == {"celsius": 24}


def test_a_failed_tool_and_an_incomplete_answer_are_findings():
    follow_up = {"input": [RESULT | {"is_error": True}], "previous_interaction_id": "v1_first"}
    ending = interaction(OUTPUT, id="v1_second", status="incomplete")
    run = run_of(create(QUESTION, CALLING), create(QUESTION | follow_up, ending))
    assert {finding.kind for finding in run.findings} == {"tool_error", "failed_reply"}


def test_thoughts_and_searches_are_priced():
    searched = USAGE | {"grounding_tool_count": [{"type": "google_search", "count": 3}]}
    on_maps = USAGE | {"grounding_tool_count": [{"type": "google_maps", "count": 1}]}
    plain, search, maps = steps_of(
        *(create(QUESTION, interaction(OUTPUT, usage=usage)) for usage in (USAGE, searched, on_maps))
    )
    assert plain.cost_usd == pytest.approx((100 * 0.3 + 40 * 2.5) / 1e6)
    assert search.cost_usd == pytest.approx(plain.cost_usd + 0.035)
    assert (maps.cost_usd, maps.cost_at_least_usd) == (None, plain.cost_usd)


def test_a_background_result_completes_the_call_that_began_it():
    pending = {"id": "v1_first", "status": "in_progress"}
    run = run_of(
        create({"model": MODEL, "input": TASK, "background": True}, pending),
        fetch("/v1_first", pending),
        fetch("/v1_first", interaction(ASKED, OUTPUT)),
    )
    assert (run.steps[0].text, run.usage.input_tokens, run.status) == (ANSWER, 100, "clean")


def test_a_cancelled_background_call_is_not_clean():
    pending = {"id": "v1_first", "status": "in_progress"}
    run = run_of(
        create({"agent": "deep-research", "input": TASK, "background": True}, pending),
        fetch("/v1_first/cancel", pending | {"status": "cancelled"}, "POST"),
    )
    assert (run.steps[0].model, run.steps[0].finish_reason) == ("deep-research", "cancelled")
    assert run.status != "clean"


def test_blocks_of_content_are_the_users():
    image = {"type": "image", "mime_type": "image/png", "data": "AAAA"}
    request = parse_request(API, {"input": [*ASKED["content"], image]}, RequestChanges())
    assert request.messages == (
        Message("user", (TextPart(TASK),)),
        Message("user", (MediaPart("image/png", data="AAAA"),)),
    )


def test_an_edit_of_the_users_text_leaves_the_models_text():
    echo = ASKED | {"type": "model_output"}
    edited = replace_user_text(API, {"input": [ASKED, echo, ASKED]}, TASK, "And Oslo?", nth=2)
    assert [step["content"][0]["text"] for step in edited["input"]] == [TASK, TASK, "And Oslo?"]


@pytest.mark.parametrize(("model", "kinds"), [("gemini-3-pro", ["thought"]), ("gemini-2.5-flash", [])])
def test_another_models_calls_get_a_placeholder_for_their_signature(model, kinds):
    body = get_translation(API).fit_request({"input": [ASKED, CALL, CALL]}, model, (), RequestChanges())
    assert [step["type"] for step in body["input"]] == ["user_input", *kinds, "function_call", "function_call"]


SECRET = "zq81Lm04Xw7Rt5Vb2Nc9"


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"type": "mcp_server", "headers": {"Authorization": f"Bearer {SECRET}"}}]},
        {"tools": [{"type": "retrieval", "exa_ai_search_config": {"api_key": SECRET}}]},
        {"environment": {"network": {"allowlist": [{"domain": "a.example", "transform": [{"x-api-key": SECRET}]}]}}},
    ],
)
def test_a_credential_for_another_service_is_not_recorded(field):
    recorded = Scrubber().scrub_exchange(create(QUESTION | field, interaction(OUTPUT)))
    assert SECRET.encode() not in recorded.request.body
