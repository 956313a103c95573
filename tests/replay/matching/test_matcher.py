"""Which recorded call a request matches, and how a miss is explained."""

import json

import pytest
from msgspec.structs import replace

from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.misses import explain_miss
from playhead.replay.matching.normal_form import compile_ignores
from playhead.schemas.exchange import Request
from playhead.schemas.marks import REDACTED
from support.builders import CHAT, exchange, recording_of
from support.http import as_bytes
from support.provider import completion, question


def matcher_of(*requests, ignores=(), **more):
    recording = recording_of(*(exchange(request, completion("Hi"), **more) for request in requests))
    return Matcher(recording, compile_ignores(ignores))


def ask(matcher, body, path=CHAT, headers=()):
    """Return the number of the step that matches, or else the miss."""
    found = matcher.match("openai", Request("POST", path, headers, as_bytes(body)))
    return found.n if isinstance(found, RecordedCall) else found


def test_key_order_spacing_and_escapes_do_not_count():
    matcher = matcher_of(question("é", temperature=1.0), question("two"))
    assert ask(matcher, question("two")) == 2
    respelled = json.dumps(question("é", temperature=1), sort_keys=True, indent=3, ensure_ascii=False).encode()
    assert ask(matcher, respelled, f"/v1{CHAT}") == 1


@pytest.mark.parametrize("changed", [{"n": True}, {"n": "1"}, {"n": 1.5}, {"n": None}, {}, {"n": [1]}])
def test_any_other_value_does_count(changed):
    miss = ask(matcher_of(question(n=1)), question(**changed))
    assert miss.path == "n"
    assert miss.recorded != miss.received


def test_equal_requests_get_their_recordings_in_turn_and_then_run_out():
    matcher = matcher_of(question(), question("other"), question())
    first, second, third = (ask(matcher, question()) for _ in range(3))
    assert (first, second, third.kind) == (1, 3, "already_used")
    assert "asked 2 times" in explain_miss(third)


def test_a_miss_says_when_the_agent_went_on_past_the_end_of_the_tape():
    matcher = matcher_of(question("Go"))
    longer = question("Go")
    longer["messages"] += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]
    assert not ask(matcher, longer).past_the_end
    assert ask(matcher, question("Go")) == 1
    lines = explain_miss(ask(matcher, longer)).splitlines()
    assert lines[0] == "the tape ends at step 1, but the agent went on: messages[1] is new"
    assert "(absent)" not in str(lines)
    assert "--ignore" not in lines[-1]
    assert "--live-from miss" in lines[-1]
    assert not ask(matcher, question("Go", seed=1)).past_the_end


def test_a_miss_shows_the_nearest_recording_and_the_lines_that_differ():
    prompt = "You book trips.\n" + "Be careful.\n" * 200 + "Prefer %s.\nNever guess."
    miss = ask(matcher_of(question("Something else"), question(prompt % "trains")), question(prompt % "planes"))
    assert (miss.step, miss.path, miss.ignore) == (2, "messages[0].content", None)
    assert explain_miss(miss).splitlines()[1:3] == ["  - Prefer trains.", "  + Prefer planes."]
    assert len(miss.recorded) < 700


def test_the_model_and_streaming_in_geminis_path_count_but_the_key_does_not():
    matcher = matcher_of({}, path=f"/v1beta/models/flash:generateContent?key={REDACTED}")
    for path in ("/v1beta/models/pro:generateContent", "/v1beta/models/flash:streamGenerateContent?alt=sse"):
        assert ask(matcher, {}, path).path == "endpoint"
    assert ask(matcher, {}, "/responses").kind == "nothing_like_it"
    assert ask(matcher, {}, "/v1/projects/p/models/flash:generateContent?key=other") == 1


@pytest.mark.parametrize(
    ("template", "recorded", "received"),
    [
        ("Today is %s. Book 2027-01-05.", "2026-12-24", "2026-12-25"),
        ("It's %s now", "2026-12-24T23:59:01.123456", "2026-12-25T00:00:07.5"),
        ('{"id":"%s","city":"Rome"}', "0b9f3a52-7c1e-4d8a-9f60-2e5b7a1c3d44", "f4c2e1d0-1a2b-4c3d-8e9f-001122334455"),
        ("Date: %s", "Thursday, December 24, 2026", "Friday, January 1, 2027"),
        ("今天是%s，请订酒店", "2026年12月24日", "2026年12月25日"),
        ("%s", "1798113600", "1798200000"),
    ],
)
def test_a_time_or_id_gets_a_suggestion_that_works_and_hides_no_more(template, recorded, received):
    old = question(template % recorded)
    new = question(template % received)
    miss = ask(matcher_of(old), new)
    assert f"--ignore '{miss.ignore}'" in explain_miss(miss)
    assert "'" not in miss.ignore
    assert ask(matcher_of(old, ignores=[miss.ignore]), new) == 1
    for fixed, other in [("01-05", "01-06"), ("Rome", "Oslo"), ("酒店", "机票")]:
        if fixed in template:
            really_changed = question((template % received).replace(fixed, other))
            assert ask(matcher_of(old, ignores=[miss.ignore]), really_changed) != 1


