from datetime import timedelta

import pytest

from playhead.analysis import formatting as wording
from playhead.analysis.reading import responses
from playhead.analysis.runs import read_run
from playhead.analysis.transcript import build_transcript
from playhead.schemas.events import Exited, Started
from playhead.schemas.exchange import Fault
from playhead.schemas.settings import Config
from support.builders import START, exchange, recording_of, steps_of
from support.provider import call, chunk, completion, question, sse

STARTED = Started(["agent"]).as_event("trip", START)
HALF = b"".join(sse(chunk(content="Half")))


def good(text="Hello"):
    return exchange(question(text), completion("Hi"))


def bad(status=429):
    return exchange(question(), {"error": {"message": "no"}}, status=status)


def asking(name="get_weather"):
    return exchange(question(), completion(calls=[call(name)]))


def run_of(*exchanges, events=(), minutes=0):
    return read_run(
        recording_of(*exchanges, events=events), Config(), exchanges[-1].started_at + timedelta(minutes=minutes)
    )


def ended(code):
    return [STARTED, Exited(code, "boom").as_event("trip", START)]


def test_each_status():
    assert run_of(good()).status == "clean"
    assert run_of(good(), events=[STARTED]).status == "running"
    assert run_of(exchange(question())).status == "running"
    assert run_of(asking(), minutes=9).status == "running"
    assert run_of(asking(), minutes=11).status == "incomplete"
    assert run_of(asking("final_answer")).status == "clean"
    assert run_of(asking(), events=ended(0)).status == "incomplete"
    assert run_of(bad(), bad(), good()).status == "recovered"
    assert run_of(bad(), good("Something else")).status == "degraded"
    assert run_of(good("Something else"), bad()).status == "failed"
    assert run_of(good(), events=ended(3)).status == "failed"
    assert run_of(good(), events=ended(None)).status == "incomplete"


def test_the_cause_is_the_first_error_that_the_run_never_got_over():
    run = run_of(bad(), good(), bad(401), events=ended(1))
    assert [(finding.kind, finding.class_, finding.recovered) for finding in run.findings] == [
        ("rate_limited", "retryable", True),
        ("provider_error", "fatal", False),
        ("crash", "fatal", False),
    ]
    assert (run.numbers[run.cause.step], run.cause.message) == (3, "401, no")


def test_a_total_with_an_unknown_term_is_unknown():
    whole = run_of(bad(), good(), good())
    assert (whole.usage.input_tokens, whole.usage.output_tokens, whole.usage.cached_tokens) == (200, 20, None)
    partly = run_of(good(), exchange(question(), HALF + b"data: [DONE]\n\n"))
    assert (partly.usage.input_tokens, partly.cost_usd, partly.at_least.input_tokens) == (None, None, 100)
    assert wording.format_run_cost(partly) == "at least $0.000021"
    assert wording.format_run_cost(run_of(bad())) == wording.format_run_tokens(run_of(bad())) == "unknown"


@pytest.mark.parametrize(
    ("reply", "fault", "kind"),
    [
        (HALF, None, "stream_cut"),
        (HALF, "abandoned", "abandoned"),
        (HALF + b"".join(sse(chunk("stop"))), "abandoned", None),
        (HALF + b"".join(sse(chunk("stop"))), "stream_cut", "stream_cut"),
        (b'{"choices": [', "stream_cut", "stream_cut"),
        (HALF + b'data: {"error": "no"}\n\n', "abandoned", "provider_error"),
        (None, "interrupted", "interrupted"),
    ],
)
def test_how_a_reply_ended_decides_its_error(reply, fault, kind):
    [step] = steps_of(exchange(question(), reply, fault=fault and Fault(fault, "")))
    assert (step.error and step.error.kind) == kind


def test_a_fault_in_a_reader_costs_only_its_own_step(monkeypatch):
    real = responses.read_reply
    monkeypatch.setattr(responses, "read_reply", lambda api, body: 1 / 0 if body == b"poison" else real(api, body))
    poisoned, behind = steps_of(exchange(question("x"), b"poison"), good())
    assert (poisoned.error.kind, behind.text) == ("unreadable", "Hi")


def test_a_transcript_shows_only_what_is_new():
    reply = completion(calls=[call(id="1")])
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    history = [*opening, reply["choices"][0]["message"], {"role": "tool", "tool_call_id": "1", "content": "24C"}]
    recording = recording_of(
        exchange({"messages": opening}, reply),
        exchange({"messages": history}, {}, status=500),
        exchange({"messages": history}, completion("Warm.")),
    )
    turns = build_transcript(read_run(recording, Config(), START), recording).turns
    assert [[(line.kind, line.name, line.text) for line in turn.sent + turn.received] for turn in turns] == [
        [("system", None, "Be brief."), ("user", None, "Weather?")],
        [("call", None, '{"city":"Rome"}'), ("result", None, "24C")],
        [],
        [("assistant", None, "Warm.")],
    ]
