"""Removes what varies from a text, so that the same thing is known again in another turn or run.

Short hashes. Several are stored with every step and none compresses, so they are no longer than they need be.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from playhead.schemas import jsontext


def hashed(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()[:10]


def named(*names: str | None) -> bytes:
    return hashed("\0".join([name or "" for name in names]).encode("utf-8", "surrogatepass"))


def label(*names: str | None) -> str:
    """For what is compared within one run, or typed by a person."""
    return named(*names).hex()[:12]


_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_CLOCK = re.compile(
    rf"""\b[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}\b
      | (?:\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day,?\ )?
        (?: (?<!\d)\d{{4}}[-/年]\d\d?[-/月]\d\d?(?!\d)日?T? | \b\d\d?[/.]\d\d?[/.]\d{{4}}\b
          | \b{_MONTH}\ \d\d?,?\ \d{{4}}\b | \b\d\d?\ {_MONTH}\ \d{{4}}\b )
      | (?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:\ ?[AP]M\b|Z\b|[+-]\d\d:\d\d)?""",
    re.VERBOSE,
)
_SIGN_OF_THE_CLOCK = re.compile(r"[\d:-](?:\d\d\d|(?<=\d:)\d\d|(?<=-)[0-9a-fA-F]{4}-)")  # ten times faster to miss
_NUMBER = r"\d+(?:[.,]\d+)*"
_IDS = re.compile(rf"(?a)\b(?=[a-zA-Z_-]{{0,40}}\d)[\w-]{{8,}}|{_NUMBER} ?(?:ms|s|sec|seconds?|m|min|minutes?)\b")
_VALUES = re.compile(
    r"""(?a)\b[a-z]{2,10}://\S+ | \b[\w.+-]{1,64}@[\w.-]+ | (?<![\w.])(?:[A-Z]:|~|\.{0,2})(?:[/\\][\w.-]+){2,}
      | (?<!\w)'[^'\n]*'(?!\w) | "[^"\n]*" | `[^`\n]*` | “[^”\n]*” | 「[^」\n]*」 | \S{1,40}\*{3,}\S*""",
    re.VERBOSE,
)
_STATUS_OR_NUMBER = re.compile(rf"(?i)((?:^|http|status|code|error)\W{{0,3}}[45]\d\d)(?!\d)|{_NUMBER}")
_COUNTER = re.compile(r"(?i)\b(?:round|attempt|iteration|turn|step|try|revision)\W{0,2}\d+|第 ?\d+ ?[轮次步]")
_LONGEST = 500
_MOST_VALUES = 12


def without_the_clock(text: str) -> str:
    """Dates, times and UUIDs, which a prompt may have anew on every call."""
    return _CLOCK.sub("…", text) if _SIGN_OF_THE_CLOCK.search(text) else text


def steady(error: str) -> str:
    """Without ids and times. Counts stay, since "2 tests failed" after "3 tests failed" is progress."""
    return _IDS.sub("…", without_the_clock(error[:_LONGEST]))


def without_counters(message: str) -> str:
    """Without the clock and "round 3 of 10", which say nothing new. "Ticket 3" does."""
    return _COUNTER.sub("…", without_the_clock(message))


def values_in(arguments: Any) -> tuple[str, ...]:
    """The arguments that an error is likely to quote."""
    given = arguments.values() if isinstance(arguments, dict) else ()
    return tuple(value for value in given if isinstance(value, str) and 2 <= len(value) <= 200)[:_MOST_VALUES]


def without_values(error: str, values: Iterable[str]) -> str:
    error = error[:_LONGEST]
    for value in sorted(values, key=len, reverse=True):
        if value in error:
            error = re.sub(rf"(?<![A-Za-z]){re.escape(value)}(?![A-Za-z])", "…", error)
    return error


def pattern_of(error: str, values: Iterable[str] = ()) -> str:
    """Without anything that another run of the same failure would spell differently."""
    # JSON is unpacked first, or all of it would be taken for quoted values and removed.
    if error.startswith("{") and isinstance(document := jsontext.loads_or_none(error), dict):
        error = " ".join(_leaves(document))
    error = steady(_VALUES.sub("…", without_values(error, values)))
    error = _STATUS_OR_NUMBER.sub(lambda found: found[1] or "…", error)
    return " ".join(re.sub(r"…[\W…]*", "… ", error).casefold().split())


def _leaves(document: dict[str, Any]) -> list[str]:
    inner = (value if isinstance(value, dict) else {key: value} for key, value in document.items())
    return [f"{key} {value}" for part in inner for key, value in part.items() if isinstance(value, str | int)]


def signature(kind: str, subject: str | None, pattern: str) -> str:
    return label(kind, subject, pattern)
