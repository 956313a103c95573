"""Completes a stored run with the handshakes and tool lists of its MCP servers, without which no replay starts.

Lists the versions of system prompts and tools, each with the one before it.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from msgspec.structs import asdict, replace

from playhead.analysis import versions
from playhead.analysis.linking.clues import name_fit, words_of
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import Handshake, Started
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Step
from playhead.schemas.stats import Version, VersionDetail, VersionText
from playhead.store.database import Database, as_hex, microseconds, moment
from playhead.store.filters import Conditions, check_length
from playhead.store.read import get_recording, in_groups, readings_of
from playhead.wire import mcp

MOST_VERSIONS = 200
_LOOKED_BACK = 200  # for the one before
_NO_TEXT = VersionText("", ())


def list_versions(database: Database, module: str = "", limit: int = 50, with_calls: bool = True) -> list[Version]:
    """Newest first. Without their count of calls and their first step, it takes a fraction of the time."""
    if not 1 <= limit <= MOST_VERSIONS:
        raise PlayheadError(f"limit must be from 1 to {MOST_VERSIONS}. Use module to see other versions.")
    check_length((), module)
    having = Conditions()
    if module:
        having.add("has(modules, unhex({module:String}))", module=as_hex(module))
    found = _used(database, having, limit + _LOOKED_BACK, with_calls)
    texts = texts_of(database, [version.id for version in found])
    lineage = versions.Lineage(texts)
    return [_placed(version, found[at + 1 :], lineage, texts) for at, version in enumerate(found[:limit])]


def get_version(database: Database, name: str) -> VersionDetail:
    """`name` is an id, or a prefix of just one."""
    named, before = Conditions(), Conditions()
    named.add("startsWith(setup, unhex({name:String}))", name=as_hex(name[:100]))
    if not name or not (found := _used(database, named, 2)):
        raise NotFoundError(f"there is no version '{name}'. `playhead versions` lists them.")
    if len(found) > 1:
        raise PlayheadError(f"'{name}' starts several versions, such as {found[0].id} and {found[1].id}. Give more.")
    before.add("(first, setup) < ({first:Int64}, {id:String})", first=microseconds(found[0].first_seen), id=found[0].id)
    earlier = _used(database, before, _LOOKED_BACK)
    texts = texts_of(database, [version.id for version in (*found, *earlier)])
    version, text = _placed(found[0], earlier, versions.Lineage(texts), texts), texts[found[0].id]
    diff = versions.diff(texts[version.previous], text) if version.previous else ""
    return VersionDetail(**asdict(version), diff=diff, system=text.system, tools=text.tools)


def texts_of(database: Database, ids: Sequence[str]) -> dict[str, VersionText]:
    sql = "SELECT id, setup FROM versions WHERE id IN {ids:Array(String)} ORDER BY day LIMIT 1 BY id"
    found = {id.decode(): jsontext.decode(text, VersionText) for id, text in in_groups(database, sql, ids)}
    return {id: found.get(id, _NO_TEXT) for id in ids}


def _used(database: Database, having: Conditions, most: int, with_calls: bool = True) -> list[Version]:
    counted = "argMin(id, ts), count() FROM steps FINAL" if with_calls else "'', 0 FROM steps"
    rows = database.query(
        "SELECT setup, arraySort(groupUniqArrayIf(20)(toString(module), module != '')) AS modules, "
        f"toUnixTimestamp64Micro(min(ts)) AS first, toUnixTimestamp64Micro(max(ts)), {counted} "
        f"WHERE setup != '' GROUP BY setup HAVING {having} "
        "ORDER BY first DESC, setup DESC LIMIT {most:UInt32}",
        having.parameters | {"most": most},
    )
    return [
        Version(
            id=id.decode(),
            title="",
            modules=[module.decode() for module in modules],
            first_seen=moment(first),
            last_seen=moment(last),
            first_step=step.decode(),
            calls=calls,
        )
        for id, modules, first, last, step, calls in rows
    ]


def _placed(
    version: Version, earlier: Sequence[Version], lineage: versions.Lineage, texts: dict[str, VersionText]
) -> Version:
    version = replace(version, title=versions.title_of(texts[version.id]))
    if not (found := lineage.previous(version, earlier[:_LOOKED_BACK])):
        return version
    previous, guess = found
    changes = versions.changes(texts[previous.id], texts[version.id])
    return replace(version, previous=previous.id, guess=guess, changes=changes)


_LOOKED_BACK_HANDSHAKES = timedelta(days=90)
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
    span = {"since": microseconds(until - _LOOKED_BACK_HANDSHAKES), "until": microseconds(until)}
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
