import pytest

from playhead.analysis.runs import read_run
from playhead.schemas.settings import Config
from support.builders import START, exchange, recording_of
from support.provider import call, completion, question


def run_with(*results, resend_last=False):
    """A loop that calls one tool for each result, and then answers."""
    messages, calls = question()["messages"], []
    for result in results:
        reply = completion(calls=[asked := call("book_hotel")])
        calls.append(exchange({"messages": messages}, reply))
        answer = {"role": "tool", "tool_call_id": asked["id"], "content": result}
        messages = [*messages, reply["choices"][0]["message"], answer]
    calls += [exchange({"messages": messages}, {}, status=429)] * resend_last
    return read_run(recording_of(*calls, exchange({"messages": messages}, completion("Done"))), Config(), START)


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
def test_a_result_that_reads_as_a_failure_is_a_tool_error_marked_as_a_guess(result):
    run = run_with(result)
    assert (run.status, run.cause.kind, run.cause.tool, run.cause.guess) == (
        "degraded",
        "tool_error",
        "book_hotel",
        True,
    )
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
def test_a_result_that_only_mentions_errors_is_none(result):
    assert run_with(result).findings == ()


def test_an_error_that_is_echoed_and_resent_is_one_finding():
    assert [finding.kind for finding in run_with("Error: full", "ok", "ok").findings] == ["tool_error"]
    findings = run_with("Error: full", resend_last=True).findings
    assert [(finding.kind, finding.recovered) for finding in findings] == [
        ("tool_error", False),
        ("rate_limited", True),
    ]


def test_it_is_got_over_when_the_tool_works_later():
    assert (run_with("Error: full", "ok").status, run_with("ok", "Error: full").status) == ("recovered", "degraded")


def test_a_flag_is_no_guess_and_the_tool_is_named_through_server_side_state():
    asking = {"id": "m1", "content": [{"type": "tool_use", "id": "t", "name": "book_hotel", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "no rooms", "is_error": True}
    telling = {"thread": {"previous_message_id": "m1"}, "messages": [{"role": "user", "content": [result]}]}
    calls = exchange(question(), asking, path="/messages"), exchange(telling, {"stop_reason": "x"}, path="/messages")
    cause = read_run(recording_of(*calls), Config(), START).cause
    assert (cause.message, cause.guess) == ("book_hotel() failed: no rooms", False)
