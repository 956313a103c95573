"""Parses the bodies of model responses, whole or while they are still arriving."""

import enum

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault
from playhead.schemas.messages import Api
from playhead.wire.errors import excerpt, find_error_holder, infer_status, parse_error
from playhead.wire.neutral import ModelResponse
from playhead.wire.providers.base import Provider
from playhead.wire.providers.registry import get_provider
from playhead.wire.streams import (
    MALFORMED_EVENT,
    SseSplitter,
    is_stream,
    iter_json_events,
    parse_sse_event,
    without_partial_line,
)
from playhead.wire.values import Json, as_dict, load_object


def parse_response(api: Api, body: bytes) -> ModelResponse:
    """Parse the body of a successful response, streamed or not. An unreadable body gives a response with an `error`."""
    provider = get_provider(api)
    if provider.is_stream(body):
        return _parse_streamed(provider, body)
    document = jsontext.loads_or_none(body)
    if not isinstance(document, dict):
        start = excerpt(body)[:200] or "(empty)"
        return ModelResponse(error=Fault("unreadable", f"the reply is not a JSON object: {start}"))
    return _check_for_output(provider, provider.parse_response(document), [document], body)


def _parse_streamed(provider: Provider, body: bytes) -> ModelResponse:
    events = [event.document for event in provider.iter_events(body)]
    documents = [event for event in events if event is not None]
    has_done_marker = len(documents) < len(events)
    response = provider.parse_stream(documents)
    response = replace(response, streamed=True, complete=response.complete or has_done_marker)
    if not response.error and MALFORMED_EVENT in events[:-1]:  # The last event may only have been cut short.
        return replace(response, error=Fault("provider_error", "an event of the stream is not valid JSON"))
    return _check_for_output(provider, response, documents, body)


def _check_for_output(provider: Provider, response: ModelResponse, documents: list[Json], body: bytes) -> ModelResponse:
    """Mark a response as an error if it has no output and gives no reason for that."""
    if response.error or response.message.parts or response.finish_reason or not response.complete:
        return response
    if any(document.get(provider.output_field) for document in documents):
        return response
    return replace(response, error=Fault("provider_error", f"the reply holds no answer: {excerpt(body)[:500]}"))


def split_documents(body: bytes) -> list[Json]:
    """Return each event of a stream, or the one document of a plain body, without knowing its API."""
    if is_stream(body):
        return [as_dict(event.document) for event in iter_json_events(body)]
    return [load_object(body)]


def contains_error(body: bytes) -> bool:
    """Whether a response of any API, or some events of its stream, report an error despite a successful HTTP status."""
    return any(document.get("status") == "error" or find_error_holder(document) for document in split_documents(body))


def first_token_offset(api: Api, body: bytes) -> int | None:
    """Tell how many bytes of a response a client needs before it has any output to show."""
    provider = get_provider(api)
    if not provider.is_stream(body):
        return len(body) or None
    for event in provider.iter_events(body):
        if event.document is not None and provider.has_output(event.document):
            return event.end
    return None


class StreamState(enum.Enum):
    """What the start of a response with status 200 has shown so far."""

    UNDECIDED = enum.auto()
    CONTENT = enum.auto()
    """Output has begun, or the response has ended properly."""
    CUT = enum.auto()
    """The stream ended before any output, and without its terminal event."""


class EarlyError(Struct, frozen=True):
    """An error that came before any output, rewritten as an ordinary error response."""

    fault: Fault
    status: int
    body: bytes


def probe_response(api: Api, body: bytes, is_whole: bool) -> StreamState | EarlyError:
    """Tell from the start of a response with status 200 whether output has begun, or an error has come first."""
    provider = get_provider(api)
    if provider.is_stream(body):
        return _probe_stream(provider, body, is_whole)
    if not is_whole:
        return StreamState.UNDECIDED
    holder = find_error_holder(load_object(body))
    if holder and not parse_response(api, body).message.parts:
        return _build_early_error(provider, holder)
    return StreamState.CONTENT


def _probe_stream(provider: Provider, body: bytes, is_whole: bool) -> StreamState | EarlyError:
    if not is_whole:
        body = without_partial_line(body)
    for event in provider.iter_events(body):
        if event.document is None or provider.has_output(event.document):
            return StreamState.CONTENT
        if holder := find_error_holder(event.document):
            return _build_early_error(provider, holder)
    if is_whole:
        is_complete = parse_response(provider.name, body).complete
        return StreamState.CONTENT if is_complete else StreamState.CUT
    if provider.terminal_pattern and provider.terminal_pattern.search(body):
        return StreamState.CONTENT
    return StreamState.UNDECIDED


def _build_early_error(provider: Provider, holder: Json) -> EarlyError:
    fault = parse_error(holder)
    assert fault
    error = as_dict(holder.get("error") or holder) or {"message": fault.message}
    status, body = provider.error_as_response(infer_status(error, fault), error)
    return EarlyError(fault, status, jsontext.dumps(body))


class UsageHider:
    """Removes from a stream the usage chunk that `Provider.request_stream_usage` asked for.

    A client that never asked for usage may read `choices[0]` of every chunk, and the usage chunk has no choices.
    """

    def __init__(self) -> None:
        self._splitter = SseSplitter()

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes that can be passed on. An incomplete event is held back."""
        return b"".join(event for event in self._splitter.feed(chunk) if not _is_usage_chunk(event))

    def rest(self) -> bytes:
        """Return what is still held back when the stream ends."""
        return self._splitter.rest()


def _is_usage_chunk(block: bytes) -> bool:
    if b'"prompt_tokens"' not in block:  # Most chunks need no parsing.
        return False
    event = parse_sse_event(block)
    if event is None:
        return False
    chunk = load_object(event.data)
    return bool(chunk.get("usage")) and not chunk.get("choices") and not chunk.get("error")
