"""A mock's outcome as the reply that its caller reads: a hook, an MCP client, an HTTP client or a model's SDK.

Decides which mock takes a call, and remembers those that never did.

A mocks file, and the `--mock` flag.

Tells which tool a call on the wire belongs to, by the names that a mock may give it.

A user's Python function, named as FILE.py:NAME.
"""

import asyncio
import functools
import importlib.util
import inspect
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote_plus

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.formatting import call_text, clipped
from playhead.client.values.encode import keep, name_of
from playhead.config.validate import check_shape
from playhead.formats.files import read_toml
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.player import TapeResponse, made_up
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Request, new_id
from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import Message, TextPart, ToolCallPart
from playhead.schemas.settings import Count, Word
from playhead.wire import mcp
from playhead.wire.errors import error_body
from playhead.wire.mcp import call_in
from playhead.wire.providers.base import ModelResponse, OutgoingResponse
from playhead.wire.translation.writers import content_type, framing_of, write_reply
from playhead.wire.values import Json, as_text, obj, objects


def located(name: str, beside: Path) -> str:
    """With the absolute path of its file. `beside` is the file that names it."""
    file, _, function = name.rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise PlayheadError(f"{beside}: python takes FILE.py:FUNCTION, such as mocks.py:book, and has '{name[:100]}'.")
    if not (path := beside.parent / file).is_file():
        raise PlayheadError(f"{beside}: there is no file {path}. Its path starts at the folder of {beside.name}.")
    return f"{path.resolve()}:{function}"


