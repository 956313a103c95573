"""Checks a table of settings against their types. msgspec's own errors name neither a key nor the nearest valid one."""

import difflib
import re
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from playhead.schemas.errors import PlayheadError

_Keys = tuple[str | int, ...]


def dotted(*keys: str | int) -> str:
    """A number is the place of a table in its list, from 1."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{_quoted(key)}" for key in keys)
    return "".join(parts).removeprefix(".")


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key) else f'"{key}"'


def nearest(name: str, known: Collection[str], what: str = "keys here") -> str:
    swapped = [one for one in known if sorted(one) == sorted(name.lower())]  # "modle" is "model", not "module"
    if near := swapped or difflib.get_close_matches(name.lower(), known, 1, 0.5):
        return f"Did you mean {near[0]}?"
    return f"The {what} are {', '.join(known)}." if known else f"There are no {what}."


def check_shape(value: Any, kind: Any, path: Path, keys: _Keys = ()) -> None:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and _is_table(inner[0]):
        if not isinstance(value, list):
            raise PlayheadError(f"{path}: {dotted(*keys)} is a list. Start each one with [[{dotted(*keys)}]].")
        for number, item in enumerate(value, 1):
            check_shape(item, inner[0], path, (*keys, number))
    elif origin is not dict and not _is_table(kind):
        _check_value(value, kind, f"{path}: {dotted(*keys)}")
    elif not isinstance(value, dict):
        form = f"[{dotted(*keys)}], with its settings below" if len(keys) < 3 else f'{keys[-1]} = {{ key = "value" }}'
        raise PlayheadError(f"{path}: {dotted(*keys)} must be a table. Write it as {form}.")
    elif origin is dict:
        for key, item in value.items():
            check_shape(item, inner[1], path, (*keys, key))
    else:
        _check_table(value, kind, path, keys)


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _check_table(table: dict[str, Any], kind: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for key, item in table.items():
        if key in fields:
            check_shape(item, fields[key].type, path, (*keys, key))
            continue
        is_near = difflib.get_close_matches(key, fields, 1, 0.7)
        if len(keys) == 2 and isinstance(keys[1], str) and isinstance(item, dict) and not is_near:
            raise PlayheadError(f'{path}: a name with a dot needs quotes, as in [{keys[0]}."{keys[1]}.{key}"].')
        raise PlayheadError(f"{path}: {dotted(*keys, key)} is not a setting. {nearest(key, fields)}")
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise PlayheadError(f"{path}: {dotted(*keys) or 'the file'} lacks {' and '.join(missing)}. Add it.")


def _check_value(value: Any, kind: Any, place: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        choices = list(dict.fromkeys(_choices(inspect.type_info(kind))))
        given = value if isinstance(value, list) else [value]
        wrong = next((one for one in given if isinstance(one, str) and one not in choices), None)
        advice = f" {nearest(wrong, choices, 'choices')}" if choices and wrong is not None else ""
        advice = advice or " Put it in quotes." * ("Expected `str" in str(error))
        raise PlayheadError(f"{place} has a wrong value. {error}.{advice}") from None


def _choices(kind: inspect.Type) -> Iterator[str]:
    if isinstance(kind, inspect.LiteralType):
        yield from map(str, kind.values)
    elif isinstance(kind, inspect.VarTupleType):
        yield from _choices(kind.item_type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _choices(member)
