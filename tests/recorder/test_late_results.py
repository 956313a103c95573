"""A result that comes on a later request belongs to the call that began the work."""

import pytest

from playhead.analysis.runs import read_run
from playhead.journal.entries import ReindexEntry
from playhead.recorder.on_demand import hand_over
from playhead.replay.comparator import deeds_of
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from playhead.store.read import get_run
from playhead.store.runs import RunFilter, list_runs
from playhead.store.stats import StatsFilter, get_stats
from support.journals import write
from support.provider import sse
from support.replies import RESPONSES, response
from support.stories import Story


@pytest.fixture(params=["in one batch", "with a restart after each call"])
def stored(request, home, database, drain):
    """Stores a story, and returns its one run. Its list entry, a reindex and its tape must all agree."""

    def outline(run):
        return run.status, run.cost_usd, [(step.text, step.error, step.tool) for step in run.steps]

    def store(story):
        for calls in [story.exchanges] if request.param == "in one batch" else zip(story.exchanges):
            write(home, *calls)
            drain()
        [listed] = list_runs(database, RunFilter()).runs
        run = get_run(database, listed.id)
        assert (listed.status, listed.usage, listed.step_count) == (run.status, run.usage, len(run.steps))
        hand_over(home, ReindexEntry([run.id], {}, None))
        drain()
        assert (
            outline(run) == outline(get_run(database, run.id)) == outline(read_run(story.recording(), Config(), now()))
        )
        return run

    return store


def in_background(*fetched):
    story = Story(None)
    queued = response(id="resp_1", status="queued", usage=None, background=True)
    story.send({"model": "gpt-5", "input": "Count the ferries.", "background": True}, queued, path=RESPONSES)
    for reply in (queued | {"status": "in_progress"}, *(one | {"id": "resp_1", "background": True} for one in fetched)):
        story.http(f"{RESPONSES}/resp_1", reply, upstream="openai")
    return story


def test_a_background_response_is_counted_once(stored, database):
    run = stored(in_background(response("Nine."), response("Nine.")))
    assert (run.status, run.model_calls, run.cost_usd, run.steps[0].text) == ("clean", 1, 0.00225, "Nine.")
    assert [(row.calls, row.cost_usd) for row in get_stats(database, StatsFilter()).models] == [(1, 0.00225)]


def test_a_background_response_that_fails_is_a_failure(stored):
    run = stored(in_background(response(status="failed", error={"message": "it broke"})))
    assert (run.status, [one.evidence for one in run.findings]) == ("failed", ["it broke"])


def test_a_background_response_that_is_never_fetched_is_not_clean(stored):
    run = stored(in_background())
    assert (run.status, run.cost_usd, "background" in run.hints[0]) == ("incomplete", None, True)


LONG = {"content": [{"type": "text", "text": "booked " * 1000}]}
TASK = {"taskId": "t1", "status": "working"}


@pytest.mark.parametrize(
    ("created", "later", "error"),
    [
        (TASK | {"resultType": "task"}, {"result": TASK | {"status": "completed", "result": LONG}}, None),
        (TASK | {"resultType": "task"}, {"result": TASK | {"status": "failed", "error": {"message": "full"}}}, "full"),
        ({"task": TASK}, {"result": TASK | {"status": "cancelled", "statusMessage": "late"}}, "cancelled: late"),
        ({"task": TASK}, {"method": "tasks/result", "result": LONG}, None),
        ({"task": TASK}, {"method": "tasks/result", "error": {"message": "full"}}, "full"),
    ],
)
def test_a_tasks_outcome_is_that_of_its_tool_call(stored, created, later, error):
    (story := Story(None)).rpc("tools/call", {"name": "book"}, result=created)
    story.rpc("tasks/get", {"taskId": "t1"}, result=TASK)
    story.rpc(**{"method": "tasks/get", "params": {"taskId": "t1"}} | later)
    run = stored(story)
    assert [(one.kind, one.tool, error in one.message) for one in run.findings] == [("tool_error", "book", True)][
        : bool(error)
    ]
    assert error or run.steps[0].tool.result == "booked " * 1000


def test_a_tasks_result_says_more_than_its_status(stored):
    (story := Story(None)).rpc("tools/call", {"name": "book"}, result={"task": TASK})
    story.rpc("tasks/get", {"taskId": "t1"}, result=TASK | {"status": "failed"})
    story.rpc("tasks/result", {"taskId": "t1"}, error={"message": "the hotel is full"})
    assert [one.evidence for one in stored(story).findings] == ["the hotel is full"]


def test_a_fork_does_not_compare_the_requests_for_a_result():
    assert deeds_of(in_background(response("Nine.")).recording(), []) == []


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_stream_may_be_resumed_several_times(stored, is_delivered):
    story, session = Story(None), {"mcp-session-id": "s1"}
    call = {"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": {"name": "book"}}
    story.http("", b"id: 1\ndata:\n\n", call, "POST", headers=session)
    story.http("", b"id: 2\ndata:\n\n", headers=session | {"last-event-id": "1"})
    if is_delivered:
        result = b"".join(sse({"jsonrpc": "2.0", "id": 4, "result": LONG}))
        story.http("", result, headers=session | {"last-event-id": "2"})
    run = stored(story)
    assert (run.status, run.steps[0].tool.result) == (
        ("clean", "booked " * 1000) if is_delivered else ("degraded", None)
    )
