"""`playhead.tool`."""

import contextlib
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

# What frameworks pass beside the model's arguments. It holds the whole run, and differs every time.
_CONTEXTS = frozenset({"RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime", "Context"})
_FRAMEWORKS = ("agents", "pydantic_ai", "langchain", "langgraph", "google", "llama_index", "mcp", "fastmcp", "strands")
_LONGEST_NAME = 200

HOOKED_NAMES: set[str] = set()  # for a replay in this very process, as under pytest, which starts after the imports


@overload
def tool(function: _Function, /, *, name: str | None = None, ignore: Collection[str] = ()) -> _Function: ...
@overload
def tool(*, name: str | None = None, ignore: Collection[str] = ()) -> Callable[[_Function], _Function]: ...
def tool(function: _Function | None = None, /, *, name: str | None = None, ignore: Collection[str] = ()) -> Any:
    """Puts a function's calls on the recording. In a replay they are answered from it, and the body does not run.

    It does nothing unless PLAYHEAD_URL is set, as `playhead run` sets it. Put it below a framework's own decorator.
    `name` is what the model calls the tool, if that is not the function's name. The parameters in `ignore` are
    neither recorded nor compared, nor are attributes such as "self.cache".
    """
    if function is None:
        return functools.partial(tool, name=name, ignore=ignore)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(tool(function.__func__, name=name, ignore=ignore))
    hook = Hook(function, name, [ignore] if isinstance(ignore, str) else ignore)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"playhead.tool cannot record the generator {hook.name}. Hook a function that returns a list.")
    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        async def hooked_async(*args: Any, **kwargs: Any) -> Any:
            if not (call := hook.begin(args, kwargs)):
                return await function(*args, **kwargs)
            return await call.run_async(lambda: function(*args, **kwargs))

        return hooked_async

    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not (call := hook.begin(args, kwargs)):
            return function(*args, **kwargs)
        return call.run(lambda: function(*args, **kwargs), inspect.iscoroutinefunction(inspect.unwrap(function)))

    return hooked


class Hook:
    def __init__(self, function: Any, name: str | None, ignore: Collection[str]) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        if not callable(function) or isinstance(function, type) or not hasattr(inner, "__name__"):
            raise TypeError(
                f"playhead.tool takes a function, and got a {type(function).__name__}. Put it directly above the def, "
                "below any framework's decorator, and give a name as name=."
            )
        self.name: str = (name or inner.__name__)[:_LONGEST_NAME]
        self.ignored = tuple(ignore)
        self.warned: set[str] = set()  # what was said of this function already: each warning is logged once
        self.made_at = time.monotonic()
        self._bound_to = _bound_to(function)
        self._signature: inspect.Signature | None = None
        with contextlib.suppress(ValueError):
            self._signature = inspect.signature(function)
        parameters = self._signature.parameters if self._signature else {}
        takes_any = not self._signature or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        first = next(iter(parameters), "")
        self._instance_parameter = first if first in ("self", "cls") else ""
        known = {*parameters, *self._bound_to}
        if not takes_any and (unknown := [one for one in ignore if one.partition(".")[0] not in known]):
            raise TypeError(
                f"{self.name} has no parameter '{unknown[0]}' for playhead.tool to ignore. Correct ignore=."
            )
        if in_replay():
            from playhead.client.hooked_call import announce

            announce(self.name)
        HOOKED_NAMES.add(self.name)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "HookedCall | None":
        """None outside Playhead."""
        if not proxy_url():
            return None
        from playhead.client.hooked_call import HookedCall

        arguments, instance = self._named(args, kwargs), dict(self._bound_to)
        if self._instance_parameter in arguments:
            instance[self._instance_parameter] = arguments.pop(self._instance_parameter)
        return HookedCall(self, self._compared(arguments), self._compared(instance))

    def _compared(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in self.ignored and not _is_context(value)}

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """With the defaults, so that a call is the same however it is written."""
        try:
            if not self._signature:
                raise TypeError
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:  # the function will say so itself, unless a decorator below fills in the rest
            return {str(place): value for place, value in enumerate(args)} | kwargs
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                named |= value
            else:
                named[name] = value
        return named


def _bound_to(function: Any) -> dict[str, Any]:
    """The object of a bound method, or the leading arguments of a partial, which no signature shows."""
    if isinstance(function, functools.partial):
        if not function.args:
            return _bound_to(function.func)
        return {"self": types.SimpleNamespace(args=function.args, **_bound_to(function.func))}
    return {"self": function.__self__} if inspect.ismethod(function) else {}


def _is_context(value: object) -> bool:
    return any(
        cls.__name__ in _CONTEXTS and cls.__module__.partition(".")[0] in _FRAMEWORKS for cls in type(value).__mro__
    )
