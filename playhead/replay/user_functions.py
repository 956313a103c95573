"""Loads and calls a Python function that a mocks file or a suite names as `FILE.py:FUNCTION`."""

import asyncio
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from playhead.analysis.digests import short_hash
from playhead.schemas.errors import PlayheadError


def resolve_function_name(name: str, named_in: Path) -> str:
    """Return `name` with an absolute path. Its path starts at the folder of the file `named_in`."""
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
