"""Complete a stored run with the MCP handshakes and tool lists that a replay of it needs.

A long-lived agent connects to its MCP servers once and then serves many runs, so those exchanges are stored with some
other run. A replayed agent starts by connecting, so its recording borrows the latest of them.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

from playhead.analysis.linking.tool_traffic import NameMatch, match_name, normalize_name
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.events import Handshake, Started
from playhead.schemas.exchange import Exchange
from playhead.schemas.readings import Reading
from playhead.schemas.runs import Step
from playhead.store.database import Database
from playhead.store.filters import Conditions
from playhead.store.read import get_readings, get_recording, get_version_texts
from playhead.wire import mcp

_MAX_AGE = timedelta(days=90)
_MAX_HANDSHAKES = 500


class _McpExchange(NamedTuple):
    """An exchange with an MCP server, and its parsed request."""

    exchange: Exchange
    rpc: mcp.Rpc


def get_playable(database: Database, run: str) -> Recording:
    """Return a run's recording with everything that is needed to replay or export it."""
    recording = get_recording(database, run)
    # The run of a command has its own handshakes, and a run that was imported from a tape has borrowed them already.
    if not len(recording) or Started.find_latest(recording.events) or Handshake.find_latest(recording.events):
        return recording

    first_exchange, _ = recording.calls()[0]
    for exchange in _find_handshakes(database, recording):
        assert exchange.response
        handshake = Handshake.from_exchange(exchange, exchange.response)
        recording.events.append(handshake.as_event(run, first_exchange.started_at, exchange.id))
    return recording


def _find_handshakes(database: Database, recording: Recording) -> list[Exchange]:
    """Return the latest handshakes and lists of the MCP servers that the run used."""
    readings = get_readings(database, [recording.run])
    setup_steps = _find_setup_steps(database, readings)
    if not setup_steps:
        return []
    servers = _find_used_servers(database, [reading.step for reading in readings], setup_steps)

    handshakes: list[_McpExchange] = []
    for step in setup_steps:
        if step.upstream in servers:
            exchanges = get_recording(database, step.run, step.id).exchanges()
            handshakes += _parse_requests(exchange for exchange in exchanges if exchange.response)
    if not handshakes:
        return []
    own_traffic = _parse_requests(exchange for exchange in recording.exchanges() if exchange.upstream in servers)
    return _keep_matching_revision(handshakes, own_traffic)


def _find_setup_steps(database: Database, readings: Sequence[Reading]) -> list[Step]:
    """Return the latest successful step of each distinct MCP setup request that this run did not make itself."""
    if not readings:
        return []
    run_end = max(reading.step.started_at for reading in readings)
    where = Conditions("kind = 'http' AND status = 200 AND error = ''", "NOT JSONExtractBool(step, 'replayed')")
    where.is_in("JSONExtractString(step, 'rpc')", mcp.SETUP)
    where.add(
        f"ts BETWEEN fromUnixTimestamp64Micro({where.bind_time(run_end - _MAX_AGE)}) "
        f"AND fromUnixTimestamp64Micro({where.bind_time(run_end)})"
    )
    rows = database.query(
        f"SELECT step, JSONExtractString(facts, 'asked') AS request_digest FROM steps WHERE {where} "
        f"ORDER BY ts DESC LIMIT 1 BY request_digest LIMIT {_MAX_HANDSHAKES}",
        where.parameters,
    )
    own_requests = {reading.facts.asked for reading in readings}
    return [jsontext.decode(step, Step) for step, request_digest in rows if request_digest.decode() not in own_requests]


def _find_used_servers(database: Database, run_steps: list[Step], setup_steps: list[Step]) -> set[str | None]:
    """Return the servers that the run called, and those that list a tool that the run's models were offered."""
    texts = get_version_texts(database, list({step.version for step in (*run_steps, *setup_steps) if step.version}))
    offered_names = set()
    for version in {step.version for step in run_steps if step.version}:
        offered_names |= {normalize_name(tool.name) for tool in texts[version].tools}

    def was_offered(tool_name: str) -> bool:
        listed_name = normalize_name(tool_name)
        return any(match_name(offered_name, listed_name) >= NameMatch.PREFIXED for offered_name in offered_names)

    servers = {step.upstream for step in run_steps if step.rpc}
    for step in setup_steps:
        if step.version and any(was_offered(tool.name) for tool in texts[step.version].tools):
            servers.add(step.upstream)
    return servers


def _parse_requests(exchanges: Iterable[Exchange]) -> list[_McpExchange]:
    """Parse the requests of these exchanges, and leave out those that are not MCP."""
    parsed = []
    for exchange in exchanges:
        if rpc := mcp.parse_rpc(exchange.request):
            parsed.append(_McpExchange(exchange, rpc))
    return parsed


def _keep_matching_revision(handshakes: list[_McpExchange], own_traffic: list[_McpExchange]) -> list[Exchange]:
    """Keep the handshakes of the MCP revision that the run used, since one server may have clients of both.

    The run's first tool call to a server shows its revision. Without one, the server's latest tool list decides.
    """
    evidence = [call for call in own_traffic if call.rpc.method == mcp.CALL]
    evidence += [handshake for handshake in handshakes if handshake.rpc.method == mcp.LIST]
    is_stateless: dict[str, bool] = {}
    for exchange, rpc in evidence:
        is_stateless.setdefault(exchange.upstream, rpc.is_stateless)
    return [
        exchange
        for exchange, rpc in handshakes
        if exchange.upstream not in is_stateless or is_stateless[exchange.upstream] == rpc.is_stateless
    ]
