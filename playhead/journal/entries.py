"""The entries that a journal holds.

A call is written as one `RequestEntry`, any number of `AttemptEntry`, and one or more `ResponseEntry`. It ends with a
final `ResponseEntry` or with an `EndEntry`. `assembler.py` turns these back into an exchange.

The tags and field names are stored on disk, so they cannot change.
"""

from typing import Protocol

from msgspec import Struct

from playhead.schemas.exchange import Event, Exchange, Fault, Response
from playhead.schemas.routing import Attempt
from playhead.schemas.settings import Price, Rules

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


class ImportEntry(Struct, frozen=True, tag="imported"):
    """A whole exchange that comes from a tape or a backup."""

    run: str
    exchange: Exchange


class ReindexEntry(Struct, frozen=True, tag="reread"):
    """Asks the recorder to analyze these runs again, with these settings."""

    runs: list[str]
    prices: dict[str, Price]
    rules: Rules | None


Entry = RequestEntry | AttemptEntry | ResponseEntry | EndEntry | EventEntry | ImportEntry | ReindexEntry


class Sink(Protocol):
    """Anything that accepts journal entries."""

    def append(self, entry: Entry) -> None:
        """Accept an entry. This never raises, because a call that cannot be recorded must still be relayed."""


def interruption(call_id: str) -> ResponseEntry:
    """Build the entry that ends a call whose proxy stopped before it could write one."""
    return ResponseEntry(call_id, None, fault=INTERRUPTED)
