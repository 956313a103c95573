"""What the recorder shows to alarms, metrics and telemetry, once a batch is stored and will not be read again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.readings import Reading
from playhead.schemas.runs import RunSummary
from playhead.store.database import Database
from playhead.wire.dialect import Prompt


class FinishedCall(NamedTuple):
    exchange: Exchange  # its request has a body only if that is a short one of MCP
    reading: Reading


@dataclass
class StoredBatch:
    """Of live traffic. An import is not news."""

    database: Database
    prompt_of: Callable[[str, str], Prompt | None]  # by run and step
    runs: dict[str, RunSummary] = field(default_factory=dict)
    calls: list[FinishedCall] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    starts: set[tuple[str, datetime]] = field(default_factory=set)  # of the calls that began, by run
    steps: set[str] = field(default_factory=set)  # all that were written, an import's too


Observer = Callable[[StoredBatch], None]
