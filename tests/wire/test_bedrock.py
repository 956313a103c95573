"""Reading, redacting and writing Bedrock's calls. botocore's own parser checks the frames that Playhead writes."""

import json
from urllib.parse import quote

import pytest
from botocore.eventstream import EventStreamBuffer
from botocore.session import Session
from botocore.validate import validate_parameters
from hypothesis import given
from hypothesis import strategies as st

from playhead.formats.pieces import split_body
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.schemas.exchange import Request, Response
from playhead.schemas.marks import REDACTED
from playhead.schemas.messages import TextPart, ThinkingPart
from playhead.schemas.settings import RedactSettings
from playhead.wire import frames
from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import detect_api, get_provider, get_translation
from playhead.wire.requests import PromptReader
from playhead.wire.responses import StreamState, parse_response, probe_response
from playhead.wire.translation import edits
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import Translator
from support.bedrock import CLAUDE, USAGE, claude_frames, claude_message, converse_frames, frame
from support.builders import exchange, steps_of

ARN = "arn:aws:bedrock:us-east-1:123456789012"
QUESTION = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
TOOLS = {"tools": [{"toolSpec": {"name": "book", "description": "Old", "inputSchema": {"json": {"type": "object"}}}}]}
ANSWERED = {"output": {"message": {"content": [{"text": "Hello"}]}}, "stopReason": "end_turn", "usage": USAGE}


def path_of(model, operation="converse"):
    return f"/model/{quote(model, safe='')}/{operation}"


def converse_text(*texts):
    return converse_frames(*({"text": text} for text in texts))


def claude_text(*texts):
    return claude_frames({"type": "text", "text": ""}, *({"type": "text_delta", "text": text} for text in texts))


def check_frames(body):
    """Return the messages of a stream. botocore raises if a checksum is wrong."""
    buffer = EventStreamBuffer()
    buffer.add_data(body)
    return list(buffer)


@pytest.mark.parametrize(
    ("path", "api"),
    [
        (path_of("meta.llama3-8b-instruct-v1:0"), "bedrock"),
        (path_of(CLAUDE, "invoke-with-response-stream"), "bedrock"),
        (path_of(f"{ARN}:application-inference-profile/a1b2c3", "invoke"), "bedrock"),
        (path_of("amazon.titan-embed-text-v2:0", "invoke"), None),
        (path_of(CLAUDE, "count-tokens"), None),
        ("/chain/invoke", None),
        ("/model/classifier/invoke", None),
    ],
)
def test_the_path_tells_the_api(path, api):
    assert detect_api(Request("POST", path, ())) == api


@pytest.mark.parametrize("write", [converse_text, claude_text])
def test_a_stream_that_is_cut_at_any_byte_is_never_a_whole_answer(write):
    parts = write("Hel", "lo")
    body = b"".join(parts)
    whole = parse_response("bedrock", body)
    assert (whole.message.text, whole.complete, whole.usage.output_tokens) == ("Hello", True, 10)
    for end in range(12, len(b"".join(parts[:-2]))):
        cut = parse_response("bedrock", body[:end])
        assert (cut.complete, cut.error, "Hello".startswith(cut.message.text)) == (False, None, True)
    splitter = frames.FrameSplitter()
    assert [part for byte in body for part in splitter.feed(bytes([byte]))] == parts


@pytest.mark.parametrize("write", [converse_text, claude_text])
def test_an_exception_in_a_stream_is_its_error(write):
    throttled = frame("throttlingException", {"message": "Slow down"}, "exception")
    parts = write("Hel")
    response = parse_response("bedrock", b"".join([*parts[:3], throttled]))
    assert (response.message.text, response.error.kind, response.error.message) == ("Hel", "rate_limited", "Slow down")
    assert probe_response("bedrock", parts[0] + throttled[:-1], is_whole=False) is StreamState.UNDECIDED
    assert probe_response("bedrock", parts[0] + throttled, is_whole=False).status == 429


def test_a_damaged_frame_is_an_error():
    assert parse_response("bedrock", b"".join(converse_text("Hello")).replace(b"Hello", b"Jello")).error


