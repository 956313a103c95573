"""Hashes and masks text, so that the same prompt, call or error is recognized in another turn or run.

The hashes are stored, so their inputs and lengths must never change. The hashes are short because every step stores
several, and hashes do not compress.

The `mask_` functions replace the parts of a text that vary between occurrences with an ellipsis.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from playhead.schemas import jsontext

_MAX_ERROR_CHARS = 500  # errors are compared by their start
_MAX_QUOTABLE_VALUES = 12

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_TIMESTAMP_OR_UUID = re.compile(
    rf"""
      \b[0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}\b                    # a UUID
    | (?:\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day,?\ )?                               # a date, after any weekday:
      (?: (?<!\d)\d{{4}}[-/年]\d\d?[-/月]\d\d?(?!\d)日?T?                                 #   2026-12-24
        | \b\d\d?[/.]\d\d?[/.]\d{{4}}\b                                                   #   24.12.2026
        | \b{_MONTH}\ \d\d?,?\ \d{{4}}\b                                                  #   Dec 24, 2026
        | \b\d\d?\ {_MONTH}\ \d{{4}}\b )                                                  #   24 Dec 2026
    | (?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:\ ?[AP]M\b|Z\b|[+-]\d\d:\d\d)?        # a time of day
    """,
    re.VERBOSE,
)
# A pre-check that is ten times faster: a text that does not match this pattern cannot match the one above.
_TIMESTAMP_PREFILTER = re.compile(r"[\d:-](?:\d\d\d|(?<=\d:)\d\d|(?<=-)[0-9a-fA-F]{4}-)")
_NUMBER = r"\d+(?:[.,]\d+)*"
_ID_OR_DURATION = re.compile(
    rf"(?a)\b(?=[a-zA-Z_-]{{0,40}}\d)[\w-]{{8,}}|{_NUMBER} ?(?:ms|s|sec|seconds?|m|min|minutes?)\b"
)
_LITERAL = re.compile(
    r"""(?a)
      \b[a-z]{2,10}://\S+                                                                 # a URL
    | \b[\w.+-]{1,64}@[\w.-]+                                                             # an email address
    | (?<![\w.])(?:[A-Z]:|~|\.{0,2})(?:[/\\][\w.-]+){2,}                                  # a path
    | (?<!\w)'[^'\n]*'(?!\w) | "[^"\n]*" | `[^`\n]*` | “[^”\n]*” | 「[^」\n]*」           # quoted text
    | \S{1,40}\*{3,}\S*                                                                   # a partly hidden key
    """,
    re.VERBOSE,
)
_STATUS_OR_NUMBER = re.compile(rf"(?i)(?P<status>(?:^|http|status|code|error)\W{{0,3}}[45]\d\d)(?!\d)|{_NUMBER}")
_COUNTER = re.compile(r"(?i)\b(?:round|attempt|iteration|turn|step|try|revision)\W{0,2}\d+|第 ?\d+ ?[轮次步]")


def hash_bytes(*parts: bytes) -> bytes:
    """Hash byte strings into 10 bytes."""
    return hashlib.sha256(b"\0".join(parts)).digest()[:10]


def hash_strings(*parts: str | None) -> bytes:
    """Hash strings into 10 bytes. None counts as the empty string."""
    return hash_bytes("\0".join([part or "" for part in parts]).encode("utf-8", "surrogatepass"))


def short_hash(*parts: str | None) -> str:
    """Hash strings into 12 hex digits, which is enough within one run and short enough to type."""
    return hash_strings(*parts).hex()[:12]


def finding_signature(kind: str, subject: str | None, pattern: str) -> str:
    """Return the hash that groups similar findings across runs.

    `subject` is the tool, gate, module or upstream. For an error, `pattern` comes from `normalize_error`.
    """
    return short_hash(kind, subject, pattern)


def normalize_error(error: str, arguments: Iterable[str] = ()) -> str:
    """Reduce an error to what every occurrence of the same failure has in common.

    This masks the call's `arguments`, quoted text, numbers, ids, times, paths and URLs. HTTP statuses are kept.
    """
    if error.startswith("{"):
        # JSON is flattened first, or all of it would be masked as quoted text.
        document = jsontext.loads_or_none(error)
        if isinstance(document, dict):
            error = " ".join(_flatten_fields(document))
    error = mask_values(error, arguments)
    error = _LITERAL.sub("…", error)
    error = mask_ids(error)
    error = _STATUS_OR_NUMBER.sub(lambda match: match["status"] or "…", error)
    error = re.sub(r"…[\W…]*", "… ", error)
    return " ".join(error.casefold().split())


def _flatten_fields(document: dict[str, Any]) -> Iterator[str]:
    """Yield "key value" for each string or integer in the top two levels of a JSON object."""
    for outer_key, outer_value in document.items():
        fields = outer_value if isinstance(outer_value, dict) else {outer_key: outer_value}
        for key, value in fields.items():
            if isinstance(value, str | int):
                yield f"{key} {value}"


def mask_timestamps(text: str) -> str:
    """Mask dates, times and UUIDs, which may change in a prompt on every call."""
    if not _TIMESTAMP_PREFILTER.search(text):
        return text
    return _TIMESTAMP_OR_UUID.sub("…", text)


def mask_counters(message: str) -> str:
    """Mask timestamps and counters such as "round 3", which add nothing new. Numbers such as "ticket 3" are kept."""
    return _COUNTER.sub("…", mask_timestamps(message))


def mask_ids(error: str) -> str:
    """Mask ids, timestamps and durations. Counts are kept: "2 tests failed" after "3 tests failed" is progress."""
    return _ID_OR_DURATION.sub("…", mask_timestamps(error[:_MAX_ERROR_CHARS]))


def mask_values(error: str, values: Iterable[str]) -> str:
    """Mask each of `values` wherever it is not part of a longer word."""
    error = error[:_MAX_ERROR_CHARS]
    for value in sorted(values, key=len, reverse=True):
        if value in error:
            error = re.sub(rf"(?<![A-Za-z]){re.escape(value)}(?![A-Za-z])", "…", error)
    return error


def quotable_values(arguments: Any) -> tuple[str, ...]:
    """Return the arguments of a tool call that an error message is likely to quote."""
    if not isinstance(arguments, dict):
        return ()
    values = [value for value in arguments.values() if isinstance(value, str) and 2 <= len(value) <= 200]
    return tuple(values[:_MAX_QUOTABLE_VALUES])
