"""`playhead.tool`, the decorator that records a function's calls and answers them in a replay.

Outside Playhead the decorator must add almost no overhead, so the code that talks to the proxy is imported only when a
proxy is set.
"""

import functools
import inspect
import time
import types
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeVar, overload

from playhead.client.address import in_replay, proxy_url

if TYPE_CHECKING:
    from playhead.client.hooked_call import HookedCall

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Frameworks pass a context object along with the model's arguments. The context holds the whole run, so it differs on
# every call.
_CONTEXT_CLASSES = frozenset({"RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime", "Context"})
_FRAMEWORKS = ("agents", "pydantic_ai", "langchain", "langgraph", "google", "llama_index", "mcp", "fastmcp", "strands")
_MAX_NAME_LENGTH = 200

HOOKED_NAMES: set[str] = set()
"""The tools hooked so far. A replay under pytest needs this, because it starts after the agent was imported."""


@overload
def tool(function: _Function, /, *, name: str | None = None, ignore: Collection[str] = ()) -> _Function: ...
@overload
def tool(*, name: str | None = None, ignore: Collection[str] = ()) -> Callable[[_Function], _Function]: ...
def tool(function: _Function | None = None, /, *, name: str | None = None, ignore: Collection[str] = ()) -> Any:
    """Record a function's calls, so that a replay can answer them without running its body.

    The function may be sync or async, but not a generator. It keeps its signature and docstring. Put this decorator
    below a framework's own decorator. `name` is the name by which the model calls the tool, if that differs from the
    function's name.

    **What happens to a call**

    - Without `PLAYHEAD_URL`, the function runs and nothing is recorded.
    - Under `playhead run`, or with `PLAYHEAD_URL` set to a `playhead serve`, Playhead records the arguments, the result
      or exception, and the duration. If the proxy is down, or silent for 5 seconds, the function still runs, and the
      logger `playhead` warns once. After a timeout, the hook does not contact the proxy for 30 seconds. An async
      function does not block its event loop while it talks to the proxy.
    - Under `playhead replay`, the call returns the recorded result or raises the recorded exception. If the recording
      has neither, it raises `playhead.ReplayError`.
    - In a run that is stopped, it raises `playhead.RunStoppedError`.

    **What a replay compares**

    It compares the arguments, with their defaults filled in, and the `self` of a method. For an object it compares the
    attributes, at any depth. It does not compare globals or closures.

    `ignore` names parameters and attributes that are neither recorded nor compared, as in
    `ignore=["db", "self.started_at"]`. It also applies to tapes that you already have. You do not need it for:

    - a framework's context or config;
    - a library's clients, connections, locks and loggers inside an object, or attributes named like credentials;
    - what hooked functions have done to an object that they were given, such as a counter on `self`. If the agent also
      changes that attribute, and its value differs in a replay, the replay is inconclusive.

    A client or connection that is itself an argument has no data to compare, and an attribute with over 10,000 values
    has too much data. Name those in `ignore`, or the replay is inconclusive.

    **What a replay can restore**

    - Values are kept as JSON, never as pickles. That covers JSON's own types, dataclasses, pydantic 2 models, tuples,
      sets, enums, bytes, dates, times, decimals, UUIDs and paths. A subclass of `dict`, `list` or `str` comes back as
      its base class. Any other result is recorded as its type's name, with a warning, and fails the replay.
    - Playhead never imports a class for a tape, so load a result's class outside the tool's body. No constructor or
      validator runs again, except for a model with a type that only pydantic knows, such as `HttpUrl`. The replay fails
      if the class has lost a field, or gained one with no default.
    - An exception comes back with its text, class and attributes. If its class is not loaded, you get a warning and a
      stand-in of the same name, derived from the nearest base class that is loaded. Reading an attribute that could not
      be recorded, such as an HTTP response, raises `playhead.ReplayError`.
    - Changes that the body made to its arguments, to `self` or to anything else are not replayed. The call's duration
      is not replayed either, so a timeout fires again only if it had cancelled the call.
    """
    if function is None:
        return functools.partial(tool, name=name, ignore=ignore)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(tool(function.__func__, name=name, ignore=ignore))
    if isinstance(ignore, str):
        ignore = [ignore]

    hook = Hook(function, name, ignore)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"playhead.tool cannot record the generator {hook.name}. Hook a function that returns a list.")
    if inspect.iscoroutinefunction(function):
        return _wrap_async(function, hook)
    return _wrap_sync(function, hook)


