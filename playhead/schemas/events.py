"""The typed content of an event, and the two kinds that judge a run: a gate's result and a score."""

import hashlib
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event

LONGEST_NAME = 200
LONGEST_NOTE = 10_000
LARGEST_POST = 2**20

Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
NoteText = Annotated[str, Meta(max_length=LONGEST_NOTE)]


class EventData(Struct, frozen=True, omit_defaults=True):
    KIND: ClassVar[str]

    @classmethod
    def of(cls, event: Event) -> Self | None:
        """None for another kind, and for what an edit to a tape has spoilt. The event itself is still kept."""
        try:
            return msgspec.convert(event.data, cls) if event.kind == cls.KIND else None
        except msgspec.ValidationError:
            return None

    @classmethod
    def among(cls, events: Iterable[Event]) -> Self | None:
        """The latest one, if there is any."""
        latest_first = sorted(events, key=lambda event: event.time, reverse=True)
        return next(filter(None, map(cls.of, latest_first)), None)

    def as_event(self, run: str | None, time: datetime, id: str | None = None) -> Event:
        """Without an id, one follows from its run and time, so that noting it twice changes nothing."""
        id = id or hashlib.sha256(f"{run} {self.KIND} {time.isoformat()}".encode()).hexdigest()[:16]
        return Event(id, time, run, self.KIND, msgspec.to_builtins(self))


class Checked(EventData, frozen=True):
    """What an agent's own code found when it checked a step."""

    KIND: ClassVar[str] = "check"

    name: Name
    ok: bool
    evidence: str = ""
    step: str | None = None


class Scored(EventData, frozen=True):
    """A person's or a checker's verdict on a run. A later one of the same name takes its place."""

    KIND: ClassVar[str] = "score"

    ok: bool
    name: Name = "default"
    note: NoteText = ""
    value: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None


_Data = TypeVar("_Data", bound=Struct)


def read_posted(body: bytes, kind: type[_Data]) -> _Data:
    """Unlike a stored event, it may have no unknown field: that is a typo, whose value would be lost."""
    fields, noun = kind.__struct_fields__, getattr(kind, "KIND", "body")
    advice = f"Send a JSON object with {', '.join(fields)}."
    if not isinstance(given := jsontext.loads_or_none(body), dict):
        raise PlayheadError(f"the body is not a JSON object. {advice}")
    if unknown := [key[:40] for key in given if key not in fields]:
        raise PlayheadError(f"'{unknown[0]}' is not a field of a {noun}. {advice}")
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the {noun} cannot be used. {error}.") from None
