"""The program that calls a Python evaluator. It reads pickled runs from stdin, and writes a line of JSON for each."""

import dataclasses
import os
import pickle
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from playhead.evals.evaluators.score import RunScore
from playhead.replay.mocks import call_function, load_function
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError

_MAX_VALUE = 1e15  # the largest that a score can store
_MAX_TEXT_LENGTH = 100_000


class FunctionReply(Struct, frozen=True):
    """The function's score, or else what went wrong, in words that follow the function's name."""

    score: RunScore | None = None
    error: str = ""


def _evaluate(reference: str, run: object) -> FunctionReply:
    try:
        function = load_function(reference)
    except PlayheadError as error:
        return FunctionReply(error=f"cannot be called: {error}")

    try:
        returned = call_function(function, run)
    except AssertionError as error:
        return FunctionReply(RunScore(ok=False, note=str(error)[:_MAX_TEXT_LENGTH] or "an assertion did not hold"))
    except BaseException as error:
        return FunctionReply(error=_describe_exception(error, reference.rpartition(":")[0]))

    try:
        return FunctionReply(_to_score(returned))
    except (ValueError, TypeError) as error:
        return FunctionReply(error=f"returned {repr(returned)[:_MAX_TEXT_LENGTH]}. {error}.")


def _describe_exception(error: BaseException, file: str) -> str:
    description = f"raised {type(error).__name__}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    if lines:
        description += f" at line {lines[-1]} of {Path(file).name}"
    return f"{description}: {str(error)[:_MAX_TEXT_LENGTH]}".removesuffix(": ")


def _to_score(returned: object) -> RunScore:
    """Convert what the function returned. Raises ValueError or TypeError if it is no score."""
    returned = _to_builtin(returned)
    if isinstance(returned, Mapping):
        returned = RunScore(**returned)
    elif isinstance(returned, bool):
        returned = RunScore(ok=returned)
    elif isinstance(returned, int | float):
        returned = RunScore(value=returned)
    if not isinstance(returned, RunScore):
        raise TypeError("It must return a bool, a number or a playhead.RunScore")

    fields = {name: _to_builtin(value) for name, value in vars(returned).items()}
    score = msgspec.convert(fields, RunScore)
    if score.ok is None and score.value is None:
        raise ValueError("A score needs ok or value")
    if score.value is not None and not -_MAX_VALUE <= score.value <= _MAX_VALUE:
        raise ValueError(f"A value must be a number between {-_MAX_VALUE:g} and {_MAX_VALUE:g}")
    return dataclasses.replace(score, note=score.note[:_MAX_TEXT_LENGTH])


def _to_builtin(value: Any) -> Any:
    """Unwrap a scalar of NumPy or PyTorch, which is what a comparison or a mean gives there."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def _main() -> None:
    # The pipes get new descriptors, so that the function can neither read a request nor print into a reply.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as replies:
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        while requests.peek(1):
            reply = _evaluate(sys.argv[1], pickle.load(requests))
            replies.write(jsontext.dumps(reply) + b"\n")
            replies.flush()


if __name__ == "__main__":
    _main()
