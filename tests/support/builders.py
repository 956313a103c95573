"""Builds exchanges and recordings for the tests that need no server."""

import itertools
import tomllib
from datetime import UTC, datetime, timedelta

import msgspec

from playhead.analysis.reading.steps import StepReader
from playhead.analysis.runs import step_numbers
from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording
from playhead.formats.tape import write_tape
from playhead.journal.entries import AttemptEntry, RequestEntry, ResponseEntry, apply_attempt, apply_response
from playhead.schemas.exchange import Exchange, Request, Response, new_id
from playhead.schemas.settings import Config
from support.http import as_bytes

CHAT = "/chat/completions"
START = datetime(2026, 12, 24, 12, tzinfo=UTC)
_seconds = itertools.count()


def exchange(request, reply=None, *, status=200, path=CHAT, **more):
    """Build an exchange that starts a second after the last one that was built. With no `reply`, it is in flight."""
    fields = {"id": new_id(), "started_at": START + timedelta(seconds=next(_seconds)), "url": "http://127.0.0.1:1/v1"}
    if reply is not None:
        fields |= {"response": Response(status, (), as_bytes(reply)), "latency_ms": 100.0}
    return Exchange(upstream="openai", request=Request("POST", path, (), as_bytes(request)), **fields | more)


def config_of(text, **upstreams):
    """Parse the text of a playhead.toml, with these upstreams unless it has its own."""
    return msgspec.convert({"upstreams": upstreams} | tomllib.loads(text), Config)


def recording_of(*exchanges, events=()):
    recording = Recording("trip")
    for call in exchanges:
        recording.add(call)
    recording.events += events
    return recording


def steps_of(*exchanges, prices=None):
    """Read exchanges into steps, one after another."""
    reader = StepReader(Config(prices=prices or {}))
    steps = []
    for call in exchanges:
        request, _ = reader.open(call, split_body(call.request.body))
        reading, _ = reader.read(request, call)
        steps.append(reading.step)
    return steps


def save_tape(recording, path):
    write_tape(recording, step_numbers(recording), path)


class Entries(list):
    """A journal sink that keeps its entries in memory."""

    def exchanges(self):
        """Rebuild the exchanges from the entries so far."""
        found = {}
        for entry in list(self):
            if isinstance(entry, RequestEntry):
                found[entry.exchange.id] = entry.exchange
            elif isinstance(entry, AttemptEntry):
                found[entry.id] = apply_attempt(found[entry.id], entry)
            elif isinstance(entry, ResponseEntry):
                found[entry.id] = apply_response(found[entry.id], entry)
        return list(found.values())
