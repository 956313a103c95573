"""A user's Python function, named as FILE.py:NAME."""

import asyncio
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from playhead.analysis.digests import label
from playhead.schemas.errors import PlayheadError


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
