"""The entries that a journal holds, and the `ExchangeAssembler` that turns them back into exchanges.

A call is written as one `RequestEntry`, any number of `AttemptEntry`, and one or more `ResponseEntry`. It ends with a
final `ResponseEntry` or with an `EndEntry`.

The tags and field names are stored on disk, so they cannot change.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas.exchange import Event, Exchange, Fault, Request, Response
from playhead.schemas.projects import DEFAULT_PROJECT
from playhead.schemas.routing import Attempt
from playhead.schemas.settings import Price, Rules
from playhead.schemas.spans import Span
from playhead.wire.mcp import is_listening
from playhead.wire.providers.registry import detect_api
from playhead.wire.responses import first_token_offset

INTERRUPTED = Fault("interrupted", "Playhead stopped before the reply had ended")
UNRECORDED = Fault("interrupted", "the reply was relayed, but a full or damaged disk kept it from Playhead's record")


class RequestEntry(Struct, frozen=True, tag="opened"):
    """The start of a call. Its exchange has a request and no response yet."""

    exchange: Exchange


class AttemptEntry(Struct, frozen=True, tag="attempted"):
    """One attempt to send a call upstream. It is written when the attempt begins, and again if it fails."""

    id: str
    index: int
    attempt: Attempt
    url: str
    usage_added: bool = False


class ResponseEntry(Struct, frozen=True, tag="replied"):
    """The response to a call, as far as it has arrived.

    A stream is written when its terminal event arrives. If more bytes follow, a second entry holds only those.
    """

    id: str
    latency_ms: float | None
    response: Response | None = None
    offset: int = 0
    """Where in the whole body this entry's body starts."""
    arrivals: tuple[tuple[int, float], ...] = ()
    """For each chunk, the bytes received so far and the milliseconds elapsed."""
    fault: Fault | None = None
    redacted: bool = False
    final: bool = True
    refused: bool = False
    """Whether Playhead refused the call before sending it, because its run was stopped or had reached a limit."""


class EndEntry(Struct, frozen=True, tag="settled"):
    """The end of a call whose last `ResponseEntry` turned out to be complete."""

    id: str


class EventEntry(Struct, frozen=True, tag="noted", omit_defaults=True):
    """An event, such as the exit of a command or a score."""

    event: Event
    is_imported: bool = False
    project: str = DEFAULT_PROJECT
    """For an event that names a step and no run: the project in which that step is looked for."""


class ImportEntry(Struct, frozen=True, tag="imported"):
    """A whole exchange that comes from a tape or a backup."""

    run: str
    exchange: Exchange


class ReindexEntry(Struct, frozen=True, tag="reread"):
    """Asks the recorder to analyze these runs again, with these settings."""

    runs: list[str]
    prices: dict[str, Price]
    rules: Rules | None


class SpanEntry(Struct, frozen=True, tag="span"):
    """An OpenTelemetry span that has been received."""

    span: Span
    run: str | None
    """The run label of the request that brought it."""
    exchange: Exchange | None
    """The whole call, if it is a model's or a tool's span."""
    project: str = DEFAULT_PROJECT
    """The project of the caller that sent it."""


Entry = RequestEntry | AttemptEntry | ResponseEntry | EndEntry | EventEntry | ImportEntry | ReindexEntry | SpanEntry


class Sink(Protocol):
    """Anything that accepts journal entries."""

    def append(self, entry: Entry) -> bool | None:
        """Accept an entry. This never raises, because a call that cannot be recorded must still be relayed.

        A sink that can lose an entry returns whether it has kept this one.
        """


def interruption(call_id: str) -> ResponseEntry:
    """Build the entry that ends a call whose proxy stopped before writing the call's final entry."""
    return ResponseEntry(call_id, None, fault=INTERRUPTED)


Context = TypeVar("Context")


@dataclass(slots=True)
class AssembledCall(Generic[Context]):
    """A call as its entries have described it so far."""

    exchange: Exchange
    context: Context
    """Whatever the assembler's user keeps with the call, such as the pieces of its request."""
    is_finished: bool = False
    """Whether its last entry has arrived."""


