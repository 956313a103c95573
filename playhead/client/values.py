"""A Python value as plain JSON, and beside it a recipe for what JSON does not say: which parts were of which type.

The JSON is what people, matching and other languages see. A value that is JSON already has no recipe.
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

from playhead.client.classes import find_class, name_of

Recipe = dict[str, Any]

_DEEPEST = 80
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# By name: the type, how it is written, and how it is read. A datetime is a date too, so it comes first.
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, datetime.timedelta.total_seconds, lambda s: datetime.timedelta(seconds=s)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "float": (float, float.__repr__, float),  # only those that JSON lacks, such as nan
}


class UnrestorableError(Exception):
    """Its text says why, as a clause."""


class Kept(NamedTuple):
    plain: Any
    recipe: Recipe | None = None
    lost: str | None = None  # in words, the first part that cannot be made again


def keep(value: Any, above: tuple[int, ...] = ()) -> Kept:
    if isinstance(value, enum.Enum):
        inner = keep(value.value, above)
        return Kept(inner.plain, {"type": "enum", "class": name_of(type(value)), "value": inner.recipe}, inner.lost)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return Kept(value)
    for name, (kind, write, _) in _SCALARS.items():
        if isinstance(value, kind):
            local = {"zone": getattr(getattr(value, "tzinfo", None), "key", None), "fold": getattr(value, "fold", 0)}
            return Kept(write(value), {"type": name} | {key: said for key, said in local.items() if said})
    if id(value) in above or len(above) > _DEEPEST:
        return _lost(value, f"a value that holds itself, or is nested over {_DEEPEST} deep")
    above = (*above, id(value))
    if _is_model(type(value)):
        return _keep_model(value, above)
    if dataclasses.is_dataclass(type(value)):
        fields = {one.name: getattr(value, one.name) for one in dataclasses.fields(value) if hasattr(value, one.name)}
        derived = {name: one for name, one in getattr(value, "__dict__", {}).items() if name not in fields}
        return _keep_fields(fields, above, _of_class("dataclass", value) | _beside(derived, above))
    if isinstance(value, dict):
        if all(type(key) is str for key in value):
            return _keep_fields(value, above, None)
        return _keep_items([list(pair) for pair in value.items()], above, {"type": "pairs"})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _keep_items(value, above, _of_class("namedtuple", value))
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            members: Any = value
            if isinstance(value, set | frozenset):  # whose own order differs from one process to the next
                members = sorted(value, key=lambda one: json.dumps(keep(one, above).plain))
            return _keep_items(members, above, None if kind is list else {"type": name})
    return _lost(
        value, f"a value of type {type(value).__qualname__}, which is not JSON, a dataclass or a pydantic model"
    )


def _lost(value: object, what: str) -> Kept:
    """Not its repr, which may hold an address or a key."""
    return Kept(f"<{type(value).__qualname__}>", {"type": "lost", "what": what}, what)


def _of_class(kind: str, value: object) -> Recipe:
    return {"type": kind, "class": name_of(type(value))}


def _beside(attributes: dict[str, Any], above: tuple[int, ...]) -> Recipe:
    """Attributes that are no fields, such as those that __post_init__ sets, as far as they can be kept."""
    kept = {name: one for name, value in attributes.items() if not (one := keep(value, above)).lost}
    return {"beside": {name: [one.plain, one.recipe] for name, one in kept.items()}} if kept else {}


def _keep_fields(fields: dict[str, Any], above: tuple[int, ...], recipe: Recipe | None) -> Kept:
    kept = {name: keep(value, above) for name, value in fields.items()}
    return _joined({name: one.plain for name, one in kept.items()}, kept, recipe, "dict")


def _keep_items(members: Iterable[Any], above: tuple[int, ...], recipe: Recipe | None) -> Kept:
    kept = {str(place): keep(value, above) for place, value in enumerate(members)}
    return _joined([one.plain for one in kept.values()], kept, recipe, "list")


def _joined(plain: Any, parts: dict[str, Kept], recipe: Recipe | None, kind: str) -> Kept:
    if inner := {name: part.recipe for name, part in parts.items() if part.recipe}:
        recipe = (recipe or {"type": kind}) | {"parts": inner}
    return Kept(plain, recipe, next((part.lost for part in parts.values() if part.lost), None))


def _is_model(cls: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and hasattr(base, "model_construct") and issubclass(cls, base)


def _keep_model(model: Any, above: tuple[int, ...]) -> Kept:
    """Field by field, so that no validator runs twice. With a type that only pydantic knows, by its own JSON."""
    fields = {name: getattr(model, name) for name in type(model).model_fields if hasattr(model, name)}
    recipe = _of_class("model", model) | {"set": sorted(model.model_fields_set)}
    kept = _keep_fields(
        fields | (model.model_extra or {}), above, recipe | _beside(model.__pydantic_private__ or {}, above)
    )
    if not kept.lost:
        return kept
    try:
        text = model.model_dump_json(by_alias=True, round_trip=True, exclude_unset=False)
        type(model).model_validate_json(text)
        return Kept(json.loads(text), _of_class("model_json", model))
    except Exception:
        return kept


def restore(plain: Any, recipe: Recipe | None) -> Any:
    try:
        return _restore(plain, recipe)
    except UnrestorableError:
        raise
    except Exception as error:
        raise UnrestorableError(f"it does not fit its type any more ({type(error).__name__}: {error})") from None


def _restore(plain: Any, recipe: Recipe | None) -> Any:
    if not recipe:
        return plain
    kind, parts = recipe["type"], recipe.get("parts", {})
    if kind == "lost":
        raise UnrestorableError(f"it held {recipe['what']}")
    if kind in _SCALARS:
        return _localised(_SCALARS[kind][2](plain), recipe)
    if kind == "enum":
        return _class(recipe, lambda cls: issubclass(cls, enum.Enum))(_restore(plain, recipe["value"]))
    if kind == "model_json":
        return _class(recipe, _is_model).model_validate_json(json.dumps(plain))
    if kind in ("dict", "dataclass", "model"):
        fields = {name: _restore(value, parts.get(name)) for name, value in plain.items()}
        return fields if kind == "dict" else _instance(recipe, fields)
    members = [_restore(value, parts.get(str(place))) for place, value in enumerate(plain)]
    if kind == "namedtuple":
        return _class(recipe, lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"))._make(members)
    return dict(members) if kind == "pairs" else _COLLECTIONS[kind](members)


def _localised(value: Any, recipe: Recipe) -> Any:
    """ISO 8601 has an offset, but neither a zone's name nor which of a repeated hour is meant."""
    if zone := recipe.get("zone"):
        from zoneinfo import ZoneInfo

        value = value.replace(tzinfo=ZoneInfo(zone))
    return value.replace(fold=1) if recipe.get("fold") else value


