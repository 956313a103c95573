"""Spans in the store: one trace is one run, and one call is one step, in whatever order they come."""

import itertools

import pytest
from msgspec.structs import replace

from playhead.analysis.outline import outline
from playhead.analysis.runs import read_run
from playhead.analysis.span_tree import SpanRow, outline_with_spans
from playhead.config.home import Home
from playhead.formats.tape import read_tape
from playhead.journal.writer import JournalWriter
from playhead.recorder import deferred
from playhead.recorder.deletion import delete_runs
from playhead.recorder.recorder import Recorder
from playhead.schemas.exchange import HOOK, Labels, now
from playhead.schemas.settings import Config
from playhead.store.read import get_recording, get_run
from support import otlp
from support.builders import exchange, save_tape
from support.journals import everything_in, write
from support.otlp import ASKS, DONE, TASK, TOLD, TRACE, USER, agent, at, chat, retrieval, span, tool
from support.provider import completion, question
from support.store import listed_ids, listed_runs

pytestmark = pytest.mark.slow

COST = 21e-6  # of one call
LOOP = [chat(1, [USER], ASKS), tool(2), chat(3, [USER, ASKS, TOLD], DONE)]


@pytest.fixture(params=["one recorder", "restarts"])
def send(request, home, database):
    """A function that stores spans or proxied calls as one batch."""
    recorder = Recorder(home, database, Config())

    def send(*items, run=None):
        write(home, *(item for item in items if not isinstance(item, dict)))
        with JournalWriter(home) as journal:
            otlp.receive(*(item for item in items if isinstance(item, dict)), sink=journal, run=run)
        if request.param == "restarts":
            recorder.start_over()
        while recorder.take_batch():
            pass
        assert not list((home.journal / "damaged").glob("*"))

    return send


one_recorder = pytest.mark.parametrize("send", ["one recorder"], indirect=True)
restarts = pytest.mark.parametrize("send", ["restarts"], indirect=True)


def only_run(database):
    """Return the store's one run, after checking that its summary and its rows agree with it."""
    [summary] = listed_runs(database)
    run = get_run(database, summary.id)
    assert summary == run.summary()
    assert database.query("SELECT count() FROM steps FINAL WHERE kind = 'model'")[0][0] == run.model_calls
    return run


def proxied(second, text=TASK, answer="All set.", headers=(), response_id=None, **more):
    reply = completion(answer) | {"id": response_id or f"chatcmpl-{second}"}
    call = exchange(question(text), reply, started_at=at(second + 0.1), **more)
    return replace(call, request=replace(call.request, headers=headers))


@pytest.mark.parametrize(
    ("send", "order"),
    [*(("one recorder", order) for order in itertools.permutations(range(3))), ("restarts", (2, 1, 0))],
    indirect=["send"],
)
def test_spans_in_any_order_and_twice_make_the_same_run(send, database, order):
    for index in [*order, order[0]]:
        send(LOOP[index])
    run = only_run(database)
    asking, booking, answering = run.steps
    assert (run.title, run.status, run.cost_usd) == (TASK, "clean", pytest.approx(2 * COST))
    assert (booking.parent, answering.parent) == (asking.id, asking.id)
    assert (booking.tool.seen, booking.tool.arguments, booking.tool.result) == ("span", {"hotel": "Z"}, "booked")
    assert (booking.latency_ms, answering.text, answering.from_span) == (500, "All set.", True)


@pytest.mark.parametrize("is_span_first", [False, True], ids=["call first", "span first"])
@pytest.mark.parametrize(
    ("send", "reported", "headers"),
    [
        ("one recorder", chat(1, [USER], DONE), ()),
        ("restarts", chat(1), ()),
        ("one recorder", chat(1, more={"gen_ai.response.id": "chatcmpl-1"}, start=20), ()),
        ("one recorder", chat(1, [USER], DONE), (("traceparent", f"00-{TRACE}-{1:016x}-01"),)),
    ],
    ids=["by content", "by time and usage", "by id with another clock", "with traceparent"],
    indirect=["send"],
)
def test_a_proxied_call_and_its_span_are_one_step(send, database, reported, headers, is_span_first):
    call = proxied(1, headers=headers)
    send(retrieval(7, start=0.2))
    for item in [reported, call, reported] if is_span_first else [call, reported]:
        send(item)
    send(agent({"user.id": "user1"}))
    run = only_run(database)
    [step] = run.steps
    assert (step.id, step.from_span, run.cost_usd) == (call.id, False, pytest.approx(COST))
    assert (run.user, run.shown_status) == ("user1", "clean")
    assert {one.kind: one.step for one in run.spans} == {"agent": None, "retrieval": None, "model": call.id}


