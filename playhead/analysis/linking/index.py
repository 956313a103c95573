"""Remembers finished steps, so that a later request can be linked to one and compared with it.

Each finished step leaves a `LinkRecord`. The `LinkIndex` files it under every key that a later request might compute
from its own content. Each project has keys of its own, so no clue can lead to a step of another project.

The structs here are stored as arrays, so that links survive a restart. Never reorder or remove a field, and add new
ones at the end, with a default.
"""

from collections import OrderedDict
from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct

from playhead.analysis.digests import hash_bytes
from playhead.schemas.projects import DEFAULT_PROJECT, project_of
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.steps import Placement, Usage

REMEMBERED_STEPS = 50_000
TOOL_CALL_WINDOW = timedelta(minutes=10)  # how long a tool call with no result is taken to be still running
STREAM_CLOSE_DELAY = timedelta(milliseconds=250)  # a stream may close this long after its client has moved on
_MAX_KEYS = 500_000
_MAX_RECORDS_PER_KEY = 1000  # bounds the work of breaking a tie


class OpenCall(Struct, frozen=True, array_like=True, gc=False):
    """A tool call in a response, reduced to what identifies its result, its sub-agent and its traffic."""

    id_key: bytes  # empty if the call has no id
    name: str
    digest: bytes  # of its name and arguments
    argument_keys: tuple[bytes, ...]  # one for each argument that could be a sub-agent's task
    values: tuple[str, ...] = ()  # digests of its longest argument values, longest first
    searches: tuple[int, ...] = ()  # the positions of its shell commands that exit with 1 when they find nothing


class LastMessage(Struct, frozen=True, array_like=True, gc=False):
    """The user text that ends a request. Some agents append to that text instead of adding messages."""

    history_before: bytes
    length: int
    digest: bytes


class CallerClues(Struct, frozen=True, array_like=True, gc=False):
    """Who made a call, as far as the request shows."""

    upstream: str = ""
    key_checksum: str = ""
    user: bytes = b""  # a digest, or empty if the request names no user
    has_run_label: bool = False
    session: bytes = b""  # a digest, or empty if the request names no session

    def is_someone_else(self, other: "CallerClues") -> bool:
        """Whether the two name different users or different sessions. One that names none could be anyone."""
        if self.user and other.user and self.user != other.user:
            return True
        return bool(self.session and other.session and self.session != other.session)


class LinkRecord(Struct, frozen=True, array_like=True, gc=False, eq=False):
    """What linking keeps of one finished step. All `bytes` fields are digests or keys, except `snippets`."""

    step: str
    placement: Placement
    ended_at: datetime
    keys: tuple[bytes, ...]  # a failed step has only the keys by which a retry finds it, so it is never a parent
    setup: bytes  # the path, the model, the system prompt and the tool names
    unique_keys: tuple[bytes, ...] = ()  # of the call ids, signature and compactions that no other response would have
    calls: tuple[OpenCall, ...] = ()
    history: bytes = b""  # of its request
    snippets: tuple[bytes, ...] = ()  # the start and the end of its response's text
    last_message: LastMessage | None = None
    previous_turn: bytes = b""  # the response key of the last assistant turn in its request
    conversation_start: tuple[bytes, ...] = ()  # the prompt version and the task with which its conversation began
    trace_id: bytes | None = None
    system: bytes = b""  # the system prompt, without timestamps
    tools: bytes = b""  # the tools, in any order
    exact_version: bytes = b""  # the system prompt and the tools, exactly as a prompt cache sees them
    api: str | None = None
    usage: Usage = Usage()
    request_size: int = 0  # set only for a failed step
    caller: CallerClues = CallerClues()
    was_refused: bool = False  # by Playhead, at a limit or a stop
    handle_keys: tuple[bytes, ...] = ()  # keys by which a later request may fetch this step's result
    is_pending: bool = False  # that result has not come yet
    is_compaction: bool = False  # the step only summarized the history; the next turn follows its parent

    @property
    def project(self) -> str:
        return project_of(self.placement.run)

    def index_keys(self) -> Iterator[bytes]:
        """Yield every key under which the index files this record."""
        keys = {*self.keys, *self.unique_keys, *self.handle_keys}
        for call in self.calls:
            keys.update(call.argument_keys)
            if call.values:
                keys.add(argument_value_key(call.values[0]))
        yield from keys
        if self.history:
            yield request_history_key(self.history)
        if self.last_message:
            yield last_message_key(self.last_message.history_before)


