"""Moves a recording into another project, for a caller who imports a tape with a project's key."""

import hashlib
from typing import Any

from msgspec.structs import replace

from playhead.formats.recording import Recording
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.projects import run_id_in, without_project
from playhead.schemas.runs import JUDGED_RUN_TAG


def move_to_project(recording: Recording, project: str) -> Recording:
    """Return a recording as a run of this project.

    Its steps get new ids, because an id names one step in the whole store, and two projects may import the same tape.
    The new ids follow from the old ones, so importing a tape twice still changes nothing.
    """
    mover = _ProjectMover(recording, project)
    moved = Recording(mover.move_run_id(recording.run))
    for exchange, body in recording.calls():
        moved.add(mover.move_exchange(exchange), body)
    moved.events = [mover.move_event(event) for event in recording.events]
    return moved


class _ProjectMover:
    """Rewrites the ids of runs and steps in the parts of one recording."""

    def __init__(self, recording: Recording, project: str) -> None:
        self._recording = recording
        self._project = project
        self._run = self.move_run_id(recording.run)

    def move_run_id(self, run_id: str) -> str:
        return run_id_in(self._project, without_project(run_id))

    def move_exchange(self, exchange: Exchange) -> Exchange:
        labels = replace(exchange.labels, project=self._project, tags=self._move_json(exchange.labels.tags))
        if labels.run:
            labels = replace(labels, run=self._run)
        headers = []
        for name, value in exchange.request.headers:
            if name == own_headers.WITHIN:
                value = self._move_step_id(value)
            headers.append((name, value))
        request = replace(exchange.request, headers=tuple(headers))
        return replace(exchange, id=self._move_step_id(exchange.id), labels=labels, request=request)

    def move_event(self, event: Event) -> Event:
        return replace(event, run=self._run, data=self._move_json(event.data))

    def _move_step_id(self, text: str) -> str:
        """Return the new id of one of the recording's steps. Any other text stays as it is."""
        exchange_id, separator, tool_call = text.partition("~")
        if exchange_id not in self._recording:
            return text
        digest = hashlib.sha256(f"{self._run} {exchange_id}".encode())
        return f"{digest.hexdigest()[:16]}{separator}{tool_call}"

    def _move_json(self, value: Any, field: str = "") -> Any:
        """Rewrite the ids in a JSON value. `field` is the key under which the value stands."""
        if isinstance(value, dict):
            return {key: self._move_json(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._move_json(item, field) for item in value]
        if not isinstance(value, str):
            return value
        if field == "replay_of" or field.startswith(JUDGED_RUN_TAG):
            return self.move_run_id(value)
        if field == "run" and value == self._recording.run:
            return self._run
        return self._move_step_id(value)
