"""List the versions of system prompts and tools, each with the version that it replaced."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from playhead.analysis import versions
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.stats import Version, VersionDetail, VersionText
from playhead.store.database import Database, from_microseconds
from playhead.store.filters import Conditions, check_length
from playhead.store.read import get_version_texts

MAX_VERSIONS = 200
_MAX_PREDECESSORS = 200  # how many earlier versions are considered as the one that a version replaced
_MAX_MODULES = 20


def list_versions(database: Database, module: str = "", limit: int = 50, with_calls: bool = True) -> list[Version]:
    """Return the latest versions, newest first.

    Without `with_calls`, they have no `calls` and no `first_step`, and the query takes a fraction of the time.
    """
    if not 1 <= limit <= MAX_VERSIONS:
        raise PlayheadError(f"limit must be from 1 to {MAX_VERSIONS}. Filter by module to see other versions.")
    check_length((), module)
    having = Conditions()
    if module:
        having.add(f"has(modules, {having.bind_text(module)})")

    found = _query_versions(database, having, limit + _MAX_PREDECESSORS, with_calls)
    texts = get_version_texts(database, [version.id for version in found])
    lineage = versions.Lineage(texts)
    return [_describe(version, found[index + 1 :], lineage, texts) for index, version in enumerate(found[:limit])]


def get_version(database: Database, name: str) -> VersionDetail:
    """Return a version with its text and its diff. `name` is an id, or a prefix of exactly one id."""
    version = _find_version(database, name)
    is_earlier = Conditions()
    is_earlier.add(f"(first, setup) < ({is_earlier.bind_time(version.first_seen)}, {is_earlier.bind_text(version.id)})")
    earlier = _query_versions(database, is_earlier, _MAX_PREDECESSORS)
    texts = get_version_texts(database, [other.id for other in (version, *earlier)])

    version = _describe(version, earlier, versions.Lineage(texts), texts)
    text = texts[version.id]
    diff = ""
    if version.previous:
        diff = versions.diff_versions(texts[version.previous], text)
    return VersionDetail(**asdict(version), diff=diff, system=text.system, tools=text.tools)


def _find_version(database: Database, name: str) -> Version:
    matches = _query_versions(database, Conditions().starts_with("setup", name[:100]), limit=2)
    if not name or not matches:
        raise NotFoundError(f"there is no version '{name}'. `playhead versions` lists them.")
    if len(matches) > 1:
        raise PlayheadError(
            f"several versions start with '{name}', such as {matches[0].id} and {matches[1].id}. Give more of the id."
        )
    return matches[0]


def _query_versions(database: Database, having: Conditions, limit: int, with_calls: bool = True) -> list[Version]:
    """Return how the matching versions were used, newest first. Their titles and predecessors are not filled in."""
    where = Conditions("setup != ''")
    calls_and_source = "argMin(id, ts), count() FROM steps FINAL" if with_calls else "'', 0 FROM steps"
    rows = database.query(
        f"SELECT setup, arraySort(groupUniqArrayIf({_MAX_MODULES})(toString(module), module != '')) AS modules, "
        f"toUnixTimestamp64Micro(min(ts)) AS first, toUnixTimestamp64Micro(max(ts)), {calls_and_source} "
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
            calls=calls,
        )
        for version_id, modules, first, last, first_step, calls in rows
    ]


def _describe(
    version: Version, earlier: Sequence[Version], lineage: versions.Lineage, texts: dict[str, VersionText]
) -> Version:
    """Fill in a version's title, the earlier version that it replaced, and what changed."""
    version = replace(version, title=versions.version_title(texts[version.id]))
    predecessor = lineage.previous(version, earlier[:_MAX_PREDECESSORS])
    if not predecessor:
        return version
    previous, is_guess = predecessor
    changes = versions.list_changes(texts[previous.id], texts[version.id])
    return replace(version, previous=previous.id, guess=is_guess, changes=changes)
