"""Redaction by presets and by the user's patterns."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.matching.matcher import Matcher
from playhead.schemas.exchange import Labels, Request
from playhead.schemas.marks import REDACTED
from playhead.schemas.settings import RedactSettings
from playhead.wire.responses import parse_response
from support.builders import exchange, recording_of
from support.provider import call, chunk, completion, question, sse

ALL = Redactor.from_settings(RedactSettings((r"ACC-\d{4}",), ("email", "card", "keys")))
MAIL = "ada@example.com"
CARD = "4111111111111111"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"写给{MAIL}。", "写给#。"),
        ("4111 1111 1111 1111, 3782-822463-10005", "#, #"),
        ("4111111111111112 and 1735084800000000", None),
        ("sk-proj-" + "a1B2" * 10 + " AKIA" + "A1" * 8, "# #"),
        ("task-management-for-large-teams pk_customer_orders_by_region_and_day", None),
        ("ACC-1234@example.com", "#"),
    ],
)
def test_the_presets_replace_their_matches_and_leave_lookalikes(text, left):
    assert ALL.redact_text(text.encode()).decode() == (left or text).replace("#", REDACTED)


def test_strings_are_decoded_and_every_other_byte_stays():
    body = rb'{ "id":"ACC-1234", "created":4111111111111111,"content" : "x\nada\u0040example.com \ud800", "n":1.0}'
    assert ALL.redact_body(body, is_user_data=False) == body.replace(rb"ada\u0040example.com", REDACTED.encode())
    assert json.loads(ALL.redact_body(body, is_user_data=True))["created"] == REDACTED


def test_redacted_arguments_are_still_json():
    body = json.dumps(completion(calls=[call("pay", {"card": int(CARD), MAIL: f"to\n{MAIL}"})])).encode()
    [paid] = parse_response("openai-chat", ALL.redact_body(body, is_user_data=False)).message.calls
    assert paid.arguments == {"card": REDACTED, REDACTED: f"to\n{REDACTED}"}


@given(st.lists(st.integers(0, 60)))
def test_a_match_is_found_wherever_a_stream_splits_it(cuts):
    def pieces(text):
        places = sorted([0, *cuts, 99])
        return [text[start:end] for start, end in itertools.pairwise(places)]

    events = [chunk(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": "pay"}}]) for index in (0, 1)]
    for words, *fragments in zip(
        pieces(f"Mail {MAIL} é."), *[pieces(f'{{"n": {CARD}, "to": "{MAIL}"}}')] * 2, strict=True
    ):
        events.append(chunk(content=words))
        events += (
            chunk(tool_calls=[{"function": {"arguments": one}, "index": index}]) for index, one in enumerate(fragments)
        )
    said = parse_response(
        "openai-chat", ALL.redact_body(b"".join(sse(*events, chunk("stop"), "[DONE]")), is_user_data=False)
    ).message
    assert said.text == f"Mail {REDACTED} é."
    assert [one.arguments for one in said.calls] == [{"n": REDACTED, "to": REDACTED}] * 2


@given(st.binary() | st.text('{}[]":,\\\n 1a@.').map(str.encode), st.booleans())
def test_a_match_is_removed_whatever_bytes_follow_it(junk, is_data):
    assert MAIL.encode() not in ALL.redact_body(b'{"content": "%b" %b' % (MAIL.encode(), junk), is_data)


def test_every_place_of_a_call_is_redacted_and_it_still_matches():
    labels = Labels(f"run-{MAIL}", MAIL, {"user": MAIL}, MAIL)
    asked = exchange(
        question(f"I am {MAIL}"), completion(MAIL), labels=labels, path="/chat/completions?u=ada%40example.com"
    )
    kept = Scrubber(redactor=ALL).scrub_exchange(asked)
    assert kept.redacted
    assert "example" not in repr(kept)
    assert Matcher(recording_of(kept), []).match("openai", asked.request).exchange.id == asked.id
    form = Request(
        "POST",
        f"/users/{MAIL}",
        (("x-user", MAIL), ("content-type", "application/x-www-form-urlencoded")),
        b"a=1&to=ada%40example.com",
    )
    assert "example" not in repr(Scrubber(redactor=ALL).scrub_request(form))


def test_a_match_that_contains_a_mark_becomes_one_mark():
    whole = Redactor.from_settings(RedactSettings((r"Customer: .*", r"\w+:\w+")))
    assert (
        whole.redact_text(f"To Customer: Ada, {REDACTED}, Rome\n{REDACTED}".encode()).decode()
        == f"To {REDACTED}\n{REDACTED}"
    )


@pytest.mark.parametrize(
    "body",
    [
        b'{"source": {"type": "text", "data": "acct\\nACC-1234"}}',
        b'{"metadata": {"user_id": "ACC-1234", "ACC-1234": "x"}}',
        b'data: {"output": [{"text": "ACC-1234"}, {"text": "More"}]}\n\n',
        b'data: {"audio": {"transcript": "ACC-1"}}\n\ndata: {"audio": {"transcript": "234"}}\n\n',
    ],
)
def test_user_text_is_not_mistaken_for_a_field_of_the_protocol(body):
    assert b"ACC-1" not in Redactor.from_settings(RedactSettings((r"\bACC-\d{4}\b",))).redact_body(
        body, is_user_data=False
    )
