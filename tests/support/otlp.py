"""Builds OpenTelemetry spans in OTLP's JSON, and journals them as the proxy would."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

from playhead.proxy.asgi import AsgiConnection
from playhead.proxy.settings import ScrubberFactory, Settings
from playhead.proxy.traces import TraceReceiver
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import Config
from support.builders import Entries

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
BEGAN = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
ROOT = 99
TASK = "Book the Hotel Zeta."
USER = {"role": "user", "parts": [{"type": "text", "content": TASK}]}
ASKS = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "book", "arguments": {"hotel": "Z"}}]}
TOLD = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "booked"}]}
DONE = {"role": "assistant", "parts": [{"type": "text", "content": "All set."}]}


def at(second):
    return BEGAN + timedelta(seconds=second)


def span(number, name, attributes=None, *, start=None, seconds=0.5, parent=ROOT, error=None, trace=TRACE, scope="sdk"):
    """Build a span that begins at the second of its number, unless it has a `start`."""
    began = round(at(number if start is None else start).timestamp() * 10**6) * 1000
    return {
        "scope": scope,
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(began),
        "endTimeUnixNano": str(began + int(seconds * 10**9)),
        "attributes": [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()],
        "status": {"code": 2, "message": error} if error else {},
    }


def _value(value):
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"stringValue": value if isinstance(value, str) else json.dumps(value)}


def chat(number, sent=None, reply=None, more=None, **options):
    """A model's span. Without `sent`, it has no content."""
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
    }
    if sent:
        attributes |= {"gen_ai.input.messages": sent, "gen_ai.output.messages": [reply]}
    return span(number, "chat gpt-4o-mini", attributes | (more or {}), **options)


def tool(number, name="book", call_id="c1", more=None, **options):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
    return span(number, f"execute_tool {name}", attributes | (more or {}), **options)


def agent(more=None, **options):
    attributes = {"gen_ai.operation.name": "invoke_agent"} | (more or {})
    return span(ROOT, "invoke_agent trip", attributes, **{"start": 0, "seconds": 9, "parent": None} | options)


def retrieval(number, **options):
    attributes = {
        "openinference.span.kind": "RETRIEVER",
        "input.value": "hotels in Rome",
        "retrieval.documents.0.document.content": "Zeta has 40 rooms.",
    }
    return span(number, "search guides", attributes, **options)


def export(*spans):
    """The body of a request with these spans."""
    scopes = [{"scope": {"name": one["scope"]}, "spans": [one]} for one in spans]
    return {"resourceSpans": [{"scopeSpans": scopes}]}


def receive(*spans, sink=None, run=None, project="default"):
    """Pass spans through the proxy's receiver, and return the sink that got their entries."""
    sink = Entries() if sink is None else sink

    async def read():
        return {"type": "http.request", "body": json.dumps(export(*spans)).encode()}

    async def send(message):
        assert message.get("body", b"{}") == b"{}"

    connection = AsgiConnection({"method": "POST", "headers": [(b"content-type", b"application/json")]}, read, send)
    receiver = TraceReceiver(sink, ScrubberFactory(None), is_replay=False)
    asyncio.run(receiver.receive(Labels(run, project=project), connection, Settings.offline(Config())))
    return sink
