"""Explaining stored runs, and keeping their causes in line with the answer."""

import pytest
from msgspec.structs import replace

from playhead.journal.entries import ReindexEntry
from playhead.recorder import causes
from playhead.recorder.deletion import delete_runs
from playhead.recorder.interventions import append_to_journal, record_explanation
from playhead.schemas.errors import NotFoundError
from playhead.schemas.events import ScoreRemoved, Started
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG, WHY_TAG
from playhead.schemas.settings import RedactSettings
from playhead.schemas.why import Explanation
from playhead.store import tasks
from playhead.store.filters import RunFilter
from playhead.store.read import get_run
from playhead.store.runs import get_summary, resolve_run
from playhead.store.tool_examples import find_tool_examples
from playhead.store.why import explain_run, find_similar_passing_runs, group_failures
from support.journals import everything_in, write
from support.store import listed_ids, tag_calls
from support.stories import START, Story, tool
from support.tasks import attempt

pytestmark = pytest.mark.slow

PAY = ("pay", {"method": "platinum"})
PAY_WRONGLY = ("pay", {"method": "voucher"})


@pytest.fixture
def record(home, drain):
    """A function that stores stories. Storing one again adds only what is new in it."""
    stored = set()

    def record(*stories):
        for story in stories:
            calls = [call for call in story.exchanges if call.id not in stored]
            events = [event for event in story.events if event.id not in stored]
            stored.update(item.id for item in (*calls, *events))
            write(home, *calls, events=events)
        drain()

    return record


def good(label="good", task="Renew my locker", tags=None, **more):
    story = attempt(PAY, ok=True, label=label, task=task, **more)
    tag_calls(story, **tags or {})
    return story


def bad(label="bad", task="Renew my locker", tags=None, **more):
    story = attempt(PAY_WRONGLY, ok=False, label=label, task=task, **more)
    tag_calls(story, **tags or {})
    return story


def blamed_step(database, run="bad"):
    """Return the answer's step, after checking that the run, its summary and the SQL view agree with it."""
    cause = get_summary(database, run).cause
    assert get_run(database, run).cause == cause
    assert database.query(f"SELECT cause FROM runs_view WHERE id = '{run}'") == [(cause.signature.encode(),)]
    assert explain_run(database, run).step == cause.step
    return cause.step


def compared_with(database, run="bad"):
    return {other for fact in explain_run(database, run).evidence for other in fact.runs}


def trial(experiment):
    return {"task": "1", EXPERIMENT_TAG: experiment, TRIAL_TAG: ""}


def test_the_cause_follows_a_pass_that_comes_and_goes(database, record):
    passing = attempt(PAY, ok=None, label="good")
    record(bad(), passing)
    assert not blamed_step(database)
    passing.score(True)
    record(passing)
    assert blamed_step(database)
    passing.note(ScoreRemoved())
    record(passing)
    assert not blamed_step(database)


def test_nothing_of_a_deleted_run_stays_in_another_cause(home, database, record):
    record(bad(), good())
    assert blamed_step(database)
    delete_runs(home, database, ["good"])
    assert b"platinum" not in everything_in(database)
    record()
    assert not blamed_step(database)


def test_the_cause_survives_a_reindex(home, database, record):
    record(bad(), good())
    append_to_journal(home, ReindexEntry(["bad", "good"], prices={}, rules=None))
    record()
    assert blamed_step(database)


@pytest.mark.parametrize(
    ("failed", "passing", "is_same_task"),
    [
        ({"task": "Renew it", "tags": {"task": "1"}}, {"task": "Extend it", "tags": {"task": "1"}}, True),
        ({"tags": {"task": "1"}}, {"tags": {"task": "2"}}, False),
        ({"tags": {"task": "1"}}, {}, True),
        ({"task": "Renew it", "tags": trial("a")}, {"task": "Extend it", "tags": trial("a")}, True),
        ({"task": "Renew it", "tags": trial("a")}, {"task": "Extend it", "tags": trial("b")}, False),
        ({"task": "Hello there!"}, {"task": "Hello there!"}, False),
        ({"task": "Rules. " * 100 + "Renew"}, {"task": "Rules. " * 100 + "Renew"}, True),
        ({"task": "Rules. " * 100 + "Renew"}, {"task": "Rules. " * 100 + "Cancel"}, False),
    ],
)
def test_which_runs_have_the_same_task(database, record, failed, passing, is_same_task):
    record(bad(**failed))
    record(good(**passing))
    assert bool(blamed_step(database)) == is_same_task


def test_a_row_of_an_earlier_release_is_matched_by_its_title(database, record):
    record(good(task="Renew locker № 7"))
    columns = "id, version, ts, status, summary"
    database.execute(f"INSERT INTO runs ({columns}) SELECT id, version + 1, ts, status, summary FROM runs FINAL")
    record(bad(task="Renew locker № 7"))
    assert blamed_step(database)


def replay_of_bad(label, **tags):
    story = good(label)
    story.events.append(Started([], tags=tags, replay_of="bad").as_event(label, START))
    return story


def test_the_replays_of_a_proof_are_not_listed_and_are_compared_only_for_lack_of_others(database, record):
    record(bad(), replay_of_bad("proof", **{WHY_TAG: "proof"}))
    assert compared_with(database) == {"proof"}
    assert "proof" not in [*listed_ids(database, batches=False), resolve_run(database, "last")]
    record(good())
    assert compared_with(database) == {"good"}


def test_its_own_passing_replays_come_first(home, database, record):
    record(bad(), good())
    record(replay_of_bad("replay"))
    assert compared_with(database) == {"replay"}
    assert "passing replay" in get_summary(database, "bad").cause.message
    delete_runs(home, database, ["replay"])
    record()
    assert "passing run" in get_summary(database, "bad").cause.message


