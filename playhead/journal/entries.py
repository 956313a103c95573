"""What a journal holds. A call is an `RequestEntry`, any `AttemptEntry`, and one or more `ResponseEntry`, the
last final."""

from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas.exchange import Event, Exchange, Fault, Response
from playhead.schemas.routing import Attempt
from playhead.schemas.settings import Price, Rules
from playhead.wire.mcp import is_listening
from playhead.wire.providers.registry import api_of
from playhead.wire.responses import first_token_offset

INTERRUPTED = Fault("interrupted", "Playhead stopped before the reply had ended")
UNRECORDED = Fault("interrupted", "the reply was relayed, but a full or damaged disk kept it from Playhead's record")


class RequestEntry(Struct, frozen=True, tag="opened"):
    exchange: Exchange


class AttemptEntry(Struct, frozen=True, tag="attempted"):
    """Written when an attempt begins, and again if it fails."""

    id: str
    index: int
    attempt: Attempt
    url: str
    usage_added: bool = False


class ResponseEntry(Struct, frozen=True, tag="replied"):
    """The reply so far. A stream is written at its terminal event, and then again only for what followed that."""

    id: str
    latency_ms: float | None
    response: Response | None = None  # its body starts at `offset`
    offset: int = 0
    arrivals: tuple[tuple[int, float], ...] = ()  # bytes so far and milliseconds so far, for each chunk
    fault: Fault | None = None
    redacted: bool = False
    final: bool = True
    refused: bool = False  # for its run's sake, before anything was sent


class EndEntry(Struct, frozen=True, tag="settled"):
    """The last `ResponseEntry` of this call was all there is."""

    id: str


class EventEntry(Struct, frozen=True, tag="noted", omit_defaults=True):
    event: Event
    is_imported: bool = False


class ImportEntry(Struct, frozen=True, tag="imported"):
    run: str
    exchange: Exchange


class ReindexEntry(Struct, frozen=True, tag="reread"):
    """Asks the recorder to derive these runs again, with these settings."""

    runs: list[str]
    prices: dict[str, Price]
    rules: Rules | None


Entry = RequestEntry | AttemptEntry | ResponseEntry | EndEntry | EventEntry | ImportEntry | ReindexEntry


class Sink(Protocol):
    def append(self, entry: Entry) -> None:
        """Never raises: a call that cannot be recorded is still relayed."""


def interruption(id: str) -> ResponseEntry:
    """The end of a call whose proxy never wrote one."""
    return ResponseEntry(id, None, fault=INTERRUPTED)


def with_attempt(exchange: Exchange, entry: AttemptEntry) -> Exchange:
    attempts = (*exchange.attempts[: entry.index], entry.attempt)
    return replace(exchange, attempts=attempts, sent_to=entry.url, usage_added=entry.usage_added)


def with_reply(exchange: Exchange, entry: ResponseEntry) -> Exchange:
    """The exchange as it stands after this entry. Applying an entry twice changes nothing."""
    response = entry.response
    if response and entry.offset:
        earlier = exchange.response.body if exchange.response else b""
        if len(earlier) < entry.offset:
            return replace(exchange, response=None, fault=UNRECORDED, latency_ms=entry.latency_ms)
        response = replace(response, body=earlier[: entry.offset] + response.body)
    if entry.refused:
        exchange = replace(exchange, refused=True, decision=None, usage_added=False)
    first_token_ms = exchange.first_token_ms
    if first_token_ms is None and response and response.status < 300 and not response.encoded:
        api = api_of(exchange.request)
        if api and (needed := first_token_offset(api, response.body)) is not None:
            first_token_ms = next((ms for size, ms in entry.arrivals if size >= needed), entry.latency_ms)
    return replace(
        exchange,
        arrivals=entry.arrivals if is_listening(exchange.request) else (),
        response=response,
        fault=entry.fault,
        latency_ms=entry.latency_ms,
        first_token_ms=first_token_ms,
        redacted=exchange.redacted or entry.redacted,
    )
