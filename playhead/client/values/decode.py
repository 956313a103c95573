"""Restores a Python value from the JSON and the recipe that `encode.py` made of it.

A tape may come from anyone. So nothing is imported for it, and an object is built only if its class is already loaded
and is of the kind that the recipe claims.
"""

import dataclasses
import enum
import json
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from playhead.client.values.encode import COLLECTIONS, SCALARS, Recipe, class_name, is_pydantic_model

ClassTest = Callable[[type], bool]

# For each type of recipe that names a class, the classes that it may name.
_CLASS_TESTS: dict[str, ClassTest] = {
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "namedtuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
    "dataclass": dataclasses.is_dataclass,
    "model": is_pydantic_model,
    "model_json": is_pydantic_model,
}


class UnrestorableError(Exception):
    """A recorded value cannot be restored. The message says why, in a clause that continues another sentence."""

    def __init__(self, reason: str, is_type_mismatch: bool = False) -> None:
        super().__init__(reason)
        self.is_type_mismatch = is_type_mismatch
        """Whether a type rejected the recorded JSON, as opposed to a class or a field being missing."""


def restore_value(plain: Any, recipe: Recipe | None) -> Any:
    """Restore a value, or raise `UnrestorableError`."""
    try:
        return _ValueRestorer().restore(plain, recipe)
    except UnrestorableError:
        raise
    except Exception as error:
        reason = f"it does not fit its type any more ({type(error).__name__}: {error})"
        raise UnrestorableError(reason, is_type_mismatch=True) from None


