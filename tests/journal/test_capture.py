"""Turning a response into journal entries as it arrives."""

import gzip
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.journal.capture import Capture
from playhead.journal.scrub import Scrubber
from playhead.schemas.marks import REDACTED
from playhead.wire.providers.registry import PROVIDERS, detect_api
from playhead.wire.responses import parse_response
from support.builders import Entries, exchange
from support.http import Seen
from support.processes import KEY
from support.provider import ANSWER, chunk, model, question, sse

PATHS = ["/chat/completions", "/responses", "/v1/messages", "/models/g:streamGenerateContent"]


def start_capture(path="/chat/completions", headers=(), limit=10**6):
    """Start a capture, and return it with a function that gives the exchange as recorded so far."""
    entries = Entries()
    call = exchange(question(), path=path)
    capture = Capture(entries, Scrubber([KEY]), call.id, limit, PROVIDERS[detect_api(call.request)].terminal_pattern)
    capture.open(call)
    capture.start(200, headers)
    return capture, lambda: entries.exchanges()[0]


@given(
    st.sampled_from(PATHS),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.sets(st.integers(0, 1500), max_size=60) | st.just(set(range(1500))),
)
def test_a_stream_is_journaled_at_its_terminal_event_however_it_is_chunked(path, ending, compressed, cuts):
    _, _, events = model(Seen({}, json.dumps(question(stream=True)).encode(), path=path))
    body = b"".join(events).replace(b"\n", ending)
    sent = body
    headers = ()
    if compressed:
        sent = gzip.compress(body)
        headers = (("content-encoding", "gzip"),)
    capture, recorded = start_capture(path, headers)
    for start, end in itertools.pairwise([0, *sorted(cuts), 9999]):
        capture.feed(sent[start:end])
    so_far = parse_response(detect_api(recorded().request), recorded().response.body)
    assert so_far.message.text == ANSWER
    assert so_far.complete
    capture.close()
    assert recorded().response.body == body
    assert recorded().first_token_ms <= recorded().latency_ms


def test_the_word_done_in_a_models_text_does_not_end_the_stream():
    capture, recorded = start_capture()
    capture.feed(b"".join(sse(chunk(content="\ndata: [DONE]\n\n"))))
    assert recorded().in_flight


def test_what_follows_the_terminal_event_is_kept_and_scrubbed():
    capture, recorded = start_capture()
    for piece in (f": {KEY}\n\ndata: [DONE]\n\n: {KEY[:9]}", f"{KEY[9:]}\n\n"):
        capture.feed(piece.encode())
    capture.close()
    assert recorded().response.body == f": {REDACTED}\n\ndata: [DONE]\n\n: {REDACTED}\n\n".encode()
    assert recorded().redacted


@pytest.mark.parametrize("sent", [b"not gzip at all", gzip.compress(bytes(5000))], ids=["damaged", "too large"])
def test_a_response_that_cannot_be_decoded_is_kept_as_it_came(sent):
    capture, recorded = start_capture(headers=(("content-encoding", "gzip"),), limit=1000)
    capture.feed(sent[:1])
    capture.feed(sent[1:])
    capture.close()
    assert recorded().response.body == sent
    assert recorded().response.encoded


def test_the_copy_of_an_endless_response_stops_at_the_limit():
    capture, recorded = start_capture(limit=1000)
    for _ in range(30):
        capture.feed(bytes(100))
    capture.close()
    assert len(recorded().response.body) == 1000
    assert recorded().response.clipped


@pytest.mark.parametrize(("reason", "answered"), [(None, False), ("FINISH_REASON_UNSPECIFIED", False), ("STOP", True)])
def test_a_finish_reason_on_every_event_makes_few_entries(reason, answered):
    entries = Entries()
    capture = Capture(entries, Scrubber(), "id", 10**6, PROVIDERS["gemini"].terminal_pattern)
    capture.start(200, ())
    events = sse(*[{"candidates": [{"content": {"parts": [{"text": "word "}]}, "finishReason": reason}]}] * 100)
    for event in events:
        capture.feed(event)
    assert capture.has_terminal_event == answered
    capture.close()
    assert len(entries) <= 5
    assert b"".join(entry.response.body for entry in entries) == b"".join(events)
