"""Playhead records what an LLM agent says to its models, and plays it again.

Only the names in `__all__` are public in Python. The command line and the JSON API are the rest of the interface.
"""

__all__: list[str] = []
