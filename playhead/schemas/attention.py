"""The events by which a run passes to a person, and back."""

from typing import Annotated, ClassVar

from msgspec import Meta

from playhead.schemas.events import LONGEST_NOTE, EventData, NoteText


class HandedOff(EventData, frozen=True):
    """The agent asks for a person."""

    KIND: ClassVar[str] = "handoff"

    reason: Annotated[str, Meta(min_length=1)]
    step: str | None = None


class Stopped(EventData, frozen=True):
    """A person has ordered the run's calls to be refused."""

    KIND: ClassVar[str] = "stop"

    note: NoteText = ""


class Resolved(EventData, frozen=True):
    """A person has seen to the run."""

    KIND: ClassVar[str] = "resolution"

    note: Annotated[str, Meta(min_length=1, max_length=LONGEST_NOTE)]
    resume: bool = False  # a stop is lifted, and the limits count from zero
