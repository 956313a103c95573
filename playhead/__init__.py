"""Playhead records what an LLM agent says to its models, and plays it again.

Only the names in `__all__` are public in Python. The command line and the JSON API are the rest of the interface.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playhead.client.gates import check

__all__ = ["check"]

_HOMES = {"check": "playhead.client.gates"}


def __getattr__(name: str) -> object:
    """Each is imported at its first use, so that `import playhead` costs an agent nothing."""
    if name not in _HOMES:
        raise AttributeError(f"module 'playhead' has no attribute '{name}'")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
