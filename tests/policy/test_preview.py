"""Previewing where recorded calls would go under other routes."""

from playhead.policy.preview import Destination, preview_routes
from playhead.schemas.exchange import Labels
from support.builders import config_of, exchange, recording_of
from support.provider import completion, question

URL = {"url": "http://127.0.0.1:1/v1"}
MODELS = """
    prices = { gpt-4o-mini = { input = 10, output = 0 }, tiny = { input = 1, output = 0 } }
    [models]
    same = { upstream = "openai", name = "gpt-4o-mini" }
    small = { upstream = "local", name = "tiny", context = 500 }
    [[routes]]
    name = "r"
"""


def preview(route, *exchanges):
    return preview_routes(config_of(MODELS + route, openai=URL, local=URL), [recording_of(*exchanges)])


def test_the_preview_says_which_calls_would_move_and_what_they_would_cost():
    calls = [exchange(question(text), completion("Hi")) for text in ("Short", "long " * 500)]
    found = preview('candidates = ["small", "same"]', *calls)
    short, long = found.calls
    assert (found.total, found.changed, short.n, short.changed, long.changed) == (2, 1, 1, True, False)
    assert short.before == Destination(upstream="openai", model="gpt-4o-mini", cost_usd=0.001)
    assert short.after == Destination("r", "small", "local", "tiny", cost_usd=0.0001)
    assert "ruled out 'small' (context)" in long.reason


def test_a_call_that_would_be_refused_has_no_upstream():
    [call] = preview('candidates = ["small"]', exchange(question("long " * 500), completion("Hi"))).calls
    assert (call.changed, call.after) == (True, Destination("r"))


def test_a_model_that_was_down_is_assumed_to_be_down_again():
    [call] = preview('candidates = ["same", "small"]', exchange(question(), b"down", status=503)).calls
    assert (call.after.target, "failed in the recording" in call.reason) == ("small", True)


def test_a_conversation_moves_as_a_whole():
    reply = {"id": "resp_1", "status": "completed", "output": []}
    first = exchange({"model": "m", "input": "Hi"}, reply, path="/responses")
    second = exchange({"model": "m", "input": "More", "previous_response_id": "resp_1"}, b"{}", path="/responses")
    calls = preview('candidates = ["small", "same"]', first, second).calls
    assert [call.after.target for call in calls] == ["small", "small"]


def test_notes_say_what_the_recording_lacks():
    call = exchange(question(), completion("Hi"), labels=Labels(module="planner"))
    assert "fingerprint" in preview(f'candidates = ["small"]\nwhen.key = "{"a" * 16}"', call).notes[0]
    assert "latency" in preview('candidates = ["small"]\npick = "fastest"', call).notes[0]