@given(st.binary(max_size=60), st.integers(0, 400))
def test_any_bytes_in_a_stream_can_be_read_and_are_kept(noise, position):
    whole = b"".join(claude_text("Hello"))
    body = whole[: 12 + position] + noise + whole[12 + position :]
    assert parse_response("bedrock", body).streamed
    assert frames.edit_as_sse(body, lambda events: events) == body


def test_reasoning_and_bedrocks_own_tools_are_not_the_answer():
    search = {"toolUseId": "t1", "name": "nova_grounding", "type": "server_tool_use"}
    events = [
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "Hm"}}}),
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"signature": "sig"}}}),
        ("contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": search}}),
        ("contentBlockStart", {"contentBlockIndex": 2, "start": {"toolResult": {"toolUseId": "t1"}}}),
        ("contentBlockDelta", {"contentBlockIndex": 3, "delta": {"text": "Yes"}}),
    ]
    message = parse_response("bedrock", b"".join(frame(*event) for event in events)).message
    assert (message.parts[0], message.text) == (ThinkingPart("Hm", "sig"), "Yes")
    assert not message.calls
    assert not message.results
    reader = get_provider("bedrock").delta_reader_class()
    deltas = [delta for kind, fields in events for delta in reader.read({kind: fields})]
    assert deltas == [ThinkingPart("Hm"), TextPart("Yes")]


def test_a_request_gives_its_tools_results_and_options():
    result = {"toolResult": {"toolUseId": "t1", "content": [{"json": {"full": True}}], "status": "error"}}
    body = {
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        "messages": [{"role": "user", "content": [result, {"cachePoint": {"type": "default"}}]}],
        "toolConfig": TOOLS | {"toolChoice": {"any": {}}},
        "inferenceConfig": {"maxTokens": 7},
    }
    request = Request("POST", path_of(CLAUDE), (), json.dumps(body).encode())
    prompt = PromptReader().read("bedrock", request, split_body(request.body))
    system, user = prompt.messages
    assert (system.text, [(part.text, part.is_error) for part in user.parts]) == (
        "Be brief.",
        [('{"full":true}', True)],
    )
    assert (prompt.model, prompt.max_output_tokens, prompt.forces_a_tool) == (CLAUDE, 7, True)
    assert [tool.name for tool in prompt.tools] == ["book"]


@pytest.mark.parametrize(
    ("model", "operation", "cost"),
    [
        (CLAUDE, "converse", 495e-6),
        (CLAUDE, "invoke", 495e-6),
        (CLAUDE.replace("us.", "global."), "invoke", 450e-6),
        (f"{ARN}:inference-profile/{CLAUDE}", "converse", 495e-6),
        (f"arn:aws:bedrock:us-east-1::foundation-model/{CLAUDE[3:]}", "converse", 495e-6),
        (f"{ARN}:application-inference-profile/a1b2c3", "converse", None),
    ],
)
def test_the_price_follows_bedrocks_id(model, operation, cost):
    reply = ANSWERED if operation == "converse" else claude_message([{"type": "text", "text": "Hello"}], "end_turn")
    [step] = steps_of(exchange(QUESTION, reply, path=path_of(model, operation)))
    assert step.cost_usd == pytest.approx(cost)


def test_cache_tokens_are_part_of_the_input():
    cache = {"cacheReadInputTokens": 1000, "cacheWriteInputTokens": 200}
    [step] = steps_of(exchange(QUESTION, ANSWERED | {"usage": USAGE | cache}, path=path_of(CLAUDE)))
    assert (step.usage.input_tokens, step.usage.cached_tokens, step.usage.cache_write_tokens) == (1300, 1000, 200)
    assert step.cost_usd == pytest.approx(495e-6 + 1000 * 0.33e-6 + 200 * 4.125e-6)


