"""Exchanges and recordings made by hand, for what needs no server."""

import itertools
import tomllib
from datetime import UTC, datetime, timedelta

import msgspec

from playhead.analysis.reading.steps import StepReader
from playhead.analysis.runs import step_numbers
from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording
from playhead.formats.tape import write_tape
from playhead.journal.entries import AttemptEntry, RequestEntry, ResponseEntry, with_attempt, with_reply
from playhead.schemas.exchange import Exchange, Request, Response, new_id
from playhead.schemas.settings import Config
from support.http import as_bytes

CHAT = "/chat/completions"
START = datetime(2026, 12, 24, 12, tzinfo=UTC)
_seconds = itertools.count()


def exchange(request, reply=None, *, status=200, path=CHAT, **more):
    """Each one starts a second after the last."""
    fields = {"id": new_id(), "started_at": START + timedelta(seconds=next(_seconds)), "url": "http://127.0.0.1:1/v1"}
    if reply is not None:
        fields |= {"response": Response(status, (), as_bytes(reply)), "latency_ms": 100.0}
    return Exchange(upstream="openai", request=Request("POST", path, (), as_bytes(request)), **fields | more)


def config_of(text, **upstreams):
    return msgspec.convert({"upstreams": upstreams} | tomllib.loads(text), Config)


def recording_of(*exchanges, events=()):
    recording = Recording("trip")
    for one in exchanges:
        recording.add(one)
    recording.events += events
    return recording


def steps_of(*exchanges, prices=None):
    reader = StepReader(Config(prices=prices or {}))
    return [reader.read(reader.open(one, split_body(one.request.body))[0], one)[0].step for one in exchanges]


def save_tape(recording, path):
    write_tape(recording, step_numbers(recording), path)


class Entries(list):
    """A sink in memory."""

    def exchanges(self):
        found = {}
        for entry in list(self):
            if isinstance(entry, RequestEntry):
                found[entry.exchange.id] = entry.exchange
            elif isinstance(entry, AttemptEntry):
                found[entry.id] = with_attempt(found[entry.id], entry)
            elif isinstance(entry, ResponseEntry):
                found[entry.id] = with_reply(found[entry.id], entry)
        return list(found.values())
