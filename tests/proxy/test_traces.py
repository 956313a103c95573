"""OTLP over HTTP at /v1/traces."""

import gzip
import json

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from playhead.journal.writer import JournalWriter
from playhead.proxy.access import Access
from playhead.proxy.admission import RefusedError
from playhead.schemas.settings import Config
from support import otlp
from support.builders import config_of
from support.http import fetch
from support.otlp import DONE, TRACE, USER, chat, export, span, tool

PATH = "/v1/traces"
PROTOBUF = {"content-type": "application/x-protobuf"}
SECRET = "Zq8vT3kLm9Xw2Rb7Nc4Hd6"


def as_protobuf(*trace_ids):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for trace_id in trace_ids:
        spans.add(trace_id=bytes.fromhex(trace_id), span_id=b"12345678", name="work", start_time_unix_nano=10**18)
    return request.SerializeToString()


@pytest.fixture
def running(start_proxy):
    return start_proxy(config_of("proxy.max_body_mb = 1\nredact.presets = ['email']"))


def test_json_is_journaled_with_its_hex_ids_and_its_run_label(running):
    reply = running.post(f"/r/trip{PATH}", export(chat(1, [USER], DONE)))
    [entry] = running.entries
    assert (reply.status, reply.json, reply.headers["content-type"]) == (200, {}, "application/json")
    assert (entry.span.trace, entry.span.id, entry.run) == (TRACE, f"{1:016x}", "trip")


def test_gzipped_protobuf_is_answered_in_protobuf_with_the_count_of_bad_spans(running):
    reply = running.post(PATH, gzip.compress(as_protobuf("ab", TRACE)), PROTOBUF | {"content-encoding": "gzip"})
    partial = ExportTraceServiceResponse.FromString(reply.body).partial_success
    assert (reply.status, reply.headers["content-type"]) == (200, PROTOBUF["content-type"])
    assert (partial.rejected_spans, "trace id" in partial.error_message) == (1, True)
    assert [entry.span.trace for entry in running.entries] == [TRACE]


@pytest.mark.parametrize(
    "damage", [{"traceId": "not hex"}, {"spanId": 7}, {"attributes": 3}, {"startTimeUnixNano": str(2**64 - 1)}]
)
def test_a_bad_span_in_json_does_not_hold_up_the_others(running, damage):
    reply = running.post(PATH, export(span(1, "bad") | damage, span(2, "lone \ud800 and \0")))
    assert reply.json["partialSuccess"]["rejectedSpans"] == "1"
    assert [entry.span.id for entry in running.entries] == [f"{2:016x}"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "says"),
    [
        (b"[" * 10_000, {}, 400, "resourceSpans"),
        (b"{}", {"content-type": "text/plain"}, 415, "content-type"),
        (b"{}", {"content-encoding": "gzip"}, 400, "content-encoding"),
        (gzip.compress(b" " * 2**21), {"content-encoding": "gzip"}, 413, "max_body_mb"),
        (b" " * 2**21, {}, 413, "max_body_mb"),
    ],
    ids=["not OTLP", "media type", "not gzip", "unpacks too large", "too large"],
)
def test_a_bad_request_gets_a_status_that_names_the_cause(running, body, headers, status, says):
    reply = running.post(PATH, body, headers)
    assert (reply.status, says in reply.json["message"], running.entries) == (status, True, [])


def test_only_post_is_allowed(running):
    assert fetch(running.port, "GET", PATH).status == 405


def test_spans_need_the_proxys_token(start_proxy):
    running = start_proxy(Config(), access=Access(token=SECRET))
    refused = running.post(PATH, as_protobuf(TRACE), PROTOBUF)
    assert (refused.status, "x-playhead-token" in Status.FromString(refused.body).message) == (401, True)
    assert running.post(PATH, as_protobuf(TRACE), PROTOBUF | {"x-playhead-token": SECRET}).status == 200
    assert len(running.entries) == 1


def test_a_full_journal_makes_the_exporter_retry(home):
    with JournalWriter(home, cap=1) as journal, pytest.raises(RefusedError) as refusal:
        otlp.receive(span(1, "first"), span(2, "second"), sink=journal)
    assert refusal.value.status == 503


@pytest.mark.parametrize(
    "attributes",
    [
        {"http.request.header.authorization": f"Bearer {SECRET}"},
        {"http.request.header.x_api_key": SECRET},
        {"url.full": f"https://example.com/v1?key={SECRET}"},
        {"llm.invocation_parameters": {"api_key": SECRET}},
        {"app.client_secret": SECRET},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_a_key_in_any_attribute_is_removed_wherever_it_recurs(running, attributes):
    said = {"role": "user", "parts": [{"type": "text", "content": f"Use {SECRET} for user1@example.com"}]}
    spans = [
        chat(1, [said], DONE, {"user.id": "user1@example.com"}),
        tool(2, error=f"bad key {SECRET}"),
        span(3, f"GET {SECRET}", attributes),
    ]
    assert running.post(PATH, export(*spans)).status == 200
    assert len(running.entries) == 3
    assert SECRET not in repr(running.entries)
    assert "user1@" not in repr(running.entries)


def test_playheads_own_export_is_accepted_and_dropped(running):
    spans = [chat(1, scope="playhead"), chat(2, more={"playhead.step": "a"})]
    assert (running.post(PATH, export(*spans)).json, running.entries) == ({}, [])


def test_an_upstreams_own_traces_path_is_still_relayed(proxy, upstream):
    server = upstream(lambda request: (200, {}, json.dumps({"path": request.path}).encode()))
    assert proxy(server.url).post(f"/up{PATH}", {}).json == {"path": PATH}
