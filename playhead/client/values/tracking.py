"""Leaves out of an object's data what hooked functions have done to it.

A replay does not run their bodies, so a counter or a cache on `self` stays as it was. Only what the rest of the agent
has set is the same in the recording and in the replay.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.client.values.objects import attributes_of, data_of_instance
from playhead.schemas.paths import digest_of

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
            return ObjectData(state.reported, {name: digest_of(data.get(name)) for name in sorted(state.unstable)})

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
