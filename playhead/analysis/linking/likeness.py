"""Whether a call on the wire is the one that a model asked for.

They are seldom equal. A framework prefixes the name, fills in defaults and converts types, and a plain HTTP call has
neither the tool's name nor those of its arguments. What survives all of that is the arguments' values.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote

from playhead.analysis.digests import named
from playhead.schemas.exchange import Request
from playhead.schemas.jsontext import loads_or_none

NO_VALUES = "-"

_MOST_ASKED, _MOST_SENT = 4, 64
_MOST_VISITED = 1000
_LONGEST_READ = 2**20
_CUT_NAME = 60  # providers allow 64 characters, and frameworks end a longer name with a hash
_IDLE_WORDS = frozenset({"get", "set", "api", "url", "via", "base", "tool", "the", "by", "to", "of", "v1", "v2"})


def asked_values(arguments: Any) -> tuple[str, ...]:
    """Digests of the few most telling values, the longest first."""
    values = sorted(dict.fromkeys(_values(arguments)), key=len, reverse=True)[:_MOST_ASKED]
    return tuple(map(_digest, values)) or (NO_VALUES,)


def sent_values(arguments: Any) -> tuple[str, ...]:
    values = sorted(dict.fromkeys(_values(arguments)), key=len, reverse=True)[:_MOST_SENT]
    return tuple(map(_digest, values))


def values_of_request(request: Request) -> tuple[str, ...]:
    """Those of its query, its path and its body. A single character, such as a page's number, tells nothing."""
    path, _, query = request.path.partition("?")
    body = request.body if len(request.body) <= _LONGEST_READ else b""
    if (content := loads_or_none(body)) is None:
        content = [value for _, value in parse_qsl(body[:10_000].decode("utf-8", "replace"))]
    parts = [[value for _, value in parse_qsl(query)], [unquote(part) for part in path.split("/")], content]
    return sent_values([value for value in _values(parts) if len(value) > 1])


def _values(value: Any) -> Iterator[str]:
    queue = deque([value])
    for _ in range(_MOST_VISITED):
        if not queue:
            return
        item = queue.popleft()
        if isinstance(item, dict | list):
            queue.extend(itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_VISITED))
        elif isinstance(item, str) and item.strip():
            yield item.strip().casefold()
        elif isinstance(item, int | float) and not isinstance(item, bool):
            yield str(item).removesuffix(".0")


def _digest(value: str) -> str:
    return named(value).hex()[:10]


def words_of(name: str) -> str:
    """`trip.getWeather` gives `_trip_get_weather`."""
    return "_" + "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()))


def name_fit(asked: str, sent: str) -> int:
    """Of two results of `words_of`: 3 if equal, 2 if the model's has a prefix, 1 if it may be that cut short."""
    if asked.endswith(sent):
        return 3 if asked == sent else 2
    start = sent[: sent.find("_", 1)] if "_" in sent[1:] else sent[:8]
    return int(len(asked) >= _CUT_NAME and start in asked)


def place_fit(asked: str, place: str) -> int:
    """How many words of a tool's name are in the `words_of` an upstream's name and a path."""
    return len((set(asked[1:].split("_")) - _IDLE_WORDS) & set(place[1:].split("_")))
