"""Replaces a credential that a model says back a few characters at a time, in the deltas of a stream."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

_DELTA = re.compile(
    rb'"(content|text|delta|arguments|partial_json|thinking|reasoning|reasoning_content)"\s*:\s*"((?:[^"\\]++|\\.)++)"'
)


def replace_across_deltas(stream: bytes, secrets: Sequence[bytes], mark: bytes) -> bytes:
    """The delta in which a secret starts gets the mark, and the others lose their share of it."""
    by_field: defaultdict[bytes, list[re.Match[bytes]]] = defaultdict(list)
    for delta in _DELTA.finditer(stream):
        by_field[delta[1]].append(delta)
    any_secret = re.compile(b"|".join(map(re.escape, secrets)))
    edits: list[tuple[int, int, bytes]] = []
    for deltas in by_field.values():
        starts = [0, *itertools.accumulate(len(delta[2]) for delta in deltas)]
        for found in any_secret.finditer(b"".join(delta[2] for delta in deltas)):
            first = bisect.bisect_right(starts, found.start()) - 1
            for index in range(first, bisect.bisect_left(starts, found.end())):
                shift = deltas[index].start(2) - starts[index]
                start, end = max(found.start(), starts[index]), min(found.end(), starts[index + 1])
                edits.append((start + shift, end + shift, mark if index == first else b""))
    parts, at = [], 0
    for start, end, new in sorted(edits):
        parts += [stream[at:start], new]
        at = end
    return b"".join([*parts, stream[at:]])
