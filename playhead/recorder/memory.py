"""What the recorder remembers so as not to ask the store, or write to it, again. All of it is bounded."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import date

from msgspec.structs import replace

from playhead.analysis.runs import assemble_run
from playhead.schemas.exchange import Event, now
from playhead.schemas.runs import RequestedCall, RunSummary, Step
from playhead.store import reading
from playhead.store.database import Database

_MOST_STEPS = 20_000
_MOST_RUN_DAYS = 2000


class WrittenPieces:
    """Forgetting one only means that it is written again, and the table drops the copy."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[tuple[str, date], set[bytes]] = OrderedDict()

    def of(self, run: str, day: date) -> set[bytes]:
        hashes = self._hashes.setdefault((run, day), set())
        self._hashes.move_to_end((run, day))
        if len(self._hashes) > _MOST_RUN_DAYS:
            self._hashes.popitem(last=False)
        return hashes


@dataclass
class _Known:
    steps: dict[str, Step] = field(default_factory=dict)
    events: dict[str, Event] = field(default_factory=dict)


class KnownRuns:
    """The steps and events of the runs that changed lately, from which their summaries are made."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._runs: OrderedDict[str, _Known] = OrderedDict()

    def step(self, run: str, id: str) -> Step | None:
        self._load([run])
        return self._runs[run].steps.get(id)

    def updated(self, steps: Sequence[Step], events: Sequence[Event], also: Collection[str]) -> list[RunSummary]:
        """The summaries of the runs of these steps and events, and of the runs in `also`."""
        ids = {*also, *(step.run for step in steps), *(event.run for event in events if event.run)}
        self._load(ids)
        self._add(steps, events)
        summaries = []
        for id in ids:
            known = self._runs[id]
            self._runs.move_to_end(id)
            summaries.append(assemble_run(id, known.steps.values(), list(known.events.values()), now()).summary())
        return summaries

    def trim(self) -> None:
        """Only once all that was added is in the store, from which a forgotten run is read again."""
        size = sum(len(known.steps) + 1 for known in self._runs.values())
        while size > _MOST_STEPS and len(self._runs) > 1:
            size -= len(self._runs.popitem(last=False)[1].steps) + 1

    def _load(self, ids: Collection[str]) -> None:
        missing = [id for id in ids if id not in self._runs]
        self._runs.update((id, _Known()) for id in missing)
        self._add(reading.steps_of(self._database, missing), reading.events_of(self._database, missing))

    def _add(self, steps: Sequence[Step], events: Sequence[Event]) -> None:
        for step in steps:  # a summary needs none of what was said
            calls = tuple(RequestedCall(call.id, call.name, None) for call in step.tool_calls)
            self._runs[step.run].steps[step.id] = replace(step, text="", reasoning="", tool_calls=calls)
        for event in events:
            if event.run:
                self._runs[event.run].events[event.id] = event
