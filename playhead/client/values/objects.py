"""Takes snapshots of the objects that a hooked function is given, so that a replay can tell Order(10) from Order(9000).

A snapshot is an object's data as plain JSON. It is only compared, and never turned into an object again.
`ObjectTracker` leaves out of a snapshot what hooked functions have done to the object.
"""

import collections
import contextlib
import copyreg
import dataclasses
import enum
import hashlib
import inspect
import io
import json
import re
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.client.address import proxy_url
from playhead.client.values.encode import SCALARS, encode_value, is_pydantic_model
from playhead.journal.environment import looks_random
from playhead.schemas.marks import PLACEHOLDER_KEY, REDACTED
from playhead.schemas.paths import digest_json

TOO_LARGE = "<too large to compare>"

_MAX_VALUES_PER_ATTRIBUTE = 10_000
_MAX_INLINE_BYTES = 64
_MAX_STRONG_REFERENCES = 256
_ABSENT = object()

_SCALAR_TYPES = (int, enum.Enum, *(codec.type for codec in SCALARS.values()))
_FRAMEWORK_MODULE = re.compile(
    r"""
    (?: agents | pydantic_ai | langchain\w* | langgraph | google\.adk | llama_index | mcp | fastmcp | strands | crewai
      | smolagents | autogen\w* | semantic_kernel
    ) (?: \. | $ )
    """,
    re.VERBOSE,
)
_RESOURCE_MODULE = re.compile(r"_?(?:thread|asyncio|queue|logging|random|concurrent|multiprocessing|unittest|ssl)")
_RESOURCE_CLASS = re.compile(r"(?:Client|Connection|Session|Engine|Pool|Logger|Tracer|sessionmaker)$")
_RESOURCE_METHODS = ("close", "aclose", "__enter__", "__aenter__")
_SECRET_NAME = re.compile(
    r"""
    (?: (?: api | access | secret | private ) [_-]? key
      | (?: access | refresh | auth | bearer | session | bot | api ) [_-]? token
      | secret | passw(?:or)?d | authorization | credential | cookie
      | (?<![a-z]) (?: pwd | auth )
    ) s? $
    """,
    re.IGNORECASE | re.VERBOSE,
)
_POSSIBLY_SECRET_NAME = re.compile(r"(?:^_*|[_-])(?:key|token)$", re.IGNORECASE)


def snapshot(value: object, owner: object = None) -> Any:
    """Return a value's data as plain JSON, or `TOO_LARGE`. `owner` is the object that has it as an attribute."""
    try:
        return _SnapshotReader(owner).read(value)
    except (_TooLargeError, RecursionError):
        return TOO_LARGE


def _snapshot_attributes(instance: object) -> dict[str, Any]:
    """Take a snapshot of each attribute of an object, whatever its class is."""
    if isinstance(instance, type):
        return {"__class__": instance.__qualname__}
    data: dict[str, Any] = {"__class__": type(instance).__qualname__}
    for name, value in _get_attributes(instance).items():
        if not _is_secret(name, value):
            data[name] = snapshot(value, owner=instance)
    if isinstance(instance, dict | list | tuple | set | frozenset):
        data["__items__"] = snapshot(instance)
    return data


def is_framework_object(value: object) -> bool:
    """Whether a value is an agent framework's own object, or the dict that LangChain calls a RunnableConfig."""
    if isinstance(value, dict) and "callbacks" in value and "configurable" in value:
        return True
    return bool(_FRAMEWORK_MODULE.match(type(value).__module__)) and _is_from_library(type(value))


def is_resource(value: object) -> bool:
    """Whether a value is a library's client, connection, lock or the like, which has no data to compare."""
    cls = type(value)
    if not _is_from_library(cls) or isinstance(value, _SCALAR_TYPES):
        return False
    if any(hasattr(cls, name) for name in _RESOURCE_METHODS):
        return True
    return bool(_RESOURCE_MODULE.match(cls.__module__) or _RESOURCE_CLASS.search(cls.__name__))


def has_own_attributes(value: object) -> bool:
    """Whether a value's attributes are its data, as they are for the classes of an agent's own code."""
    if isinstance(value, Mapping | list | tuple | set | frozenset) or inspect.isroutine(value):
        return False
    cls = type(value)
    return dataclasses.is_dataclass(cls) or is_pydantic_model(cls) or not _is_from_library(cls)


