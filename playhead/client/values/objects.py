"""Leaves out of an object's data what hooked functions have done to it.

A replay does not run their bodies, so a counter or a cache on `self` stays as it was. Only what the rest of the agent
has set is the same in the recording and in the replay.

The plain data of an object that a hooked function is given, so that a replay can tell Order(10) from Order(9000).

It is only compared, and never made into an object again.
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
from playhead.client.values.encode import SCALARS, is_model, keep
from playhead.journal.environment import looks_random
from playhead.schemas.marks import PLACEHOLDER_KEY, REDACTED
from playhead.schemas.paths import digest_json

TOO_LARGE = "<too large to compare>"

_MOST_VALUES = 10_000  # in one attribute
_LONGEST_BYTES = 64
_SCALAR_TYPES = (int, enum.Enum, *(scalar.type for scalar in SCALARS.values()))
_FRAMEWORK = re.compile(
    r"(?:agents|pydantic_ai|langchain\w*|langgraph|google\.adk|llama_index|mcp|fastmcp|strands|crewai|smolagents"
    r"|autogen\w*|semantic_kernel)(?:\.|$)"
)
_RESOURCE_MODULE = re.compile(r"_?(?:thread|asyncio|queue|logging|random|concurrent|multiprocessing|unittest|ssl)")
_RESOURCE_NAME = re.compile(r"(?:Client|Connection|Session|Engine|Pool|Logger|Tracer|sessionmaker)$")
_RESOURCE_METHODS = ("close", "aclose", "__enter__", "__aenter__")
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|secret|private)[_-]?key|secret|passw(?:or)?d|authorization|credential|cookie"
    r"|(?:access|refresh|auth|bearer|session|bot|api)[_-]?token|(?<![a-z])(?:pwd|auth))s?$",
    re.IGNORECASE,
)
_MAYBE_SECRET_NAME = re.compile(r"(?:^_*|[_-])(?:key|token)$", re.IGNORECASE)


class _TooLargeError(Exception):
    pass


def belongs_to_a_framework(value: object) -> bool:
    """Whether it is a framework's own object, or the dict that LangChain calls a RunnableConfig."""
    if isinstance(value, dict) and "callbacks" in value and "configurable" in value:
        return True
    return bool(_FRAMEWORK.match(type(value).__module__)) and _is_from_a_library(type(value))


def is_a_resource(value: object) -> bool:
    """Whether it is a library's client, connection, lock or the like, which has no data to compare."""
    cls = type(value)
    if not _is_from_a_library(cls) or isinstance(value, _SCALAR_TYPES):
        return False
    has_a_method = any(hasattr(cls, name) for name in _RESOURCE_METHODS)
    return has_a_method or bool(_RESOURCE_MODULE.match(cls.__module__) or _RESOURCE_NAME.search(cls.__name__))


def _is_from_a_library(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    return "-packages" in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def data_of_instance(instance: object) -> dict[str, Any]:
    """For `self` or `cls`, whatever its class is."""
    if isinstance(instance, type):
        return {"__class__": instance.__qualname__}
    data: dict[str, Any] = {"__class__": type(instance).__qualname__}
    for name, value in attributes_of(instance).items():
        if not _is_secret(name, value):
            data[name] = data_of(value, owner=instance)
    if isinstance(instance, dict | list | tuple | set | frozenset):
        data["__items__"] = data_of(instance)
    return data


def data_of(value: object, owner: object = None) -> Any:
    try:
        return _ObjectReader(owner).data_of(value)
    except (_TooLargeError, RecursionError):
        return TOO_LARGE


def has_own_attributes(value: object) -> bool:
    """Whether its attributes are its data, as with the classes of an agent's own code."""
    cls = type(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset) or inspect.isroutine(value):
        return False
    return dataclasses.is_dataclass(cls) or is_model(cls) or not _is_from_a_library(cls)


class _ObjectReader:
    def __init__(self, owner: object) -> None:
        self._values_left = _MOST_VALUES
        self._proxy_url = proxy_url()
        self._above = set() if owner is None else {id(owner)}

    def data_of(self, value: Any) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise _TooLargeError
        if isinstance(value, str):  # a base URL has another port in every run
            return str.replace(value, self._proxy_url, "$PLAYHEAD_URL")
        if isinstance(value, bytes | bytearray) and len(value) > _LONGEST_BYTES:
            return f"sha256:{hashlib.sha256(value).hexdigest()}"
        if value is None or isinstance(value, _SCALAR_TYPES):
            return keep(value).plain
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            return f"<{getattr(value, '__qualname__', None) or getattr(value, '__name__', 'function')}>"
        if isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
            return self.data_of(value.getvalue())
        if id(value) in self._above or is_a_resource(value):
            return _type_name(value)
        self._above.add(id(value))
        data = self._contents(value)
        self._above.remove(id(value))
        return data

    def _contents(self, value: Any) -> Any:
        if isinstance(value, dict | collections.UserDict):
            return self._fields(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.data_of, value), key=json.dumps)
        if isinstance(value, list | tuple | collections.deque):
            return [self.data_of(item) for item in value]
        if belongs_to_a_framework(value):
            kept = keep(value)
            return _type_name(value) if kept.lost else kept.plain
        if has_own_attributes(value):
            return {"__class__": type(value).__qualname__} | self._fields(attributes_of(value))
        return self._pickled_state(value)

    def _fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        data = {}
        for key, value in list(fields.items()):
            name = key if isinstance(key, str) else json.dumps(self.data_of(key))
            if not _is_secret(name, value):
                data[name] = self.data_of(value)
        return data

    def _pickled_state(self, value: Any) -> Any:
        """A library's object, such as an array or a fraction, says what its data is when it is asked for a copy."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(2)
            _, arguments, state = (*reduced, None)[:3]
        except Exception:
            return _type_name(value)
        if isinstance(state, dict) and arguments in ((), (type(value),)):
            return self._fields(state)
        return self.data_of([arguments, state])


def attributes_of(value: object) -> dict[str, Any]:
    """Its own attributes, and the strings that it gets from the agent's own classes."""
    found = {}
    for cls in reversed(type(value).__mro__):
        is_the_agents = not _is_from_a_library(cls)
        for name, member in vars(cls).items():
            if name.startswith("__"):
                continue
            if inspect.ismemberdescriptor(member):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
            elif is_the_agents and isinstance(member, str):
                found[name] = member
    found |= getattr(value, "__dict__", {})
    if is_model(type(value)):
        for more in ("__pydantic_extra__", "__pydantic_private__"):
            found |= getattr(value, more, None) or {}
    return found