@pytest.mark.parametrize("write", [converse_text, claude_text])
def test_a_redacted_stream_is_still_valid(write):
    scrubber = Scrubber(["dummy-secret-12345"], Redactor.from_settings(RedactSettings(presets=("email",))))
    scrubber.scrub_exchange(exchange({"key": "dummy-secret-12345"}))
    parts = write("Ask user1@exa", "mple.com for dummy-sec", "ret-12345.")
    body = scrubber.scrub_response(Response(200, (), b"".join(parts))).body
    assert len(check_frames(body)) == len(parts)
    assert parse_response("bedrock", body).message.text == f"Ask {REDACTED} for {REDACTED}."

    cut = b"".join(write("Ask user1@example.com about it today")[:-3])[:-15]
    kept = scrubber.scrub_response(Response(200, (), cut)).body
    assert not any(b"user1@" in part.content for part in frames.iter_frames(kept))


def test_the_streamed_arguments_of_a_call_are_redacted():
    start = {"toolUse": {"toolUseId": "t1", "name": "mail"}}
    deltas = [{"toolUse": {"input": text}} for text in ('{"to": "user1@exa', 'mple.com"}')]
    redactor = Redactor.from_settings(RedactSettings(presets=("email",)))
    body = redactor.redact_body(b"".join(converse_frames(*deltas, start=start)), is_user_data=False)
    assert parse_response("bedrock", body).message.calls[0].arguments == {"to": REDACTED}


def test_an_error_of_playheads_own_can_end_a_stream():
    provider = get_provider("bedrock")
    [message] = check_frames(provider.error_event(provider.error_body(429, "busy", "wait")))
    assert message.headers[":exception-type"] == "throttlingException"
    assert json.loads(message.payload) == {"message": "playhead: wait"}


def test_a_request_from_another_api_fits_bedrocks_schema():
    call = {"id": "call 1", "type": "function", "function": {"name": "book", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Book it."}, image]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call 1", "content": ""},
        ],
        "tools": [{"type": "function", "function": {"name": "book"}}],
        "tool_choice": "required",
        "temperature": 1.5,
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": {"type": "object"}}},
    }
    changes = RequestChanges()
    written = Translator().translate_request("openai-chat", "bedrock", body, False, changes).body
    written = get_translation("bedrock").fit_request(written, CLAUDE, (), changes)
    shape = Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    validate_parameters(written | {"modelId": CLAUDE}, shape)
    _, asked, told = [item["content"][0] for item in written["messages"]]
    assert asked["toolUse"]["toolUseId"] == told["toolResult"]["toolUseId"] != "call 1"
    assert (written["toolConfig"]["toolChoice"], written["inferenceConfig"]) == ({"any": {}}, {"temperature": 1})


def test_a_converse_request_keeps_its_options_in_another_api():
    options = {"toolConfig": TOOLS | {"toolChoice": {"tool": {"name": "book"}}}, "inferenceConfig": {"topP": 0.5}}
    changes = RequestChanges()
    body = QUESTION | options | {"guardrailConfig": {"guardrailIdentifier": "g1"}}
    written = Translator().translate_request("bedrock", "openai-chat", body, False, changes).body
    assert (written["tool_choice"]["function"], written["top_p"]) == ({"name": "book"}, 0.5)
    assert [change.what for change in changes] == ["the field guardrailConfig"]


def test_edits_keep_the_form_of_the_request():
    assert with_system("bedrock", QUESTION, "New")["system"] == [{"text": "New"}]
    assert with_system("bedrock", {"anthropic_version": "1", "messages": []}, "New")["system"] == "New"
    described = edits.with_descriptions({"toolConfig": TOOLS}, {"book": "New"})
    assert described["toolConfig"]["tools"][0]["toolSpec"]["description"] == "New"


def test_what_only_claude_takes_is_dropped_for_another_model():
    body = QUESTION | {
        "system": [{"text": "Hi"}, {"cachePoint": {"type": "default"}}],
        "additionalModelRequestFields": {"thinking": {"type": "enabled"}},
    }
    fit = get_translation("bedrock").fit_request
    assert fit(body, CLAUDE, (), RequestChanges()) == body
    assert fit(body, "meta.llama3-8b-instruct-v1:0", (), RequestChanges()) == QUESTION | {"system": [{"text": "Hi"}]}
