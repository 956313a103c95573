"""Translating a response while it arrives."""

import itertools
import json
import random

import pytest

from playhead.schemas.messages import Message, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire.neutral import ModelRequest, ModelResponse, OutgoingResponse, RequestChanges
from playhead.wire.providers.registry import PROVIDERS, get_translation
from playhead.wire.responses import parse_response
from playhead.wire.translation.stream import IncompleteResponseError, ResponseTranslator, TranslatedCall
from playhead.wire.translation.translator import TranslatedRequest, Translator
from support.api_requests import WRITABLE_APIS
from support.provider import chunk, sse
from support.sdk_types import read_by_sdk

PAIRS = list(itertools.permutations(WRITABLE_APIS, 2))
ALL_APIS = [api for api, provider in PROVIDERS.items() if provider.translation and provider.is_callable]
WORDS = ("Rome ", "24°C", "☀", "\n\n", '"', "\\", "{", "}", "[DONE]", "message_stop", "data: ")
ENDING = (chunk("tool_calls"), "[DONE]")


def start(caller, target, framing="sse", **request):
    original = ModelRequest(**request)
    call = TranslatedCall(
        translator=Translator(),
        request=TranslatedRequest({}, original, target, get_translation(caller), set()),
        framing=framing,
        response_id="1",
        created=1,
        label="spare",
        model="m",
        changes=RequestChanges(),
    )
    return ResponseTranslator(call)


def translate(caller, target, chunks, framing="sse", **request):
    translator = start(caller, target, framing, **request)
    output = b"".join(map(translator.feed, chunks))
    if translator.has_ended:
        return output
    return output + translator.finish()


def split_randomly(value, rng):
    cuts = sorted(rng.sample(range(1, len(value)), min(len(value) - 1, rng.choice([1, 5, 60]))))
    return [value[begin:end] for begin, end in itertools.pairwise([0, *cuts, len(value)])]


def random_response(rng, call_count=2):
    def text():
        return "A" + "".join(rng.choices(WORDS, k=6))

    parts = [ThinkingPart(text())] * rng.randint(0, 1) + [TextPart(text())]
    for number in range(call_count):
        arguments = rng.choice([{}, {"city": text(), "more": {"days": [number, text()]}}])
        parts.append(ToolCallPart(f"call_000{number}", "look", arguments))
    response = ModelResponse("r", "m", Message("assistant", tuple(parts)), usage=Usage(100, 30))
    return OutgoingResponse(response, "calls" if response.message.calls else "stop")


def write_in_fragments(api, outgoing, rng):
    """Write a stream whose parts come in random fragments."""
    translation = get_translation(api)

    class Fragmenting(translation.stream_writer_class):
        def write_fragment(self, index, part, fragment):
            for piece in split_randomly(fragment, rng):
                yield from super().write_fragment(index, part, piece)

    fragmenting = type(translation)(translation.provider)
    fragmenting.stream_writer_class = Fragmenting
    return fragmenting.encode_response(outgoing, "sse")


def summarize(api, body):
    response = parse_response(api, body)
    return response.message, response.usage, response.ending, response.complete, response.error


def fragment(index, arguments, name=None, id=None):
    return chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(("caller", "target"), PAIRS)
def test_any_chunking_gives_the_same_response_as_the_whole_reply(caller, target):
    for seed in range(12):
        rng = random.Random(seed)
        outgoing = random_response(rng, call_count=seed % 4)
        stream = write_in_fragments(target, outgoing, rng).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        streamed = translate(caller, target, split_randomly(stream, rng))
        assert streamed == translate(caller, target, [stream]), seed

        whole = translate(caller, target, [get_translation(target).encode_response(outgoing, "json")], "json")
        message, *ending = summarize(caller, streamed)
        whole_message, *whole_ending = summarize(caller, whole)
        assert [part for part in message.parts if part != TextPart("")] == list(whole_message.parts), seed
        assert ending == whole_ending, seed


@pytest.mark.parametrize(("caller", "target"), PAIRS)
def test_an_sdk_accumulates_a_translated_stream(caller, target):
    rng = random.Random(5)
    outgoing = random_response(rng)
    message = outgoing.response.message
    body = translate(caller, target, split_randomly(write_in_fragments(target, outgoing, rng), rng))
    assert read_by_sdk(caller, body, True) == (
        message.text,
        [("look", call.arguments) for call in message.calls],
        (100, 30),
    )


@pytest.mark.parametrize(("caller", "target"), PAIRS)
def test_a_stream_that_is_cut_after_any_event_never_looks_complete(caller, target):
    rng = random.Random(5)
    stream = get_translation(target).encode_response(random_response(rng), "sse")
    translator = start(caller, target)
    received = sent = b""
    for event in stream.split(b"\n\n"):
        received += event + b"\n\n"
        if parse_response(target, received).complete:
            break
        sent += translator.feed(event + b"\n\n")
        with pytest.raises(IncompleteResponseError):
            translator.finish()
    partial = parse_response(caller, sent)
    assert (partial.complete, partial.message.text[:1]) == (False, "A")
    assert partial.usage.input_tokens is None


