"""Fan-outs, handoffs and the outline, and that a run is judged the same however its steps arrive."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.outline import outline
from playhead.schemas.settings import ToolSettings
from support.stories import Story


def ends(run):
    return [([branch.end for branch in fan.branches], fan.finished) for fan in run.fan_outs]


def test_a_fan_out_counts_its_finished_branches():
    story = Story()
    story.talk("Plan").says()
    story.talk("One").says(seconds=3)
    story.talk("Two").says(wait=0.1, seconds=3)
    story.talk("Three").fails(500, wait=0.1)
    run = story.run()
    assert (ends(run), run.status) == ([(["finished", "finished", "failed"], 2)], "degraded")


@pytest.mark.parametrize("left_after", [0.5, 2.5], ids=["before", "after"])
def test_a_branch_cancelled_while_a_sibling_succeeds_is_no_failure(left_after):
    story = Story()
    story.talk(system="Fast").says(seconds=2)
    story.talk(system="Slow").is_left(wait=0.1, seconds=left_after)
    run = story.run()
    assert (ends(run), run.status, run.findings) == ([(["finished", "cancelled"], 1)], "clean", ())
    assert [step.cancelled for step in run.steps] == [False, True]


def test_a_branch_may_be_cancelled_turns_after_it_began():
    story = Story()
    story.talk("One").says(seconds=4)
    slow = story.talk("Two")
    slow.uses("search")
    slow.is_left(seconds=2.5)
    assert (ends(story.run()), story.run().status) == ([(["finished", "cancelled"], 1)], "clean")


def test_a_call_left_with_no_sibling_that_succeeded_is_a_failure():
    story = Story()
    story.talk("One").is_left(seconds=2)
    story.talk("Two").is_left(wait=0.1, seconds=2)
    assert (story.found(), story.run().status) == ([("stream_cut", False)] * 2, "failed")


def test_a_side_call_at_the_start_excuses_no_later_failure():
    story = Story()
    story.talk("Write a title").says(seconds=1.5)
    main = story.talk()
    for n in range(5):
        main.uses("search", n=n)
    main.is_left()
    assert story.run().status == "failed"


def test_a_handoff_says_what_changed():
    story = Story()
    talk = story.talk(system="Triage", tools=["transfer"])
    talk.uses("transfer")
    talk.system = "Billing"
    talk.uses("transfer", n=2)
    talk.tools = []
    talk.says()
    steps = [step for step in story.run().steps if not step.tool]
    assert [step.handoff for step in steps] == [(), ("prompt",), ("tools",)]
    assert len({step.version for step in steps}) == 3


def test_claude_codes_attribution_makes_no_new_version():
    story = Story()
    for mark in "ab":
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {mark}", "You code.")]
        story.send({"system": system}, {"content": [], "stop_reason": "end_turn"}, path="/v1/messages")
    first, second = story.run().steps
    assert first.version == second.version is not None


def test_the_outline_nests_retries_sub_agents_and_branches():
    story = Story()
    lead = story.talk()
    lead.asks(("delegate", {"q": "Find the best season"}), ("clock", {}))
    worker = story.talk("Find the best season")
    worker.uses("search")
    worker.says()
    lead.gets("Spring", "noon")
    lead.fails()
    lead.uses("book")
    lead.says()
    one, two = story.talk("One"), story.talk("Two")
    one.asks(("search", {}), seconds=0.5)
    two.says(wait=0.1)
    one.gets("ok")
    one.says()
    one.hears("Now sum it up")
    one.says()
    assert [(row.step.n, row.depth, bool(row.heading)) for row in outline(story.run())] == [
        *((1, 0, False), (2, 0, False), (4, 1, False), (5, 1, False), (6, 1, False), (3, 0, False)),
        *((7, 0, False), (8, 1, False), (9, 0, False), (10, 0, False)),
        *((11, 1, True), (13, 1, False), (14, 1, False), (12, 1, False), (15, 0, False)),
    ]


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
    "forget": lambda story, talk: talk.messages.pop(0) if len(talk.messages) > 2 else None,
    "gate": lambda story, talk: story.check("gate", len(story.exchanges) % 3 == 0),
}


@given(
    st.lists(st.tuples(st.sampled_from(sorted(MOVES)), st.integers(0, 1)), max_size=25), st.sampled_from([None, 0, 1])
)
def test_any_run_is_whole_and_is_judged_the_same_step_by_step(moves, code):
    story = Story(tools={"book": ToolSettings(side_effects=True)})
    talks = [story.talk(task, tools=["book", "search"]) for task in ("One", "Two")]
    for move, who in [("other", 0), *moves]:
        MOVES[move](story, talks[who])
    if code is not None:
        story.exits(code)
    run = story.run()  # which compares the two ways
    assert sorted(row.step.n for row in outline(run)) == list(range(1, run.step_count + 1))
    assert {one.step for one in (*run.findings, *run.error_path)} <= {None, *run.numbers}
    assert run.cause is None or run.cause in run.findings
    assert (run.cause is None) == (run.status in ("clean", "recovered"))


def test_the_work_for_a_step_does_not_grow_with_its_run():
    story = Story()
    for n in range(400):
        talk = story.talk(f"Task {n}", module=f"module {n % 2}")
        talk.uses("book", "Error: full", n=n)
        talk.fails()
        talk.asks(("pay", {})) if n % 2 else talk.says(f"Answer {n}")
    tally, lines = RunAnalyzer("trip"), []

    def count(frame, event, argument):
        lines[-1] += 1
        return count

    earlier = sys.gettrace()
    for _, reading in story.states():
        lines.append(0)
        sys.settrace(count)
        tally.add([reading], [])
        tally.summary()
        sys.settrace(earlier)
    assert sum(lines[-240:]) <= 1.05 * sum(lines[240:480])


@pytest.mark.parametrize(
    ("seconds", "headers"), [(600, {}), (3, {"x-stainless-read-timeout": "3.0"})], ids=["late", "announced"]
)
def test_a_branch_that_timed_out_has_failed(seconds, headers):
    story = Story()
    story.talk("One").says(seconds=2)
    story.talk("Two").is_left(wait=0.1, seconds=seconds, headers=headers)
    assert (ends(story.run()), story.run().status) == ([(["finished", "failed"], 1)], "degraded")


def test_a_replayed_race_is_one_even_if_the_winner_ended_before_the_rival_began():
    story = Story()
    story.talk(system="Fast").says(seconds=0.002, replayed=True)
    story.talk(system="Slow").is_left(wait=0.005, seconds=0.002, replayed=True)
    assert (ends(story.run()), story.run().status) == ([(["finished", "cancelled"], 1)], "clean")
