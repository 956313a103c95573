"""The order in which things happened in a run.

A run's findings, and which of them it got over.

A finding is entered under keys that name "the same thing": a tool, a gate, a request. A later success under one of them
settles it. No operation looks through all the findings, so none gets slower as a run goes on.
"""

import enum
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas.exchange import Event
from playhead.schemas.readings import Reading, exchange_of
from playhead.schemas.runs import Finding, Step

CHARACTERS_PER_STEP = 700  # about the bytes that a tally holds for one


class KeyKind(enum.Enum):
    """What a key is about. A key is one of these, followed by the values that name the thing."""

    TRIES = enum.auto()  # a call and its retries
    REQUEST = enum.auto()
    TURN = enum.auto()  # a parent and a last message, whatever the history before
    SHORTER = enum.auto()  # a parent, after a turn of it that was too long
    CONVERSATION = enum.auto()
    PROCESS = enum.auto()  # whose death would explain a call that was left
    FAN_OUT = enum.auto()
    TOOL = enum.auto()
    ANY_TOOL = enum.auto()
    TOOL_STEP = enum.auto()
    MENDED = enum.auto()  # a tool step whose arguments the framework may have made right
    CALL = enum.auto()  # a tool with its arguments
    ERROR = enum.auto()
    GATE = enum.auto()
    ANY_LOOP = enum.auto()
    LOOP = enum.auto()  # in one conversation
    REPEAT = enum.auto()  # of one call there, between other work
    RESULT = enum.auto()  # of one call there, which may yet change
    ROUND = enum.auto()  # a module's part in a loop
    REPLY = enum.auto()  # a module's, which may yet be a new one
    HALT = enum.auto()  # a limit, or a person's stop
    REPEATED_ERROR = enum.auto()  # any: the ledger gives each this key itself


Key = tuple[KeyKind, *tuple[Hashable, ...]]


@dataclass(eq=False, slots=True)
class _Entry:
    finding: Finding
    at: datetime
    place: int
    settled: bool = False
    withdrawn: bool = False


class FindingLog:
    def __init__(self) -> None:
        self.errors = 0  # findings other than advice, got over or not
        self.demoted: Collection[str] = ()  # the kinds that are entered as advice
        self._entries: list[_Entry] = []
        self._open: OrderedDict[_Entry, None] = OrderedDict()
        self._by_key: dict[Key, deque[_Entry]] = {}
        self._doubtful: dict[Key, list[_Entry]] = {}
        self._weight = 0

    def __len__(self) -> int:
        """Its size in memory, counted in steps."""
        return self._weight

    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self._entries if not entry.withdrawn]

    def enter(self, finding: Finding, at: datetime, keys: Iterable[Key] = (), unless: Iterable[Key] = ()) -> None:
        """`unless` are the keys under which it may be withdrawn."""
        finding = replace(finding, class_="advice") if finding.kind in self.demoted else finding
        self._weight += 1 + len(finding.evidence) // CHARACTERS_PER_STEP
        self._entries.append(entry := _Entry(finding, at, len(self._entries), finding.recovered))
        if finding.class_ != "advice":
            self.errors += 1
            if not finding.recovered:
                self._open[entry] = None
        if finding.kind == "repeated_error" and finding.class_ != "advice":
            keys = (*keys, (KeyKind.REPEATED_ERROR,))
        for key in keys:
            self._by_key.setdefault(key, deque()).append(entry)
        for key in unless:
            self._doubtful.setdefault(key, []).append(entry)

    def succeed(self, key: Key, by: str | None, began: datetime | None = None) -> list[Finding]:
        """Returns what this gets over. A try that `began` before an error was known is no answer to it."""
        entries = self._settle(key, began)
        for entry in entries:
            entry.finding = replace(entry.finding, recovered=True, recovered_by=by)
        return [entry.finding for entry in entries]

    def withdraw(self, key: Key, recovered_too: bool = True, since: datetime | None = None) -> None:
        """What looked like an error turned out to be none."""
        for entry in self._doubtful.pop(key, ()):
            if not entry.withdrawn and (recovered_too or not entry.settled) and (since is None or entry.at >= since):
                entry.settled = entry.withdrawn = True
                self._open.pop(entry, None)
                self.errors -= entry.finding.class_ != "advice"

    def first_open(self, *keys: Key) -> Finding | None:
        """The earliest that is not settled under any of these keys, or else the earliest such error of all."""
        found = filter(None, map(self._first, keys)) if keys else [next(iter(self._open))] if self._open else []
        entry = min(found, key=lambda entry: entry.place, default=None)
        return entry.finding if entry else None

    def last_open(self, key: Key) -> tuple[Finding, datetime] | None:
        entries = self._by_key.get(key)
        while entries and entries[-1].settled:
            entries.pop()
        return (entries[-1].finding, entries[-1].at) if entries else None

    def _first(self, key: Key) -> _Entry | None:
        entries = self._by_key.get(key)
        while entries and entries[0].settled:
            entries.popleft()
        if not entries:
            self._by_key.pop(key, None)
        return entries[0] if entries else None

    def _settle(self, key: Key, began: datetime | None) -> list[_Entry]:
        settled = []
        while (entry := self._first(key)) and (began is None or entry.at <= began):
            entry.settled = True
            self._open.pop(entry, None)
            settled.append(entry)
        return settled


INSTANT = timedelta(microseconds=1)


def ends_of(steps: Sequence[Step]) -> dict[str, datetime]:
    """A stream may close after its client has gone on. For the order, a step ends before any that follows from it."""
    ends = {step.id: step.ended_at for step in steps}
    for step in steps:
        for earlier in (step.parent, step.retry_of, exchange_of(step.spawned_by or "")):
            if earlier and earlier in ends:
                ends[earlier] = min(ends[earlier], step.started_at)
    return {step.id: max(ends[step.id], step.started_at + INSTANT) for step in steps}


def in_order(readings: Iterable[Reading], events: Iterable[Event]) -> list[tuple[bool, Reading | Event]]:
    """Each event, each step's start, and, marked True, each step's end."""
    readings = list(readings)
    ends = ends_of([reading.step for reading in readings])
    timed: list[tuple[datetime, int, str, Reading | Event]] = [(event.time, 1, event.id, event) for event in events]
    for reading in readings:
        timed.append((reading.step.started_at, 2, reading.step.id, reading))
        if not reading.step.in_flight:
            timed.append((ends[reading.step.id], 0, reading.step.id, reading))
    return [(rank == 0, item) for _, rank, _, item in sorted(timed, key=lambda entry: entry[:3])]
