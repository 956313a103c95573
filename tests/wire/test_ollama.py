"""Ollama's own API: recognizing its calls, reading them, and reading its address."""

import json

import pytest
from msgspec.structs import replace

from playhead.analysis.runs import read_run
from playhead.config.load import parse_upstream_flags
from playhead.journal.redaction import Redactor
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from playhead.schemas.messages import MediaPart, Message, TextPart, ThinkingPart, ToolCallPart
from playhead.schemas.settings import Config, Price, RedactSettings
from playhead.schemas.steps import Usage
from playhead.session.environment import Redirection, find_dotenv_urls
from playhead.wire.neutral import RequestChanges
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader, read_requirements
from playhead.wire.responses import first_token_offset, parse_response, probe_response
from playhead.wire.streams import LineSplitter, is_stream
from playhead.wire.translation.edits import replace_text
from playhead.wire.translation.translator import Translator, parse_request
from support.builders import START, exchange, recording_of, steps_of
from support.http import as_bytes
from support.ollama_server import CALL, ENDING, MODEL, chat_line, chat_stream, line

QUESTION = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
PROMPT = {"model": MODEL, "prompt": "Hi"}
PNG = "iVBORw0KGgoRome"
STREAM = chat_stream({"thinking": "Hm"}, {"content": "Caf"}, {"content": "é"}, {"tool_calls": [CALL, CALL]})


def chat(request, reply, **more):
    return exchange(request, reply, path="/api/chat", **more)


@pytest.mark.parametrize(
    ("path", "body", "api"),
    [
        ("/api/chat", QUESTION, "ollama"),
        ("/llm/api/generate/", PROMPT, "ollama-generate"),
        ("/api/embed", {"model": MODEL, "input": ["a"]}, "ollama-embed"),
        ("/api/embeddings", PROMPT, "ollama-embed"),
        ("/api/embeddings", {"model": MODEL, "input": "a"}, "openai-embeddings"),
        ("/api/chat", {"messages": QUESTION["messages"]}, None),
        ("/api/generate", b"report=7", None),
    ],
)
def test_a_call_is_recognized_by_its_path_and_its_body(path, body, api):
    assert detect_api(Request("POST", path, (), as_bytes(body))) == api


@pytest.mark.parametrize("more", [{}, {"messages": []}, {"prompt": "", "keep_alive": 0}])
@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_loading_a_model_is_no_model_call(path, more):
    load = exchange({"model": MODEL} | more, {"model": MODEL, "done": True, "done_reason": "load"}, path=path)
    load = replace(load, upstream="ollama")
    for step in (*steps_of(load), *read_run(recording_of(load), Config(), START).steps):
        assert (step.kind, step.model, step.error, step.hints) == ("http", None, None, ())


def test_a_stored_call_keeps_the_api_that_its_body_shows():
    calls = [
        exchange(PROMPT, {"embedding": [1]}, path="/api/embeddings"),
        exchange({"model": MODEL, "input": "a"}, {"data": [{}]}, path="/api/embeddings"),
        chat({"text": "Hi"}, {"ok": True}),
    ]
    steps = read_run(recording_of(*calls), Config(), START).steps
    assert [step.api for step in steps] == ["ollama-embed", "openai-embeddings", None]


def test_a_stream_reads_as_the_whole_response_does():
    call = ToolCallPart(None, "get_weather", {"city": "Rome"})
    streamed = parse_response("ollama", STREAM)
    assert streamed.message == Message("assistant", (ThinkingPart("Hm"), TextPart("Café"), call, call))
    assert (streamed.usage, streamed.finish_reason, streamed.complete) == (Usage(31, 7), "stop", True)
    whole = chat_line(thinking="Hm", content="Café", tool_calls=[CALL, CALL]) | ENDING
    assert parse_response("ollama", as_bytes(whole)) == replace(streamed, streamed=False)
    assert parse_response("ollama", STREAM.replace(b"\n", b"\r\n")) == streamed
    assert first_token_offset("ollama", STREAM) == STREAM.index(b"\n")


def test_a_stream_that_is_cut_anywhere_is_never_a_success():
    for size in range(len(STREAM) - 1):
        response = parse_response("ollama", STREAM[:size])
        assert response.error or not response.complete, size
    assert parse_response("ollama", STREAM[:-20]).message.text == "Café"


def test_an_error_in_a_stream_keeps_the_text_before_it():
    [step] = steps_of(chat(QUESTION, line(chat_line(content="It")) + line({"error": "the runner stopped"})))
    assert (step.text, step.error.kind, step.error.message) == ("It", "provider_error", "the runner stopped")


def test_an_error_before_any_output_can_be_retried():
    early = probe_response("ollama", line({"error": "out of memory"}), is_whole=False)
    assert (early.status, json.loads(early.body)) == (502, {"error": "out of memory"})


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_lines_are_split_wherever_the_chunks_end(size):
    splitter = LineSplitter()
    lines = [found for start in range(0, len(STREAM), size) for found in splitter.feed(STREAM[start : start + size])]
    assert lines == STREAM.splitlines(keepends=True)


@pytest.mark.parametrize("body", [b'{"a": 1}\n', b'{\n"a": [{}\n,{}]}', b'{"a": {}\n, "b": 1}', b'{"a":\n{}}'])
def test_one_document_on_several_lines_is_no_stream(body):
    assert not is_stream(body)


