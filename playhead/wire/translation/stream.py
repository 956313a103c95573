"""Translates a response while it arrives: bytes of the target's API go in, and bytes of the caller's API come out.

The output is passed on as deltas. The ending is written only once the whole body has been parsed, by the same code
that reads any other response. So a stream that fails or is cut never gets an ending.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault
from playhead.schemas.messages import ThinkingPart
from playhead.wire.deltas import Delta
from playhead.wire.errors import find_error_holder, infer_status, parse_error
from playhead.wire.neutral import Finish, ModelResponse, OutgoingResponse, RequestChanges
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.responses import parse_response
from playhead.wire.streams import JsonEvent
from playhead.wire.translation.base import Framing
from playhead.wire.translation.calls import CallRestorer, text_tool_names
from playhead.wire.translation.sequencer import PartSequencer
from playhead.wire.translation.translator import TranslatedRequest, Translator
from playhead.wire.translation.writer import StreamWriter
from playhead.wire.values import Json, as_dict

_CONTRADICTION = Fault("provider_error", "the stream changed a tool call after it had sent the call")


class IncompleteResponseError(Exception):
    """The stream has not had its terminal event."""


class ResponseFailure(NamedTuple):
    """An error of the target, with the HTTP status that it stands for."""

    status: int
    fault: Fault


@dataclass(frozen=True, kw_only=True)
class TranslatedCall:
    """What is known of a translated call before its response arrives."""

    translator: Translator
    request: TranslatedRequest
    framing: Framing
    """How the caller wants its response."""
    response_id: str
    created: int
    label: str
    """The target as the user named it."""
    model: str
    changes: RequestChanges

    def error_body(self, failure: ResponseFailure) -> bytes:
        """Write the target's error in the shape of the caller's API."""
        message = f"{self.label} said: {failure.fault.message}"
        return self.request.callers_translation.provider.error_body(failure.status, failure.fault.kind, message)


class ResponseTranslator:
    """Translates the body of one response with the status 200. Call `feed` for each chunk, and then `finish`.

    A caller that asked for no stream gets everything from `finish`.
    """

    def __init__(self, call: TranslatedCall) -> None:
        self.has_terminal_marker = False
        """Whether an event looked like the last. Only `finish` can tell whether it was."""
        self.failure: ResponseFailure | None = None
        self.outgoing: OutgoingResponse | None = None
        """The whole response, once it has ended well."""
        self._call = call
        self._translation = call.request.callers_translation
        self._provider = get_provider(call.request.target)
        self._splitter = self._provider.create_splitter()
        self._reader = self._provider.delta_reader_class()
        self._body = bytearray()
        self._is_array: bool | None = None
        self._split_bytes = 0
        self._read_events = 0
        self._opening_events: list[Json] = []
        self._writer: StreamWriter | None = None
        self._sequencer: PartSequencer | None = None
        self._has_sent_events = False

    @property
    def has_begun(self) -> bool:
        """Whether the model has begun its output."""
        return self._writer is not None or self.outgoing is not None

    @property
    def has_ended(self) -> bool:
        return self.failure is not None or self.outgoing is not None

    @property
    def size(self) -> int:
        """The bytes that were fed so far."""
        return len(self._body)

    def feed(self, chunk: bytes) -> bytes:
        """Take the next decoded bytes, and return what the caller can be sent now."""
        self._body += chunk
        if self._is_array is None and chunk.strip():
            self._is_array = chunk.lstrip().startswith(b"[")
        if self._call.framing == "json" or self._is_array:  # Playhead asks no server for an array.
            return b""
        output = []
        for block in self._splitter.feed(chunk):
            self._split_bytes += len(block)
            output.append(self._translate_events(self._provider.iter_events(block)))
            self.has_terminal_marker = self.has_terminal_marker or self._looks_terminal(block)
        return b"".join(output)

    def finish(self) -> bytes:
        """Return the rest of the caller's response. Raises `IncompleteResponseError`, after which `feed` may go on."""
        body = bytes(self._body)
        response = parse_response(self._call.request.target, body)
        if not response.complete and not response.error:
            self.has_terminal_marker = False
            raise IncompleteResponseError
        output = b""
        if response.streamed and self._call.framing != "json" and self._split_bytes != len(body):
            unread = itertools.islice(self._provider.iter_events(body), self._read_events, None)
            output = self._translate_events(unread)
        if self.failure:
            return output
        if response.error:
            status = 429 if response.error.kind == "rate_limited" else 502
            return output + self._fail(ResponseFailure(status, response.error))
        return output + self._write_ending(response)

    def _looks_terminal(self, block: bytes) -> bool:
        pattern = self._provider.terminal_pattern
        if not pattern or get_translation(self._call.request.target).ends_with_connection:
            return False
        return bool(pattern.search(b"\n" + block))  # A pattern may look for the start of a line.

    def _translate_events(self, events: Iterable[JsonEvent]) -> bytes:
        output = []
        for event in events:
            self._read_events += 1
            if event.document is not None and not self.failure:
                output.append(self._translate_event(event.document))
        return b"".join(output)

    def _translate_event(self, event: Json) -> bytes:
        if failure := _find_failure(event):
            return self._fail(failure)
        written: list[Json] = []
        deltas = list(self._reader.read(event))
        if not self._sequencer:
            self._opening_events.append(event)
            if not deltas:
                return b""
            written += self._start(self._provider.parse_stream(self._opening_events).model)
        assert self._sequencer
        for delta in filter(self._is_wanted, deltas):
            written += self._sequencer.add(delta)
        return self._encode(written)

    def _is_wanted(self, delta: Delta) -> bool:
        return self._call.request.original.wants_thinking or not isinstance(delta, ThinkingPart)

    def _start(self, model: str | None) -> Iterable[Json]:
        call = self._call
        tools = call.request.original.tools
        response = ModelResponse(call.response_id, model or call.model)
        opening = OutgoingResponse(response, "stop", call.created, text_tool_names(tools))
        self._writer = self._translation.stream_writer_class(self._translation, opening)
        self._sequencer = PartSequencer(self._writer, CallRestorer(tools, call.response_id))
        return self._writer.start()

    def _write_ending(self, response: ModelResponse) -> bytes:
        call = self._call
        original = call.request.original
        response = replace(response, model=response.model or call.model)
        if not self._writer or not self._sequencer:
            self.outgoing = call.translator.translate_response(
                response, original, call.response_id, call.created, call.changes
            )
            return self._translation.encode_response(self.outgoing, call.framing)

        if response.finish is Finish.WHOLE and self._sequencer.contradicts(response.message):
            return self._fail(ResponseFailure(502, _CONTRADICTION))
        events = self._sequencer.finish(response.message, self._is_wanted)
        self.outgoing = call.translator.translate_response(
            response, original, call.response_id, call.created, call.changes, self._sequencer.written
        )
        events += self._writer.finish(self.outgoing)
        if call.framing == "array":
            return self._encode(events) + b"]"
        return self._encode(events) + self._translation.stream_trailer

    def _fail(self, failure: ResponseFailure) -> bytes:
        self.failure = failure
        error_body = self._call.error_body(failure)
        if self._call.framing == "array":
            return self._encode_element(error_body) + b"]"
        return self._translation.provider.error_event(error_body)

    def _encode(self, events: Iterable[Json]) -> bytes:
        if self._call.framing == "array":
            return b"".join(self._encode_element(jsontext.dumps(event)) for event in events)
        return b"".join(map(self._translation.encode_event, events))

    def _encode_element(self, element: bytes) -> bytes:
        """Write the next element of a stream that is one JSON array."""
        separator = b"," if self._has_sent_events else b"["
        self._has_sent_events = True
        return separator + element


def _find_failure(event: Json) -> ResponseFailure | None:
    holder = find_error_holder(event) or {}
    fault = parse_error(holder)
    if not fault:
        return None
    return ResponseFailure(infer_status(as_dict(holder.get("error") or holder), fault), fault)