def _wrap_sync(function: Callable[..., Any], hook: "Hook") -> Callable[..., Any]:
    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not proxy_url():
            return function(*args, **kwargs)
        wraps_async = inspect.iscoroutinefunction(inspect.unwrap(function))
        return hook.prepare_call(args, kwargs).run(lambda: function(*args, **kwargs), wraps_async)

    return hooked


def _wrap_async(function: Callable[..., Any], hook: "Hook") -> Callable[..., Any]:
    @functools.wraps(function)
    async def hooked(*args: Any, **kwargs: Any) -> Any:
        if not proxy_url():
            return await function(*args, **kwargs)
        return await hook.prepare_call(args, kwargs).run_async(lambda: function(*args, **kwargs))

    return hooked


class Hook:
    """What Playhead knows about one hooked function. It raises `TypeError` if the decorator was used wrongly."""

    def __init__(self, function: Any, name: str | None, ignore: Collection[str]) -> None:
        named_function = function.func if isinstance(function, functools.partial) else function
        if not callable(function) or isinstance(function, type) or not hasattr(named_function, "__name__"):
            raise TypeError(
                f"playhead.tool takes a function, and got a {type(function).__name__}. Put it directly above the def, "
                "below any framework's decorator, and give a name as name=."
            )
        self.name: str = (name or named_function.__name__)[:_MAX_NAME_LENGTH]
        self.ignored = tuple(ignore)
        self.created_at = time.monotonic()
        self.logged_warnings: set[object] = set()
        """The kinds of warning that were logged for this function. Each is logged only once."""
        self._bound_instance = _find_bound_instance(function)
        self._signature = _find_signature(function)
        self._instance_parameter = _find_instance_parameter(self._signature)
        self._check_ignored_names()

        if in_replay():
            from playhead.client.hooked_call import announce_hook

            announce_hook(self.name)
        HOOKED_NAMES.add(self.name)

    def prepare_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "HookedCall":
        """Describe one call of the function, without contacting the proxy yet."""
        from playhead.client.hooked_call import HookedCall

        arguments = self._name_arguments(args, kwargs)
        instance = dict(self._bound_instance)
        if self._instance_parameter in arguments:
            instance[self._instance_parameter] = arguments.pop(self._instance_parameter)
        return HookedCall(self, self._without_ignored(arguments), self._without_ignored(instance))

    def _check_ignored_names(self) -> None:
        if self._signature is None:
            return
        parameters = self._signature.parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        for path in self.ignored:
            name = path.partition(".")[0]
            if name not in parameters and name not in self._bound_instance:
                raise TypeError(f"{self.name} has no parameter '{path}' for playhead.tool to ignore. Correct ignore=.")

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by parameter name, with defaults, so that a call is the same however it is written."""
        if self._signature is None:
            return _name_by_position(args, kwargs)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:  # The function will raise this itself, unless a decorator below fills in what is missing.
            return _name_by_position(args, kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                arguments |= value
            else:
                arguments[name] = value
        return arguments

    def _without_ignored(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in self.ignored and not _is_context(value)}


def _name_by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {str(position): value for position, value in enumerate(args)} | kwargs


def _find_signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return None


def _find_instance_parameter(signature: inspect.Signature | None) -> str:
    """Return "self" or "cls" if that is the first parameter, and otherwise an empty string."""
    if signature is None:
        return ""
    first = next(iter(signature.parameters), "")
    if first in ("self", "cls"):
        return first
    return ""


def _find_bound_instance(function: Any) -> dict[str, Any]:
    """Return the bound values that the signature hides, under the key "self": the object of a bound method, or the
    leading arguments of a partial.
    """
    if inspect.ismethod(function):
        return {"self": function.__self__}
    if not isinstance(function, functools.partial):
        return {}
    inner = _find_bound_instance(function.func)
    if not function.args:
        return inner
    return {"self": types.SimpleNamespace(args=function.args, **inner)}


def _is_context(value: object) -> bool:
    return any(
        cls.__name__ in _CONTEXT_CLASSES and cls.__module__.partition(".")[0] in _FRAMEWORKS
        for cls in type(value).__mro__
    )