class ExchangeAssembler(Generic[Context]):
    """Tracks the calls that are in flight, and updates each one's exchange as its entries arrive.

    Call `open` for each `RequestEntry` that you want to follow, and pass the call's later entries to `apply`.
    The assembler never reads a request's body, so you can leave the body out to save memory.
    """

    def __init__(self) -> None:
        self._calls: dict[str, AssembledCall[Context]] = {}

    @property
    def open_ids(self) -> Collection[str]:
        """The ids of the unfinished calls, in the order in which they were opened."""
        return list(self._calls)

    def get(self, call_id: str) -> AssembledCall[Context] | None:
        """Return the unfinished call with this id, if there is one."""
        return self._calls.get(call_id)

    def open(self, exchange: Exchange, context: Context) -> AssembledCall[Context]:
        """Start to track a call. If it is tracked already, return it unchanged."""
        return self._calls.setdefault(exchange.id, AssembledCall(exchange, context))

    def apply(self, entry: AttemptEntry | ResponseEntry | EndEntry) -> AssembledCall[Context] | None:
        """Update the call that the entry belongs to and return it, or return None if that call is not tracked.

        A final `ResponseEntry` or an `EndEntry` finishes the call, and the assembler forgets it.
        """
        call = self._calls.get(entry.id)
        if call is None:
            return None
        match entry:
            case AttemptEntry():
                call.exchange = apply_attempt(call.exchange, entry)
            case ResponseEntry():
                call.exchange = apply_response(call.exchange, entry)
                call.is_finished = entry.final
            case EndEntry():
                call.is_finished = True
        if call.is_finished:
            del self._calls[entry.id]
        return call


def mark_interrupted(exchange: Exchange) -> Exchange:
    """Return the exchange as it is recorded when Playhead stops before the response has ended."""
    return apply_response(exchange, interruption(exchange.id))


def apply_attempt(exchange: Exchange, entry: AttemptEntry) -> Exchange:
    """Return the exchange with this attempt as its latest one."""
    attempts = (*exchange.attempts[: entry.index], entry.attempt)
    return replace(exchange, attempts=attempts, sent_to=entry.url, usage_added=entry.usage_added)


def apply_response(exchange: Exchange, entry: ResponseEntry) -> Exchange:
    """Return the exchange as it stands after this entry. Applying an entry twice changes nothing."""
    response = entry.response
    if response and entry.offset:
        earlier_body = exchange.response.body if exchange.response else b""
        if len(earlier_body) < entry.offset:  # The entry with the start of the body was lost.
            return replace(exchange, response=None, fault=UNRECORDED, latency_ms=entry.latency_ms)
        response = replace(response, body=earlier_body[: entry.offset] + response.body)

    if entry.refused:
        exchange = replace(exchange, refused=True, decision=None, usage_added=False)
    exchange = replace(
        exchange,
        arrivals=_arrivals_to_keep(exchange.request, entry),
        response=response,
        fault=entry.fault,
        latency_ms=entry.latency_ms,
        redacted=exchange.redacted or entry.redacted,
    )
    if exchange.first_token_ms is None:
        return replace(exchange, first_token_ms=_find_first_token_ms(exchange, entry))
    return exchange


def _arrivals_to_keep(request: Request, entry: ResponseEntry) -> tuple[tuple[int, float], ...]:
    """Return the chunk arrival times to store. They are kept only for an MCP server's own event stream."""
    if is_listening(request):
        return entry.arrivals
    return ()


def _find_first_token_ms(exchange: Exchange, entry: ResponseEntry) -> float | None:
    """Return when the chunk with the model's first token arrived, or None if the response has no token."""
    response = exchange.response
    if response is None or response.status >= 300 or response.encoded:
        return None
    api = detect_api(exchange.request)
    if not api:
        return None
    token_offset = first_token_offset(api, response.body)
    if token_offset is None:
        return None
    for bytes_so_far, elapsed_ms in entry.arrivals:
        if bytes_so_far >= token_offset:
            return elapsed_ms
    return entry.latency_ms