def _is_from_library(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    module_file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return "-packages" in module_file  # site-packages or dist-packages


class _TooLargeError(Exception):
    """Aborts a snapshot that has too many values."""


class _SnapshotReader:
    """Takes one snapshot. It counts the values, and writes only a type's name where an object contains itself."""

    def __init__(self, owner: object) -> None:
        self._values_left = _MAX_VALUES_PER_ATTRIBUTE
        self._proxy_url = proxy_url()
        self._ancestor_ids = {id(owner)}

    def read(self, value: Any) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise _TooLargeError
        if isinstance(value, str):  # A base URL has another port in every run.
            return str.replace(value, self._proxy_url, "$PLAYHEAD_URL")
        if isinstance(value, bytes | bytearray) and len(value) > _MAX_INLINE_BYTES:
            return f"sha256:{hashlib.sha256(value).hexdigest()}"
        if value is None or isinstance(value, _SCALAR_TYPES):
            return encode_value(value).plain
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            return f"<{getattr(value, '__qualname__', None) or getattr(value, '__name__', 'function')}>"
        if isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
            return self.read(value.getvalue())
        if id(value) in self._ancestor_ids or is_resource(value):
            return _type_placeholder(value)
        self._ancestor_ids.add(id(value))
        data = self._read_contents(value)
        self._ancestor_ids.remove(id(value))
        return data

    def _read_contents(self, value: Any) -> Any:
        if isinstance(value, dict | collections.UserDict):
            return self._read_fields(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.read, value), key=json.dumps)
        if isinstance(value, list | tuple | collections.deque):
            return [self.read(item) for item in value]
        if is_framework_object(value):
            encoded = encode_value(value)
            if encoded.lost:
                return _type_placeholder(value)
            return encoded.plain
        if has_own_attributes(value):
            return {"__class__": type(value).__qualname__} | self._read_fields(_get_attributes(value))
        return self._read_pickle_state(value)

    def _read_fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        data = {}
        for key, value in list(fields.items()):  # A copy, because another thread may change it.
            name = key if isinstance(key, str) else json.dumps(self.read(key))
            if not _is_secret(name, value):
                data[name] = self.read(value)
        return data

    def _read_pickle_state(self, value: Any) -> Any:
        """Read a library's object, such as an array or a fraction, from what it would give to `pickle` or `copy`."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(2)
            _constructor, arguments, state = (*reduced, None)[:3]  # The state is optional.
        except Exception:
            return _type_placeholder(value)
        if isinstance(state, dict) and arguments in ((), (type(value),)):
            return self._read_fields(state)
        return self.read([arguments, state])


def _get_attributes(value: object) -> dict[str, Any]:
    """Return an object's own attributes, and the strings that it inherits from the agent's own classes."""
    attributes: dict[str, Any] = {}
    for cls in reversed(type(value).__mro__):
        attributes |= _get_class_attributes(value, cls)
    attributes |= getattr(value, "__dict__", {})
    if is_pydantic_model(type(value)):
        attributes |= getattr(value, "__pydantic_extra__", None) or {}
        attributes |= getattr(value, "__pydantic_private__", None) or {}
    return attributes


def _get_class_attributes(value: object, cls: type) -> dict[str, Any]:
    """Return the slots that one of an object's classes defines, and its strings if it is the agent's own class."""
    attributes = {}
    is_library_class = _is_from_library(cls)
    for name, member in vars(cls).items():
        if name.startswith("__"):
            continue
        if inspect.ismemberdescriptor(member):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                attributes[name] = member.__get__(value)
        elif isinstance(member, str) and not is_library_class:
            attributes[name] = member
    return attributes


def _is_secret(name: str, value: object) -> bool:
    """Whether an attribute is a credential. Those are not recorded or compared, since a replay may have different
    credentials or none.
    """
    if _SECRET_NAME.search(name):
        return not isinstance(value, int | float)
    if isinstance(value, str) and _POSSIBLY_SECRET_NAME.search(name):
        return looks_random(value) or value == PLACEHOLDER_KEY or REDACTED in value
    return False


def _type_placeholder(value: object) -> str:
    return f"<{type(value).__qualname__}>"


class TrackedSnapshot(NamedTuple):
    """What a call reports about an object."""

    attributes: dict[str, Any]
    """The attributes as they would be if no hooked function had run."""
    unstable: dict[str, str]
    """The attributes that have changed while a hooked function ran, each with a digest of its real value."""


@dataclass
class _TrackedState:
    """What the tracker knows about one object."""

    reported: dict[str, Any]
    """The object's data as it would be if no hooked function had run."""
    last_seen: dict[str, Any]
    """The object's real data at the last moment when no hooked function was using it."""
    unstable: set[str] = field(default_factory=set)
    active_calls: int = 0


