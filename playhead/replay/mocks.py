"""Mocks and faults: how the user declares them, and which of them handles a call during a replay.

A mock, like a suite's check, may be a Python function, which is named as `FILE.py:FUNCTION` and loaded here.
"""

import asyncio
import functools
import importlib.util
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_call, shorten
from playhead.client.values.encode import class_name, encode_value
from playhead.config.validate import check_shape
from playhead.formats.files import read_toml
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import canonical
from playhead.schemas.settings import Count, ShortText
from playhead.wire.values import to_text


def resolve_function_name(name: str, named_in: Path) -> str:
    """Return `name` with an absolute path. A relative path is resolved from the folder of the file `named_in`."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise PlayheadError(f"{named_in}: python takes FILE.py:FUNCTION, such as mocks.py:book, not '{name[:100]}'.")
    path = named_in.parent / file
    if not path.is_file():
        raise PlayheadError(f"{named_in}: there is no file {path}. Paths start at the folder of {named_in.name}.")
    return f"{path.resolve()}:{function}"


def load_function(name: str) -> Callable[..., Any]:
    """Import the function, given a name from `resolve_function_name`. Each file is imported only once."""
    file, _, function_name = name.rpartition(":")
    function: object = getattr(_import_file(file), function_name, None)
    if not callable(function):
        raise PlayheadError(f"{file} has no function {function_name}. Check the name.")
    return function


def call_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a plain or an async function. The calling thread must not have an event loop."""
    value = function(*args, **kwargs)
    if inspect.iscoroutine(value):
        return asyncio.run(value)
    return value


