"""What a tape or a mock has for a hooked call, made into the value or the exception that the function gave."""

import json
import logging
from collections.abc import Callable
from typing import Any, NoReturn

from playhead.client.values.exceptions import STAND_IN, restore_exception
from playhead.client.values.kinds import Recipe
from playhead.client.values.restoring import UnrestorableError, restore

log = logging.getLogger("playhead")

_REDACTED = "[playhead:redacted]"  # as in schemas.exchange, which needs more than the standard library


class RecordedOutcome:
    """`body` is the proxy's reply to a call of the tool `name`."""

    def __init__(self, name: str, body: bytes) -> None:
        self._name = name
        self._outcome: dict[str, Any] = dict(json.loads(body))
        recipe = self._outcome.get("restore")
        self._recipe: Recipe = recipe if isinstance(recipe, dict) else {}
        self.was_awaited = bool(self._recipe.get("awaited"))

    def play(self, refuse: Callable[[str], NoReturn]) -> Any:
        """Returns or raises as the function did. If that cannot be done, `refuse` gets the reason."""
        outcome, recipe = self._outcome, self._recipe
        try:
            if not outcome.get("error"):
                return restore(outcome["result"], recipe.get("value"))
            error = restore_exception(outcome["error"], recipe, refuse)
        except UnrestorableError as problem:
            if _REDACTED in json.dumps(outcome.get("result")) and "does not fit" in str(problem):
                refuse("a part of its result was taken for a credential and replaced. Give that part as a str")
            refuse(f"{problem}. Mend that, and record the tape again")
        except (AttributeError, KeyError, TypeError, ValueError):
            refuse("its outcome on the tape is damaged. Record the tape again")
        if (own := recipe.get("classes", [""])[0]) and own.rpartition(":")[2] not in _lineage(error):
            log.warning("playhead: the class %s is not loaded, so '%s' raises a stand-in of that name", own, self._name)
        raise error


def _lineage(error: BaseException) -> list[str]:
    """The names of its classes, other than a stand-in's."""
    return [cls.__qualname__ for cls in type(error).__mro__ if STAND_IN not in vars(cls)]
