"""Encode and decode JSON as it occurs in real traffic.

msgspec does the work, but it refuses lone surrogates, which appear whenever a JavaScript client cuts a string in the
middle of a character. The standard library is therefore the fallback in both directions.
"""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

_EXACT_FIELD = "(exact)"
_EXACT_PREFIX = f'{{"{_EXACT_FIELD}":'.encode()


def loads(data: bytes | str, errors: str = "replace") -> Any:
    """Parse JSON. `errors` says how to handle invalid UTF-8, as for `bytes.decode`.

    Raises ValueError if the data is not JSON or is nested too deeply.
    """
    try:
        try:
            return _decode(data)
        except ValueError:
            if not isinstance(data, str):
                data = data.decode("utf-8-sig", errors)
            return json.loads(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deep") from None


def loads_or_none(data: bytes | str) -> Any:
    """Parse JSON, or return None if the data is not JSON."""
    try:
        return loads(data)
    except ValueError:
        return None


def dumps(value: Any) -> bytes:
    """Encode a value as compact UTF-8 JSON."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        # Python's backslash escape for a surrogate is also its JSON escape.
        return _dumps_with_surrogates(value).encode("utf-8", "backslashreplace")


def dumps_for_sql(value: msgspec.Struct) -> bytes:
    """Encode a struct as JSON whose fields ClickHouse can read.

    ClickHouse reads no field of an object that contains a lone surrogate. Such a struct is written with its surrogates
    replaced, and with an extra first field that holds the exact JSON text for `decode`.
    """
    try:
        return _encode(value)
    except UnicodeEncodeError:
        exact_text = _encode(dumps(value).decode())
        readable_fields = replace_surrogates(_dumps_with_surrogates(value)).removeprefix("{")
        return _EXACT_PREFIX + exact_text + b"," + readable_fields.encode()


def _dumps_with_surrogates(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), ensure_ascii=False)


def decode(data: bytes, kind: type[T]) -> T:
    """Parse the output of `dumps` or `dumps_for_sql` into the given type."""
    if data.startswith(_EXACT_PREFIX):
        data = _decode(data)[_EXACT_FIELD].encode()
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(loads(data), kind)


def canonical(value: Any) -> str:
    """Encode a value so that equal values give the same text. The order of keys does not count, and 2.0 equals 2."""
    text = json.dumps(value, sort_keys=True)
    if ".0" not in text:
        return text
    return json.dumps(json.loads(text, parse_float=_parse_number))


def _parse_number(text: str) -> int | float:
    if text.endswith(".0"):
        return int(text.removesuffix(".0"))
    return float(text)


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, so that the text can be printed or sent as UTF-8."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings of a JSON value at any depth, in document order. Keys are left out."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            stack += reversed(item.values())
        elif isinstance(item, list):
            stack += reversed(item)


def is_shallow(value: Any, max_depth: int) -> bool:
    """Return whether a JSON value nests at most `max_depth` levels, and so is safe for recursive code."""
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return True
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return False