@functools.cache
def _import_file(file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"playhead_user_{short_hash(file)}", file)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # The file may import its neighbours. They go last on the path, so that they cannot hide a library from Playhead.
    sys.path.append(str(Path(file).parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise PlayheadError(
            f"{file} could not be loaded: {type(error).__name__}: {error}. It runs in Playhead's own Python, "
            "so what it imports must be installed there."
        ) from None
    return module


_Delay = Annotated[float, Meta(ge=0, le=3_600_000)]
_Nth = Count | Annotated[tuple[Count, ...], Meta(min_length=1)]

_ANSWER_KEYS = ("result", "error", "python")
_OUTCOME_KEYS = (*_ANSWER_KEYS, "delay_ms")
_MAX_TOOL_NAME_LENGTH = 200


# Unfinished experiments are found again by a hash of the `repr` of these structs. Keep their names and their fields.
class MockOutcome(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What a mock does with one call. With no `result`, `error` or `python`, it only delays the usual response."""

    result: Any = None
    """The tool's result: text, or any other value, which is sent as JSON."""
    error: str | None = None
    """The call fails with this text."""
    raises: ShortText | None = None
    """The exception that a hooked function raises for `error`, such as `TimeoutError` or `httpx.ConnectError`. If
    unset, it is `RuntimeError`."""
    python: str | None = None
    """A function to call, as `FILE.py:FUNCTION`, from the folder of the mocks file. It gets the call's arguments by
    name, or else as one dict. What it returns is the result, and what it raises is the error. It runs in Playhead's
    process."""
    delay_ms: _Delay = 0
    """How long to wait first, in milliseconds. On its own, it delays the usual response."""

    @property
    def answers(self) -> bool:
        """Whether the mock answers the call, and does not only delay it."""
        return self.result is not None or self.error is not None or self.python is not None

    @property
    def text(self) -> str:
        """The error, or else the result as text."""
        return to_text(self.result) if self.error is None else self.error


class Mock(MockOutcome, frozen=True, kw_only=True):
    """A `[[mock]]` answers a tool's calls in place of the tape or the real tool.

    The first mock that fits takes the call, and `--mock` flags come before the file. A mock that takes no call is
    reported, and fails a test.

    | The tool is | A result becomes | An error becomes |
    |---|---|---|
    | in a replay with no command | the tool's message | the same, flagged where the API has a flag |
    | on an MCP server | text content, and structured content if the tool has an output schema | `isError` |
    | hooked | the return value | an exception |
    | behind HTTP | the body of a 200 | a 500, or the status that the text starts with |

    If a hooked function's recorded result was not text, JSON text is parsed, and a table becomes the recorded
    dataclass or model. An HTTP request names no tool, so Playhead takes it for the model's latest call of a tool that
    used the same service and method on the tape.
    """

    tool: ShortText
    """The tool's name, as the model or the server has it."""
    when: dict[str, Any] = field(default_factory=dict)
    """Arguments that the call must have. Nested tables need only name some of their keys."""
    nth: _Nth | None = None
    """Which of the fitting calls to take, counted from 1: a number or a list. If unset, the mock takes all."""
    sequence: tuple[Any, ...] = ()
    """One entry for each call, after which the last entry repeats. A table with `result`, `error`, `python` or
    `delay_ms` is read like a mock. Any other entry is a result."""

    def outcomes(self) -> list[MockOutcome]:
        """Return the outcome of the first call, of the second, and so on."""
        if not self.sequence:
            return [self]
        return [self._parse_entry(entry) for entry in self.sequence]

    def _parse_entry(self, entry: Any) -> MockOutcome:
        table = entry if _is_outcome_table(entry) else {"result": entry}
        return msgspec.convert({"delay_ms": self.delay_ms} | table, MockOutcome)

    def fits(self, tool_names: Collection[str], arguments: Any) -> bool:
        """Return whether the mock is for this call, whatever its `nth` says."""
        if self.tool not in tool_names:
            return False
        return not self.when or is_subset(self.when, arguments)

    def __str__(self) -> str:
        subject = format_call(self.tool, self.when) if self.when else self.tool
        return subject + _describe_nth(self.nth)


class ProviderFault(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A `[[fault]]` makes a model call fail or wait.

    It uses up nothing on the tape, so an agent that retries gets the recorded response.
    """

    status: Annotated[int, Meta(ge=400, le=599)] | None = None
    """The call fails with this HTTP status, and an error in the API's own shape."""
    cut: bool = False
    """The response starts, and then breaks off."""
    message: str = "a fault that the mocks file asked for"
    """The text of the error."""
    model: ShortText | None = None
    """A glob that the call's model must fit. If unset, any model fits."""
    module: ShortText | None = None
    """A glob that the call's module must fit. If unset, any module fits."""
    nth: _Nth | None = None
    """Which of the fitting calls to take, counted from 1: a number or a list. Retries count. If unset, the fault takes
    all."""
    delay_ms: _Delay = 0
    """How long to wait first, in milliseconds. On its own, it delays the usual response."""

    @property
    def answers(self) -> bool:
        """Whether the fault answers the call, and does not only delay it."""
        return bool(self.status or self.cut)

    def fits(self, model: str | None, module: str | None) -> bool:
        """Return whether the fault is for this call, whatever its `nth` says."""
        return _fits_glob(model, self.model) and _fits_glob(module, self.module)

    def __str__(self) -> str:
        if self.status:
            subject = f"the fault {self.status}"
        elif self.cut:
            subject = "the cut response"
        else:
            subject = "the delay"
        scope = "".join(f" of {name}" for name in (self.model, self.module) if name)
        return subject + scope + _describe_nth(self.nth)


class Mocks(Struct, frozen=True, omit_defaults=True):
    """A mocks file, as `--mocks` takes it."""

    mock: tuple[Mock, ...] = ()
    """Made-up results and errors for tool calls."""
    fault: tuple[ProviderFault, ...] = ()
    """Made-up failures and delays for model calls."""

    @property
    def tools(self) -> list[str]:
        """The names of the mocked tools."""
        return [mock.tool for mock in self.mock]

    @property
    def functions(self) -> list[str]:
        """The user's functions that the mocks call, each as `FILE.py:FUNCTION`."""
        names: list[str] = []
        for mock in self.mock:
            names += [outcome.python for outcome in mock.outcomes() if outcome.python]
        return names

    def check(self) -> None:
        """Raise PlayheadError if a function cannot be loaded."""
        for name in self.functions:
            load_function(name)

    def for_recording(self) -> "Mocks":
        """Return the mocks without the faults. A fault recorded on the tape would occur twice in each replay."""
        return Mocks(self.mock)


def is_subset(wanted: Any, given: Any) -> bool:
    """Return whether `given` has every key and value that `wanted` has, at any depth of dicts."""
    if not isinstance(wanted, dict):
        return canonical(wanted) == canonical(given)
    if not isinstance(given, dict):
        return False
    return all(key in given and is_subset(value, given[key]) for key, value in wanted.items())


def _fits_glob(name: str | None, pattern: str | None) -> bool:
    return pattern is None or fnmatchcase(name or "", pattern)


def _is_outcome_table(entry: Any) -> bool:
    return isinstance(entry, dict) and any(key in entry for key in _OUTCOME_KEYS)


def _call_numbers(nth: _Nth) -> tuple[int, ...]:
    return (nth,) if isinstance(nth, int) else nth


def _describe_nth(nth: _Nth | None) -> str:
    if not nth:
        return ""
    return ", call " + ", ".join(map(str, _call_numbers(nth)))


_Rule = TypeVar("_Rule", Mock, ProviderFault)


class MockRegistry:
    """Decides which mock or fault takes each call of one replay, and tracks which ones were never used.

    The constructor raises PlayheadError if a mock's function cannot be loaded.
    """

    def __init__(self, mocks: Mocks) -> None:
        self.notes: dict[str, str] = {}
        """A note for each function that raised. Without it, a bug in a mock would look like an intended error."""
        self._mocks = mocks
        self._functions = {name: load_function(name) for name in mocks.functions}
        # These count by `id`, since two mocks may be equal, and a mock may hold unhashable values.
        self._fitting_calls: Counter[int] = Counter()
        self._taken_calls: Counter[int] = Counter()

    @property
    def tools(self) -> list[str]:
        """The names of the mocked tools."""
        return self._mocks.tools

    def for_tool(self, names: Collection[str], arguments: Any) -> MockOutcome | None:
        """Count a call of the tool that goes by these names, and return its outcome if a mock takes it."""
        mock = self._take([mock for mock in self._mocks.mock if mock.fits(names, arguments)])
        if mock is None:
            return None
        # The last entry of a sequence repeats, so that the real tool never runs.
        outcomes = mock.outcomes()
        return outcomes[min(self._taken_calls[id(mock)], len(outcomes)) - 1]

    def for_model(self, model: str | None, module: str | None) -> ProviderFault | None:
        """Count a model call, and return the fault that takes it, if one does."""
        return self._take([fault for fault in self._mocks.fault if fault.fits(model, module)])

    def _take(self, fitting: Sequence[_Rule]) -> _Rule | None:
        """Count the call for every rule that fits it, and return the first rule whose `nth` selects it."""
        self._fitting_calls.update(map(id, fitting))
        for rule in fitting:
            if not rule.nth or self._fitting_calls[id(rule)] in _call_numbers(rule.nth):
                self._taken_calls[id(rule)] += 1
                return rule
        return None

    def covers(self, name: str, arguments: Any) -> bool:
        """Return whether a mock could answer this call, without counting it."""
        for mock in self._mocks.mock:
            if mock.fits([name], arguments) and any(outcome.answers for outcome in mock.outcomes()):
                return True
        return False

    def unfired(self) -> list[str]:
        """Describe the mocks and faults that have taken no call."""
        rules = (*self._mocks.mock, *self._mocks.fault)
        return [str(rule) for rule in rules if not self._taken_calls[id(rule)]]

    async def resolve(self, outcome: MockOutcome, arguments: Any) -> MockOutcome:
        """Call the outcome's function, if it has one, and fill in what that returned or raised."""
        if not outcome.python:
            return outcome
        try:
            value = await asyncio.to_thread(_call_with_arguments, self._functions[outcome.python], arguments)
        except (Exception, SystemExit) as error:
            function_name = outcome.python.rpartition(":")[2]
            note = f"{function_name} raised {shorten(repr(error), 200)}, which became the tool's error"
            self.notes.setdefault(outcome.python, note)
            raises = class_name(type(error)) if isinstance(error, Exception) else None
            return replace(outcome, error=str(error) or type(error).__name__, raises=raises)
        return replace(outcome, result=encode_value(value).plain)


def _call_with_arguments(function: Callable[..., Any], arguments: Any) -> Any:
    """Pass a tool call's arguments as keywords if the function accepts them, and otherwise as one value."""
    if _accepts_keywords(function, arguments):
        return call_function(function, **arguments)
    return call_function(function, arguments)


def _accepts_keywords(function: Callable[..., Any], arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except (TypeError, ValueError):
        return False
    return True


def load_mocks(file: Path | None, flags: Sequence[str] = ()) -> Mocks:
    """Read `--mocks FILE` and `--mock TOOL=TEXT`. The flags go first, so they win over the file."""
    flag_mocks = [_parse_flag(flag) for flag in flags]
    mocks = _read_file(file) if file else Mocks()
    return replace(mocks, mock=(*flag_mocks, *mocks.mock))


def _parse_flag(flag: str) -> Mock:
    tool, equals, text = flag.partition("=")
    if not equals or not 0 < len(tool) <= _MAX_TOOL_NAME_LENGTH:
        raise PlayheadError("--mock takes TOOL=TEXT, such as --mock 'book_hotel=sold out'.")
    return Mock(tool=tool, result=text)


def mocks_from(mocks: str | os.PathLike[str] | Mapping[str, Any] | None, folder: Path = Path()) -> Mocks:
    """Convert a `mocks` argument: a file in `folder`, or results by tool, where an exception stands for an error."""
    if isinstance(mocks, Mapping):
        return Mocks(tuple(_mock_from_value(tool, value) for tool, value in mocks.items()))
    if not mocks:
        return Mocks()
    return _read_file(folder / mocks)


def _mock_from_value(tool: str, value: Any) -> Mock:
    if isinstance(value, Exception):
        return Mock(tool=tool, error=str(value), raises=class_name(type(value)))
    encoded = encode_value(value)
    if value is None or encoded.lost:
        raise PlayheadError(f"the mock of {tool} is not a value that JSON can hold. Name a function in a mocks file.")
    return Mock(tool=tool, result=encoded.plain)


def _read_file(path: Path) -> Mocks:
    document = read_toml(path)
    check_shape(document, Mocks, path)
    for number, table in enumerate(document.get("mock", ()), 1):
        _prepare_mock_table(table, number, path)
    # The round trip through builtins turns a TOML date into the text that JSON would have.
    mocks = msgspec.convert(msgspec.to_builtins(document), Mocks)
    _check_mocks(mocks, path)
    return mocks


def _prepare_mock_table(table: dict[str, Any], number: int, path: Path) -> None:
    """Check the tables in a mock's sequence, and make the paths of its functions absolute."""
    outcomes = [table]
    for position, entry in enumerate(table.get("sequence", ()), 1):
        if _is_outcome_table(entry):
            check_shape(entry, MockOutcome, path, ("mock", number, "sequence", position))
            outcomes.append(entry)
    for outcome in outcomes:
        if "python" in outcome:
            outcome["python"] = resolve_function_name(outcome["python"], path)


def _check_mocks(mocks: Mocks, path: Path) -> None:
    if not mocks.mock and not mocks.fault:
        raise PlayheadError(f"{path}: there is no [[mock]] and no [[fault]]. Add one, or leave the file out.")
    for number, mock in enumerate(mocks.mock, 1):
        for outcome in (*mock.outcomes(), mock):
            _check_outcome(outcome, f"{path}: mock[{number}]")
    for number, fault in enumerate(mocks.fault, 1):
        does_both = fault.status and fault.cut
        does_nothing = not fault.answers and not fault.delay_ms
        if does_both or does_nothing:
            raise PlayheadError(f"{path}: fault[{number}] needs either a status or cut = true, or else only delay_ms.")


def _check_outcome(outcome: MockOutcome, location: str) -> None:
    keys = [key for key in _ANSWER_KEYS if getattr(outcome, key) is not None]
    if isinstance(outcome, Mock) and outcome.sequence:
        keys.append("sequence")
    if len(keys) > 1:
        raise PlayheadError(f"{location} has both {keys[0]} and {keys[1]}. Keep one.")
    if not keys and not outcome.delay_ms:
        raise PlayheadError(f"{location} does nothing. Give it a result, an error, a sequence, python or delay_ms.")
    if outcome.raises and outcome.error is None:
        raise PlayheadError(f"{location} has raises, but no error. Add error, with the exception's text.")
