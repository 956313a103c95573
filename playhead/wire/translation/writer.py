"""The interface for writing a response as the events of one API's stream."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from playhead.schemas.messages import ToolCallPart
from playhead.wire.deltas import Prose
from playhead.wire.neutral import OutgoingResponse
from playhead.wire.values import Json, to_text

if TYPE_CHECKING:
    from playhead.wire.translation.base import Translation

OutputPart = Prose | ToolCallPart


class StreamWriter:
    """Writes one response, part by part. Each method returns the events to send.

    The order is `start`, then for each part `open_part`, any number of `write_fragment` and `close_part`, and then
    `finish`. Parts never overlap. A stream that fails stops at any point, and does not reach `finish`.

    This class itself sends the whole response as one event at the end, which suits an API that has nothing better.
    """

    def __init__(self, translation: "Translation", opening: OutgoingResponse) -> None:
        self.translation = translation
        self.opening = opening
        """What is known before any output: the id, the model, the time and the tools that take plain text."""

    def start(self) -> Iterable[Json]:
        return ()

    def open_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        """Announce a part, whose text or arguments are still empty. A call has its id and name. `index` starts at 0."""
        return ()

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterable[Json]:
        """Add text to the open part, which is passed as it was opened. For a call, this is part of its arguments."""
        return ()

    def close_part(self, index: int, part: OutputPart) -> Iterable[Json]:
        """End the open part, which is now passed whole."""
        return ()

    def finish(self, outgoing: OutgoingResponse) -> Iterable[Json]:
        """End the stream. `outgoing` has the usage, the stop reason and all the parts that were written."""
        return [self.translation.write_response(outgoing)]

    def write_part(self, index: int, part: OutputPart) -> Iterator[Json]:
        """Write a part that is already whole."""
        empty: OutputPart
        if isinstance(part, ToolCallPart):
            empty = replace(part, arguments="")
            fragment = to_text(part.arguments)
        else:
            empty = replace(part, text="")
            fragment = part.text
        yield from self.open_part(index, empty)
        yield from self.write_fragment(index, empty, fragment)
        yield from self.close_part(index, part)
