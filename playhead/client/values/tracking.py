"""Leaves out of an object's data what hooked functions have done to it.

A replay does not run their bodies, so a counter or a cache on `self` stays as it was. Only what the rest of the agent
has set is the same in the recording and in the replay.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass
class _State:
    reported: Any  # its data as it would be if no hooked body had run
    last_seen: Any  # and as it really was after the latest hooked call
    calls: int = 0  # the hooked calls that have it just now


class ObjectTracker:
    def __init__(self) -> None:
        self._states: dict[int, _State] = {}
        self._mutex = threading.RLock()

    def begin(self, value: object, read: Callable[[Any], Any]) -> Any:
        """Returns the data to report for a call that is about to get the object."""
        with self._mutex:
            state = self._states.get(id(value))
            if state is None:
                data = read(value)
                state = _State(data, data)
                with contextlib.suppress(TypeError):  # one with no weak references is not tracked
                    weakref.finalize(value, self._states.pop, id(value), None)
                    self._states[id(value)] = state
            elif not state.calls:
                data = read(value)
                state.reported, state.last_seen = _with_changes(state.reported, state.last_seen, data), data
            state.calls += 1
            return state.reported

    def end(self, value: object, read: Callable[[Any], Any]) -> None:
        with self._mutex:
            if state := self._states.get(id(value)):
                state.calls -= 1
                if not state.calls:
                    state.last_seen = read(value)


def _with_changes(base: Any, before: Any, after: Any) -> Any:
    """`base`, with the changes that lead from `before` to `after`."""
    if before == after:
        return base
    if all(isinstance(one, dict) for one in (base, before, after)):
        merged = {
            key: _with_changes(base.get(key, _ABSENT), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key in base | after
        }
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if all(isinstance(one, list) for one in (base, before, after)) and after[: len(before)] == before:
        return base + after[len(before) :]
    return after
