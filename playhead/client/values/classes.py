"""Names a class on a tape, and finds it again. A tape may come from anyone, so nothing is ever imported for it."""

import sys
from collections.abc import Callable, Iterator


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
