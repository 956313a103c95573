"""Completes a stored run with the handshakes and tool lists of its MCP servers, without which no replay starts."""

from collections.abc import Iterator
from datetime import timedelta

from playhead.analysis.linking.likeness import name_fit, words_of
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange
from playhead.schemas.handshakes import Handshake
from playhead.schemas.process import Started
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Step
from playhead.store.database import Database, microseconds
from playhead.store.reading import get_recording, readings_of
from playhead.store.versions import texts_of
from playhead.wire import mcp

_LOOKED_BACK = timedelta(days=90)
_LATEST_OF_EACH = """
    SELECT step, JSONExtractString(facts, 'asked') AS asked FROM steps
    WHERE kind = 'http' AND status = 200 AND error = '' AND JSONExtractString(step, 'rpc') IN {methods:Array(String)}
        AND ts BETWEEN fromUnixTimestamp64Micro({since:Int64}) AND fromUnixTimestamp64Micro({until:Int64})
        AND NOT JSONExtractBool(step, 'replayed')
    ORDER BY ts DESC LIMIT 1 BY asked LIMIT 500"""


def get_playable(database: Database, run: str) -> Recording:
    """The run of a command has its own handshakes, and so has one that came from such a tape."""
    recording = get_recording(database, run)
    if len(recording) and not Started.among(recording.events) and not Handshake.among(recording.events):
        began = recording.calls()[0][0].started_at
        for exchange in _borrowed(database, recording):
            assert exchange.response
            recording.events.append(Handshake.made_of(exchange, exchange.response).as_event(run, began, exchange.id))
    return recording


def _borrowed(database: Database, recording: Recording) -> Iterator[Exchange]:
    own = readings_of(database, [recording.run])
    until = max((one.step.started_at for one in own), default=None)
    if not until:
        return
    span = {"since": microseconds(until - _LOOKED_BACK), "until": microseconds(until)}
    known = {one.facts.asked for one in own}
    rows = database.query(_LATEST_OF_EACH, {"methods": list(mcp.SETUP), **span})
    latest = [jsontext.decode(step, Step) for step, asked in rows if asked.decode() not in known]
    servers = _servers_of(database, [one.step for one in own], latest) if latest else set()
    found = [
        (exchange, rpc)
        for step in latest
        if step.upstream in servers
        for exchange in get_recording(database, step.run, step.id).exchanges()
        if exchange.response and (rpc := mcp.rpc_of(exchange.request))
    ]
    # Clients of both revisions may use one server. The run's own calls tell which it was, or else the latest list.
    calls = (one for one in recording.exchanges() if found and one.upstream in servers)
    signs = [(one, rpc) for one in calls if (rpc := mcp.rpc_of(one.request)) and rpc.method == mcp.CALL]
    signs += [(one, rpc) for one, rpc in found if rpc.method == mcp.LIST]
    is_stateless = {one.upstream: rpc.is_stateless for one, rpc in reversed(signs)}
    yield from (one for one, rpc in found if is_stateless.get(one.upstream, rpc.is_stateless) == rpc.is_stateless)


def _servers_of(database: Database, own: list[Step], latest: list[Step]) -> set[str | None]:
    """Those that the run called, and those with a tool that its models were offered."""
    texts = texts_of(database, list({step.version for step in (*own, *latest) if step.version}))
    versions = {step.version for step in own if step.version}
    offered = {words_of(tool.name) for version in versions for tool in texts[version].tools}
    listed = (
        (step.upstream, words_of(tool.name)) for step in latest if step.version for tool in texts[step.version].tools
    )
    used = {server for server, name in listed if any(name_fit(one, name) > 1 for one in offered)}
    return used | {step.upstream for step in own if step.rpc}
