"""The two events that frame a command under `run` or `replay`."""

import hashlib
from collections.abc import Iterable
from datetime import datetime
from typing import ClassVar, Self

import msgspec
from msgspec import Struct, field

from playhead.schemas.exchange import Event


class _EventData(Struct, frozen=True, omit_defaults=True):
    KIND: ClassVar[str]

    @classmethod
    def among(cls, events: Iterable[Event]) -> Self | None:
        """The latest one, if there is any."""
        for event in sorted(events, key=lambda event: event.time, reverse=True):
            if event.kind == cls.KIND:
                try:
                    return msgspec.convert(event.data, cls)
                except msgspec.ValidationError:
                    continue  # an edited tape; the event itself is still kept
        return None

    def as_event(self, run: str, time: datetime) -> Event:
        """Its id follows from its run and time, so that noting it twice changes nothing."""
        id = hashlib.sha256(f"{run} {self.KIND} {time.isoformat()}".encode()).hexdigest()[:16]
        return Event(id, time, run, self.KIND, msgspec.to_builtins(self))


class Started(_EventData, frozen=True):
    KIND: ClassVar[str] = "start"

    command: list[str]
    tags: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # the upstream's name for each --via variable
    keys: list[str] = field(default_factory=list)  # the names of the key variables that were set
    dotenv_keys: list[str] = field(default_factory=list)  # and of those in a .env file, which it may not have loaded
    replay_of: str | None = None


class Exited(_EventData, frozen=True):
    KIND: ClassVar[str] = "exit"

    code: int | None  # 128 + N after signal N; None when Playhead itself was killed first
    stderr: str = ""
