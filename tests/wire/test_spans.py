"""What is read from a span's attributes."""

import pytest

from playhead.schemas.runs import UNCHECKED_TAG
from playhead.schemas.steps import RequestedCall, Usage
from support.builders import steps_of
from support.otlp import DONE, TASK, USER, chat, receive, span


def step_of(one):
    [entry] = receive(one)
    return steps_of(entry.exchange)[0]


OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.provider": "anthropic",
    "llm.model_name": "claude-haiku-4-5",
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.contents.0.message_content.type": "text",
    "llm.input_messages.0.message.contents.0.message_content.text": TASK,
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.tool_calls.0.tool_call.id": "c1",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "book",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": '{"hotel": "Z"}',
    "llm.token_count.prompt": 100,
    "llm.token_count.completion": 10,
    "user.id": "user1",
    "session.id": "chat-7",
}
EARLIER_GENAI = {
    "llm.request.type": "chat",
    "gen_ai.system": "Anthropic",
    "gen_ai.request.model": "claude-haiku-4-5",
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": TASK,
    "gen_ai.completion.0.role": "assistant",
    "gen_ai.completion.0.tool_calls.0.id": "c1",
    "gen_ai.completion.0.tool_calls.0.name": "book",
    "gen_ai.completion.0.tool_calls.0.arguments": '{"hotel": "Z"}',
    "gen_ai.usage.prompt_tokens": 100,
    "gen_ai.usage.completion_tokens": 10,
    "enduser.id": "user1",
    "gen_ai.conversation.id": "chat-7",
}


@pytest.mark.parametrize("attributes", [OPENINFERENCE, EARLIER_GENAI], ids=["openinference", "earlier genai"])
def test_flat_attributes_are_read_as_a_priced_call(attributes):
    step = step_of(span(1, "call", attributes))
    assert (step.task, step.tool_calls) == (TASK, (RequestedCall("c1", "book", {"hotel": "Z"}),))
    assert (step.upstream, step.user, step.session, step.tags) == ("anthropic", "user1", "chat-7", {})
    assert (step.usage, step.cost_usd) == (Usage(100, 10), pytest.approx(150e-6))


@pytest.mark.parametrize(
    "one",
    [
        chat(1),
        chat(1, [{"role": "user", "parts": [{"type": "text"}]}], {"role": "assistant", "parts": [{"type": "text"}]}),
        chat(1, [USER], DONE, {"gen_ai.input.messages": '[{"role": "user", "par'}),
        chat(1, more={"gen_ai.input.messages": [USER]}),
        span(1, "call", OPENINFERENCE | {"llm.input_messages.0.message.content": "__REDACTED__"}),
        span(1, "call", OPENINFERENCE) | {"droppedAttributesCount": 4},
    ],
    ids=["none", "empty parts", "cut", "no output", "hidden", "too many attributes"],
)
def test_missing_content_is_marked_and_is_no_error(one):
    step = step_of(one)
    assert (UNCHECKED_TAG in step.tags, step.error, step.usage) == (True, None, Usage(100, 10))


@pytest.mark.parametrize(
    ("error", "error_type", "status", "kind"),
    [
        ("Error code: 429 - slow down", "", 429, "rate_limited"),
        ("slow down", "openai.RateLimitError", 429, "rate_limited"),
        ("no such model", "404", 404, "provider_error"),
        ("Connection error.", "APIConnectionError", 502, "provider_error"),
    ],
)
def test_a_failed_call_gets_the_status_that_its_error_shows(error, error_type, status, kind):
    step = step_of(chat(1, more={"error.type": error_type}, error=error))
    assert (step.status, step.error.kind, step.error.message) == (status, kind, error)


@pytest.mark.parametrize(("written", "read"), [("FinishReason.STOP", "STOP"), ("tool-calls", "tool_calls")])
def test_a_finish_reason_gets_its_usual_spelling(written, read):
    assert step_of(chat(1, more={"gen_ai.response.finish_reasons": [written]})).finish_reason == read


def test_embeddings_are_priced_without_output_tokens():
    attributes = {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.request.model": "text-embedding-3-small",
        "gen_ai.usage.input_tokens": 100,
    }
    step = step_of(span(1, "embeddings", attributes))
    assert (step.api, step.tags, step.cost_usd) == ("otel-embeddings", {}, pytest.approx(2e-6))


@pytest.mark.parametrize("value", [7, "text", [1, None], {"parts": 3}, [{"role": [], "parts": [{"type": {}}]}]])
def test_attributes_of_any_type_still_give_a_step(value):
    names = [*OPENINFERENCE, "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.definitions"]
    attributes = dict.fromkeys([*names, "llm.invocation_parameters", "gen_ai.system_instructions"], value)
    step = step_of(span(1, "call", attributes | {"openinference.span.kind": "LLM"}))
    assert (step.kind, step.error) == ("model", None)


def test_messages_in_the_form_of_chat_completions_are_read():
    asked = {"role": "user", "content": [{"type": "text", "text": TASK}]}
    call = {"id": "c1", "type": "function", "function": {"name": "book", "arguments": '{"hotel": "Z"}'}}
    [entry] = receive(chat(1, [asked], {"role": "assistant", "content": "Wait.", "tool_calls": [call]}))
    step = steps_of(entry.exchange)[0]
    assert (step.text, step.tags) == ("Wait.", {})
    assert [(call.name, call.arguments) for call in step.tool_calls] == [("book", {"hotel": "Z"})]
    assert TASK.encode() in entry.exchange.request.body


def test_messages_in_a_spans_events_are_read():
    name = "gen_ai.client.inference.operation.details"
    contents = [{"gen_ai.input.messages": [USER]}, {"gen_ai.output.messages": [DONE]}]
    events = [{"name": name, "attributes": span(1, "", content)["attributes"]} for content in contents]
    step = step_of(chat(1) | {"events": events})
    assert (step.text, step.tags) == ("All set.", {})


def test_a_model_and_its_usage_make_a_call_without_the_name_of_an_operation():
    step = step_of(span(1, "chat", {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 5}))
    assert (step.kind, step.usage.input_tokens) == ("model", 5)


def test_a_key_in_a_text_with_all_headers_is_removed_from_the_error():
    key = "Zq8-canary-4f9c2b7e1d8a4c6f"
    headers = {"llm.headers": str({"Authorization": f"Bearer {key}"})}
    entries = repr(receive(chat(1, [USER], DONE, headers, error=f"refused {key}")))
    assert (key in entries, "refused" in entries) == (False, True)