@pytest.mark.parametrize("model", ["gpt-oss:20b", "deepseek-r1", "mistral-small", "gpt-4o"])
def test_a_model_that_the_user_runs_has_no_list_price(model):
    native = chat(QUESTION | {"model": model}, chat_line(model, content="Hi") | ENDING)
    usage = {"prompt_tokens": 31, "completion_tokens": 7}
    completion = {"model": model, "choices": [{"message": {"content": "Hi"}}], "usage": usage}
    compatible = exchange(QUESTION | {"model": model}, completion, url="http://gpu:11434/v1")
    assert [step.cost_usd for step in steps_of(native, compatible)] == [None, None]
    assert steps_of(native, prices={"*": Price(0, 0)})[0].cost_usd == 0


def test_generate_is_linked_by_its_context():
    def generate(request, context):
        return exchange(request, {"response": "Yes", "context": context} | ENDING, path="/api/generate")

    long_context = list(range(500))
    first, other, second = steps_of(
        generate(PROMPT, long_context),
        generate(PROMPT | {"prompt": "Other"}, [7]),
        generate(PROMPT | {"context": long_context}, [8]),
    )
    assert (first.task, first.text, other.parent, second.parent) == ("Hi", "Yes", None, first.id)


def test_both_embedding_endpoints_are_read():
    new, old = steps_of(
        exchange({"model": MODEL, "input": "a"}, {"embeddings": [[1]], "prompt_eval_count": 3}, path="/api/embed"),
        exchange(PROMPT, {"embedding": [1]}, path="/api/embeddings"),
    )
    assert (new.error, new.usage.input_tokens, old.error, old.usage.input_tokens) == (None, 3, None, None)


def test_a_route_knows_what_a_request_needs():
    body = {"model": MODEL, "prompt": "Hi", "images": [PNG], "format": "json", "options": {"num_predict": 900}}
    needs = read_requirements(PromptReader(), "ollama-generate", Request("POST", "/api/generate", (), as_bytes(body)))
    assert (needs.abilities, needs.streams, needs.max_output_tokens) == (("images", "json"), True, 900)
    assert json.loads(retarget_body(as_bytes(body), MODEL, 100, False))["options"] == {"num_predict": 100}


def test_an_image_gets_its_type_and_is_never_edited():
    body = {"messages": [{"role": "user", "content": "Rome?", "images": [PNG]}]}
    [message] = parse_request("ollama", replace_text(body, "Rome", "Oslo"), RequestChanges()).messages
    assert message.parts == (TextPart("Oslo?"), MediaPart("image/png", data=PNG))


@pytest.mark.parametrize("field", ["content", "response"])
def test_redaction_sees_a_text_across_lines(field):
    stream = b"".join(line({field: piece, "done": False}) for piece in ("Write to user1@exa", "mple.com", " today"))
    redacted = Redactor.from_settings(RedactSettings(presets=("email",))).redact_body(stream, is_user_data=False)
    assert b"user1@" not in redacted
    assert json.loads(redacted.splitlines()[-1])[field] == " today"


def test_options_are_translated_or_reported():
    options = {"temperature": 0.2, "num_predict": -1, "num_ctx": 8192}
    body = QUESTION | {"options": options, "format": {"type": "object"}, "keep_alive": "1h", "think": "low"}
    changes = RequestChanges()
    translator = Translator()
    translated = translator.translate_request("ollama", "openai-chat", body, False, changes).body
    assert [change.what for change in changes] == ["the field options.num_ctx"]
    assert translator.translate_request("openai-chat", "ollama", translated, False, changes).body == {
        "messages": QUESTION["messages"],
        "format": {"type": "object"},
        "stream": False,
        "options": {"temperature": 0.2},
        "think": "low",
    }


@pytest.mark.parametrize(
    ("source", "target", "body", "is_lost"),
    [
        ("ollama-generate", "ollama", PROMPT | {"raw": False, "suffix": ""}, False),
        ("ollama-generate", "ollama", PROMPT | {"suffix": "return x"}, True),
        ("openai-chat", "ollama", QUESTION | {"tools": [{"name": "look"}], "tool_choice": "required"}, True),
    ],
)
def test_a_translation_says_when_the_answer_depends_on_what_it_drops(source, target, body, is_lost):
    changes = RequestChanges()
    Translator().translate_request(source, target, body, False, changes)
    assert bool(changes.losses) == is_lost


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("127.0.0.1:5000", "http://127.0.0.1:5000"),
        ("gpu", "http://gpu:11434"),
        (":5000", "http://127.0.0.1:5000"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("http://[::]:5000", "http://127.0.0.1:5000"),
        ("[::1]", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("gpu/ollama", "http://gpu:11434/ollama"),
        ("user1:secret@gpu", "http://user1:secret@gpu:11434"),
        (' "gpu:5000" ', "http://gpu:5000"),
        ("http://gpu", "http://gpu"),
        ("https://gpu/llm", "https://gpu/llm"),
    ],
)
def test_an_address_is_read_as_ollamas_clients_read_it(address, url):
    variables = {"OLLAMA_HOST": address}
    for via in ((), ("OLLAMA_HOST",)):
        assert Redirection.from_environment(variables, via).upstream_urls == {"ollama": url}
    assert parse_upstream_flags([f"ollama={address}"]) == {"ollama": url}
    assert find_dotenv_urls(variables, {}, ("OLLAMA_HOST",), ()) == {"OLLAMA_HOST": url}


@pytest.mark.parametrize("address", ["gpu:port", "gpu:99999", "ftp://gpu", "my gpu", "[::1"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(PlayheadError, match="OLLAMA_HOST does not hold a URL"):
        Redirection.from_environment({"OLLAMA_HOST": address})


def test_a_users_separate_texts_do_not_run_together():
    content = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34 is the other"}]
    body = {"messages": [{"role": "user", "content": content}]}
    translated = Translator().translate_request("openai-chat", "ollama", body, False, RequestChanges())
    assert translated.body["messages"] == [{"role": "user", "content": "Add 12\n\n34 is the other"}]
