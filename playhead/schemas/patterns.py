"""Compiles and checks the regular expressions that users write.

They run on RE2, which takes linear time. One can arrive with a tape, and must not stall the recorder.
"""

import functools
from typing import Any

from playhead.schemas.jsontext import replace_surrogates


@functools.lru_cache(256)
def compile_pattern(pattern: str) -> Any:
    """Compile a pattern for searching UTF-8 bytes. Raises `ValueError` if RE2 rejects it."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(replace_surrogates(pattern).encode(), options)
    except re2.error as error:
        reason = error.args[0]
        if isinstance(reason, bytes):
            reason = reason.decode("utf-8", "replace")
        raise ValueError(reason) from None


def pattern_matches(pattern: str, text: str) -> bool:
    """Whether the pattern occurs anywhere in the text."""
    return compile_pattern(pattern).search(replace_surrogates(text).encode()) is not None


def pattern_problem(pattern: str | None) -> str | None:
    """Say what is wrong with a pattern, in words that follow its name. An empty pattern counts as not set."""
    if not pattern:
        return None
    try:
        compile_pattern(pattern)
    except ValueError as error:
        return f"is not a regular expression of RE2, which has no look-around or back-references: {error}"
    if pattern_matches(pattern, "") and pattern_matches(pattern, "x"):
        return "matches every result, even an empty one"
    return None