def load_function(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    if not callable(found := getattr(_module(file), function, None)):
        raise PlayheadError(f"{file} has no function {function}. Check the name.")
    return found  # type: ignore[no-any-return]


def call(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """From a thread that has no event loop."""
    value = function(*arguments, **named)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


@functools.cache
def _module(file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"playhead_user_{label(file)}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).parent))  # for its neighbours, which must not hide a library from Playhead
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise PlayheadError(
            f"{file} could not be loaded: {type(error).__name__}: {error}. It runs in Playhead's own Python, "
            "so what it imports must be installed there."
        ) from None
    return module


class ToolIdentity(NamedTuple):
    name: str  # on the wire, if it has one there
    names: frozenset[str]  # with those that a model has called it by
    arguments: Any


class ToolNames:
    def __init__(self, takes: Sequence[RecordedCall]) -> None:
        self._aliases: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._paths: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        for take in takes:
            if not (tool := take.step and take.step.tool):
                continue
            exchange = take.exchange
            if take.tool is None:
                self._paths[tool.name, exchange.upstream, exchange.request.method].append(_place(exchange.request))
            else:
                self._aliases[exchange.upstream, take.tool].add(tool.name)

    def of(
        self, upstream: str, request: Request, rpc: mcp.Rpc | None, asked: Sequence[ToolCallPart]
    ) -> ToolIdentity | None:
        """`asked` are the model's latest calls. An HTTP request names no tool, so it is taken for the nearest one's."""
        if call := call_in(request, rpc):
            return ToolIdentity(call.name, frozenset({call.name, *self._aliases[upstream, call.name]}), call.arguments)
        fitting = [] if rpc else [one for one in asked if (one.name, upstream, request.method) in self._paths]
        sent, place = unquote_plus(request.path) + request.body.decode("utf-8", "replace"), _place(request)

        def nearness(call: ToolCallPart) -> tuple[bool, int]:
            is_there = any(_is_alike(path, place) for path in self._paths[call.name, upstream, request.method])
            return is_there, sum(as_text(value) in sent for value in obj(call.arguments).values())

        nearest = max(fitting, key=nearness, default=None)
        if nearest is None or not any(nearness(nearest)):
            return None
        return ToolIdentity(nearest.name, frozenset({nearest.name}), nearest.arguments)


def _place(request: Request) -> str:
    return request.path.partition("?")[0]


def _is_alike(one: str, other: str) -> bool:
    """The same, or the same up to a last part that may be an argument."""
    return one == other or (one.count("/") > 1 and one.rpartition("/")[0] == other.rpartition("/")[0])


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


_OF_A_CLASS = ("dataclass", "model", "model_json")


def tool_reply(
    outcome: MockOutcome, request: Request, rpc: mcp.Rpc | None, name: str, takes: Sequence[RecordedCall]
) -> TapeResponse:
    """`takes` are those of the same upstream. They show what kind of value the caller expects."""
    if request.method == HOOK:
        return made_up(200, jsontext.dumps(_of_a_hook(outcome, name, takes)))
    if rpc:
        result = _of_a_server(outcome, name, takes) | ({"resultType": "complete"} if rpc.is_stateless else {})
        message = mcp.response_to(next(iter(rpc.ids), None), result=result)
        return made_up(200, jsontext.dumps(message) + b"\n" * (request.method == STDIO))
    named = re.match(r"(?:HTTP )?([45]\d\d)\b", outcome.error or "")
    status = 200 if outcome.error is None else int(named[1]) if named else 500
    body = jsontext.encodable(text_of(outcome)).encode()
    kind = "text/plain; charset=utf-8" if jsontext.loads_or_none(body) is None else "application/json"
    return TapeResponse(status, [("content-type", kind), ("content-length", str(len(body)))], body)


def text_of(outcome: MockOutcome) -> str:
    return as_text(outcome.result) if outcome.error is None else outcome.error


def _parsed(result: Any) -> Any:
    """A flag can give only text."""
    parsed = jsontext.loads_or_none(result) if isinstance(result, str) else None
    return result if parsed is None else parsed


def _of_a_hook(outcome: MockOutcome, name: str, takes: Sequence[RecordedCall]) -> Json:
    replies = (take.exchange.response for take in takes if take.tool == name)
    recorded = [obj(jsontext.loads_or_none(reply.body)) for reply in replies if reply]
    restore: Json = {"awaited": True} if any(obj(one.get("restore")).get("awaited") for one in recorded) else {}
    if outcome.error is not None:
        named = outcome.raises or "RuntimeError"
        module, _, kind = named.rpartition(":" if ":" in named else ".")
        restore["classes"] = [f"{module or 'builtins'}:{kind}"]
        return {"error": {"type": kind, "message": outcome.error}, "restore": restore}
    sample = next((one for one in recorded if one.get("result") is not None), {"result": ""})
    result = outcome.result if isinstance(sample["result"], str) else _parsed(outcome.result)
    recipe = obj(obj(sample.get("restore")).get("value"))
    if isinstance(result, dict) and recipe.get("type") in _OF_A_CLASS:
        restore["value"] = recipe
    return {"result": result} | ({"restore": restore} if restore else {})


def _of_a_server(outcome: MockOutcome, name: str, takes: Sequence[RecordedCall]) -> Json:
    result: Json = {"content": [{"type": "text", "text": text_of(outcome)}], "isError": outcome.error is not None}
    lists = (take.exchange.response for take in takes if take.rpc and take.rpc.method == mcp.LIST)
    listed = (obj(obj(mcp.response_in(reply.body)).get("result")).get("tools") for reply in lists if reply)
    schemas = (obj(tool.get("outputSchema")) for tools in listed for tool in objects(tools) if tool.get("name") == name)
    if outcome.error is None and (schema := next(schemas, None)):  # a client then insists on structured content
        value, wrapped = _parsed(outcome.result), obj(schema.get("properties"))
        if wrapped.keys() == {"result"} and obj(value).keys() != {"result"}:
            value = {"result": outcome.result if obj(wrapped["result"]).get("type") == "string" else value}
        result["structuredContent"] = value if isinstance(value, dict) else {"result": value}
    elif outcome.error is None and not takes:  # no tape shows the schema, so the mock's own type must
        result["structuredContent"] = outcome.result if isinstance(outcome.result, dict) else {"result": outcome.result}
    return result


def fault_reply(fault: ProviderFault, api: Api, request: Request, model: str | None) -> TapeResponse:
    if fault.status:
        code = "rate_limit_exceeded" if fault.status == 429 else "mocked_fault"
        return made_up(fault.status, error_body(api, fault.status, code, fault.message), ("retry-after-ms", "1"))
    framing = framing_of(api, request, obj(jsontext.loads_or_none(request.body)))
    reply = ModelResponse(new_id(), model, Message("assistant", (TextPart(f"playhead: {fault.message}"),)))
    whole = write_reply(api, OutgoingResponse(reply, "stop"), framing)
    if (end := whole.find(b"\n\n", whole.find(b"playhead: ")) + 2) < 2 or api == "gemini":
        end = len(whole) // 2
    return TapeResponse(200, [("content-type", content_type(framing))], whole[:end], cut_after=0.0)
