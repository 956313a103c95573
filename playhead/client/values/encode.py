"""From a value to its JSON and its recipe.

The types that a recipe can name. These names are on users' tapes: add to them, and change none.

Names a class on a tape, and finds it again. A tape may come from anyone, so nothing is ever imported for it.
"""

import base64
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import math
import pathlib
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str, fits: Callable[[type], bool]) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and name_of(found) == name and fits(found):
        return found
    # It was defined in a function, or a script's own class is now imported from a module, or the reverse.
    alike = [cls for cls in _all_classes() if cls.__qualname__ == path and fits(cls)]
    exact = [cls for cls in alike if cls.__module__ == module]
    moved = [cls for cls in alike if "__main__" in (module, cls.__module__)]
    return exact[-1] if exact else moved[0] if len(moved) == 1 else None


def _all_classes() -> Iterator[type]:
    seen: set[int] = set()
    todo: list[type] = [object]
    for cls in todo:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        new = [child for child in children if id(child) not in seen]
        seen.update(map(id, new))
        todo += new


Recipe = dict[str, Any]


class _Scalar(NamedTuple):
    type: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
SCALARS = {
    # A datetime is a date too, so it comes first.
    "datetime": _Scalar(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": _Scalar(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Scalar(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Scalar(datetime.timedelta, datetime.timedelta.total_seconds, lambda s: datetime.timedelta(seconds=s)),
    "decimal": _Scalar(decimal.Decimal, str, decimal.Decimal),
    "uuid": _Scalar(uuid.UUID, str, uuid.UUID),
    "path": _Scalar(pathlib.Path, str, pathlib.Path),
    "posix_path": _Scalar(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows_path": _Scalar(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "bytearray": _Scalar(bytearray, _base64, lambda text: bytearray(base64.b64decode(text))),
    "bytes": _Scalar(bytes, _base64, base64.b64decode),
    "float": _Scalar(float, float.__repr__, float),  # only those that JSON lacks, such as nan
}


def is_model(cls: type) -> bool:
    """Of pydantic 2, which is never imported for this."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and hasattr(base, "model_construct") and issubclass(cls, base)


_DEEPEST = 80
_MOST_RINGS = 100  # in a graph, the paths that lead back are past counting
_RING = f"a value that holds itself, or is nested over {_DEEPEST} deep"


class EncodedValue(NamedTuple):
    plain: Any
    recipe: Recipe | None = None
    lost: str | None = None  # in words, the first part that cannot be made again


class _TangledError(Exception):
    pass


def keep(value: Any) -> EncodedValue:
    try:
        return _Encoder().keep(value)
    except (_TangledError, RecursionError):
        return _lost(value, _RING)


class _Encoder:
    def __init__(self) -> None:
        self._above: set[int] = set()
        self._rings = 0

    def keep(self, value: Any) -> EncodedValue:
        if isinstance(value, enum.Enum):
            inner = self.keep(value.value)
            return EncodedValue(inner.plain, _of_class("enum", value) | {"value": inner.recipe}, inner.lost)
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return EncodedValue(value)
        for name, scalar in SCALARS.items():
            if isinstance(value, scalar.type):
                local = {
                    "zone": getattr(getattr(value, "tzinfo", None), "key", None),
                    "fold": getattr(value, "fold", 0),
                }
                return EncodedValue(
                    scalar.write(value), {"type": name} | {key: said for key, said in local.items() if said}
                )
        if id(value) in self._above or len(self._above) > _DEEPEST:
            self._rings += 1
            if self._rings > _MOST_RINGS:
                raise _TangledError
            return _lost(value, _RING)
        self._above.add(id(value))
        kept = self._container(value)
        self._above.remove(id(value))
        return kept

    def _container(self, value: Any) -> EncodedValue:
        if is_model(type(value)):
            return self._model(value)
        if dataclasses.is_dataclass(type(value)):
            names = (one.name for one in dataclasses.fields(value))
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
            derived = {name: one for name, one in getattr(value, "__dict__", {}).items() if name not in fields}
            return self._fields(fields, _of_class("dataclass", value) | self._beside(derived))
        if isinstance(value, dict):
            if all(type(key) is str for key in value):
                return self._fields(value, None)
            return self._items([list(pair) for pair in value.items()], {"type": "pairs"})
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._items(value, _of_class("namedtuple", value))
        for name, kind in COLLECTIONS.items():
            if isinstance(value, kind):
                return self._items(value, None if kind is list else {"type": name})  # type: ignore[arg-type]
        what = f"a value of type {type(value).__qualname__}, which is not JSON, a dataclass or a pydantic model"
        return _lost(value, what)

    def _beside(self, attributes: dict[str, Any]) -> Recipe:
        """Attributes that are no fields, such as those that __post_init__ sets, as far as they can be kept."""
        kept = {name: one for name, value in attributes.items() if not (one := self.keep(value)).lost}
        return {"beside": {name: [one.plain, one.recipe] for name, one in kept.items()}} if kept else {}

    def _fields(self, fields: dict[str, Any], recipe: Recipe | None) -> EncodedValue:
        kept = {name: self.keep(value) for name, value in fields.items()}
        if parts := {name: part.recipe for name, part in kept.items() if part.recipe}:
            recipe = (recipe or {"type": "dict"}) | {"parts": parts}
        return EncodedValue({name: one.plain for name, one in kept.items()}, recipe, _first_lost(kept.values()))

    def _items(self, members: Iterable[Any], recipe: Recipe | None) -> EncodedValue:
        kept = [self.keep(value) for value in members]
        if isinstance(members, set | frozenset):  # whose own order differs from one process to the next
            kept.sort(key=lambda one: json.dumps(one.plain))
        if any(one.recipe for one in kept):
            parts = {str(place): one.recipe for place, one in enumerate(kept) if one.recipe != kept[0].recipe}
            inner = {"each": kept[0].recipe, "parts": parts}  # `parts` are the exceptions to `each`
            recipe = (recipe or {"type": "list"}) | {key: said for key, said in inner.items() if said}
        return EncodedValue([one.plain for one in kept], recipe, _first_lost(kept))

    def _model(self, model: Any) -> EncodedValue:
        """Field by field, so that no validator runs twice. With a type that only pydantic knows, by its own JSON."""
        fields = {name: getattr(model, name) for name in type(model).model_fields if hasattr(model, name)}
        marks: Recipe = {"set": sorted(model.model_fields_set)} | self._beside(model.__pydantic_private__ or {})
        if origin := model.__pydantic_generic_metadata__["origin"]:
            marks["origin"] = name_of(origin)
        kept = self._fields(fields | (model.model_extra or {}), _of_class("model", model) | marks)
        if kept.lost and kept.lost != _RING:
            with contextlib.suppress(Exception):
                text = model.model_dump_json(by_alias=True, round_trip=True)
                if vars(type(model).model_validate_json(text)) == vars(model):
                    return EncodedValue(json.loads(text), _of_class("model_json", model) | marks)
        return kept


def _lost(value: object, what: str) -> EncodedValue:
    """Not its repr, which may hold an address or a key."""
    return EncodedValue(f"<{type(value).__qualname__}>", {"type": "lost", "what": what}, what)


def _first_lost(parts: Iterable[EncodedValue]) -> str | None:
    return next((part.lost for part in parts if part.lost), None)


def _of_class(kind: str, value: object) -> Recipe:
    return {"type": kind, "class": name_of(type(value))}
