"""Suggests the --ignore for a miss that only a time or an id caused."""

import re
from collections.abc import Sequence

from playhead.replay.matching.differences import Difference
from playhead.replay.matching.normal_form import BLANK, blanked

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
_SHAPES = (
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    r"\d{4}-\d\d-\d\d[T ][\d:.]+",
    r"\d{4}-\d\d-\d\d",
    r"\d+[/.]\d\d?[/.]\d+",
    r"\d+年\d+月\d+日",
    rf"(?:{_WEEKDAY},? )?(?:{_MONTH} +\d\d?|\d\d? {_MONTH})(?: {_CLOCK})?,? \d{{4}}",
    rf"{_CLOCK}(?: ?[AP]M)?",
    r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day",
    r"\d{10,}(?:\.\d+)?",
    r"[0-9a-f]{8,}",
    r"tmp\w{8}",
)
_ANY_SHAPE = re.compile("|".join(f"({shape})" for shape in _SHAPES))
_LEAD_IN = re.compile(r"[^\s'\d\[\]]+(?: [^\s'\d\[\]]+)? ?['\"]?\Z")
_LONGEST_TEXT = 2**20
_MOST_PATTERNS = 6


def suggest_ignore(differences: Sequence[Difference]) -> str | None:
    """One pattern that makes both sides equal, or None if more than volatile text differs."""
    sides = [(difference.recorded, difference.received) for difference in differences]
    if not all(isinstance(side, str) and len(side) < _LONGEST_TEXT for pair in sides for side in pair):
        return None
    # The words before a value keep the pattern from hiding other dates, such as the one that a hotel is booked for.
    for anchored in (True, False):
        patterns = dict.fromkeys(pattern for one, other in sides for pattern in _patterns(one, other, anchored))
        if 0 < len(patterns) <= _MOST_PATTERNS:
            suggestion = "|".join(patterns)
            ignores = [re.compile(suggestion)]
            if all(blanked(one, ignores) == blanked(other, ignores) for one, other in sides):
                return suggestion
    return None


def _patterns(one: str, other: str, anchored: bool) -> list[str]:
    patterns, after = [], 0
    for old, new in zip(_ANY_SHAPE.finditer(one), _ANY_SHAPE.finditer(other), strict=False):
        if old[0] != new[0]:
            before = one[max(after, old.start() - 24) : old.start()].rpartition(BLANK)[2]
            lead_in = _LEAD_IN.search(before) if anchored else None
            literal = re.escape(lead_in[0]).replace("\\ ", " ").replace("\\-", "-") if lead_in else ""
            # Neither a quote, which would end the shell's string, nor a leading dash, which would read as a flag.
            literal = literal.replace("'", ".").lstrip("-")
            patterns.append(literal + _SHAPES[max(old.lastindex or 1, new.lastindex or 1) - 1])
        after = old.end()
    return patterns
