"""Receives OpenTelemetry spans at `/v1/traces`, by OTLP over HTTP.

The response is sent only when every span is in the journal. If the journal cannot take a span, the response is a 503,
which exporters retry. The recorder ignores the spans that it then gets twice.
"""

import asyncio
import logging
import re
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from playhead.analysis.identity import identify
from playhead.journal import credentials
from playhead.journal.entries import Sink, SpanEntry
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.admission import RefusedError, read_limited_body
from playhead.proxy.settings import ScrubberFactory, Settings
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NAME_LENGTH, MAX_NOTE_LENGTH
from playhead.schemas.exchange import Headers, Labels, get_header
from playhead.schemas.spans import Span
from playhead.wire.encoding import Decoder, TooLargeToDecodeError, UndecodableError
from playhead.wire.neutral import Prompt
from playhead.wire.spans.reading import build_exchange, describe_span, is_own_export
from playhead.wire.spans.received import ReceivedSpan
from playhead.wire.values import as_str, wrap_in_list

log = logging.getLogger(__name__)

_JSON = "application/json"
_PROTOBUF = "application/x-protobuf"
_HEADER_ATTRIBUTE = re.compile(r"http\.(?:request|response)\.header\.(.+)")
_BEARER_TOKEN = re.compile(r"\bBearer ([\w.~+/=-]+)")
_JSON_ATTRIBUTES = ("llm.invocation_parameters", "metadata", "input.value")
_SECONDS_BETWEEN_PAUSES = 0.0005
_MAX_DOCUMENTS = 100
_NOT_RECORDED = "the journal is full or cannot be written, so the spans were not recorded. Send them again later."


class TraceReceiver:
    """Turns each request's spans into scrubbed journal entries.

    Decoding and scrubbing run in a thread, one request at a time, so that relayed streams keep flowing.
    """

    def __init__(self, sink: Sink, scrubbers: ScrubberFactory, is_replay: bool) -> None:
        self._is_replay = is_replay
        self._sink = sink
        self._scrubbers = scrubbers
        self._one_at_a_time = asyncio.Lock()

    async def receive(self, labels: Labels, connection: asgi.AsgiConnection, settings: Settings) -> None:
        """Answer one request that has been admitted. Raises `RefusedError` or `PlayheadError`."""
        headers = asgi.decode_headers(connection.scope["headers"])
        media_type = _find_media_type(headers)
        if connection.scope["method"] != "POST":
            raise RefusedError(405, "bad_request", "spans are sent with POST.")
        if media_type not in (_JSON, _PROTOBUF):
            raise RefusedError(415, "bad_request", f"spans are sent with the content-type {_PROTOBUF} or {_JSON}.")
        body = await read_limited_body(connection.receive, settings.config)
        if body is None:
            return

        scrubber = self._scrubbers.for_reported_call(labels.project)
        scrubber.learn([*settings.keys.values(), *credentials.secrets_in_headers(headers)])
        async with self._one_at_a_time:
            reply = await asyncio.to_thread(self._record, body, headers, labels, settings, scrubber)
        self._scrubbers.remember_call_secrets(scrubber, labels.project)
        await _send(connection, 200, media_type, reply)

    def _record(self, body: bytes, headers: Headers, labels: Labels, settings: Settings, scrubber: Scrubber) -> bytes:
        """Journal the spans of a request, and return the body of the response."""
        from playhead.wire.spans import otlp

        is_json = _find_media_type(headers) == _JSON
        rejections = otlp.Rejections()
        decoded = otlp.decode_spans(_decompress(body, headers, settings), is_json, rejections)
        spans = [span for span in _with_pauses(decoded) if not is_own_export(span)]
        if self._is_replay or settings.is_recorded_elsewhere:  # A replay's calls were paid for when they were recorded.
            spans = []

        # One span may quote a key that only another span reveals. A scrubber remembers a limited number of keys, so it
        # also learns each span's own keys again just before that span.
        secrets = [list(_find_secrets(span)) for span in _with_pauses(spans)]
        for found in secrets:
            scrubber.learn(found)
        for span, found in zip(_with_pauses(spans), secrets, strict=True):
            scrubber.learn(found)
            try:
                entry = _build_entry(span, labels, settings, scrubber)
            except Exception:  # A bug that one span triggers must not make the exporter drop the others.
                log.exception("could not read span %s", span.id)
                rejections.add("a span could not be read. The server's log has the details")
                continue
            if self._sink.append(entry) is False:
                raise RefusedError(503, "not_recorded", _NOT_RECORDED)
        return otlp.encode_reply(rejections, is_json)


