import gzip
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.journal.capture import Capture
from playhead.journal.scrub import Scrubber
from playhead.schemas.marks import REDACTED
from playhead.wire.providers.registry import DIALECTS, api_of
from playhead.wire.responses import read_reply
from support.builders import Entries, exchange
from support.http import Seen
from support.processes import KEY
from support.provider import ANSWER, chunk, model, question, sse

PATHS = ["/chat/completions", "/responses", "/v1/messages", "/models/g:streamGenerateContent"]


def capturing(path="/chat/completions", headers=(), limit=10**6):
    entries, call = Entries(), exchange(question(), path=path)
    capture = Capture(entries, Scrubber([KEY]), call.id, limit, DIALECTS[api_of(call.request)].terminal)
    capture.open(call)
    capture.start(200, headers)
    return capture, lambda: entries.exchanges()[0]


@given(
    st.sampled_from(PATHS),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.sets(st.integers(0, 1500), max_size=60) | st.just(set(range(1500))),
)
def test_a_stream_cut_anywhere_is_in_the_journal_before_its_end_is_passed_on(path, ending, compressed, cuts):
    _, _, events = model(Seen({}, json.dumps(question(stream=True)).encode(), path=path))
    body = b"".join(events).replace(b"\n", ending)
    sent = gzip.compress(body) if compressed else body
    capture, recorded = capturing(path, (("content-encoding", "gzip"),) * compressed)
    for start, end in itertools.pairwise([0, *sorted(cuts), 9999]):
        capture.feed(sent[start:end])
    so_far = read_reply(api_of(recorded().request), recorded().response.body)
    assert (so_far.message.text, so_far.complete) == (ANSWER, True)
    capture.close()
    assert recorded().response.body == body
    assert recorded().first_token_ms <= recorded().latency_ms


def test_a_model_that_says_done_has_not_ended():
    capture, recorded = capturing()
    capture.feed(b"".join(sse(chunk(content="\ndata: [DONE]\n\n"))))
    assert recorded().in_flight


def test_what_follows_the_terminal_event_is_kept_and_scrubbed():
    capture, recorded = capturing()
    for piece in (f": {KEY}\n\ndata: [DONE]\n\n: {KEY[:9]}", f"{KEY[9:]}\n\n"):
        capture.feed(piece.encode())
    capture.close()
    assert recorded().response.body == f": {REDACTED}\n\ndata: [DONE]\n\n: {REDACTED}\n\n".encode()
    assert recorded().redacted


@pytest.mark.parametrize("sent", [b"not gzip at all", gzip.compress(bytes(5000))], ids=["damaged", "too large"])
def test_a_reply_that_cannot_be_decoded_is_kept_as_it_came(sent):
    capture, recorded = capturing(headers=(("content-encoding", "gzip"),), limit=1000)
    capture.feed(sent[:1])
    capture.feed(sent[1:])
    capture.close()
    assert (recorded().response.body, recorded().response.encoded) == (sent, True)


def test_the_copy_of_an_endless_reply_stops_at_the_limit():
    capture, recorded = capturing(limit=1000)
    for _ in range(30):
        capture.feed(bytes(100))
    capture.close()
    assert (len(recorded().response.body), recorded().response.clipped) == (1000, True)


@pytest.mark.parametrize(("reason", "answered"), [(None, False), ("FINISH_REASON_UNSPECIFIED", False), ("STOP", True)])
def test_a_finish_reason_on_every_event_makes_few_entries(reason, answered):
    entries = Entries()
    capture = Capture(entries, Scrubber(), "id", 10**6, DIALECTS["gemini"].terminal)
    capture.start(200, ())
    events = sse(*[{"candidates": [{"content": {"parts": [{"text": "word "}]}, "finishReason": reason}]}] * 100)
    for event in events:
        capture.feed(event)
    assert capture.has_terminal_event == answered
    capture.close()
    assert len(entries) <= 5
    assert b"".join(entry.response.body for entry in entries) == b"".join(events)
