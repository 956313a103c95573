"""Spans as a collector gets them from a real `serve`, and /metrics."""

import json
import os
from pathlib import Path

import pytest
from opentelemetry.trace import SpanKind
from prometheus_client.parser import text_string_to_metric_families

from playhead.recorder.telemetry.exporter import CAPTURE_CONTENT_VARIABLE, find_endpoint
from playhead.recorder.telemetry.sender import Span, SpanSender
from playhead.schemas.exchange import now
from support.http import JSON, Upstream, wait_for
from support.processes import SDK_AGENT
from support.provider import call, completion, failing, model, one_by_one, question, says
from support.site import site_in
from support.spans import spans_at

CHAT = "/openai/chat/completions"
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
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


def spans_sent_with(monkeypatch, **variables):
    with Upstream(lambda request: (200, {}, b"")) as collector:
        for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **variables}.items():
            monkeypatch.setenv(name, value)
        sender = SpanSender(os.environ, include_content=False)
        span = Span(key="a", name="a", kind=SpanKind.INTERNAL, start=now(), end=now(), attributes={})
        sender.send(span, sender.get_root_context("run"))
        sender.close()
        return len(wait_for(lambda: spans_at(collector)))


@pytest.mark.parametrize("sizes", [{"QUEUE": "100"}, {"EXPORT_BATCH": "99999"}, {"QUEUE": "8", "EXPORT_BATCH": "9"}])
def test_spans_are_sent_whatever_sizes_are_set(monkeypatch, sizes):
    assert spans_sent_with(monkeypatch, **{f"OTEL_BSP_MAX_{name}_SIZE": size for name, size in sizes.items()}) == 1


def test_spans_for_a_collector_on_loopback_go_around_the_http_proxy(monkeypatch, upstream):
    proxy = upstream(lambda request: (200, {}, b""))
    assert (spans_sent_with(monkeypatch, http_proxy=proxy.url, no_proxy=""), proxy.seen) == (1, [])


def spans_of(site, collector, run, count):
    def found():
        site.serve.settle()
        spans = spans_at(collector)
        traces = {span["trace"] for span in spans if span.get("playhead.run") == run}
        return len(own := [span for span in spans if span["trace"] in traces]) >= count and own

    return wait_for(found)


def test_a_run_is_one_trace_with_its_calls_and_tools_and_no_content(site, collector):
    site.workspace.record(site.provider, *SDK_AGENT, "openai-chat")
    run = site.api("runs/last")
    root, first, tool, second = spans_of(site, collector, run["id"], 4)
    assert [span["name"] for span in (root, first, tool)] == [
        "invoke_workflow",
        "chat gpt-4o-mini",
        "execute_tool get_weather",
    ]
    assert [span["parent"] for span in (root, first, tool, second)] == ["", *[root["id"]] * 3]
    assert (first["end"], tool["end"], root["process.exit.code"]) == (tool["start"], second["start"], 0)
    assert tool["gen_ai.tool.call.id"] == run["steps"][0]["tool_calls"][0]["id"]
    assert (
        first.items()
        >= {
            "service.name": "agents",
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.conversation.id": run["id"],
            "gen_ai.response.finish_reasons": ["tool_calls"],
            "gen_ai.usage.input_tokens": 100,
            "server.port": site.provider.server_port,
            "playhead.step": run["steps"][0]["id"],
        }.items()
    )
    assert "gen_ai.usage.cache_read.input_tokens" not in first
    assert b"Rome" not in b"".join(request.body for request in collector.seen)


