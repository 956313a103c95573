"""A run's status, cause and totals, which must not depend on how its steps arrive."""

import sys
from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis import formatting as wording
from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.outline import outline
from playhead.analysis.runs import read_run
from playhead.schemas.events import Exited, Started
from playhead.schemas.settings import Config, ToolSettings
from support.builders import START, exchange, recording_of
from support.provider import call, chunk, completion, question, sse
from support.stories import Story

STARTED = Started(["agent"]).as_event("trip", START)
CUT_STREAM = b"".join(sse(chunk(content="Half")))


def answered_call(text="Hello"):
    return exchange(question(text), completion("Hi"))


def failed_call(status=429):
    return exchange(question(), {"error": {"message": "no"}}, status=status)


def call_asking_for_tool(name="get_weather"):
    return exchange(question(), completion(calls=[call(name)]))


def run_of(*exchanges, events=(), minutes=0):
    return read_run(
        recording_of(*exchanges, events=events), Config(), exchanges[-1].started_at + timedelta(minutes=minutes)
    )


def command_events(code):
    return [STARTED, Exited(code, "boom").as_event("trip", START)]


def forget_first_message(story, talk):
    if len(talk.messages) > 2:
        del talk.messages[0]


MOVES = {
    "ok": lambda story, talk: talk.uses("book", "ok"),
    "other": lambda story, talk: talk.uses("search", str(len(story.exchanges))),
    "error": lambda story, talk: talk.uses("book", "Error: full"),
    "unknown": lambda story, talk: talk.uses("bok"),
    "429": lambda story, talk: talk.fails(),
    "left": lambda story, talk: talk.is_left(wait=0.3, seconds=0.65),
    "slow": lambda story, talk: story.talk(f"Side {len(story.exchanges)}").says(wait=0.2, seconds=2.35),
    "cut": lambda story, talk: talk.says("It", finish="length"),
    "answer": lambda story, talk: (talk.says(), talk.hears("More")),
    "open": lambda story, talk: talk.asks(("book", {"city": "Somewhere warm"})),
    "worker": lambda story, talk: story.talk("Somewhere warm").says(),
    "forget": forget_first_message,
    "gate": lambda story, talk: story.check("gate", len(story.exchanges) % 3 == 0),
}


def test_the_status_follows_from_the_calls_and_the_exit():
    assert run_of(answered_call()).status == "clean"
    assert run_of(answered_call(), events=[STARTED]).status == "running"
    assert run_of(exchange(question())).status == "running"
    assert run_of(call_asking_for_tool(), minutes=9).status == "running"
    assert run_of(call_asking_for_tool(), minutes=11).status == "incomplete"
    assert run_of(call_asking_for_tool("final_answer")).status == "clean"
    assert run_of(call_asking_for_tool(), events=command_events(0)).status == "incomplete"
    assert run_of(failed_call(), failed_call(), answered_call()).status == "recovered"
    assert run_of(failed_call(), answered_call("Something else")).status == "degraded"
    assert run_of(answered_call("Something else"), failed_call()).status == "failed"
    assert run_of(answered_call(), events=command_events(3)).status == "failed"
    assert run_of(answered_call(), events=command_events(None)).status == "incomplete"


def test_the_cause_is_the_first_error_that_was_not_recovered():
    run = run_of(failed_call(), answered_call(), failed_call(401), events=command_events(1))
    assert [(finding.kind, finding.class_, finding.recovered) for finding in run.findings] == [
        ("rate_limited", "retryable", True),
        ("provider_error", "fatal", False),
        ("crash", "fatal", False),
    ]
    assert run.numbers[run.cause.step] == 3
    assert run.cause.message == "401, no"


def test_a_total_with_an_unknown_term_is_unknown():
    whole = run_of(failed_call(), answered_call(), answered_call())
    assert whole.usage.input_tokens == 200
    assert whole.usage.output_tokens == 20
    assert whole.usage.cached_tokens is None
    partly = run_of(answered_call(), exchange(question(), CUT_STREAM + b"data: [DONE]\n\n"))
    assert partly.usage.input_tokens is None
    assert partly.cost_usd is None
    assert partly.at_least.input_tokens == 100
    assert wording.format_run_cost(partly) == "at least $0.000021"
    assert (
        wording.format_run_cost(run_of(failed_call())) == wording.format_run_tokens(run_of(failed_call())) == "unknown"
    )


def test_a_failed_gate_is_recovered_when_it_passes():
    story = Story()
    talk = story.talk()
    first = talk.says("SELEKT 1")
    story.check("sql parses", False, "near SELEKT: syntax error")
    story.check("is polite", True)
    cause = story.run().cause
    assert cause.kind == "gate_failed"
    assert cause.gate == "sql parses"
    assert cause.step == first
    talk.hears("Again")
    second = talk.says("SELECT 1")
    story.check("sql parses", True)
    run = story.run()
    assert run.status == "recovered"
    assert run.findings[0].recovered_by == second
    assert len(run.gates) == 3


def test_the_latest_score_of_each_name_counts():
    story = Story()
    story.talk().says("Oslo")
    length = story.run().duration_ms
    story.score(False, note="wrong city")
    story.score(True, name="tone")
    run = story.run()
    assert run.status == "failed"
    assert run.passed is False
    assert run.cause.kind == "failed_score"
    assert run.cause.evidence == "wrong city"
    story.score(True)
    run = story.run()
    assert run.status == "clean"
    assert run.passed is True
    assert run.findings == ()
    assert run.duration_ms == length


@given(
    st.lists(st.tuples(st.sampled_from(sorted(MOVES)), st.integers(0, 1)), max_size=25), st.sampled_from([None, 0, 1])
)
def test_any_run_is_consistent_and_gets_the_same_summary_step_by_step(moves, code):
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talks = [story.talk(task, tools=["book", "search"]) for task in ("One", "Two")]
    for move, who in [("other", 0), *moves]:
        MOVES[move](story, talks[who])
    if code is not None:
        story.exits(code)
    run = story.run()  # this also analyzes the run step by step, and compares the summaries
    assert sorted(row.step.n for row in outline(run)) == list(range(1, run.step_count + 1))
    assert {item.step for item in (*run.findings, *run.error_path)} <= {None, *run.numbers}
    assert run.cause is None or run.cause in run.findings
    assert (run.cause is None) == (run.status in ("clean", "recovered"))


def test_the_work_for_a_step_does_not_grow_with_its_run():
    story = Story()
    for n in range(400):
        talk = story.talk(f"Task {n}", module=f"module {n % 2}")
        talk.uses("book", "Error: full", n=n)
        talk.fails()
        if n % 2:
            talk.asks(("pay", {}))
        else:
            talk.says(f"Answer {n}")
    analyzer = RunAnalyzer("trip")
    lines = []

    def count(frame, event, argument):
        lines[-1] += 1
        return count

    earlier = sys.gettrace()
    for _, reading in story.states():
        lines.append(0)
        sys.settrace(count)
        analyzer.add([reading], [])
        analyzer.summary()
        sys.settrace(earlier)
    assert sum(lines[-240:]) <= 1.05 * sum(lines[240:480])
