"""JSON as it occurs in traffic.

msgspec does the work. It refuses lone surrogates, which any cut through a JavaScript string can leave, so the standard
library is the fallback in both directions.
"""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
_EXACT = b'{"(exact)":'


def loads(data: bytes | str, errors: str = "replace") -> Any:
    """Raises ValueError for what is not JSON or is nested too deep. `errors` handles invalid UTF-8."""
    try:
        try:
            return _decode(data)
        except ValueError:
            return json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", errors))
    except RecursionError:
        raise ValueError("the JSON is nested too deep") from None


def loads_or_none(data: bytes | str) -> Any:
    try:
        return loads(data)
    except ValueError:
        return None


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        plain = json.dumps(msgspec.to_builtins(value), separators=(",", ":"), ensure_ascii=False)
        return plain.encode("utf-8", "backslashreplace")  # a surrogate's backslash form is its JSON escape


def dumps_for_sql(value: msgspec.Struct) -> bytes:
    """ClickHouse reads no field of an object that has a lone surrogate. So one that has is written without it, behind
    a field that holds the exact text for `decode`.
    """
    try:
        return _encode(value)
    except UnicodeEncodeError:
        plain = json.dumps(msgspec.to_builtins(value), separators=(",", ":"), ensure_ascii=False)
        return _EXACT + _encode(dumps(value).decode()) + b"," + encodable(plain).encode()[1:]


def canonical(value: Any) -> str:
    """The same text for the same value, whatever the order of its keys, and for 2.0 as for 2."""
    text = json.dumps(value, sort_keys=True)
    return json.dumps(json.loads(text, parse_float=_plainest)) if ".0" in text else text


def _plainest(number: str) -> int | float:
    return int(number[:-2]) if number.endswith(".0") else float(number)


def decode(data: bytes, kind: type[T]) -> T:
    if data.startswith(_EXACT):
        data = _decode(data)["(exact)"].encode()
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(loads(data), kind)


def encodable(text: str) -> str:
    """The text with each lone surrogate replaced, so that it can be printed or sent as UTF-8."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def strings_in(value: Any) -> Iterator[str]:
    """At any depth and in their order, without the keys."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            waiting += reversed(item.values() if isinstance(item, dict) else item)


def is_shallow(value: Any, most: int) -> bool:
    """Whether a value nests at most `most` deep, and so is safe for code that recurses."""
    level = [value]
    for _ in range(most + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return True
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return False
