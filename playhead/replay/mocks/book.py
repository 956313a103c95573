"""Decides which mock takes a call, and remembers those that never did."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from playhead.analysis.wording import clipped
from playhead.client.values.classes import name_of
from playhead.client.values.keeping import keep
from playhead.replay.functions import call, load_function
from playhead.replay.mocks.file import Mock, MockOutcome, Mocks, ProviderFault, numbers_in
from playhead.schemas.jsontext import canonical


def is_within(wanted: Any, given: Any) -> bool:
    """Whether `given` has all that `wanted` names, at any depth of tables."""
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(
            key in given and is_within(one, given[key]) for key, one in wanted.items()
        )
    return canonical(wanted) == canonical(given)


class MockRegistry:
    """For one replay. Raises PlayheadError if a function cannot be loaded."""

    def __init__(self, mocks: Mocks) -> None:
        self.notes: dict[str, str] = {}  # by function; a slip in one looks like an error that was meant
        self._mocks = mocks
        self._seen: Counter[int] = Counter()  # by the id of a mock or a fault
        self._fired: Counter[int] = Counter()
        self._functions = {name: load_function(name) for name in mocks.functions}

    @property
    def tools(self) -> list[str]:
        return [mock.tool for mock in self._mocks.mock]

    def unfired(self) -> list[str]:
        return [str(one) for one in (*self._mocks.mock, *self._mocks.fault) if not self._fired[id(one)]]

    def covers(self, name: str, arguments: Any) -> bool:
        """Whether a mock may answer this call. It is not counted."""
        return any(one.answers for mock in self._fitting([name], arguments) for one in mock.outcomes())

    def for_tool(self, names: Collection[str], arguments: Any) -> MockOutcome | None:
        """`names` are those that the tool goes by. The end of a sequence stays, so that the tool never runs."""
        if not (due := [mock for mock in self._fitting(names, arguments) if self._is_due(mock)]):
            return None
        self._fired[id(due[0])] += 1
        return due[0].outcomes()[: self._fired[id(due[0])]][-1]

    def for_model(self, model: str | None, module: str | None) -> ProviderFault | None:
        fitting = (one for one in self._mocks.fault if _fits(model, one.model) and _fits(module, one.module))
        if not (due := [fault for fault in fitting if self._is_due(fault)]):
            return None
        self._fired[id(due[0])] += 1
        return due[0]

    async def settled(self, outcome: MockOutcome, arguments: Any) -> MockOutcome:
        """With what its function returned or raised, if it has one."""
        if not outcome.python:
            return outcome
        function = self._functions[outcome.python]
        try:
            inspect.signature(function).bind(**arguments)
            whole, named = (), arguments
        except (TypeError, ValueError):
            whole, named = (arguments,), {}  # type: ignore[assignment]
        try:
            value = await asyncio.to_thread(call, function, *whole, **named)
        except (Exception, SystemExit) as error:
            said = (
                f"{outcome.python.rpartition(':')[2]} raised {clipped(repr(error), 200)}, which became the tool's error"
            )
            self.notes.setdefault(outcome.python, said)
            return replace(
                outcome,
                error=str(error) or type(error).__name__,
                raises=name_of(type(error)) if isinstance(error, Exception) else None,
            )
        return replace(outcome, result=keep(value).plain)

    def _fitting(self, names: Collection[str], arguments: Any) -> list[Mock]:
        return [
            one for one in self._mocks.mock if one.tool in names and (not one.when or is_within(one.when, arguments))
        ]

    def _is_due(self, one: Mock | ProviderFault) -> bool:
        self._seen[id(one)] += 1
        return not one.nth or self._seen[id(one)] in numbers_in(one.nth)


def _fits(name: str | None, pattern: str | None) -> bool:
    return pattern is None or fnmatchcase(name or "", pattern)
