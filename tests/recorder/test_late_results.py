"""A result that arrives on a later request belongs to the call that began the work."""

import pytest

from playhead.analysis.runs import read_run
from playhead.journal.entries import ReindexEntry
from playhead.recorder.interventions import append_to_journal
from playhead.replay.comparator import find_executed_calls
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from playhead.store.read import get_run
from playhead.store.stats import StatsFilter, get_stats
from support.journals import write
from support.provider import sse
from support.replies import RESPONSES, response
from support.store import listed_runs
from support.stories import Story

LONG_TEXT = "booked " * 1000
LONG_RESULT = {"content": [{"type": "text", "text": LONG_TEXT}]}
TASK = {"taskId": "t1", "status": "working"}
CANCELLED_TASK = TASK | {"status": "cancelled", "statusMessage": "late"}
# The two forms in which a server can answer a tool call with a task
FLAT_TASK = TASK | {"resultType": "task"}
NESTED_TASK = {"task": TASK}


def outline(run):
    return run.status, run.cost_usd, [(step.text, step.error, step.tool) for step in run.steps]


@pytest.fixture(params=["in one batch", "with a restart after each call"])
def store(request, home, database, drain):
    """A function that stores a story and returns its run. It checks that the list, a reindex and the tape all agree."""

    def store(story):
        batches = [story.exchanges]
        if request.param != "in one batch":
            batches = [[call] for call in story.exchanges]
        for calls in batches:
            write(home, *calls)
            drain()
        [listed] = listed_runs(database)
        run = get_run(database, listed.id)
        assert (listed.status, listed.usage, listed.step_count) == (run.status, run.usage, len(run.steps))

        append_to_journal(home, ReindexEntry([run.id], {}, None))
        drain()
        assert outline(get_run(database, run.id)) == outline(run)
        assert outline(read_run(story.recording(), Config(), now())) == outline(run)
        return run

    return store


def background_story(*fetched_responses):
    """A background response that is polled once while in progress, and then once for each of these responses."""
    story = Story(None)
    queued = response(id="resp_1", status="queued", usage=None, background=True)
    story.send({"model": "gpt-5", "input": "Count the ferries.", "background": True}, queued, path=RESPONSES)
    story.http(f"{RESPONSES}/resp_1", queued | {"status": "in_progress"}, upstream="openai")
    for fetched in fetched_responses:
        story.http(f"{RESPONSES}/resp_1", fetched | {"id": "resp_1", "background": True}, upstream="openai")
    return story


def test_a_background_response_that_is_fetched_twice_counts_once(store, database):
    run = store(background_story(response("Nine."), response("Nine.")))
    assert (run.status, run.model_calls, run.cost_usd, run.steps[0].text) == ("clean", 1, 0.00225, "Nine.")
    assert [(row.calls, row.cost_usd) for row in get_stats(database, StatsFilter()).models] == [(1, 0.00225)]


def test_a_background_response_that_fails_fails_its_run(store):
    run = store(background_story(response(status="failed", error={"message": "it broke"})))
    assert run.status == "failed"
    assert [finding.evidence for finding in run.findings] == ["it broke"]


def test_a_background_response_that_is_never_fetched_leaves_its_run_incomplete(store):
    run = store(background_story())
    assert (run.status, run.cost_usd) == ("incomplete", None)
    assert "background" in run.hints[0]


def test_a_fork_does_not_compare_the_requests_that_poll_for_a_result():
    assert find_executed_calls(background_story(response("Nine.")).recording(), []) == []


def task_story(task, last_method, **last_outcome):
    """A tool call that is answered with a task, polled once while working, and then ended by one more request."""
    story = Story(None)
    story.rpc("tools/call", {"name": "book"}, result=task)
    story.rpc("tasks/get", {"taskId": "t1"}, result=TASK)
    story.rpc(last_method, {"taskId": "t1"}, **last_outcome)
    return story


@pytest.mark.parametrize(
    ("task", "method", "result"),
    [
        (FLAT_TASK, "tasks/get", TASK | {"status": "completed", "result": LONG_RESULT}),
        (NESTED_TASK, "tasks/result", LONG_RESULT),
    ],
)
def test_a_tasks_result_becomes_the_result_of_its_tool_call(store, task, method, result):
    run = store(task_story(task, method, result=result))
    assert run.findings == ()
    assert run.steps[0].tool.result == LONG_TEXT


@pytest.mark.parametrize(
    ("task", "method", "outcome", "message"),
    [
        (FLAT_TASK, "tasks/get", {"result": TASK | {"status": "failed", "error": {"message": "full"}}}, "full"),
        (
            NESTED_TASK,
            "tasks/get",
            {"result": CANCELLED_TASK},
            "cancelled: late",
        ),
        (NESTED_TASK, "tasks/result", {"error": {"message": "full"}}, "full"),
    ],
)
def test_a_tasks_failure_becomes_an_error_of_its_tool_call(store, task, method, outcome, message):
    [finding] = store(task_story(task, method, **outcome)).findings
    assert (finding.kind, finding.tool) == ("tool_error", "book")
    assert message in finding.message


def test_a_tasks_result_replaces_its_less_detailed_status(store):
    story = Story(None)
    story.rpc("tools/call", {"name": "book"}, result=NESTED_TASK)
    story.rpc("tasks/get", {"taskId": "t1"}, result=TASK | {"status": "failed"})
    story.rpc("tasks/result", {"taskId": "t1"}, error={"message": "the hotel is full"})
    assert [finding.evidence for finding in store(story).findings] == ["the hotel is full"]


@pytest.mark.parametrize(
    ("is_delivered", "status", "result"), [(True, "clean", LONG_TEXT), (False, "degraded", None)], ids=["ends", "lost"]
)
def test_an_mcp_stream_may_be_resumed_several_times(store, is_delivered, status, result):
    story = Story(None)
    session = {"mcp-session-id": "s1"}
    request = {"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": {"name": "book"}}
    story.http("", b"id: 1\ndata:\n\n", request, "POST", headers=session)
    story.http("", b"id: 2\ndata:\n\n", headers=session | {"last-event-id": "1"})
    if is_delivered:
        last_event = b"".join(sse({"jsonrpc": "2.0", "id": 4, "result": LONG_RESULT}))
        story.http("", last_event, headers=session | {"last-event-id": "2"})
    run = store(story)
    assert (run.status, run.steps[0].tool.result) == (status, result)