def _class(recipe: Recipe, fits: Callable[[type], bool]) -> Any:
    if not (found := find_class(recipe["class"], fits)):
        raise UnrestorableError(f"its class {recipe['class']} is gone, or is defined or imported only inside the tool")
    return found


def _instance(recipe: Recipe, fields: dict[str, Any]) -> Any:
    """Its constructor has done its work once, and is not run again."""
    beside = {name: _restore(*pair) for name, pair in recipe.get("beside", {}).items() if not name.startswith("__")}
    if recipe["type"] == "model":
        cls = _class(recipe, _is_model)
        _check_fields(cls, fields, {name: one.is_required() for name, one in cls.model_fields.items()})
        model = cls.model_construct(_fields_set=set(recipe["set"]), **fields)
        vars(model).update({name: value for name, value in fields.items() if name in cls.model_fields})  # past aliases
        (model.__pydantic_private__ or {}).update(beside)
        return model
    cls = _class(recipe, dataclasses.is_dataclass)
    defaults = {one.name: _default(one) for one in dataclasses.fields(cls)}
    needed = {one.name: one.init and defaults[one.name] is dataclasses.MISSING for one in dataclasses.fields(cls)}
    _check_fields(cls, fields, needed)
    instance = object.__new__(cls)
    for name, value in (defaults | beside | fields).items():
        if value is not dataclasses.MISSING:
            object.__setattr__(instance, name, value)
    return instance


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _check_fields(cls: Any, given: dict[str, Any], needed: dict[str, bool]) -> None:
    takes_any = getattr(cls, "model_config", {}).get("extra") == "allow"
    if added := [name for name, is_needed in needed.items() if is_needed and name not in given]:
        raise UnrestorableError(f"{cls.__qualname__} has gained the field {added[0]}, which has no default")
    if removed := [name for name in given if name not in needed and not takes_any]:
        raise UnrestorableError(f"{cls.__qualname__} has lost the field {removed[0]}")
