"""Editing a request within its own API, and rebuilding the history that its provider kept."""

import json

import pytest

from playhead.wire.neutral import ModelRequest, RequestChanges
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.translation.edits import replace_text, strip_foreign_output
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import parse_request
from support.api_requests import REQUESTS, RESPONSE, WRITABLE_APIS, write_response
from support.replies import user


@pytest.mark.parametrize("api", WRITABLE_APIS)
def test_only_another_models_thinking_is_stripped(api):
    body = strip_foreign_output(api, REQUESTS[api], "m", set(), RequestChanges())
    assert [word for word in ("SIGNED", "Hm", "fc_1", "Here?") if word in json.dumps(body)] == ["Here?"]
    assert strip_foreign_output(api, REQUESTS[api], "m", {"SIGNED", "c1"}, RequestChanges()) == REQUESTS[api]


@pytest.mark.parametrize("api", WRITABLE_APIS)
def test_edits_change_text_but_not_attachments(api):
    body = with_system(api, REQUESTS[api], "Be kind.")
    body = replace_text(body, "Here", "There")
    body = replace_text(body, "iVBO", "x")
    system, question, *_ = parse_request(api, body, RequestChanges()).messages
    assert (system.text, question.text) == ("Be kind.", "There?")
    assert question.parts[1].data.startswith("iVBO")


@pytest.fixture
def cache():
    """A cache that has seen one turn in each API that keeps histories. The responses are `msg_1` and `resp_1`."""
    first_requests = {
        "anthropic": {"system": "Be brief.", "tools": [], "messages": [user("Hi")], "thread": {"type": "create"}},
        "openai-responses": {"input": "Hi"},
    }
    cache = HistoryCache()
    for api, request in first_requests.items():
        response = write_response(api, RESPONSE, "sse", ModelRequest(wants_thinking=False))
        cache.learn(api, json.dumps(request).encode(), response)
    return cache


def test_a_thread_is_rebuilt_with_its_system_prompt_and_tools(cache):
    request = {"messages": [user("More")], "thread": {"previous_message_id": "msg_1"}}
    body = cache.rebuild("anthropic", request, RequestChanges())
    assert body.keys() == {"system", "tools", "messages"}
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]


def test_the_history_behind_a_previous_response_is_rebuilt(cache):
    request = {"input": [user("More")], "previous_response_id": "resp_1"}
    body = cache.rebuild("openai-responses", request, RequestChanges())
    assert [item.get("content") or item["name"] for item in body["input"]] == ["Hi", "Looking. ☀", "look", "More"]


def test_an_item_reference_is_replaced_by_its_item(cache):
    request = {"input": [{"type": "item_reference", "id": "msg_1_0"}]}
    assert cache.rebuild("openai-responses", request, RequestChanges())["input"][0]["content"] == "Looking. ☀"


def test_a_history_that_was_not_recorded_is_refused(cache):
    with pytest.raises(UnknownHistoryError, match="resp_0"):
        cache.rebuild("openai-responses", {"previous_response_id": "resp_0"}, RequestChanges())
