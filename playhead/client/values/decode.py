"""From JSON and its recipe back to the value."""

import dataclasses
import enum
import json
from collections.abc import Callable
from typing import Any

from playhead.client.values.encode import COLLECTIONS, SCALARS, Recipe, find_class, is_model

_FITS: dict[str, Callable[[type], bool]] = {
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "namedtuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
    "dataclass": dataclasses.is_dataclass,
    "model": is_model,
    "model_json": is_model,
}


class UnrestorableError(Exception):
    """Its text says why, as a clause."""


def restore(plain: Any, recipe: Recipe | None) -> Any:
    try:
        return _Restorer().restore(plain, recipe)
    except UnrestorableError:
        raise
    except Exception as error:
        raise UnrestorableError(f"it does not fit its type any more ({type(error).__name__}: {error})") from None


class _Restorer:
    def __init__(self) -> None:
        self._classes: dict[tuple[str, str], type] = {}

    def restore(self, plain: Any, recipe: Recipe | None) -> Any:
        if not recipe:
            return plain
        kind, parts = recipe["type"], recipe.get("parts", {})
        if kind == "lost":
            raise UnrestorableError(f"it held {recipe['what']}")
        if kind in SCALARS:
            return _localised(SCALARS[kind].read(plain), recipe)
        if kind == "enum":
            return self._class(recipe)(self.restore(plain, recipe["value"]))
        if kind == "model_json":
            return self._marked(self._class(recipe).model_validate_json(json.dumps(plain)), recipe)
        if kind in ("dict", "dataclass", "model"):
            fields = {name: self.restore(value, parts.get(name)) for name, value in plain.items()}
            return fields if kind == "dict" else (self._model if kind == "model" else self._dataclass)(recipe, fields)
        if kind not in ("namedtuple", "pairs", *COLLECTIONS):
            raise UnrestorableError(f"a newer Playhead recorded it as a '{kind}'")
        members = [self.restore(value, parts.get(str(at), recipe.get("each"))) for at, value in enumerate(plain)]
        if kind == "namedtuple":
            return self._class(recipe)._make(members)
        return dict(members) if kind == "pairs" else COLLECTIONS[kind](members)

    def _class(self, recipe: Recipe) -> Any:
        kind, name = key = recipe["type"], recipe["class"]
        found = self._classes.get(key) or find_class(name, _FITS[kind])
        if not found and (
            origin := find_class(recipe.get("origin", ""), is_model)
        ):  # Page[Hotel], which only the body names
            found = type(name.partition(":")[2], (origin,), {"__module__": origin.__module__})
        if not found:
            raise UnrestorableError(f"its class {name} is gone, or is defined or imported only inside the tool")
        return self._classes.setdefault(key, found)

    def _beside(self, recipe: Recipe) -> dict[str, Any]:
        return {name: self.restore(*pair) for name, pair in recipe.get("beside", {}).items() if name[:2] != "__"}

    def _model(self, recipe: Recipe, fields: dict[str, Any]) -> Any:
        cls = self._class(recipe)
        _check_fields(cls, fields, {name: one.is_required() for name, one in cls.model_fields.items()})
        model = cls.model_construct(**fields)
        vars(model).update({name: value for name, value in fields.items() if name in cls.model_fields})  # past aliases
        return self._marked(model, recipe)

    def _marked(self, model: Any, recipe: Recipe) -> Any:
        object.__setattr__(model, "__pydantic_fields_set__", set(recipe["set"]))
        if model.__pydantic_private__ is not None:
            model.__pydantic_private__.update(self._beside(recipe))
        return model

    def _dataclass(self, recipe: Recipe, fields: dict[str, Any]) -> Any:
        """Its constructor has done its work once, and is not run again."""
        cls = self._class(recipe)
        defaults = {one.name: _default(one) for one in dataclasses.fields(cls) if one.name not in fields}
        needed = {
            one.name: one.init and defaults.get(one.name) is dataclasses.MISSING for one in dataclasses.fields(cls)
        }
        _check_fields(cls, fields, needed)
        instance = object.__new__(cls)
        for name, value in (fields | defaults | self._beside(recipe)).items():
            if value is not dataclasses.MISSING:
                object.__setattr__(instance, name, value)
        return instance


def _localised(value: Any, recipe: Recipe) -> Any:
    """ISO 8601 has an offset, but neither a zone's name nor which of a repeated hour is meant."""
    if zone := recipe.get("zone"):
        from zoneinfo import ZoneInfo

        value = value.replace(tzinfo=ZoneInfo(zone))
    return value.replace(fold=1) if recipe.get("fold") else value


def _default(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _check_fields(cls: Any, given: dict[str, Any], needed: dict[str, bool]) -> None:
    takes_any = getattr(cls, "model_config", {}).get("extra") == "allow"
    if added := [name for name, is_needed in needed.items() if is_needed and name not in given]:
        raise UnrestorableError(f"{cls.__qualname__} has gained the field {added[0]}, which has no default")
    if removed := [name for name in given if name not in needed and not takes_any]:
        raise UnrestorableError(f"{cls.__qualname__} has lost the field {removed[0]}")