def request_history_key(history: bytes) -> bytes:
    """Return the key of the steps that were sent this history, whatever they responded."""
    return hash_bytes(b"asked", history)


def last_message_key(history_before: bytes) -> bytes:
    """Return the key of the steps that were sent this history and one more user message."""
    return hash_bytes(b"grown", history_before)


def argument_value_key(value: str) -> bytes:
    """Return the key of the steps that asked for a tool call whose longest argument has this digest."""
    return b"=" + value.encode()


def _key_in(project: str, key: bytes) -> bytes:
    """Return the form of a key under which one project's records are filed."""
    if project == DEFAULT_PROJECT:
        return key
    return b"@%b:%b" % (project.encode(), key)


def _list_keys(record: LinkRecord) -> list[bytes]:
    project = record.project
    return [_key_in(project, key) for key in record.index_keys()]


def _overflow_key(key: bytes, run: str) -> bytes:
    return key + run.encode("utf-8", "surrogatepass")


class LinkIndex:
    """Holds the records of the latest `REMEMBERED_STEPS` steps, and tracks which steps are *followed*, that is, already
    continued or retried.
    """

    def __init__(self) -> None:
        self._by_step: OrderedDict[str, LinkRecord] = OrderedDict()
        self._by_key: dict[bytes, list[LinkRecord]] = {}
        self._by_trace: dict[bytes, LinkRecord] = {}
        self._latest_text_by_run: dict[str, LinkRecord] = {}
        # The steps that were continued or retried. The value says when, if another recorder reported it.
        self._followed: dict[str, datetime | None] = {}
        # For each model step, its tool steps that have a sub-agent, and those whose traffic has been seen.
        self._with_sub_agent: dict[str, set[str]] = {}
        self._with_traffic: dict[str, set[str]] = {}

    def get(self, step: str | None) -> LinkRecord | None:
        return self._by_step.get(step or "")

    def find(self, key: bytes, project: str, run: str | None) -> list[LinkRecord]:
        """Look a key up in a request's run if that is known, and otherwise in its project."""
        if run:
            return self.find_in_run(key, run)
        return self.find_in_project(key, project)

    def find_in_project(self, key: bytes, project: str) -> list[LinkRecord]:
        """Return a project's records under a key, oldest first."""
        return self._by_key.get(_key_in(project, key), [])

    def find_in_run(self, key: bytes, run: str) -> list[LinkRecord]:
        """Return a run's records under a key, oldest first."""
        key = _key_in(project_of(run), key)
        records = self._by_key.get(key, [])
        overflow = self._by_key.get(_overflow_key(key, run), [])
        return overflow + [record for record in records if record.placement.run == run]

    def latest_text_response(self, run: str) -> LinkRecord | None:
        """Return the run's latest step whose response had text."""
        return self._latest_text_by_run.get(run)

    def run_of_trace(self, trace_id: bytes, project: str) -> str | None:
        record = self._by_trace.get(_key_in(project, trace_id))
        return record.placement.run if record else None

    def is_followed(self, record: LinkRecord, now: datetime) -> bool:
        """Whether a request had continued or retried the step by `now`.

        The time matters because another recorder may report steps that began later than the step being placed.
        """
        if record.step not in self._followed:
            return False
        followed_at = self._followed[record.step]
        return followed_at is None or followed_at <= now

    def is_descendant(self, record: LinkRecord, ancestor: LinkRecord) -> bool:
        for _ in range(len(self._by_step)):  # bounded, in case the parents form a cycle
            parent = self.get(record.placement.parent)
            if parent is None:
                return False
            if parent is ancestor:
                return True
            record = parent
        return False

    def has_sub_agent(self, record: LinkRecord, tool_step: str) -> bool:
        return tool_step in self._with_sub_agent.get(record.step, ())

    def has_traffic(self, record: LinkRecord, tool_step: str) -> bool:
        return tool_step in self._with_traffic.get(record.step, ())

    def note_traffic(self, tool_step: str) -> str:
        """Note that a tool step's traffic has been seen, and return the step's run."""
        model_step = get_exchange_id(tool_step)
        self._with_traffic.setdefault(model_step, set()).add(tool_step)
        return self._by_step[model_step].placement.run

    def note_placement(self, placement: Placement, started_at: datetime | None = None) -> None:
        """Note which steps a new request follows. `started_at` is given if another recorder placed it."""
        for step in (placement.parent, placement.retry_of):
            if not step or step not in self._by_step:
                continue
            if started_at is None or step not in self._followed:
                self._followed[step] = started_at
        if placement.spawned_by:
            model_step = get_exchange_id(placement.spawned_by)
            if model_step in self._by_step:
                self._with_sub_agent.setdefault(model_step, set()).add(placement.spawned_by)

    def remember(self, record: LinkRecord, started_at: datetime | None = None) -> None:
        """Add or replace a step's record. `started_at` is given if another recorder stored the step."""
        if replaced := self._by_step.get(record.step):
            self._unindex(replaced)
        self._by_step[record.step] = record
        self.note_placement(record.placement, started_at)
        if record.snippets:
            self._latest_text_by_run[record.placement.run] = record
        if record.trace_id:
            self._by_trace[_key_in(record.project, record.trace_id)] = record
        for key in _list_keys(record):
            records = self._by_key.setdefault(key, [])
            records.append(record)
            if len(records) > _MAX_RECORDS_PER_KEY:
                self._move_to_overflow(key, records.pop(0))
        while len(self._by_step) > REMEMBERED_STEPS or len(self._by_key) > _MAX_KEYS:
            self._forget_oldest()

    def forget(self, step: str) -> None:
        """Remove the record of a step that no longer exists."""
        if record := self._by_step.pop(step, None):
            self._unindex(record)
            self._followed.pop(step, None)

    def _move_to_overflow(self, key: bytes, record: LinkRecord) -> None:
        """Move a record from a key that has too many records to a per-run key, where a request with a known run still
        finds it.
        """
        overflow = self._by_key.setdefault(_overflow_key(key, record.placement.run), [])
        overflow.append(record)
        del overflow[:-_MAX_RECORDS_PER_KEY]

    def _forget_oldest(self) -> None:
        step, record = self._by_step.popitem(last=False)
        self._unindex(record)
        self._followed.pop(step, None)
        self._with_sub_agent.pop(step, None)
        self._with_traffic.pop(step, None)

    def _unindex(self, record: LinkRecord) -> None:
        run = record.placement.run
        for key in _list_keys(record):
            if not self._remove(key, record):
                self._remove(_overflow_key(key, run), record)
        if self._latest_text_by_run.get(run) is record:
            del self._latest_text_by_run[run]
        if record.trace_id:
            trace_key = _key_in(record.project, record.trace_id)
            if self._by_trace.get(trace_key) is record:
                del self._by_trace[trace_key]

    def _remove(self, key: bytes, record: LinkRecord) -> bool:
        """Remove a record from one key, and return whether it was there."""
        records = self._by_key.get(key, [])
        if record not in records:
            return False
        records.remove(record)
        if not records:
            del self._by_key[key]
        return True