@pytest.mark.parametrize("caller", ["anthropic", "openai-responses"])
def test_alternating_calls_are_sent_one_after_the_other_as_early_as_possible(caller):
    translator = start(caller, "openai-chat")
    events = sse(
        fragment(0, '{"a": "first}', "look", "call_first"),
        fragment(1, '{"b": "second', "look", "call_first"),
        fragment(0, "\\"),
        fragment(0, '"}'),
        fragment(0, '"}'),
        fragment(1, ' more"}'),
        *ENDING,
    )
    outputs = [translator.feed(event) for event in events]
    assert b"first}" in outputs[0]
    assert [b"second" in output for output in outputs[:5]] == [False] * 4 + [True]
    assert b" more" in outputs[5]
    body = b"".join(outputs) + translator.finish()
    assert list_arguments(caller, body) == [{"a": 'first}"}'}, {"b": "second more"}]
    assert [call.id for call in parse_response(caller, body).message.calls] == ["call_first", "call_1_1"]


def list_arguments(api, body):
    return [call.arguments for call in parse_response(api, body).message.calls]


@pytest.mark.parametrize("caller", ["anthropic", "openai-responses", "gemini"])
@pytest.mark.parametrize(
    ("events", "kind", "words"),
    [
        ([{"error": {"message": "slow down", "code": 429}}, *ENDING], "rate_limited", "spare said: slow down"),
        (["{broken", *ENDING], "provider_error", "not valid JSON"),
        ([fragment(0, "{}", "a"), fragment(1, "{}", "b"), fragment(0, "x"), *ENDING], "provider_error", "changed a"),
    ],
)
def test_an_error_in_mid_stream_is_an_error_event_with_no_ending(caller, events, kind, words):
    response = parse_response(caller, translate(caller, "openai-chat", sse(chunk(content="Hi"), *events)))
    assert (response.message.text, response.complete, response.error.kind) == ("Hi", False, kind)
    assert words in response.error.message


@pytest.mark.parametrize(("caller", "target"), list(itertools.permutations(ALL_APIS, 2)))
def test_text_passes_between_any_two_apis_before_the_stream_has_ended(caller, target):
    rng = random.Random(1)
    outgoing = random_response(rng, call_count=0)
    translator = start(caller, target)
    early = b"".join(map(translator.feed, split_randomly(write_in_fragments(target, outgoing, rng), rng)))
    partial = parse_response(caller, early)
    assert (partial.message.text, partial.complete) == (outgoing.response.message.text, False)
    whole = parse_response(caller, early + translator.finish())
    assert (whole.complete, whole.error, whole.usage.output_tokens) == (True, None, 30)


def test_a_gemini_caller_without_sse_gets_one_array():
    events = sse(chunk(content="Hi"), chunk(content=" there"), chunk("stop"))
    body = translate("gemini", "openai-chat", events, "array")
    assert len(json.loads(body)) == 3
    assert parse_response("gemini", body).message.text == "Hi there"
    failed = translate("gemini", "openai-chat", [events[0], *sse({"error": "down"})], "array")
    assert json.loads(failed)[1]["error"]["code"] == 502


@pytest.mark.parametrize("framing", ["json", "array", "no blank lines"])
def test_a_reply_in_another_form_than_was_asked_for_is_still_translated(framing):
    outgoing = random_response(random.Random(5))
    translation = get_translation("gemini")
    if framing == "no blank lines":
        body = translation.encode_response(outgoing, "sse").replace(b"\n\n", b"\n")
    else:
        body = translation.encode_response(outgoing, framing)
    response = parse_response("openai-chat", translate("openai-chat", "gemini", [body]))
    assert response.message == outgoing.response.message


def test_an_anthropic_caller_gets_no_blank_text_and_no_thinking_that_it_did_not_ask_for():
    events = sse(chunk(reasoning_content="Hm"), chunk(content="\n\n"), fragment(0, "", "look", "call_0001"), *ENDING)
    body = translate("anthropic", "openai-chat", events, wants_thinking=False)
    assert parse_response("anthropic", body).message.parts == (ToolCallPart("call_0001", "look", {}),)


def test_a_streamed_call_of_a_text_tool_gets_its_text_back():
    events = sse(fragment(0, '{"input": "*** ', "patch", "call_0001"), fragment(0, 'Begin"}'), *ENDING)
    body = translate("openai-responses", "openai-chat", events, tools=(Tool("patch", kind="text", namespace="fs"),))
    [call] = parse_response("openai-responses", body).message.parts
    assert call == ToolCallPart("call_0001", "patch", "*** Begin", namespace="fs")


def test_gemini_calls_in_fragments_are_sent_whole():
    def event(call, **more):
        return {"candidates": [{"content": {"parts": [{"functionCall": call}]}, **more}]}

    piece = {"partialArgs": [{"jsonPath": "$.city", "stringValue": "Rome"}], "willContinue": True}
    events = sse(event({"name": "look", "willContinue": True}), event(piece), event({}, finishReason="STOP"))
    assert list_arguments("anthropic", translate("anthropic", "gemini", events)) == [{"city": "Rome"}]