def _with_pauses(spans: Iterable[ReceivedSpan]) -> Iterator[ReceivedSpan]:
    """Yield spans, with regular pauses in which the event loop has the interpreter to itself.

    Without them, the loop would wait 5 ms for this thread after each of its system calls.
    """
    pause_at = time.perf_counter() + _SECONDS_BETWEEN_PAUSES
    for span in spans:
        yield span
        if time.perf_counter() >= pause_at:
            time.sleep(_SECONDS_BETWEEN_PAUSES / 2)
            pause_at = time.perf_counter() + _SECONDS_BETWEEN_PAUSES


async def send_otlp_refusal(refusal: RefusedError, connection: asgi.AsgiConnection) -> None:
    """Send an error as OTLP specifies it: a `Status` in the request's own format."""
    from playhead.wire.spans import otlp

    media_type = _find_media_type(asgi.decode_headers(connection.scope["headers"]))
    if media_type != _PROTOBUF:
        media_type = _JSON
    body = otlp.encode_error(refusal.message, media_type == _JSON)
    if refusal.status == 503:
        await _send(connection, 503, media_type, body, [(b"retry-after", b"1"), (b"connection", b"close")])
    else:
        await _send(connection, refusal.status, media_type, body)


async def _send(
    connection: asgi.AsgiConnection, status: int, media_type: str, body: bytes, extra_headers: asgi.RawHeaders = ()
) -> None:
    headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body)), *extra_headers]
    await connection.send({"type": "http.response.start", "status": status, "headers": headers})
    await connection.send({"type": "http.response.body", "body": body})


def _find_media_type(headers: Headers) -> str:
    return (get_header(headers, "content-type") or "").partition(";")[0].strip().lower()


def _decompress(body: bytes, headers: Headers, settings: Settings) -> bytes:
    limits = settings.config.proxy
    try:
        return Decoder(get_header(headers, "content-encoding") or "", limits.max_body_bytes).feed(body)
    except TooLargeToDecodeError:
        message = f"the spans unpack to more than {limits.max_body_mb} MB. Send smaller batches, or raise max_body_mb."
        raise RefusedError(413, "request_too_large", message) from None
    except UndecodableError:
        raise PlayheadError("the body does not match its content-encoding. Send it plain, or with gzip.") from None


def _find_secrets(span: ReceivedSpan) -> Iterator[str]:
    """Yield the credentials in a span's attributes. Those attributes are not kept, but a message may repeat them."""
    yield from credentials.secrets_in_values([span.attributes, span.resource])
    yield from credentials.secrets_in_values([span.get_json(name) for name in _JSON_ATTRIBUTES])
    for name, value in span.attributes.items():
        if header := _HEADER_ATTRIBUTE.fullmatch(name):
            header_name = header[1].lower().replace("_", "-")
            yield from credentials.secrets_in_headers(tuple((header_name, as_str(one)) for one in wrap_in_list(value)))
        elif name.endswith("headers"):  # They are all in one text, which may be JSON or Python's form of a dict.
            yield from _BEARER_TOKEN.findall(as_str(value))
    yield from credentials.secrets_in_values(span.get_json("gen_ai.tool.call.result", "output.value"))


def _build_entry(span: ReceivedSpan, labels: Labels, settings: Settings, scrubber: Scrubber) -> SpanEntry:
    # An HTTP client's span and its exception quote their URL.
    scrubber.learn_from_urls(f"{span.name} {span.error} {span.exception.get('exception.stacktrace')}")
    description = describe_span(span)
    exchange = build_exchange(span, description, labels)
    if exchange:
        exchange = replace(exchange, prices=settings.config.prices, rules=settings.rules)
        exchange = scrubber.scrub_exchange(replace(exchange, upstream=scrubber.scrub_text(exchange.upstream)))
    if exchange and exchange.response and description.error:
        body = scrubber.replace_secrets(exchange.response.body, is_error=True)
        exchange = replace(exchange, response=replace(exchange.response, body=body))
    return SpanEntry(_scrub_span(description, labels, scrubber), labels.run, exchange, labels.project)


def _scrub_span(span: Span, labels: Labels, scrubber: Scrubber) -> Span:
    """Scrub a span's texts, and shorten them only afterwards, so that no key is cut in two."""

    def scrub(text: str | None, max_length: int, is_error: bool = False) -> str:
        return scrubber.scrub_text(text or "", is_error)[:max_length]

    def scrub_id(text: str | None) -> str | None:
        return scrubber.scrub_name(text) if text else None

    named = Labels(user=scrub_id(span.user or labels.user), session=scrub_id(span.session or labels.session))
    user, session = identify(named, Prompt())
    return replace(
        span,
        name=scrub(span.name, MAX_NAME_LENGTH),
        scope=scrub(span.scope, MAX_NAME_LENGTH),
        error=scrub(span.error, MAX_NOTE_LENGTH, is_error=True) or None,
        query=scrub(span.query, MAX_NOTE_LENGTH) or None,
        documents=tuple(scrub(document, MAX_NOTE_LENGTH) for document in span.documents[:_MAX_DOCUMENTS]),
        user=user,
        session=session,
    )
