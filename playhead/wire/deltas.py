"""The pieces of a streamed response, in a form that is the same for every API.

A provider's `DeltaReader` turns its events into deltas, and a `StreamWriter` writes them as another API's stream.
Deltas carry only the output. The usage, the finish reason, signatures and errors come from `Provider.parse_stream`,
once the stream has ended.
"""

from collections.abc import Hashable, Iterable
from typing import Protocol

from msgspec import Struct

from playhead.schemas.messages import RefusalPart, TextPart, ThinkingPart, ToolCallPart
from playhead.wire.values import Json

Prose = TextPart | ThinkingPart | RefusalPart
"""Output that is only text. As a delta, it holds the text that one event adds."""


class CallDelta(Struct, frozen=True):
    """A piece of a tool call. The pieces of several calls may alternate."""

    key: Hashable
    """Tells the call from the response's other calls, such as the index of its block."""
    id: str | None = None
    name: str = ""
    """The whole name as far as it is known, or nothing if this piece does not change it."""
    arguments: str = ""
    """The JSON text that this piece adds."""
    is_last: bool = False
    """Whether the API says that the call is now whole."""


Delta = Prose | CallDelta | ToolCallPart
"""A `ToolCallPart` is a call that arrived whole."""


class DeltaReader:
    """Reads the events of one stream as they arrive.

    Whatever a reader leaves out is sent when the stream ends. So this class, which reads nothing, suits any API.
    """

    def read(self, event: Json) -> Iterable[Delta]:
        """Return the output that an event adds. It must accept any JSON object."""
        return ()


class EventSplitter(Protocol):
    """Cuts a stream into whole events, wherever its chunks happen to end."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the bytes of the events that this chunk completes, in a form that `Provider.iter_events` reads."""
