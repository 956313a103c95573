"""Encodes a Python value as plain JSON and a recipe. `decode.py` restores it.

A recipe is a dict whose `type` names the kind of value. Its `parts` hold the recipes of fields or items, and `each`
holds the recipe that the items of a collection have unless `parts` says otherwise.

Recipes are on users' tapes. You can add type names and keys, but you must not change the existing ones.
"""

import base64
import dataclasses
import datetime
import decimal
import enum
import json
import math
import pathlib
import sys
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Recipe = dict[str, Any]

_MAX_DEPTH = 80
_MAX_CYCLES = 100  # A densely linked graph has too many cycles to follow them all.


class ScalarCodec(NamedTuple):
    """Converts one type to and from a JSON string or number."""

    type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


SCALARS = {
    # A datetime is also a date, so it must come first.
    "datetime": ScalarCodec(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": ScalarCodec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": ScalarCodec(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": ScalarCodec(
        datetime.timedelta, datetime.timedelta.total_seconds, lambda seconds: datetime.timedelta(seconds=seconds)
    ),
    "decimal": ScalarCodec(decimal.Decimal, str, decimal.Decimal),
    "uuid": ScalarCodec(uuid.UUID, str, uuid.UUID),
    "path": ScalarCodec(pathlib.Path, str, pathlib.Path),
    "posix_path": ScalarCodec(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows_path": ScalarCodec(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "bytearray": ScalarCodec(bytearray, _to_base64, lambda text: bytearray(base64.b64decode(text))),
    "bytes": ScalarCodec(bytes, _to_base64, base64.b64decode),
    "float": ScalarCodec(float, float.__repr__, float),  # only for floats that JSON lacks, such as nan
}
COLLECTIONS: dict[str, type[Any]] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Loss(NamedTuple):
    """A part of a value that cannot be restored."""

    description: str
    is_cycle: bool = False


_CYCLE = Loss(f"a value that holds itself, or is nested over {_MAX_DEPTH} deep", is_cycle=True)


class EncodedValue(NamedTuple):
    """A value as plain JSON, with the recipe to restore it."""

    plain: Any
    recipe: Recipe | None = None
    lost: Loss | None = None
    """The first part that cannot be restored, if there is one."""


def encode_value(value: Any) -> EncodedValue:
    """Encode any value. A part that cannot be restored is written as its type's name."""
    try:
        return _ValueEncoder().encode(value)
    except (_TooManyCyclesError, RecursionError):
        return _encode_lost(value, _CYCLE)


def class_name(cls: type) -> str:
    """Return the name under which a class is written on a tape."""
    return f"{cls.__module__}:{cls.__qualname__}"


def is_pydantic_model(cls: type) -> bool:
    """Whether a class is a pydantic 2 model. This does not import pydantic."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and hasattr(base, "model_construct") and issubclass(cls, base)


class _TooManyCyclesError(Exception):
    """Aborts the encoding of a value that has too many reference cycles."""


class _ValueEncoder:
    """Encodes one value, and notices when it contains itself."""

    def __init__(self) -> None:
        self._ancestor_ids: set[int] = set()
        self._cycles = 0

    def encode(self, value: Any) -> EncodedValue:
        if isinstance(value, enum.Enum):
            inner = self.encode(value.value)
            return EncodedValue(inner.plain, _class_recipe("enum", value) | {"value": inner.recipe}, inner.lost)
        if _is_json_scalar(value):
            return EncodedValue(value)
        for type_name, codec in SCALARS.items():
            if isinstance(value, codec.type):
                return EncodedValue(codec.encode(value), {"type": type_name} | _time_zone_recipe(value))

        if id(value) in self._ancestor_ids or len(self._ancestor_ids) > _MAX_DEPTH:
            self._cycles += 1
            if self._cycles > _MAX_CYCLES:
                raise _TooManyCyclesError
            return _encode_lost(value, _CYCLE)
        self._ancestor_ids.add(id(value))
        encoded = self._encode_container(value)
        self._ancestor_ids.remove(id(value))
        return encoded

    def _encode_container(self, value: Any) -> EncodedValue:
        if is_pydantic_model(type(value)):
            return self._encode_model(value)
        if dataclasses.is_dataclass(type(value)):
            return self._encode_dataclass(value)
        if isinstance(value, dict):
            if all(type(key) is str for key in value):
                return self._encode_fields(value, None)
            return self._encode_items([list(pair) for pair in value.items()], {"type": "pairs"})
        if isinstance(value, list):
            return self._encode_items(value, None)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._encode_items(value, _class_recipe("namedtuple", value))
        for type_name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                return self._encode_items(value, {"type": type_name})
        description = f"a value of type {type(value).__qualname__}, which is not JSON, a dataclass or a pydantic model"
        return _encode_lost(value, Loss(description))

    def _encode_dataclass(self, value: Any) -> EncodedValue:
        fields = _get_attributes(value, [field.name for field in dataclasses.fields(value)])
        others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
        return self._encode_fields(fields, _class_recipe("dataclass", value) | self._extra_attributes_recipe(others))

    def _encode_model(self, model: Any) -> EncodedValue:
        """Encode a pydantic model field by field, so that no validator runs twice. If that loses data, fall back on the
        model's own JSON.
        """
        details: Recipe = {"set": sorted(model.model_fields_set)}
        details |= self._extra_attributes_recipe(model.__pydantic_private__ or {})
        if origin := model.__pydantic_generic_metadata__["origin"]:
            details["origin"] = class_name(origin)

        fields = _get_attributes(model, type(model).model_fields) | (model.model_extra or {})
        encoded = self._encode_fields(fields, _class_recipe("model", model) | details)
        if encoded.lost is None or encoded.lost.is_cycle:
            return encoded
        # A field has a type that only pydantic may know, such as HttpUrl.
        return _encode_as_own_json(model, _class_recipe("model_json", model) | details) or encoded

    def _extra_attributes_recipe(self, attributes: dict[str, Any]) -> Recipe:
        """Keep the attributes that are not fields, such as those that `__post_init__` sets, as far as possible."""
        kept = {}
        for name, value in attributes.items():
            encoded = self.encode(value)
            if not encoded.lost:
                kept[name] = [encoded.plain, encoded.recipe]
        if not kept:
            return {}
        return {"beside": kept}

    def _encode_fields(self, fields: dict[str, Any], recipe: Recipe | None) -> EncodedValue:
        encoded = {name: self.encode(value) for name, value in fields.items()}
        parts = {name: field.recipe for name, field in encoded.items() if field.recipe}
        if parts:
            recipe = (recipe or {"type": "dict"}) | {"parts": parts}
        plain = {name: field.plain for name, field in encoded.items()}
        return EncodedValue(plain, recipe, _first_loss(encoded.values()))

    def _encode_items(self, items: Iterable[Any], recipe: Recipe | None) -> EncodedValue:
        encoded = [self.encode(item) for item in items]
        if isinstance(items, set | frozenset):  # A set's own order differs from one process to the next.
            encoded.sort(key=lambda item: json.dumps(item.plain))
        if any(item.recipe for item in encoded):
            recipe = (recipe or {"type": "list"}) | _items_recipe(encoded)
        return EncodedValue([item.plain for item in encoded], recipe, _first_loss(encoded))


def _is_json_scalar(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


def _time_zone_recipe(value: object) -> Recipe:
    """Keep what ISO 8601 lacks: the name of a time's zone, and its `fold`, which tells apart the two occurrences of a
    repeated hour.
    """
    details = {"zone": getattr(getattr(value, "tzinfo", None), "key", None), "fold": getattr(value, "fold", 0)}
    return {key: detail for key, detail in details.items() if detail}


def _items_recipe(items: list[EncodedValue]) -> Recipe:
    """Give the first item's recipe as `each`, and list under `parts` the items that have a different recipe."""
    usual = items[0].recipe
    exceptions = {str(index): item.recipe for index, item in enumerate(items) if item.recipe != usual}
    return {key: value for key, value in {"each": usual, "parts": exceptions}.items() if value}


def _class_recipe(type_name: str, value: object) -> Recipe:
    return {"type": type_name, "class": class_name(type(value))}


def _encode_as_own_json(model: Any, recipe: Recipe) -> EncodedValue | None:
    """Encode a model as pydantic does, or return None if validating that JSON would not give the same model."""
    try:
        text = model.model_dump_json(by_alias=True, round_trip=True)
        if vars(type(model).model_validate_json(text)) == vars(model):
            return EncodedValue(json.loads(text), recipe)
    except Exception:
        pass
    return None


def _encode_lost(value: object, loss: Loss) -> EncodedValue:
    """Encode a value that cannot be restored as its type's name. The `repr` is not used, because it may hold an address
    or a key.
    """
    return EncodedValue(f"<{type(value).__qualname__}>", {"type": "lost", "what": loss.description}, loss)


def _get_attributes(value: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _first_loss(parts: Iterable[EncodedValue]) -> Loss | None:
    return next((part.lost for part in parts if part.lost), None)