@one_recorder
@pytest.mark.parametrize(
    "call",
    [
        proxied(1, text="Book the Hotel Alfa."),
        proxied(1, answer="Sorry."),
        proxied(1, headers=(("traceparent", f"00-{'1' * 32}-{'2' * 16}-01"),)),
        proxied(1, swapped=True),
        proxied(300),
    ],
    ids=["question", "answer", "trace", "replay", "time"],
)
def test_a_similar_proxied_call_is_another_call(send, database, call):
    send(call, chat(1, [USER], DONE))
    assert [run.model_calls for run in listed_runs(database)] == [1, 1]


@one_recorder
def test_a_response_id_finds_its_call_although_the_tokens_were_counted_differently(send, database):
    send(proxied(1))
    send(chat(1, more={"gen_ai.response.id": "chatcmpl-1", "gen_ai.usage.output_tokens": 4}))
    assert only_run(database).usage.output_tokens == 10


@one_recorder
def test_a_proxied_call_is_the_twin_of_only_one_trace(send, database):
    send(proxied(1), chat(1, [USER], DONE))
    send(chat(1, [USER], DONE, trace="1" * 32))
    assert [run.model_calls for run in listed_runs(database)] == [1, 1]


def test_unrelated_proxied_calls_of_one_trace_become_one_run(send, database):
    calls = [proxied(1, "Plan it.", "A plan."), proxied(3, "Check it.", "Fine.")]
    send(*calls)
    for number in (1, 3):
        send(chat(number, more={"gen_ai.response.id": f"chatcmpl-{number}"}))
    run = only_run(database)
    assert [step.id for step in run.steps] == [call.id for call in calls]
    assert [call.request.body for call in get_recording(database, run.id).exchanges()] == [
        call.request.body for call in calls
    ]


@one_recorder
def test_a_trace_joins_the_labelled_run_of_its_call(send, database):
    send(retrieval(7, start=0.2))
    send(proxied(1, labels=Labels("trip")), chat(1))
    run = only_run(database)
    assert (run.id, len(run.spans), run.model_calls) == ("trip", 2, 1)


@one_recorder
def test_a_hooked_call_and_its_span_are_one_step(send, database):
    hooked = exchange({"name": "book", "arguments": {"hotel": "Z"}}, {"result": "booked"}, started_at=at(2.1), path="")
    hooked = replace(hooked, request=replace(hooked.request, method=HOOK))
    send(hooked)
    send(LOOP[0], tool(2, more={"gen_ai.tool.call.arguments": {"hotel": "Z"}}), LOOP[2])
    assert [step.tool.seen for step in only_run(database).steps if step.tool] == ["hook"]


@one_recorder
@pytest.mark.parametrize("batches", [[[0], [1]], [[1], [0]], [[0, 1]]], ids=["outer first", "inner first", "together"])
@pytest.mark.parametrize("parent", [1, otlp.ROOT], ids=["nested", "siblings"])
def test_a_frameworks_span_and_an_sdks_span_are_one_step(send, database, batches, parent):
    reports = [chat(1, [USER], DONE, seconds=2, scope="framework"), chat(2, parent=parent)]
    for batch in batches:
        send(*(reports[index] for index in batch))
    run = only_run(database)
    assert ([step.text for step in run.steps], run.cost_usd) == (["All set."], pytest.approx(COST))
    assert (run.title, run.shown_status) == (TASK, "clean")


@one_recorder
def test_equal_parallel_calls_stay_apart(send, database):
    send(chat(1, [USER], DONE), chat(2, [USER], DONE, start=1))
    assert only_run(database).model_calls == 2


