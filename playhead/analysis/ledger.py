"""A run's findings, and which of them it got over.

A finding is entered under keys that name "the same thing": a tool, a gate, a request. A later success under one of them
settles it. No operation looks through all the findings, so none gets slower as a run goes on.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from playhead.schemas.runs import Finding


@dataclass(eq=False, slots=True)
class _Entry:
    finding: Finding
    at: datetime
    place: int
    settled: bool = False
    withdrawn: bool = False


class Ledger:
    def __init__(self) -> None:
        self.errors = 0  # findings other than advice, got over or not
        self._entries: list[_Entry] = []
        self._open: OrderedDict[_Entry, None] = OrderedDict()
        self._by_key: dict[Hashable, deque[_Entry]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self._entries if not entry.withdrawn]

    def enter(self, finding: Finding, at: datetime, keys: Iterable[Hashable] = ()) -> None:
        self._entries.append(entry := _Entry(finding, at, len(self._entries), finding.recovered))
        if finding.class_ != "advice":
            self.errors += 1
            if not finding.recovered:
                self._open[entry] = None
        for key in keys:
            self._by_key.setdefault(key, deque()).append(entry)

    def succeed(self, key: Hashable, by: str | None, began: datetime | None = None) -> list[Finding]:
        """Returns what this gets over. A try that `began` before an error was known is no answer to it."""
        entries = self._settle(key, began)
        for entry in entries:
            entry.finding = replace(entry.finding, recovered=True, recovered_by=by)
        return [entry.finding for entry in entries]

    def withdraw(self, key: Hashable) -> None:
        """What looked like an error turned out to be none."""
        for entry in self._settle(key, None):
            entry.withdrawn = True
            self.errors -= entry.finding.class_ != "advice"

    def first_open(self, *keys: Hashable) -> Finding | None:
        """The earliest that is not settled under any of these keys, or else the earliest such error of all."""
        found = filter(None, map(self._first, keys)) if keys else [next(iter(self._open))] if self._open else []
        entry = min(found, key=lambda entry: entry.place, default=None)
        return entry.finding if entry else None

    def _first(self, key: Hashable) -> _Entry | None:
        entries = self._by_key.get(key)
        while entries and entries[0].settled:
            entries.popleft()
        if not entries:
            self._by_key.pop(key, None)
        return entries[0] if entries else None

    def _settle(self, key: Hashable, began: datetime | None) -> list[_Entry]:
        settled = []
        while (entry := self._first(key)) and (began is None or entry.at <= began):
            entry.settled = True
            self._open.pop(entry, None)
            settled.append(entry)
        return settled
