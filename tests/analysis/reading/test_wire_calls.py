"""MCP messages other than tool calls, and JSON-RPC that is not MCP."""

import pytest

from playhead.schemas.exchange import Fault
from support.stories import Story

ABANDONED = Fault("abandoned", "the client left")


def test_a_declined_probe_is_not_an_error_and_a_stream_does_not_keep_a_run_open():
    story = Story()
    story.rpc("server/discover", {}, status=400, error={"code": -32600, "message": "no session"})
    story.rpc("resources/list", {}, error={"code": -32601, "message": "Method not found"})
    story.http("", b"", status=405, headers={"mcp-session-id": "s"})
    story.http("", None, fault=ABANDONED, headers={"mcp-session-id": "s"})
    assert story.run().status == "clean"
    assert [step.error for step in story.run().steps] == [None] * 4
    story.rpc("initialize", {}, status=500, error={"code": 1, "message": "down"})
    assert story.run().status == "failed"
    story.rpc("initialize", {}, result={})
    assert story.found() == [("provider_error", True)]


@pytest.mark.parametrize(
    "params", [None, [], {"name": 5, "arguments": "x"}, {"name": "\ud83d", "arguments": {"a": "\ud83d"}, "_meta": 1}]
)
@pytest.mark.parametrize(
    "result", [None, 7, {"content": [1, {"type": "image"}, {"text": "\ud83d"}], "tools": [{"name": 1}]}]
)
def test_messages_of_any_shape_are_read(params, result, caplog):
    story = Story()
    for method in ("tools/call", "tools/list"):
        story.rpc(method, params, result=result)
    assert [step.kind for step in story.run().steps] == ["tool", "http"]
    assert caplog.text == ""


def test_other_json_rpc_is_plain_http():
    story = Story()
    story.rpc("eth_call", {}, result={})
    assert story.run().steps[0].rpc is None
