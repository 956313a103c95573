"""What is remembered of finished steps, so that a later request can be linked to one and compared with it."""

from collections import OrderedDict
from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec import Struct

from playhead.analysis.digests import hashed
from playhead.schemas.readings import exchange_of
from playhead.schemas.runs import Placement, Usage

REMEMBERED_STEPS = 50_000
TOOL_PATIENCE = timedelta(minutes=10)
CLOSING = timedelta(milliseconds=250)  # a stream may close this long after its client has gone on
_MOST_KEYS = 500_000
_MOST_TWINS = 1000  # steps under one key; it bounds the work of breaking a tie


class OpenCall(Struct, frozen=True, array_like=True, gc=False):
    id: bytes  # a key, or empty
    name: str
    digest: bytes  # of its name and arguments
    arguments: tuple[bytes, ...]  # the key of each that could open a sub-agent
    values: tuple[str, ...] = ()  # by which it is known on the wire


class LastMessage(Struct, frozen=True, array_like=True, gc=False):
    """Of a request that ends with a user's text. Some agents add to that text in place of sending new messages."""

    stem: bytes
    length: int
    digest: bytes


class Caller(Struct, frozen=True, array_like=True, gc=False):
    """Who made a call, as far as the call says."""

    upstream: str = ""
    key: str = ""  # its checksum
    user: bytes = b""  # a digest
    has_a_label: bool = False


class LinkRecord(Struct, frozen=True, array_like=True, gc=False, eq=False):
    """It is stored with the step, so that links outlive a process. New fields go last, with a default."""

    step: str
    placement: Placement
    at: datetime
    keys: tuple[bytes, ...]  # for a failed step, only the key of its attempt: it is never a parent
    setup: bytes
    proofs: tuple[bytes, ...] = ()  # the keys of its signature, and of those call ids that no other reply would have
    calls: tuple[OpenCall, ...] = ()
    settled: bytes = b""  # its request's history
    marks: tuple[bytes, ...] = ()
    last: LastMessage | None = None
    prior: bytes = b""  # the reply key of the turn before
    opening: tuple[bytes, ...] = ()  # the setup and first message with which its conversation began
    trace_id: bytes | None = None
    system: bytes = b""
    tools: bytes = b""
    exact_setup: bytes = b""
    api: str | None = None
    usage: Usage = Usage()
    size: int = 0  # of a request that failed
    caller: Caller = Caller()
    was_refused: bool = False  # at a limit or a stop
    handles: tuple[bytes, ...] = ()  # the keys by which a later request may ask for its result
    is_pending: bool = False  # that result has yet to come
    is_compaction: bool = False  # it only summed up its history, so the next turn follows its parent

    def all_keys(self) -> Iterator[bytes]:
        yield from {*self.keys, *self.proofs, *self.handles, *(key for call in self.calls for key in call.arguments)}
        yield from {value_key(value) for call in self.calls for value in call.values[:1]}
        if self.settled:
            yield asked_key(self.settled)
        if self.last:
            yield grown_key(self.last.stem)


def asked_key(history: bytes) -> bytes:
    return hashed(b"asked", history)


def value_key(value: str) -> bytes:
    return b"=" + value.encode()


def grown_key(stem: bytes) -> bytes:
    return hashed(b"grown", stem)


def _in_run(key: bytes, run: str) -> bytes:
    return key + run.encode("utf-8", "surrogatepass")


class LinkIndex:
    """The latest ones, up to a bound."""

    def __init__(self) -> None:
        self._by_step: OrderedDict[str, LinkRecord] = OrderedDict()
        self._by_key: dict[bytes, list[LinkRecord]] = {}
        self._latest: dict[str, LinkRecord] = {}  # by run
        self._traced: dict[bytes, LinkRecord] = {}
        self._followed: dict[str, datetime | None] = {}  # continued or retried, and if elsewhere, by when
        self._claimed: dict[str, set[str]] = {}  # by step, its tool steps that have a sub-agent
        self._served: dict[str, set[str]] = {}  # and those that were seen on the wire

    def get(self, step: str | None) -> LinkRecord | None:
        return self._by_step.get(step or "")

    def under(self, key: bytes, run: str | None) -> list[LinkRecord]:
        """Oldest first. With `run`, only those in it."""
        found = self._by_key.get(key, [])
        if run is None:
            return found
        return [*self._by_key.get(_in_run(key, run), ()), *(one for one in found if one.placement.run == run)]

    def latest_reply(self, run: str) -> LinkRecord | None:
        return self._latest.get(run)

    def run_of_trace(self, trace_id: bytes) -> str | None:
        return ending.placement.run if (ending := self._traced.get(trace_id)) else None

    def is_followed(self, ending: LinkRecord, now: datetime) -> bool:
        """Another recorder may tell of a step that lies ahead of the one that is being placed."""
        return ending.step in self._followed and (self._followed[ending.step] or now) <= now

    def descends(self, ending: LinkRecord, ancestor: LinkRecord) -> bool:
        step: LinkRecord | None = ending
        for _ in range(len(self._by_step)):
            if not step or (step := self.get(step.placement.parent)) is ancestor:
                break
        return step is ancestor

    def is_claimed(self, ending: LinkRecord, tool_step: str) -> bool:
        return tool_step in self._claimed.get(ending.step, ())

    def is_served(self, ending: LinkRecord, tool_step: str) -> bool:
        return tool_step in self._served.get(ending.step, ())

    def serve(self, tool_step: str) -> str:
        """Returns its run."""
        self._served.setdefault(asker := exchange_of(tool_step), set()).add(tool_step)
        return self._by_step[asker].placement.run

    def note(self, placement: Placement, at: datetime | None = None) -> None:
        for step in (placement.parent, placement.retry_of):
            if step and step in self._by_step and not (at and step in self._followed):
                self._followed[step] = at
        if placement.spawned_by and (asker := exchange_of(placement.spawned_by)) in self._by_step:
            self._claimed.setdefault(asker, set()).add(placement.spawned_by)

    def remember(self, ending: LinkRecord, began: datetime | None = None) -> None:
        """`began` is given for a step that another recorder has stored."""
        if earlier := self._by_step.get(ending.step):
            self._unindex(earlier)
        self._by_step[ending.step] = ending
        self.note(ending.placement, began)
        if ending.marks:
            self._latest[ending.placement.run] = ending
        if ending.trace_id:
            self._traced[ending.trace_id] = ending
        for key in ending.all_keys():
            twins = self._by_key.setdefault(key, [])
            twins.append(ending)
            if len(twins) > _MOST_TWINS:  # the oldest can still be found by a request that names its run
                oldest = twins.pop(0)
                own = self._by_key.setdefault(_in_run(key, oldest.placement.run), [])
                own.append(oldest)
                del own[:-_MOST_TWINS]
        while len(self._by_step) > REMEMBERED_STEPS or len(self._by_key) > _MOST_KEYS:
            step, oldest = self._by_step.popitem(last=False)
            self._unindex(oldest)
            self._followed.pop(step, None)
            self._claimed.pop(step, None)
            self._served.pop(step, None)

    def _unindex(self, ending: LinkRecord) -> None:
        for key in ending.all_keys():
            if ending not in self._by_key.get(key, ()):
                key = _in_run(key, ending.placement.run)
            if ending in (twins := self._by_key.get(key, [])):
                twins.remove(ending)
                if not twins:
                    del self._by_key[key]
        if self._latest.get(ending.placement.run) is ending:
            del self._latest[ending.placement.run]
        if ending.trace_id and self._traced.get(ending.trace_id) is ending:
            del self._traced[ending.trace_id]