@one_recorder
def test_parallel_tool_spans_find_their_calls_by_id(send, database):
    calls = [
        {"type": "tool_call", "id": city, "name": "book", "arguments": {"city": city}} for city in ("Rome", "Oslo")
    ]
    asking = chat(1, [USER], {"role": "assistant", "parts": calls})
    send(asking, tool(2, call_id="Oslo", error="full"), tool(3, call_id="Rome", start=2.1))
    failures = {step.tool.arguments["city"]: bool(step.error) for step in only_run(database).steps if step.tool}
    assert failures == {"Rome": False, "Oslo": True}


@one_recorder
def test_a_run_without_content_is_not_checked_and_says_why(send, database):
    turns = [chat(number) for number in (1, 3, 5, 7, 9)]
    send(agent(), *turns, *(tool(number, call_id=f"c{number}") for number in (2, 4, 6, 8)))
    run = only_run(database)
    assert (run.title, run.shown_status, run.findings) == ("invoke_agent trip", "unchecked", ())
    assert (run.model_calls, run.tool_calls, run.cost_usd) == (5, 4, pytest.approx(5 * COST))
    assert "CAPTURE_MESSAGE_CONTENT" in run.hints[0]


@one_recorder
@pytest.mark.parametrize(
    ("spans", "status", "cause"),
    [
        ([agent(error="KeyError: 'price'")], "failed", "the span 'invoke_agent trip' failed: KeyError: 'price'"),
        ([agent(), retrieval(5, error="timeout")], "degraded", "the span 'search guides' failed: timeout"),
        ([agent(), retrieval(5, error="timeout"), retrieval(6)], "clean", None),
        ([agent(), span(5, "POST", error="429")], "clean", None),
    ],
)
def test_a_failed_span_counts_unless_the_agent_got_past_it(send, database, spans, status, cause):
    send(*LOOP)
    send(*spans)
    run = only_run(database)
    assert (run.status, run.cause and run.cause.message) == (status, cause)


@restarts
def test_a_trace_becomes_a_run_only_once_it_shows_an_agent(send, database):
    send(span(7, "SELECT hotels", start=0.2))
    assert listed_ids(database) == []
    send(agent(), retrieval(8, start=0.5), *LOOP)
    run = only_run(database)
    rows = outline_with_spans(run, outline(run))
    assert [(row.span.name if isinstance(row, SpanRow) else row.step.n, row.depth) for row in rows] == [
        *[("invoke_agent trip", 0), ("SELECT hotels", 1), ("search guides", 1)],
        *[(1, 1), (2, 1), (3, 1)],
    ]


@one_recorder
def test_a_run_of_spans_is_searched_taped_and_deleted_like_any_other(send, database, home, tmp_path):
    send(agent({"session.id": "chat-7"}), retrieval(8, start=0.5), *LOOP, run="trip")
    run = only_run(database)
    assert listed_ids(database, q="zeta") == listed_ids(database, session="chat-7") == ["trip"]
    save_tape(get_recording(database, "trip"), tmp_path / "trip.jsonl")
    assert read_run(read_tape(tmp_path / "trip.jsonl"), Config(), now()) == run
    delete_runs(home, database, ["trip"])
    assert b"zeta" not in everything_in(database).lower()


def test_instances_that_share_a_store_agree_on_one_run(database, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "is_shared", True)
    monkeypatch.setattr(deferred, "_MIN_ORIGIN_WAIT_SECONDS", 0)
    homes = {name: Home(tmp_path / name) for name in "ab"}
    for home in homes.values():
        home.create()
    recorders = {name: Recorder(home, database, Config()) for name, home in homes.items()}

    def store(name, *spans):
        with JournalWriter(homes[name]) as journal:
            otlp.receive(*spans, sink=journal)
        while recorders[name].take_batch():
            pass

    call = proxied(5, "Check it.", "Fine.")
    store("a", LOOP[2], chat(5, more={"gen_ai.response.id": "chatcmpl-5"}))
    store("b", *LOOP)
    write(homes["b"], call)
    store("b")
    store("a", agent())
    run = only_run(database)
    assert (run.model_calls, run.shown_status) == (3, "clean")
    assert (run.steps[2].parent, run.steps[3].id) == (run.steps[0].id, call.id)
