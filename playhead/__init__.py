"""Playhead records what an LLM agent says to its models and tools, and plays it again.

Only the names in `__all__` are public in Python. The command line and the JSON API are the rest of the interface.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playhead.client.errors import ReplayError, RunStoppedError
    from playhead.client.events import check, handoff
    from playhead.client.hook import tool
    from playhead.client.labels import labels
    from playhead.evals.evaluators.score import RunScore
    from playhead.replay.api import Replay, Step, Tape, ToolCall, read_tape
    from playhead.schemas.errors import PlayheadError

__all__ = [
    "PlayheadError",
    "Replay",
    "ReplayError",
    "RunScore",
    "RunStoppedError",
    "Step",
    "Tape",
    "ToolCall",
    "check",
    "handoff",
    "labels",
    "read_tape",
    "tool",
]

_HOMES = {
    "PlayheadError": "schemas.errors",
    "Replay": "replay.api",
    "ReplayError": "client.errors",
    "RunStoppedError": "client.errors",
    "RunScore": "evals.evaluators.score",
    "Step": "replay.api",
    "Tape": "replay.api",
    "ToolCall": "replay.api",
    "check": "client.events",
    "handoff": "client.events",
    "labels": "client.labels",
    "read_tape": "replay.api",
    "tool": "client.hook",
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


if not TYPE_CHECKING:  # a type checker that saw this would take any misspelt name for one that exists

    def __getattr__(name: str) -> object:
        """Each is imported at its first use, so that `import playhead` costs an agent nothing."""
        if name not in _HOMES:
            raise AttributeError(f"module 'playhead' has no attribute '{name}'")
        from importlib import import_module

        return getattr(import_module(f"playhead.{_HOMES[name]}"), name)
