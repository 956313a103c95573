"""Lists the versions of system prompts and tools, each with the one before it."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from playhead.analysis import versions
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.stats import Version, VersionDetail, VersionText
from playhead.store.conditions import Conditions, check_length
from playhead.store.database import Database, as_hex, microseconds, moment
from playhead.store.reading import in_groups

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
