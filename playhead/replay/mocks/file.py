"""A mocks file, and the `--mock` flag."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.wording import call_text
from playhead.client.values.classes import name_of
from playhead.client.values.keeping import keep
from playhead.replay.functions import load_function, located
from playhead.schemas.config_shape import check_shape
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_toml
from playhead.schemas.policy import Count, Word

_Delay = Annotated[float, Meta(ge=0, le=3_600_000)]
_Nth = Count | Annotated[tuple[Count, ...], Meta(min_length=1)]


class MockOutcome(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """With no result, error or function, the call is only delayed."""

    result: Any = None
    error: str | None = None
    raises: Word | None = None  # the exception that a hooked function raises for an error
    python: str | None = None
    delay_ms: _Delay = 0

    @property
    def answers(self) -> bool:
        return (self.result, self.error, self.python) != (None, None, None)


class Mock(MockOutcome, frozen=True, kw_only=True):
    tool: Word
    when: dict[str, Any] = field(default_factory=dict)
    nth: _Nth | None = None
    sequence: tuple[Any, ...] = ()  # of results, and of tables that are outcomes

    def outcomes(self) -> list[MockOutcome]:
        given = (one if _is_an_outcome(one) else {"result": one} for one in self.sequence)
        return [msgspec.convert({"delay_ms": self.delay_ms} | one, MockOutcome) for one in given] or [self]

    def __str__(self) -> str:
        return (call_text(self.tool, self.when) if self.when else self.tool) + _nth_text(self.nth)


class ProviderFault(Struct, frozen=True, omit_defaults=True, kw_only=True):
    status: Annotated[int, Meta(ge=400, le=599)] | None = None
    cut: bool = False
    message: str = "a fault that the mocks file asked for"
    model: Word | None = None
    module: Word | None = None
    nth: _Nth | None = None
    delay_ms: _Delay = 0

    def __str__(self) -> str:
        what = f"the fault {self.status}" if self.status else "the cut reply" if self.cut else "the delay"
        return what + "".join(f" of {name}" for name in (self.model, self.module) if name) + _nth_text(self.nth)


class Mocks(Struct, frozen=True, omit_defaults=True):
    mock: tuple[Mock, ...] = ()
    fault: tuple[ProviderFault, ...] = ()

    @property
    def functions(self) -> list[str]:
        """Each as FILE.py:NAME."""
        return [outcome.python for mock in self.mock for outcome in mock.outcomes() if outcome.python]

    def check(self) -> None:
        """Raises PlayheadError if a function cannot be loaded."""
        for name in self.functions:
            load_function(name)

    def for_recording(self) -> "Mocks":
        """Without the faults. One that got onto the tape would come twice in each replay."""
        return Mocks(self.mock)


def numbers_in(nth: _Nth | None) -> tuple[int, ...]:
    return (nth,) if isinstance(nth, int) else nth or ()


def _nth_text(nth: _Nth | None) -> str:
    return f", call {', '.join(map(str, numbers_in(nth)))}" if nth else ""


def _is_an_outcome(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry.keys().isdisjoint(("result", "error", "python", "delay_ms"))


def load_mocks(file: Path | None, flags: Sequence[str] = ()) -> Mocks:
    """The flags go first, and so beat the file."""
    pairs = [flag.partition("=") for flag in flags]
    if not all(0 < len(tool) <= 200 and equals for tool, equals, _ in pairs):
        raise PlayheadError("--mock takes TOOL=TEXT, such as --mock 'book_hotel=sold out'.")
    mocks = _read(file) if file else Mocks()
    return replace(mocks, mock=(*(Mock(tool=tool, result=text) for tool, _, text in pairs), *mocks.mock))


def mocks_from(given: str | os.PathLike[str] | Mapping[str, Any] | None, folder: Path = Path()) -> Mocks:
    """In Python: a file, or results by tool, of which an exception stands for an error."""
    if not isinstance(given, Mapping):
        return load_mocks(folder / given if given else None)
    return Mocks(tuple(_given(tool, outcome) for tool, outcome in given.items()))


def _given(tool: str, outcome: Any) -> Mock:
    if isinstance(outcome, Exception):
        return Mock(tool=tool, error=str(outcome), raises=name_of(type(outcome)))
    if outcome is None or (kept := keep(outcome)).lost:
        raise PlayheadError(f"the mock of {tool} is not a value that JSON can hold. Name a function in a mocks file.")
    return Mock(tool=tool, result=kept.plain)


def _read(path: Path) -> Mocks:
    check_shape(table := read_toml(path), Mocks, path)
    for number, given in enumerate(table.get("mock", ()), 1):
        for place, entry in enumerate(given.get("sequence", ()), 1):
            if _is_an_outcome(entry):
                check_shape(entry, MockOutcome, path, ("mock", number, "sequence", place))
        for outcome in (given, *filter(_is_an_outcome, given.get("sequence", ()))):
            if "python" in outcome:
                outcome["python"] = located(outcome["python"], path)
    mocks = msgspec.convert(msgspec.to_builtins(table), Mocks)  # a date in TOML is its text in JSON
    for problem in _problems(mocks):
        raise PlayheadError(f"{path}: {problem}")
    return mocks


def _problems(mocks: Mocks) -> Iterator[str]:
    if not (mocks.mock or mocks.fault):
        yield "there is no [[mock]] and no [[fault]]. Add one, or leave the file out."
    for number, mock in enumerate(mocks.mock, 1):
        for one in (*mock.outcomes(), mock):
            given = [name for name in ("result", "error", "python") if getattr(one, name) is not None]
            given += ["sequence"] * bool(one is mock and mock.sequence)
            if len(given) > 1:
                yield f"mock[{number}] has both {given[0]} and {given[1]}. Keep one."
            if not (given or one.delay_ms):
                yield f"mock[{number}] does nothing. Give it a result, an error, a sequence, python or delay_ms."
            if one.raises and one.error is None:
                yield f"mock[{number}] has raises, but no error. Add that, as the exception's text."
    for number, fault in enumerate(mocks.fault, 1):
        if (fault.status and fault.cut) or not (fault.status or fault.cut or fault.delay_ms):
            yield f"fault[{number}] needs a status or cut = true, and not both; or delay_ms alone."
