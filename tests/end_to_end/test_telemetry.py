"""The spans that a collector receives from a real `serve`, and its /metrics."""

import json
import os
from pathlib import Path

import pytest
from opentelemetry.trace import SpanKind
from prometheus_client.parser import text_string_to_metric_families

from playhead.recorder.telemetry.exporter import CAPTURE_CONTENT_VARIABLE, find_endpoint
from playhead.recorder.telemetry.spans import OutgoingSpan, SpanSender
from playhead.schemas.exchange import now
from support.http import JSON, Upstream, wait_for
from support.processes import SDK_AGENT
from support.provider import call, completion, failing, model, one_by_one, question, says
from support.site import site_in
from support.spans import spans_at

CHAT = "/openai/chat/completions"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER = "00f067aa0ba902b7"
MCP_CALLER = "1" * 16
ROUTED = """
tool = { url = "PROVIDER" }
[models]
first = { upstream = "openai", name = "gpt-4o" }
second = { upstream = "openai", name = "gpt-4o-mini" }
[[routes]]
name = "both"
when = { model = "routed" }
candidates = ["first", "second"]
retries = 0
"""


@pytest.fixture(scope="module")
def collector():
    with Upstream(lambda request: (200, {}, b"")) as collector:
        yield collector


@pytest.fixture(scope="module")
def site(tmp_path_factory, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_SERVICE_NAME": "agents"}
    with site_in(tmp_path_factory.mktemp("site"), ROUTED, **env) as site:
        yield site


def count_spans_sent(monkeypatch, **variables):
    with Upstream(lambda request: (200, {}, b"")) as collector:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **variables}.items():
            monkeypatch.setenv(name, value)
        sender = SpanSender(os.environ, include_content=False)
        span = OutgoingSpan(key="a", name="a", kind=SpanKind.INTERNAL, start=now(), end=now(), attributes={})
        sender.send(span, sender.get_root_context("run"))
        sender.close()
        return len(wait_for(lambda: spans_at(collector)))


@pytest.mark.parametrize("sizes", [{"QUEUE": "100"}, {"EXPORT_BATCH": "99999"}, {"QUEUE": "8", "EXPORT_BATCH": "9"}])
def test_spans_are_sent_whatever_sizes_are_set(monkeypatch, sizes):
    assert count_spans_sent(monkeypatch, **{f"OTEL_BSP_MAX_{name}_SIZE": size for name, size in sizes.items()}) == 1


def test_spans_for_a_collector_on_loopback_bypass_the_http_proxy(monkeypatch, upstream):
    proxy = upstream(lambda request: (200, {}, b""))
    assert count_spans_sent(monkeypatch, http_proxy=proxy.url, no_proxy="") == 1
    assert proxy.seen == []


def wait_for_trace(site, collector, run, span_count):
    """Wait until the traces of a run have at least this many spans, and return them."""

    def get_spans_if_complete():
        site.serve.settle()
        all_spans = spans_at(collector)
        traces = {span["trace"] for span in all_spans if span.get("playhead.run") == run}
        spans = [span for span in all_spans if span["trace"] in traces]
        return spans if len(spans) >= span_count else None

    return wait_for(get_spans_if_complete)


def test_a_run_is_one_trace_with_its_calls_and_tools_and_no_content(site, collector):
    site.workspace.record(site.provider, *SDK_AGENT, "openai-chat")
    run = site.api("runs/last")
    root, first, tool, second = wait_for_trace(site, collector, run["id"], 4)

    assert (root["name"], root["parent"], root["process.exit.code"]) == ("invoke_workflow", "", 0)
    assert (first["name"], tool["name"]) == ("chat gpt-4o-mini", "execute_tool get_weather")
    assert first["parent"] == tool["parent"] == second["parent"] == root["id"]
    assert (tool["start"], tool["end"]) == (first["end"], second["start"])
    assert tool["gen_ai.tool.call.id"] == run["steps"][0]["tool_calls"][0]["id"]
    expected = {
        "service.name": "agents",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.conversation.id": run["id"],
        "gen_ai.response.finish_reasons": ["tool_calls"],
        "gen_ai.usage.input_tokens": 100,
        "server.port": site.provider.server_port,
        "playhead.step": run["steps"][0]["id"],
    }
    assert {name: first[name] for name in expected} == expected
    assert "gen_ai.usage.cache_read.input_tokens" not in first
    assert b"Rome" not in b"".join(request.body for request in collector.seen)


