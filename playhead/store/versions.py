"""Reads what an agent was set up with: the versions of its system prompts and tools, and its MCP handshakes.

A long-lived agent connects to its MCP servers once and then serves many runs, so those exchanges are stored with some
other run. A replayed agent starts by connecting, so its recording borrows the latest of those exchanges.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import asdict, replace

from playhead.analysis import versions
from playhead.analysis.linking.tool_traffic import NameMatch, match_name, normalize_name
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import Handshake, Started
from playhead.schemas.exchange import Exchange
from playhead.schemas.projects import project_of
from playhead.schemas.readings import Reading
from playhead.schemas.stats import VersionText
from playhead.schemas.steps import Step
from playhead.schemas.versions import Version, VersionDetail, VersionList
from playhead.store import filters
from playhead.store.confinement import confine
from playhead.store.database import Database, from_microseconds, to_microseconds
from playhead.store.filters import EVERYTHING, IS_WHY_REPLAY, REAL_RUNS, START, Conditions, Scope, check_length
from playhead.store.read import get_readings, get_recording, get_version_texts
from playhead.store.version_figures import add_figures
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
    for exchange in _find_handshakes(confine(database, project_of(run)), recording):
        assert exchange.response
        handshake = Handshake.from_exchange(exchange, exchange.response)
        recording.events.append(handshake.as_event(run, first_exchange.started_at, exchange.id))
    return recording


def _find_handshakes(database: Database, recording: Recording) -> list[Exchange]:
    """Return the latest handshakes and lists of the MCP servers that the run used. They may be in other runs."""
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
    """Return the servers that the run called, and the servers that list a tool that the run's models were offered."""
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
    """Keep the handshakes of the MCP revision that the run used, since a server may have both stateful and stateless
    clients.

    The run's first tool call to a server shows its revision. Without a tool call, the server's latest tool list
    decides.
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


MAX_VERSIONS = 200
_MAX_PREDECESSORS = 200  # how many earlier versions are considered as the one that a version replaced
_MAX_MODULES = 20
_NO_LIMIT = 2**31
_CURSOR = re.compile(r"(?P<first_seen>[0-9]{1,18})-(?P<id>[0-9a-f]{1,64})")

# A version is deployed once a real run has used it. This is decided on reading, so it holds for rows of any age.
_IN_A_REAL_RUN = f"run IN (SELECT id FROM {REAL_RUNS} WHERE NOT {IS_WHY_REPLAY})"


def get_version_page(
    database: Database, module: str = "", limit: int = 50, scope: Scope = EVERYTHING, cursor: str = ""
) -> VersionList:
    """Return a page of the deployed versions with their figures, newest first.

    A scope keeps the versions that its calls used, and only its runs and calls count in the figures.
    """
    if not 1 <= limit <= MAX_VERSIONS:
        raise PlayheadError(f"limit must be from 1 to {MAX_VERSIONS}. To get more versions, pass `next` as the cursor.")
    database = confine(database, scope.project)  # a prompt's first use and its predecessor differ between projects
    found = _find_versions(database, module, limit + 1, scope, cursor, with_calls=True)
    listed = add_figures(database, found[:limit], scope)
    if len(found) <= limit:
        return VersionList(listed, next=None)
    return VersionList(listed, next=f"{to_microseconds(listed[-1].first_seen)}-{listed[-1].id}")


def list_versions(
    database: Database, module: str = "", limit: int = 50, with_calls: bool = True, scope: Scope = EVERYTHING
) -> list[Version]:
    """Return the latest deployed versions, newest first.

    Without `with_calls`, versions have no figures and no `first_step`, and the query takes a fraction of the time.
    """
    if with_calls:
        return get_version_page(database, module, limit, scope).versions
    return _find_versions(database, module, limit, scope, cursor="", with_calls=False)


def _find_versions(
    database: Database, module: str, limit: int, scope: Scope, cursor: str, with_calls: bool
) -> list[Version]:
    check_length((), module)
    having = Conditions()
    if cursor:
        match = _CURSOR.fullmatch(cursor)
        if not match:
            raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier response unchanged.")
        having = _older_than(int(match["first_seen"]), match["id"])

    # A version's predecessor may not match the filters, so all versions are read before those that match are picked.
    is_filtered = bool(module) or not scope.is_everything
    found = _query_versions(database, having, _NO_LIMIT if is_filtered else limit + _MAX_PREDECESSORS, with_calls)
    positions = list(range(len(found)))
    if module:
        positions = [position for position in positions if module in found[position].modules]
    if not scope.is_everything:
        used = _find_used_versions(database, scope)
        positions = [position for position in positions if found[position].id in used]

    histories = [found[position : position + 1 + _MAX_PREDECESSORS] for position in positions[:limit]]
    return _describe_all(database, histories)


def _older_than(first_seen: int, version_id: str) -> Conditions:
    having = Conditions()
    return having.add(f"(first, setup) < ({having.bind(first_seen, 'Int64')}, {having.bind_text(version_id)})")


def _find_used_versions(database: Database, scope: Scope) -> set[str]:
    where = filters.real_traffic(scope, "run")
    rows = database.query(f"SELECT DISTINCT setup FROM {filters.VERSIONED_STEPS} WHERE {where}", where.parameters)
    return {version_id.decode() for (version_id,) in rows}


def get_version(database: Database, name: str, scope: Scope = EVERYTHING) -> VersionDetail:
    """Return a version with its text and its diff. `name` is an id, or a prefix of exactly one id.

    This also finds a prompt that was only tried, since its steps link to it.
    """
    database = confine(database, scope.project)
    version = _find_version(database, name)
    earlier = _query_versions(database, _older_than(to_microseconds(version.first_seen), version.id), _MAX_PREDECESSORS)
    [version] = _describe_all(database, [[version, *earlier]])
    if version.deployed:
        [version] = add_figures(database, [version], scope)

    texts = get_version_texts(database, list(filter(None, [version.id, version.previous])))
    text = texts[version.id]
    diff = ""
    if version.previous:
        diff = versions.diff_versions(texts[version.previous], text)
    return VersionDetail(**asdict(version), diff=diff, system=text.system, tools=text.tools)


def _find_version(database: Database, name: str) -> Version:
    has_prefix = Conditions().starts_with("setup", name[:100])
    matches = _query_versions(database, has_prefix, limit=2)
    if not matches:
        matches = _query_versions(database, has_prefix, limit=2, deployed=False)
    if not name or not matches:
        raise NotFoundError(f"there is no version '{name}'. `playhead versions` lists them.")
    if len(matches) > 1:
        raise PlayheadError(
            f"several versions start with '{name}', such as {matches[0].id} and {matches[1].id}. Give more of the id."
        )
    return matches[0]


def _query_versions(
    database: Database, having: Conditions, limit: int, with_calls: bool = True, deployed: bool = True
) -> list[Version]:
    """Return when the matching versions were used, newest first. Their titles and predecessors are not filled in.

    With `deployed`, only the steps of real runs count. Without it, only the other steps do.
    """
    where = Conditions("setup != ''", _IN_A_REAL_RUN if deployed else f"NOT {_IN_A_REAL_RUN}")
    first_step_and_source = "argMin(id, (ts, id)) FROM steps FINAL" if with_calls else "'' FROM steps"
    rows = database.query(
        f"SELECT setup, arraySort(groupUniqArrayIf({_MAX_MODULES})(toString(module), module != '')) AS modules, "
        f"toUnixTimestamp64Micro(min(ts)) AS first, toUnixTimestamp64Micro(max(ts)), {first_step_and_source} "
        f"WHERE {where} GROUP BY setup HAVING {having} ORDER BY first DESC, setup DESC LIMIT {limit}",
        having.parameters,
    )
    return [
        Version(
            id=version_id.decode(),
            title="",
            modules=[module.decode() for module in modules],
            first_seen=from_microseconds(first),
            last_seen=from_microseconds(last),
            first_step=first_step.decode(),
            deployed=deployed,
        )
        for version_id, modules, first, last, first_step in rows
    ]


def _describe_all(database: Database, histories: Sequence[Sequence[Version]]) -> list[Version]:
    """Describe the first version of each history. The rest of a history are the versions that appeared before it."""
    if not histories:
        return []
    texts = get_version_texts(database, list({version.id for history in histories for version in history}))
    lineage = versions.Lineage(texts)
    uses = _find_last_uses(database, [history[0].first_seen for history in histories])
    return [
        _describe(version, _sort_by_last_use(earlier, uses, version.first_seen), lineage, texts)
        for version, *earlier in histories
    ]


def _find_last_uses(database: Database, times: Sequence[datetime]) -> dict[str, list[int]]:
    """Return when each version was last used before each of these times, in microseconds."""
    bounds = sorted({0, *map(to_microseconds, times)})
    rows = database.query(
        f"SELECT setup, groupArray(last) FROM (SELECT setup, max({START}) AS last FROM steps "
        f"WHERE setup != '' AND {_IN_A_REAL_RUN} AND {START} < {bounds[-1]} "
        f"GROUP BY setup, roundDown({START}, CAST({bounds}, 'Array(Int64)'))) GROUP BY setup"
    )
    return {version_id.decode(): last_uses for version_id, last_uses in rows}


def _sort_by_last_use(earlier: Sequence[Version], uses: dict[str, list[int]], time: datetime) -> list[Version]:
    """Put the version that was in use at a time first. After a rollback, that is not the one that appeared last."""
    end = to_microseconds(time)

    def last_use(version: Version) -> int:
        return max((use for use in uses.get(version.id, ()) if use < end), default=end)

    return sorted(earlier, key=last_use, reverse=True)


def _describe(
    version: Version, earlier: Sequence[Version], lineage: versions.Lineage, texts: dict[str, VersionText]
) -> Version:
    """Fill in a version's title, the earlier version that it replaced, and what changed."""
    version = replace(version, title=versions.version_title(texts[version.id]))
    predecessor = lineage.previous(version, earlier)
    if not predecessor:
        return version
    previous, is_guess = predecessor
    changes = versions.list_changes(texts[previous.id], texts[version.id])
    return replace(version, previous=previous.id, guess=is_guess, changes=changes)