class _ValueRestorer:
    """Restores one value. It caches classes, because finding a class can mean searching all loaded classes."""

    def __init__(self) -> None:
        self._classes: dict[tuple[str, str], type] = {}

    def restore(self, plain: Any, recipe: Recipe | None) -> Any:
        if not recipe:
            return plain
        type_name = recipe["type"]
        if type_name in SCALARS:
            return _restore_time_zone(SCALARS[type_name].decode(plain), recipe)
        if type_name in COLLECTIONS:
            return COLLECTIONS[type_name](self._restore_items(plain, recipe))
        match type_name:
            case "dict":
                return self._restore_fields(plain, recipe)
            case "pairs":
                return dict(self._restore_items(plain, recipe))
            case "namedtuple":
                items = self._restore_items(plain, recipe)
                return self._get_class(recipe)._make(items)
            case "enum":
                return self._get_class(recipe)(self.restore(plain, recipe["value"]))
            case "dataclass":
                return self._build_dataclass(self._restore_fields(plain, recipe), recipe)
            case "model":
                return self._build_model(self._restore_fields(plain, recipe), recipe)
            case "model_json":
                model = self._get_class(recipe).model_validate_json(json.dumps(plain))
                return self._restore_model_details(model, recipe)
            case "lost":
                raise UnrestorableError(f"it held {recipe['what']}")
        raise UnrestorableError(f"a newer Playhead recorded it as a '{type_name}'")

    def _restore_fields(self, plain: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
        parts = recipe.get("parts", {})
        return {name: self.restore(value, parts.get(name)) for name, value in plain.items()}

    def _restore_items(self, plain: list[Any], recipe: Recipe) -> list[Any]:
        parts = recipe.get("parts", {})
        usual = recipe.get("each")
        return [self.restore(value, parts.get(str(index), usual)) for index, value in enumerate(plain)]

    def _restore_extra_attributes(self, recipe: Recipe) -> dict[str, Any]:
        """Restore the attributes that are not fields. Special attributes such as `__class__` are skipped, because a
        tape must not set them.
        """
        attributes = recipe.get("beside", {})
        return {name: self.restore(*encoded) for name, encoded in attributes.items() if not name.startswith("__")}

    def _get_class(self, recipe: Recipe) -> Any:
        key = recipe["type"], recipe["class"]
        if key not in self._classes:
            self._classes[key] = _find_recipe_class(recipe)
        return self._classes[key]

    def _build_dataclass(self, values: dict[str, Any], recipe: Recipe) -> Any:
        """Build a dataclass by setting its attributes directly. The constructor already ran when the value was
        recorded.
        """
        cls = self._get_class(recipe)
        fields = dataclasses.fields(cls)
        absent = [field for field in fields if field.name not in values]
        defaults = {field.name: _default_value(field) for field in absent if _has_default(field)}
        required = [field.name for field in absent if field.init and not _has_default(field)]
        _check_fields(cls, values, known=[field.name for field in fields], required=required)

        instance = object.__new__(cls)
        for name, value in (values | defaults | self._restore_extra_attributes(recipe)).items():
            object.__setattr__(instance, name, value)
        return instance

    def _build_model(self, values: dict[str, Any], recipe: Recipe) -> Any:
        cls = self._get_class(recipe)
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
        _check_fields(cls, values, known=cls.model_fields, required=required)
        model = cls.model_construct(**values)
        # `model_construct` can mistake one field's name for another's alias.
        vars(model).update({name: value for name, value in values.items() if name in cls.model_fields})
        return self._restore_model_details(model, recipe)

    def _restore_model_details(self, model: Any, recipe: Recipe) -> Any:
        """Restore which fields were set explicitly, and the private attributes."""
        object.__setattr__(model, "__pydantic_fields_set__", set(recipe["set"]))
        if model.__pydantic_private__ is not None:
            model.__pydantic_private__.update(self._restore_extra_attributes(recipe))
        return model


def _restore_time_zone(value: Any, recipe: Recipe) -> Any:
    if zone := recipe.get("zone"):
        from zoneinfo import ZoneInfo

        value = value.replace(tzinfo=ZoneInfo(zone))
    if recipe.get("fold"):
        value = value.replace(fold=1)
    return value


def _has_default(field: "dataclasses.Field[Any]") -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def _default_value(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def _check_fields(cls: Any, recorded: Collection[str], known: Collection[str], required: Collection[str]) -> None:
    """Raise `UnrestorableError` if the class has changed so that the recorded fields no longer fit it."""
    for name in required:
        if name not in recorded:
            raise UnrestorableError(f"{cls.__qualname__} has gained the field {name}, which has no default")
    if getattr(cls, "model_config", {}).get("extra") == "allow":
        return
    for name in recorded:
        if name not in known:
            raise UnrestorableError(f"{cls.__qualname__} has lost the field {name}")


def _find_recipe_class(recipe: Recipe) -> type:
    name = recipe["class"]
    if cls := find_class(name, _CLASS_TESTS[recipe["type"]]):
        return cls
    # A generic model such as Page[Hotel] does not exist if only the tool's body names it. Derive it from Page.
    if origin := find_class(recipe.get("origin", ""), is_pydantic_model):
        return type(name.partition(":")[2], (origin,), {"__module__": origin.__module__})
    raise UnrestorableError(f"its class {name} is gone, or is defined or imported only inside the tool")


def find_class(name: str, is_allowed: ClassTest) -> type | None:
    """Find a loaded class by the name that `class_name` gave it."""
    module, _, qualified_name = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # Not `getattr` for the part, which could import lazily.
    if isinstance(found, type) and class_name(found) == name and is_allowed(found):
        return found

    candidates = [cls for cls in _loaded_classes() if cls.__qualname__ == qualified_name and is_allowed(cls)]
    defined_in_a_function = [cls for cls in candidates if cls.__module__ == module]
    if defined_in_a_function:
        return defined_in_a_function[-1]
    # A script's own class may now be imported from a module, or the reverse.
    moved = [cls for cls in candidates if "__main__" in (module, cls.__module__)]
    if len(moved) == 1:
        return moved[0]
    return None


def _loaded_classes() -> Iterator[type]:
    seen_ids: set[int] = set()  # A metaclass can make a class unhashable.
    queue: list[type] = [object]
    for cls in queue:
        yield cls
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen_ids:
                seen_ids.add(id(subclass))
                queue.append(subclass)