def test_cache_reads_and_writes_have_their_current_names(site, collector):
    usage = {"input_tokens": 5, "output_tokens": 2, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 25}
    site.answers_with(
        lambda request: (200, JSON, {"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage})
    )
    site.serve.post("/r/cached/anthropic/v1/messages", question(model="half an emoji \ud83d"))
    [span] = wait_for_trace(site, collector, "cached", 1)
    assert [span[f"gen_ai.usage.{name}input_tokens"] for name in ("", "cache_read.", "cache_write.")] == [100, 70, 25]


def test_attempts_and_an_mcp_call_are_inside_the_callers_trace(site, collector):
    tool_call = call("look", {"city": "Rome"})
    tool_error = {"content": [{"type": "text", "text": "Rome is shut"}], "isError": True}
    site.answers_with(
        one_by_one(
            failing(503, message="Rome is down"),
            lambda request: (200, JSON, completion(calls=[tool_call])),
            lambda request: (200, JSON, {"jsonrpc": "2.0", "id": 7, "result": tool_error}),
            says("Sorry"),
        )
    )
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-playhead-run": "traced"}
    site.serve.post(CHAT, question(model="routed"), headers)
    params = {"name": "look", "arguments": {"city": "Rome"}, "_meta": {"traceparent": f"00-{TRACE}-{MCP_CALLER}-01"}}
    site.serve.post("/r/traced/tool", {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params})
    history = [
        *question()["messages"],
        {"role": "assistant", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": tool_call["id"], "content": "shut"},
    ]
    site.serve.post(CHAT, question(messages=history), headers)

    spans = {span["name"]: span for span in wait_for_trace(site, collector, "traced", 5)}
    assert {name: (span["trace"], span["parent"], span.get("error.type")) for name, span in spans.items()} == {
        "chat routed": (TRACE, CALLER, None),
        "attempt first": (TRACE, spans["chat routed"]["id"], "503"),
        "attempt second": (TRACE, spans["chat routed"]["id"], None),
        "tools/call look": (TRACE, MCP_CALLER, "tool_error"),
        "chat gpt-4o-mini": (TRACE, CALLER, None),
    }
    expected = {
        "mcp.method.name": "tools/call",
        "jsonrpc.request.id": "7",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.id": tool_call["id"],
        "failed": True,
    }
    assert {name: spans["tools/call look"][name] for name in expected} == expected
    assert b"Rome" not in b"".join(request.body for request in collector.seen)


def test_metrics_count_calls_errors_and_tokens_and_are_documented(site):
    site.answers_with(one_by_one(failing(429), says("Hi")))
    for _ in range(3):
        site.serve.post("/gemini/chat/completions", question())
    site.serve.settle()
    successes = 'playhead_calls_total{kind="model",model="gpt-4o-mini",status="200",upstream="gemini"}'
    wait_for(lambda: site.serve.metrics().get(successes) == 2)

    metrics = site.serve.metrics()
    errors = 'playhead_errors_total{error="rate_limited",kind="model",model="gpt-4o-mini",upstream="gemini"}'
    assert metrics[errors] == 1
    assert metrics['playhead_tokens_total{model="gpt-4o-mini",type="input",upstream="gemini"}'] == 200
    assert (metrics["playhead_store_up"], metrics["playhead_dropped_calls_total"]) == (1, 0)

    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text("utf-8")
    for family in text_string_to_metric_families(site.get("/metrics").text):
        assert family.name.startswith("playhead_")
        assert "`" + family.name.removeprefix("playhead_") in page


@pytest.mark.slow
def test_content_is_exported_on_request_even_when_a_command_is_the_recorder(workspace, upstream):
    collector = upstream(lambda request: (200, {}, b""))
    workspace.record(upstream(model), *SDK_AGENT, "openai-chat")
    workspace.cli("runs", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **{CAPTURE_CONTENT_VARIABLE: "span_only"})
    root, _, tool, second = spans_at(collector)
    assert (root["service.name"], json.loads(tool["gen_ai.tool.call.arguments"])) == ("playhead", {"city": "Rome"})
    parts = [[part["type"] for part in message["parts"]] for message in json.loads(second["gen_ai.input.messages"])]
    assert parts == [["text"], ["tool_call"], ["tool_call_response"]]
    assert json.loads(second["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Rome is 24°C."}], "finish_reason": "stop"}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["refuses", "hangs", "is misnamed"])
def test_a_broken_collector_harms_nothing(workspace, upstream, stalling, how):
    url = {"refuses": workspace.nowhere, "hangs": upstream(stalling()).url, "is misnamed": "no url"}[how]
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    serve = workspace.serve("--upstream", f"openai={upstream(says('Hi')).url}", **env)
    for count in (1, 2, 3):
        serve.post(f"/r/mine{CHAT}", question())
        assert serve.api("runs/mine")["step_count"] == count
    assert serve.stop() == 0
    assert "Traceback" not in serve.log.read_text()


@pytest.mark.parametrize(
    ("variables", "endpoint"),
    [
        ({"OTEL_SERVICE_NAME": "agents"}, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "all", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "traces"}, "traces"),
        ({"OTEL_TRACES_EXPORTER": "console,otlp"}, "http://localhost:4318"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "all", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "all", "OTEL_SDK_DISABLED": "True"}, None),
    ],
)
def test_the_standard_variables_turn_the_export_on_and_off(variables, endpoint):
    assert find_endpoint(variables) == endpoint