def test_a_failed_run_is_not_explained_again_once_it_has_enough_passing_runs(database, record):
    record(bad(), *(good(f"good-{number}") for number in range(tasks.MAX_COMPARED + 1)))
    [before] = tasks.get_run_rows(database, ["bad"])
    record(good("later"))
    assert tasks.get_run_rows(database, ["bad"]) == [before]
    assert len(compared_with(database)) == tasks.MAX_COMPARED


def test_what_does_not_fit_into_a_batch_is_left_for_a_later_recorder(database, record, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(causes, "_COMMAND_SECONDS", 0)
        record(bad(), good())
    assert explain_run(database, "bad").step
    assert not get_summary(database, "bad").cause.step
    assert group_failures(database, RunFilter()).pending == 1
    record()
    assert blamed_step(database)


def test_the_cause_follows_a_pass_that_another_recorder_stored_meanwhile(database, record, monkeypatch):
    update = causes.CauseUpdater.update
    monkeypatch.setattr(causes.CauseUpdater, "update", lambda _: None)
    record(bad())
    write_explained_runs = tasks.write_explained_runs

    def write_after_another_recorder(*arguments):
        monkeypatch.setattr(tasks, "write_explained_runs", write_explained_runs)
        record(good())
        monkeypatch.setattr(database, "is_shared", True)
        write_explained_runs(*arguments)

    monkeypatch.setattr(tasks, "write_explained_runs", write_after_another_recorder)
    update(causes.CauseUpdater(database, has_proxy=False))
    monkeypatch.undo()
    assert blamed_step(database)


def test_a_bug_in_explaining_loses_no_call(database, record, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(causes, "RunExplainer", None)
        record(bad(), good())
    assert sorted(listed_ids(database)) == ["bad", "good"]
    record()
    assert blamed_step(database)


def test_a_stored_proof_becomes_the_cause_and_does_not_lengthen_the_run(home, database, record):
    story = bad()
    record(story)
    before = get_summary(database, "bad")
    key = "sk-ant-api03-" + "a1B2" * 20
    proof = Explanation(run="bad", step=story.exchanges[1].id, basis="replay", summary=f"It sent {key}.")
    record_explanation(home, proof, before.step_count, RedactSettings())
    record()
    assert key.encode() not in everything_in(database)
    assert blamed_step(database) == proof.step
    assert get_summary(database, "bad").duration_ms == before.duration_ms


def test_annotations_count_although_another_run_listed_the_tools(database, record):
    def use(label, value):
        story = Story(label)
        talk = story.talk()
        for name in ("update_view", "get_ticket"):
            talk.asks((f"desk_{name}", {"value": value}))
            story.mcp(name, {"value": value}, "ok")
            talk.gets("ok")
        talk.says()
        story.score(label == "good")
        return story

    hints = {"update_view": True, "get_ticket": False}
    listing = Story("listing")
    tools = [{"name": name, "annotations": {"readOnlyHint": hint}} for name, hint in hints.items()]
    listing.rpc("tools/list", {}, result={"tools": tools})
    record(listing, use("good", "alpha"), use("bad", "omega"))
    assert get_summary(database, "bad").cause.tool == "desk_get_ticket"


def test_failures_are_grouped_largest_first(database, record):
    idle = attempt(ok=False, label="idle")
    record(good(), bad("bad-1"), bad("bad-2"), idle, bad("alone", task="Cancel it"), bad("trial", tags=trial("a")))
    found = group_failures(database, RunFilter())
    assert found.failed == 4
    assert [(group.runs, group.tool, group.is_explained) for group in found.groups] == [
        (("bad-2", "bad-1"), "pay", True),
        (("idle",), "pay", True),
        (("alone",), None, False),
    ]
    assert listed_ids(database, cause=found.groups[1].signature) == ["idle"]
    assert group_failures(database, RunFilter(limit=1)).shortened
    assert group_failures(database, RunFilter(q="voucher")).failed == 3
    assert group_failures(database, RunFilter(tags=["experiment=a"])).failed == 1


def test_a_group_of_unexplained_runs_is_not_named_after_one_runs_note(database, record):
    stories = [attempt(ok=None, label=label) for label in ("rude", "slow")]
    for story in stories:
        story.score(False, note=f"too {story.label}")
    record(*stories)
    assert [group.message for group in group_failures(database, RunFilter()).groups] == ["scored as failed"]


def test_similar_runs_have_the_same_task_or_else_the_same_prompt(database, record):
    tools = [tool("pay", {})]
    record(bad(tools=tools), good("same"), good("alike", "Cancel it", tools=tools), good("unrelated", "Cancel it"))
    assert find_similar_passing_runs(database, "bad", limit=5) == ["same", "alike"]
    with pytest.raises(NotFoundError):
        explain_run(database, "nothing")


def test_tool_examples_come_from_other_real_runs_in_which_the_tool_worked(database, record):
    own = attempt(ok=False, label="own", tools=[tool("pay", {})])
    broken = attempt((*PAY, "Error: down"), ok=False, label="broken")
    record(own, good(), broken, good("trial", tags=trial("a")))
    assert [recording.run for recording in find_tool_examples(database, [own.recording()])] == ["good"]


def test_a_made_up_result_is_labelled_in_its_step_and_in_the_answer(database, record):
    replay = good("replay")
    replay.exchanges[1] = replace(replay.exchanges[1], simulated_results=(0,))
    replay.events.append(Started([], replay_of="bad").as_event("replay", START))
    record(bad(), replay)
    assert [step.simulated for step in get_run(database, "replay").steps] == [False, True, False]
    assert explain_run(database, "bad").simulated
    assert get_summary(database, "bad").cause.message.endswith("(rests on simulation)")
