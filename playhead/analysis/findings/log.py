"""Holds a run's findings, and tracks which of them the run recovered from.

A finding is added under *keys* that name what went wrong, such as `(KeyKind.TOOL, "book_hotel")`. It is then *open*,
until one of two things happens:

- Something succeeds, and the code that sees this calls `recover` with the keys that name what succeeded. Every open
  finding under those keys is marked as recovered.
- The finding turns out to be no error, as when a suspected loop was only polling. The code that sees this calls
  `withdraw`, and the finding disappears.

So the code that raises a finding and the code that sees a success need only agree on a key. No operation scans all the
findings, so no operation gets slower as a run grows.
"""

import enum
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas.runs import Finding

BYTES_PER_STEP = 700  # roughly what an analyzer holds for one step, which is the unit of its size
INSTANT = timedelta(microseconds=1)  # added to a time to order one thing just after another


class KeyKind(enum.Enum):
    """What a key is about. A key is a tuple of one of these and the values listed beside it."""

    RETRY_CHAIN = enum.auto()  # the first try of a call
    REQUEST = enum.auto()  # the parent step, and a digest of the history
    TURN = enum.auto()  # the parent step, and a digest of the last message
    OVERSIZED_TURN = enum.auto()  # the parent of a request that was too long
    CONVERSATION = enum.auto()  # its first step
    CRASH = enum.auto()  # no values; withdraws the calls that a crash cut off
    FAN_OUT = enum.auto()  # the group; withdraws the calls that were dropped because a sibling finished
    TOOL = enum.auto()  # its name
    COMMAND = enum.auto()  # a digest of a shell's command
    ANY_TOOL = enum.auto()  # no values
    TOOL_STEP = enum.auto()  # its id
    COERCED_CALL = enum.auto()  # a tool step whose arguments the framework may have converted
    CALL = enum.auto()  # a digest of a tool's name and arguments
    TOOL_ERROR = enum.auto()  # the tool's name, and a digest of the error
    FAILED_TOOL = enum.auto()  # its name; only the failures themselves, and not what followed from them
    JOB = enum.auto()  # the words of a tool's name that say what it does
    SIMILAR_CALL = enum.auto()  # the verb and the last of those words, and a digest of the arguments
    DECLINED_REQUEST = enum.auto()  # a digest of the arguments of an action that a tool declined
    DECLINED_SUBJECT = enum.auto()  # a digest of the id that such an action was for, and a word of the tool's name
    GATE = enum.auto()  # its name
    ANY_LOOP = enum.auto()  # no values
    LOOP = enum.auto()  # the conversation
    REPEATED_CALL = enum.auto()  # the conversation, and a call that repeats with other work in between
    POLLED_CALL = enum.auto()  # the conversation, and a call; withdraws a loop when the call's result changes
    DIALOGUE = enum.auto()  # a module that takes part in a loop
    MODULE_RESPONSE = enum.auto()  # a module that repeats itself in a loop
    LIMIT = enum.auto()  # no values
    STOP = enum.auto()  # no values; a call that was refused because a person stopped the run
    REPEATED_ERROR = enum.auto()  # no values; the log adds this key to every `repeated_error` by itself


Key = tuple[KeyKind, *tuple[Hashable, ...]]


@dataclass(eq=False, slots=True)
class _Entry:
    """A finding with its state."""

    finding: Finding
    time: datetime
    position: int
    is_closed: bool = False  # recovered or withdrawn
    is_withdrawn: bool = False

    @property
    def is_error(self) -> bool:
        return self.finding.class_ != "advice"


class FindingLog:
    """The findings of one run, in the order in which they were detected. An *error* is any finding but advice."""

    def __init__(self) -> None:
        self.error_count = 0  # including those that the run recovered from
        self.advice_kinds: Collection[str] = ()  # the kinds that the user's settings demote to advice
        self._entries: list[_Entry] = []
        self._open_errors: OrderedDict[_Entry, None] = OrderedDict()
        self._by_key: dict[Key, deque[_Entry]] = {}  # closed entries are removed lazily, on lookup
        self._withdrawable: dict[Key, list[_Entry]] = {}
        self._size = 0

    def __len__(self) -> int:
        """Return the log's size in memory, counted in steps."""
        return self._size

    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self._entries if not entry.is_withdrawn]

    def add(
        self, finding: Finding, time: datetime, keys: Iterable[Key] = (), withdraw_keys: Iterable[Key] = ()
    ) -> None:
        """Add a finding. `recover` closes it given any of `keys`, and `withdraw` removes it given any of
        `withdraw_keys`.
        """
        if finding.kind in self.advice_kinds:
            finding = replace(finding, class_="advice")
        entry = _Entry(finding, time, len(self._entries), is_closed=finding.recovered)
        self._entries.append(entry)
        self._size += 1 + len(finding.evidence) // BYTES_PER_STEP
        if entry.is_error:
            self.error_count += 1
            if not finding.recovered:
                self._open_errors[entry] = None
            if finding.kind == "repeated_error":
                keys = (*keys, (KeyKind.REPEATED_ERROR,))
        for key in keys:
            self._by_key.setdefault(key, deque()).append(entry)
        for key in withdraw_keys:
            self._withdrawable.setdefault(key, []).append(entry)

    def recover(self, key: Key, step: str | None, started_at: datetime | None = None) -> list[Finding]:
        """Mark the open findings under a key as recovered by `step`, and return them.

        With `started_at`, findings added after that time stay open, because a try that began before an error was known
        is not a recovery from that error.
        """
        recovered = []
        while entry := self._first_open_entry(key):
            if started_at is not None and entry.time > started_at:
                break
            self._close(entry)
            entry.finding = replace(entry.finding, recovered=True, recovered_by=step)
            recovered.append(entry.finding)
        return recovered

    def withdraw(self, key: Key, only_open: bool = False, since: datetime | None = None) -> None:
        """Remove the findings whose `withdraw_keys` include `key`. With `since`, keep those added before that time."""
        for entry in self._withdrawable.pop(key, ()):
            if entry.is_withdrawn or (only_open and entry.is_closed):
                continue
            if since is not None and entry.time < since:
                continue
            self._close(entry)
            entry.is_withdrawn = True
            if entry.is_error:
                self.error_count -= 1

    def first_open_error(self) -> Finding | None:
        entry = next(iter(self._open_errors), None)
        return entry.finding if entry else None

    def first_open(self, *keys: Key) -> Finding | None:
        """Return the earliest open finding under any of these keys. It may be advice."""
        entries = filter(None, map(self._first_open_entry, keys))
        entry = min(entries, key=lambda entry: entry.position, default=None)
        return entry.finding if entry else None

    def last_open(self, key: Key) -> tuple[Finding, datetime] | None:
        """Return the latest open finding under a key, with its time."""
        entries = self._by_key.get(key)
        while entries and entries[-1].is_closed:
            entries.pop()
        if not entries:
            return None
        return entries[-1].finding, entries[-1].time

    def _first_open_entry(self, key: Key) -> _Entry | None:
        entries = self._by_key.get(key)
        while entries and entries[0].is_closed:
            entries.popleft()
        if not entries:
            self._by_key.pop(key, None)
            return None
        return entries[0]

    def _close(self, entry: _Entry) -> None:
        entry.is_closed = True
        self._open_errors.pop(entry, None)