class ObjectTracker:
    """Leaves out of an object's snapshot what hooked functions have done to it.

    A replay does not run the bodies of hooked functions, so a counter or a cache on `self` stays unchanged. Only the
    changes that the rest of the agent makes are the same in the recording and in the replay, so only those changes are
    reported.
    """

    def __init__(self) -> None:
        # All three are keyed by the object's id.
        self._states: dict[int, _TrackedState] = {}
        # Snapshots of attribute values, from before a hooked function changed them.
        self._original_data: dict[int, Any] = {}
        self._strong_references: dict[int, object] = {}  # These keep an id from being reused.
        self._mutex = threading.RLock()

    def snapshot(self, value: object) -> TrackedSnapshot:
        """Return what to report for a call that is about to be given the object."""
        with self._mutex:
            data = _snapshot_attributes(value)
            state = self._states.get(id(value)) or self._start_tracking(value, data)
            if state.active_calls:
                state.unstable |= _changed_attributes(state.last_seen, data)
            else:
                state.reported = _apply_changes(state.reported, state.last_seen, data)
                state.last_seen = data
            digests = {name: digest_json(data.get(name)) for name in sorted(state.unstable)}
            return TrackedSnapshot(state.reported, digests)

    def enter(self, value: object) -> None:
        """Note that a hooked function starts to use the object."""
        with self._mutex:
            if state := self._states.get(id(value)):
                state.active_calls += 1

    def leave(self, value: object) -> None:
        """Note that a hooked function has finished with the object."""
        with self._mutex:
            state = self._states.get(id(value))
            if state is None:
                return
            state.active_calls -= 1
            if state.active_calls == 0:
                self._note_changes_by_hooks(value, state)

    def _note_changes_by_hooks(self, value: object, state: _TrackedState) -> None:
        data = _snapshot_attributes(value)
        changed = _changed_attributes(state.last_seen, data)
        state.unstable |= changed
        state.last_seen = data
        for name, attribute in _get_attributes(value).items():
            if name in changed and isinstance(state.reported.get(name), dict | list):
                self._forget_when_collected(attribute)
                self._original_data[id(attribute)] = state.reported[name]

    def _start_tracking(self, value: object, data: dict[str, Any]) -> _TrackedState:
        state = _TrackedState(reported=dict(data), last_seen=data)
        # A new object may share an attribute, such as a cache, with an object that hooked functions have already
        # changed.
        for name, attribute in _get_attributes(value).items():
            if name in data and id(attribute) in self._original_data:
                state.reported[name] = self._original_data[id(attribute)]
                state.unstable.add(name)
        self._forget_when_collected(value)
        self._states[id(value)] = state
        return state

    def _forget_when_collected(self, value: object) -> None:
        """Make sure that what is known about an object is never attributed to a later object with the same id."""
        if id(value) in self._states or id(value) in self._original_data:
            return
        try:
            weakref.finalize(value, self._forget, id(value))
        except TypeError:  # The object allows no weak reference, so keep it alive for a while instead.
            self._strong_references[id(value)] = value
            if len(self._strong_references) > _MAX_STRONG_REFERENCES:
                self._forget(next(iter(self._strong_references)))

    def _forget(self, object_id: int) -> None:
        for table in (self._states, self._original_data, self._strong_references):
            table.pop(object_id, None)


def _changed_attributes(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return {name for name in before | after if before.get(name, _ABSENT) != after.get(name, _ABSENT)}


def _apply_changes(base: Any, before: Any, after: Any) -> Any:
    """Return `base` with the changes that lead from `before` to `after`: keys set, items appended, counts raised."""
    if before == after:
        return base
    types = {type(base), type(before), type(after)}
    if types == {dict}:
        merged = {
            key: _apply_changes(base.get(key, _ABSENT), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key in base | after
        }
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if types == {list} and after[: len(before)] == before:
        return base + after[len(before) :]
    if types == {int}:
        return base + after - before
    return after