def _is_secret(name: str, value: object) -> bool:
    """A credential is neither recorded nor compared, since a replay has another or none."""
    if _SECRET_NAME.search(name):
        return not isinstance(value, int | float)
    if not (isinstance(value, str) and _MAYBE_SECRET_NAME.search(name)):
        return False
    return looks_random(value) or value == PLACEHOLDER_KEY or REDACTED in value


def _type_name(value: object) -> str:
    return f"<{type(value).__qualname__}>"


_ABSENT = object()
_MOST_HELD = 256  # of the objects that allow no weak reference


class ObjectData(NamedTuple):
    attributes: dict[str, Any]  # as they would be if no hooked body had run
    unstable: dict[str, str]  # those that have changed while a body ran, each with a digest of its real value


@dataclass
class _TrackedState:
    reported: dict[str, Any]  # its data as it would be if no hooked body had run
    last_seen: dict[str, Any]  # and as it really was at the last time that no body had it
    unstable: set[str] = field(default_factory=set)
    running: int = 0  # the hooked bodies that have it just now


class ObjectTracker:
    def __init__(self) -> None:
        self._states: dict[int, _TrackedState] = {}
        self._held: dict[int, object] = {}  # so that no other object gets the id
        self._originals: dict[int, Any] = {}  # the data of attributes' values before bodies changed them
        self._mutex = threading.RLock()

    def data_of(self, value: object) -> ObjectData:
        """What to report for a call that is about to get the object."""
        with self._mutex:
            data = data_of_instance(value)
            state = self._states.get(id(value)) or self._track(value, data)
            if state.running:
                state.unstable |= _changed_names(state.last_seen, data)
            else:
                state.reported = _with_changes(state.reported, state.last_seen, data)
                state.last_seen = data
            return ObjectData(state.reported, {name: digest_json(data.get(name)) for name in sorted(state.unstable)})

    def enter(self, value: object) -> None:
        """Call it before a body gets the object, and `leave` afterwards."""
        with self._mutex:
            if state := self._states.get(id(value)):
                state.running += 1

    def leave(self, value: object) -> None:
        with self._mutex:
            state = self._states.get(id(value))
            if not state:
                return
            state.running -= 1
            if state.running:
                return
            data = data_of_instance(value)
            changed = _changed_names(state.last_seen, data)
            state.unstable |= changed
            state.last_seen = data
            for name, attribute in attributes_of(value).items():
                if name in changed and isinstance(state.reported.get(name), dict | list):
                    self._forget_with(attribute)
                    self._originals[id(attribute)] = state.reported[name]

    def _track(self, value: object, data: dict[str, Any]) -> _TrackedState:
        """A new object may share a cache or the like with one that bodies have had already."""
        state = _TrackedState(dict(data), data)
        for name, attribute in attributes_of(value).items():
            if name in data and id(attribute) in self._originals:
                state.reported[name] = self._originals[id(attribute)]
                state.unstable.add(name)
        self._forget_with(value)
        self._states[id(value)] = state
        return state

    def _forget_with(self, value: object) -> None:
        """Arranges that what is known of an object does not outlive it."""
        if id(value) in self._states or id(value) in self._originals:
            return
        try:
            weakref.finalize(value, self._forget, id(value))
        except TypeError:
            self._held[id(value)] = value
            if len(self._held) > _MOST_HELD:
                self._forget(next(iter(self._held)))

    def _forget(self, object_id: int) -> None:
        for table in (self._states, self._originals, self._held):
            table.pop(object_id, None)


def _changed_names(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return {name for name in before | after if before.get(name, _ABSENT) != after.get(name, _ABSENT)}


def _with_changes(base: Any, before: Any, after: Any) -> Any:
    """`base`, with the changes that lead from `before` to `after`."""
    if before == after:
        return base
    types = {type(base), type(before), type(after)}
    if types == {dict}:
        merged = {
            key: _with_changes(base.get(key, _ABSENT), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key in base | after
        }
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if types == {list} and after[: len(before)] == before:
        return base + after[len(before) :]
    if types == {int}:
        return base + after - before
    return after
