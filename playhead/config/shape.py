"""Checks a TOML table against the struct that it should become.

msgspec would reject the same input, but its errors do not say which key is wrong or suggest the nearest valid one.
Settings, suite, experiment and mocks files all go through here.
"""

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


def check_shape(value: Any, expected: Any, path: Path, keys: _Keys = ()) -> None:
    """Raise `PlayheadError` unless the value fits the type `expected`. `keys` lead to the value in the file."""
    container = typing.get_origin(expected)
    item_types = typing.get_args(expected)
    if container is tuple and _is_struct(item_types[0]):
        _check_list_of_tables(value, item_types[0], path, keys)
    elif container is dict:
        _check_is_table(value, path, keys)
        for key, item in value.items():
            check_shape(item, item_types[1], path, (*keys, key))
    elif _is_struct(expected):
        _check_is_table(value, path, keys)
        _check_struct(value, expected, path, keys)
    else:
        _check_value(value, expected, f"{path}: {format_key_path(*keys)}")


def format_key_path(*keys: str | int) -> str:
    """Write keys as TOML does, such as `prices."gpt-*".input`. A number is a position in a list, from 1."""
    text = ""
    for key in keys:
        if isinstance(key, int):
            text += f"[{key}]"
        elif re.fullmatch(r"[\w-]+", key):
            text += f".{key}"
        else:
            text += f'."{key}"'
    return text.removeprefix(".")


def suggest_name(name: str, known: Collection[str], what: str = "keys here") -> str:
    """Return a sentence that suggests the nearest known name, or else lists them all. `what` says what they are."""
    # Swapped letters come first: "modle" means "model", although "module" is as close.
    anagrams = [candidate for candidate in known if sorted(candidate) == sorted(name.lower())]
    nearest = anagrams or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    if known:
        return f"The {what} are {', '.join(known)}."
    return f"There are no {what}."


def _is_struct(expected: Any) -> bool:
    return isinstance(expected, type) and issubclass(expected, msgspec.Struct)


def _check_list_of_tables(value: Any, struct: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    if not isinstance(value, list):
        name = format_key_path(*keys)
        raise PlayheadError(f"{path}: {name} is a list. Start each one with [[{name}]].")
    for number, item in enumerate(value, 1):
        check_shape(item, struct, path, (*keys, number))


def _check_is_table(value: Any, path: Path, keys: _Keys) -> None:
    if isinstance(value, dict):
        return
    name = format_key_path(*keys)
    example = f"[{name}], with its settings below"
    if len(keys) > 2:  # People write a table this deep inline.
        example = f'{keys[-1]} = {{ key = "value" }}'
    raise PlayheadError(f"{path}: {name} must be a table. Write it as {example}.")


def _check_struct(table: dict[str, Any], struct: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    for key, item in table.items():
        if key not in fields:
            raise PlayheadError(f"{path}: {_explain_unknown_key(key, item, fields, keys)}")
        check_shape(item, fields[key].type, path, (*keys, key))

    missing = [name for name, field in fields.items() if field.required and name not in table]
    if missing:
        raise PlayheadError(f"{path}: {format_key_path(*keys) or 'the file'} lacks {' and '.join(missing)}. Add it.")


def _explain_unknown_key(key: str, item: Any, known: Collection[str], keys: _Keys) -> str:
    # TOML reads [prices.qwen2.5-7b] as a table "5-7b" inside the table "qwen2".
    is_in_named_table = len(keys) == 2 and isinstance(keys[1], str)
    is_typo = bool(difflib.get_close_matches(key, known, n=1, cutoff=0.7))
    if is_in_named_table and isinstance(item, dict) and not is_typo:
        return f'a name with a dot needs quotes, as in [{keys[0]}."{keys[1]}.{key}"].'
    return f"{format_key_path(*keys, key)} is not a setting. {suggest_name(key, known)}"


def _check_value(value: Any, expected: Any, place: str) -> None:
    try:
        msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        advice = _suggest_value(value, expected, error)
        raise PlayheadError(f"{place} has a wrong value. {error}. {advice}".rstrip()) from None


def _suggest_value(value: Any, expected: Any, error: msgspec.ValidationError) -> str:
    """Return a sentence on how to correct a rejected value, or an empty string."""
    choices = list(dict.fromkeys(_literal_choices(inspect.type_info(expected))))
    items = value if isinstance(value, list) else [value]
    unknown = [item for item in items if isinstance(item, str) and item not in choices]
    if choices and unknown:
        return suggest_name(unknown[0], choices, "choices")
    if "Expected `str" in str(error):
        return "Put it in quotes."
    return ""


def _literal_choices(expected: inspect.Type) -> Iterator[str]:
    """Yield the values of every `Literal` in a type."""
    match expected:
        case inspect.LiteralType():
            yield from map(str, expected.values)
        case inspect.VarTupleType():
            yield from _literal_choices(expected.item_type)
        case inspect.UnionType():
            for member in expected.types:
                yield from _literal_choices(member)
