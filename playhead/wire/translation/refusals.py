"""Learns from a model's errors which optional fields and output limits it refuses."""

from collections.abc import Callable

from playhead.schemas.messages import Api
from playhead.wire.neutral import RequestChanges
from playhead.wire.translation import edits
from playhead.wire.values import Json

_BAD_REQUEST_STATUSES = (400, 422)
_MAX_REFUSED_FIELDS = 6


class KnownRefusals:
    """What one model's errors have revealed. `is_required` names the fields that a request must keep anyway."""

    def __init__(self, is_required: Callable[[str], bool]) -> None:
        self._is_required = is_required
        self._output_limit: int | None = None
        self._fields: list[str] = []

    def can_learn_from(self, status: int) -> bool:
        """Whether a response with this status is worth passing to `learn`."""
        return status in _BAD_REQUEST_STATUSES

    def apply(self, api: Api, body: Json, max_output: int | None, changes: RequestChanges) -> Json:
        """Copy a request without what the model refuses. `max_output` is the model's configured limit."""
        body = dict(body)
        for name in self._fields:
            edits.remove_refused_field(body, name, changes)
        if limit := min(filter(None, (self._output_limit, max_output)), default=None):
            edits.lower_output_limit(api, body, limit, changes)
        return body

    def learn(self, api: Api, body: Json, message: str) -> bool:
        """Remember what an error message objects to in `body`. Returns whether another try would send another body."""
        limit = edits.find_allowed_limit(body, message)
        name = edits.find_refused_field(body, message)
        if limit and not self._output_limit:
            self._output_limit = limit
        elif name and self._can_remove(name):
            self._fields.append(name)
        return self.apply(api, body, None, RequestChanges()) != body

    def _can_remove(self, name: str) -> bool:
        return name not in self._fields and len(self._fields) < _MAX_REFUSED_FIELDS and not self._is_required(name)