def test_cache_reads_and_writes_have_their_current_names(site, collector):
    usage = {"input_tokens": 5, "output_tokens": 2, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 25}
    site.answers_with(
        lambda request: (200, JSON, {"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage})
    )
    site.serve.post("/r/cached/anthropic/v1/messages", question(model="half an emoji \ud83d"))
    [span] = spans_of(site, collector, "cached", 1)
    assert [span[f"gen_ai.usage.{name}input_tokens"] for name in ("", "cache_read.", "cache_write.")] == [100, 70, 25]


def test_attempts_and_an_mcp_call_are_inside_the_callers_trace(site, collector):
    asked = call("look", {"city": "Rome"})
    refusal = {
        "jsonrpc": "2.0",
        "id": 7,
        "result": {"content": [{"type": "text", "text": "Rome is shut"}], "isError": True},
    }
    answers = (
        failing(503, message="Rome is down"),
        lambda _: (200, JSON, completion(calls=[asked])),
        lambda _: (200, JSON, refusal),
    )
    site.answers_with(one_by_one(*answers, says("Sorry")))
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-playhead-run": "traced"}
    site.serve.post(CHAT, question(model="routed"), headers)
    params = {"name": "look", "arguments": {"city": "Rome"}, "_meta": {"traceparent": f"00-{TRACE}-{'1' * 16}-01"}}
    site.serve.post("/r/traced/tool", {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params})
    told = [
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": asked["id"], "content": "shut"},
    ]
    site.serve.post(CHAT, question(messages=question()["messages"] + told), headers)
    spans = {span["name"]: span for span in spans_of(site, collector, "traced", 5)}
    assert {name: (span["trace"], span["parent"], span.get("error.type")) for name, span in spans.items()} == {
        "chat routed": (TRACE, CALLER, None),
        "attempt first": (TRACE, spans["chat routed"]["id"], "503"),
        "attempt second": (TRACE, spans["chat routed"]["id"], None),
        "tools/call look": (TRACE, "1" * 16, "tool_error"),
        "chat gpt-4o-mini": (TRACE, CALLER, None),
    }
    names = ("mcp.method.name", "jsonrpc.request.id", "gen_ai.operation.name", "gen_ai.tool.call.id", "failed")
    assert [spans["tools/call look"][name] for name in names] == ["tools/call", "7", "execute_tool", asked["id"], True]
    assert b"Rome" not in b"".join(request.body for request in collector.seen)


def test_metrics_count_traffic_errors_and_tokens(site):
    site.answers_with(one_by_one(failing(429), says("Hi")))
    for _ in range(3):
        site.serve.post("/gemini/chat/completions", question())
    site.serve.settle()
    by = 'model="gpt-4o-mini"', 'upstream="gemini"'
    wait_for(
        lambda: site.serve.metrics().get('playhead_calls_total{{kind="model",{},status="200",{}}}'.format(*by)) == 2
    )
    metrics = site.serve.metrics()
    assert metrics['playhead_errors_total{{error="rate_limited",kind="model",{},{}}}'.format(*by)] == 1
    assert metrics['playhead_tokens_total{{{},type="input",{}}}'.format(*by)] == 200
    assert [metrics[f"playhead_{name}"] for name in ("store_up", "dropped_calls_total")] == [1, 0]
    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text("utf-8")
    names = [family.name for family in text_string_to_metric_families(site.get("/metrics").text)]
    assert [name for name in names if not name.startswith("playhead_") or f"`{name[9:]}" not in page] == []


@pytest.mark.slow
def test_content_goes_out_on_request_also_when_a_command_is_the_recorder(workspace, upstream):
    collector = upstream(lambda request: (200, {}, b""))
    workspace.record(upstream(model), *SDK_AGENT, "openai-chat")
    workspace.cli("runs", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **{CAPTURE_CONTENT_VARIABLE: "span_only"})
    root, _, tool, second = spans_at(collector)
    assert (root["service.name"], json.loads(tool["gen_ai.tool.call.arguments"])) == ("playhead", {"city": "Rome"})
    parts = [[part["type"] for part in one["parts"]] for one in json.loads(second["gen_ai.input.messages"])]
    assert parts == [["text"], ["tool_call"], ["tool_call_response"]]
    assert json.loads(second["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Rome is 24°C."}], "finish_reason": "stop"}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["refuses", "hangs", "is misnamed"])
def test_a_collector_that_is_dead_harms_nothing(workspace, upstream, stalling, how):
    url = {"refuses": workspace.nowhere, "hangs": upstream(stalling()).url, "is misnamed": "no url"}[how]
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    serve = workspace.serve("--upstream", f"openai={upstream(says('Hi')).url}", **env)
    for count in (1, 2, 3):
        serve.post(f"/r/mine{CHAT}", question())
        assert serve.api("runs/mine")["step_count"] == count
    assert (serve.stop(), "Traceback" in serve.log.read_text()) == (0, False)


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
def test_the_standard_variables_turn_it_on_and_off(variables, endpoint):
    assert find_endpoint(variables) == endpoint
