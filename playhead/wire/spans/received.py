"""A span as it was received, with helpers that read its attributes whatever their types."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.wire.values import Json, as_str, first_count, limit_depth, to_text

_HIDDEN = "__REDACTED__"  # OpenInference's stand-in for a value that the user has hidden
_MAX_INDEX_DIGITS = 9


class ReceivedSpan(Struct, frozen=True, kw_only=True):
    """One decoded span. Its ids are in hex, and nothing has been removed from it yet."""

    trace: str
    id: str
    parent: str | None
    name: str
    scope: str
    started_at: datetime
    duration_ms: float
    attributes: Json
    resource: Json
    has_lost_attributes: bool
    """Whether the sender dropped attributes because the span had too many."""
    has_error_status: bool
    status_message: str
    exception: Json
    """The attributes of its last exception."""

    def get(self, *names: str) -> Any:
        """Return the first of these attributes that the span has."""
        for name in names:
            value = self.attributes.get(name)
            if value is not None and not is_hidden(value):
                return value
        return None

    def get_text(self, *names: str) -> str | None:
        return to_text(self.get(*names)) or None

    def get_json(self, *names: str) -> Any:
        """Return an attribute that is either structured or JSON in a string. None if it is absent or was cut."""
        value = self.get(*names)
        if isinstance(value, str):
            return limit_depth(jsontext.loads_or_none(value))
        return value

    def get_count(self, *names: str) -> int | None:
        return first_count(self.get_json(*names))

    @property
    def error(self) -> str | None:
        """What went wrong. An exception without an error status was handled, and does not count."""
        error_type = self.get_text("error.type")
        if not self.has_error_status and not error_type:
            return None
        message = self.status_message or as_str(self.exception.get("exception.message"))
        return message or error_type or as_str(self.exception.get("exception.type")) or "the span has an error status"


def is_hidden(value: Any) -> bool:
    return isinstance(value, str) and value == _HIDDEN


def unflatten(attributes: Json, prefix: str) -> list[Json]:
    """Read a list that is spread over attributes such as `PREFIX.0.role`. Each item has the rest of its names."""
    items: defaultdict[int, Json] = defaultdict(dict)
    start = f"{prefix}."
    for name, value in attributes.items():
        if not name.startswith(start):
            continue
        index, _, rest = name.removeprefix(start).partition(".")
        if index.isdecimal() and len(index) <= _MAX_INDEX_DIGITS:
            items[int(index)][rest] = value
    return [items[index] for index in sorted(items)]