def test_no_ignore_is_suggested_when_more_than_the_date_changed():
    assert ask(matcher_of(question("2026-12-24: Rome")), question("2026-12-25: Oslo")).ignore is None


def test_claude_codes_attribution_and_user_id_are_ignored():
    def request(mark, prompt="You are a coding agent."):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={mark};", prompt)]
        return question(system=system, metadata={"user_id": mark})

    matcher = matcher_of(request("aaaaa"), path="/v1/messages")
    assert ask(matcher, request("bbbbb", "Changed."), "/v1/messages").recorded == "You are a coding agent."
    assert ask(matcher, request("bbbbb"), "/v1/messages?beta=true") == 1


def test_what_was_redacted_matches_anything():
    matcher = matcher_of(question(f"KEY={REDACTED}; go"), redacted=True)
    assert ask(matcher, question("KEY=new; stop")).kind == "differs"
    assert ask(matcher, question("KEY=new; go")) == 1
    assert ask(matcher, question("KEY=new; go")).kind == "already_used"


@pytest.mark.parametrize(
    ("body", "other"),
    [
        (b"\xff\x00", b"\xfe\x00"),
        (b'{"a": "\xff"}', b'{"a": "\xfe"}'),
        (b'{"a": "\\ud83d"}', b'{"a": "\\ud83e"}'),
        (b"[" * 10_000 + b"]" * 10_000, b"[" * 900 + b"]" * 900),
    ],
    ids=["binary", "invalid-utf-8", "surrogate", "deep"],
)
def test_odd_bodies_match_themselves_and_nothing_else(body, other):
    matcher = matcher_of(body)
    assert "differs" in explain_miss(ask(matcher, other))
    assert ask(matcher, body) == 1


def test_an_uploads_random_boundary_does_not_count():
    def upload(boundary):
        headers = (("content-type", f"multipart/form-data; boundary={boundary}"),)
        return Request("POST", "/files", headers, f"--{boundary}\r\n\r\nsound\r\n--{boundary}--".encode())

    matcher = Matcher(recording_of(replace(exchange(b"", b"{}"), request=upload("aaa"))), [])
    assert matcher.match("openai", upload("bbb")).n == 1


def test_an_inserted_message_is_one_difference():
    system = {"role": "system", "content": "Be brief."}
    miss = ask(matcher_of(question()), question(messages=[system, *question()["messages"]]))
    assert (miss.path, miss.recorded, json.loads(miss.received)) == ("messages[0]", "(absent)", system)
    assert miss.other_paths == ()


@pytest.mark.parametrize(
    ("recorded", "received"),
    [
        ("/models/google/gemini-pro:generateContent", "/models/google/gemini-flash:generateContent"),
        ("/surveys/1/responses", "/surveys/2/responses"),
        ("/find?key_word=rome", "/find?key_word=paris"),
    ],
)
def test_a_path_that_says_what_was_asked_counts(recorded, received):
    matcher = matcher_of({}, path=recorded)
    assert ask(matcher, {}, received).path == "endpoint"
    assert ask(matcher, {}, recorded) == 1


@pytest.mark.parametrize(
    ("recorded", "received", "matches"),
    [("via-staging", "via-production", False), ("via-search", "openai", False), ("local", "openai", True)],
)
def test_a_call_to_one_service_does_not_answer_for_another(recorded, received, matches):
    call = replace(exchange({}, {}, path="/item"), upstream=recorded)
    found = Matcher(recording_of(call), []).match(received, call.request)
    if matches:
        assert isinstance(found, RecordedCall)
    else:
        assert (found.path, found.recorded) == ("upstream", recorded)


def test_a_miss_says_that_an_upstream_may_not_have_been_recorded():
    matcher = matcher_of(question())
    miss = matcher.match("ollama", Request("POST", "/api/embed", (), b"{}"))
    advice = "'ollama' are new, or they went around Playhead in the recording. In both cases, record the tape again"
    assert advice in explain_miss(miss)
    assert matcher.match(matcher.calls[0].exchange.upstream, Request("POST", "/api/embed")).new_upstream is None
