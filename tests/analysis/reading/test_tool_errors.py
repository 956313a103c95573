"""A tool's result is recognized as a failure by a flag, a framework's wording, a pattern or a guess."""

import pytest

from playhead.analysis.runs import read_run
from playhead.schemas.settings import Config, ToolSettings
from support.builders import START, exchange, recording_of
from support.provider import call, completion, question
from support.replies import MESSAGES, message, user
from support.stories import Story


def run_with_results(*results, resend_last=False):
    """A loop that calls one tool for each result, and then answers."""
    messages = question()["messages"]
    calls = []
    for result in results:
        asked = call("book_hotel")
        reply = completion(calls=[asked])
        calls.append(exchange({"messages": messages}, reply))
        answer = {"role": "tool", "tool_call_id": asked["id"], "content": result}
        messages = [*messages, reply["choices"][0]["message"], answer]
    if resend_last:
        calls.append(exchange({"messages": messages}, {}, status=429))
    return read_run(recording_of(*calls, exchange({"messages": messages}, completion("Done"))), Config(), START)


def failures(run):
    """Whether each tool step failed."""
    return [bool(step.error) for step in run.steps if step.tool]


@pytest.mark.parametrize(
    "result",
    [
        "Error: no rooms",
        "ERROR - timeout",
        "KeyError: 0",
        "Error: 0, connection refused",
        "RuntimeError('down')",
        "requests.exceptions.HTTPError: 503",
        "Traceback (most recent call last):\n  ...",
        "Failed to reach the hotel",
        "错误：没有房间",
        "执行失败",
        "工具调用失败，请重试",
        '{"code": 500, "msg": "服务异常"}',
        '{"errcode": 40001, "errmsg": "invalid"}',
        '{"error": "no rooms"}',
        '{"success": false}',
        "{'error': 'bad city'}",
        '{"errors": [{"message": "no"}], "data": null}',
        '{"result": "Error: no rooms"}',
    ],
)
def test_a_result_that_looks_like_a_failure_is_a_tool_error_marked_as_a_guess(result):
    run = run_with_results(result)
    assert run.status == "degraded"
    assert run.cause.kind == "tool_error"
    assert run.cause.tool == "book_hotel"
    assert run.cause.guess is True
    assert run.cause.evidence == result
    assert "a guess" in run.cause.message


@pytest.mark.parametrize(
    "result",
    [
        "Top hit: how to read 'Error: 404' pages",
        "Error handling in Go: a guide",
        "3 results\nError: not found",
        "Errors: 0",
        "Failed: 0, Passed: 12",
        "异常：无",
        '{"error": "none", "rooms": 2}',
        '{"file": "a.py", "errors": ["E501"]}',
        "失败是成功之母",
        "错误处理的最佳实践",
        '{"code": 200, "msg": "ok"}',
        '{"code": 404, "name": "Atlanta"}',
        '{"errcode": 0, "error": null}',
        '{"mean": 3.1, "error": 0.02}',
        '{"hits": [{"error": "quoted"}]}',
        "",
    ],
)
def test_a_result_that_only_mentions_errors_is_not_a_failure(result):
    assert run_with_results(result).findings == ()


def test_an_error_that_is_echoed_and_resent_is_one_finding():
    assert [finding.kind for finding in run_with_results("Error: full", "ok", "ok").findings] == ["tool_error"]
    findings = run_with_results("Error: full", resend_last=True).findings
    assert [(finding.kind, finding.recovered) for finding in findings] == [
        ("tool_error", False),
        ("rate_limited", True),
    ]


def test_a_tool_error_is_recovered_when_the_tool_works_later():
    assert run_with_results("Error: full", "ok").status == "recovered"
    assert run_with_results("ok", "Error: full").status == "degraded"


def test_a_flagged_error_is_certain_and_names_its_tool_with_server_side_state():
    asking = {"id": "m1", "content": [{"type": "tool_use", "id": "t", "name": "book_hotel", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "no rooms", "is_error": True}
    telling = {"thread": {"previous_message_id": "m1"}, "messages": [{"role": "user", "content": [result]}]}
    calls = exchange(question(), asking, path="/messages"), exchange(telling, {"stop_reason": "x"}, path="/messages")
    cause = read_run(recording_of(*calls), Config(), START).cause
    assert cause.message == "book_hotel() failed: no rooms"
    assert cause.guess is False


def test_a_result_with_the_status_failed_is_an_error():
    asked = message({"type": "tool_use", "id": "t1", "name": "pay", "input": {}}, stop="tool_use")
    told = user([{"type": "tool_result", "tool_use_id": "t1", "content": "no", "status": "failed"}])
    story = Story()
    story.send({"messages": [user("Pay")]}, asked, path=MESSAGES)
    story.send({"messages": [user("Pay"), asked, told]}, message("Sorry"), path=MESSAGES)
    assert story.found() == [("tool_error", False)]


@pytest.mark.parametrize(
    ("result", "line", "class_"),
    [
        ("An error occurred while running the tool. Please try again. Error: timed out", None, "retryable"),
        ("Tool 'book' failed after 2 attempts with PermissionError: no", None, "fatal"),
        ("Unknown city.\n\nFix the errors and try again.", "Unknown city.", "strategy"),
        ("Error invoking tool 'book' with kwargs {'a': 1} with error:\n a: wrong", "a: wrong", "strategy"),
        ("MCP error -32602: no such room", None, "fatal"),
    ],
    ids=["agents-sdk", "langchain", "pydantic-ai", "langgraph", "mcp"],
)
def test_an_error_in_a_frameworks_wording_is_certain(result, line, class_):
    story = Story()
    talk = story.talk()
    talk.uses("book", result)
    talk.says()
    cause = story.run().cause
    assert cause.message == f"book() failed: {line or result}"
    assert cause.guess is False
    assert cause.class_ == class_


def test_an_error_pattern_replaces_guessing():
    story = Story(tools={"book": ToolSettings(error_pattern="state=(declined|void)")})
    talk = story.talk()
    for name, result in (("book", "Error: rate is 0.2%"), ("other", "state=declined"), ("book", "id=7 state=declined")):
        talk.uses(name, result)
    talk.says()
    run = story.run()
    assert failures(run) == [False, False, True]
    assert run.cause.guess is False


def test_an_error_pattern_takes_linear_time_over_the_whole_result():
    story = Story(tools={"book": ToolSettings(error_pattern="(?i).*(a+)+failed.*")})
    talk = story.talk()
    talk.uses("book", "a" * 10**6 + "\ud83d")
    talk.uses("book", "a" * 10**6 + "FAILED", n=2)
    talk.says()
    assert failures(story.run()) == [False, True]
