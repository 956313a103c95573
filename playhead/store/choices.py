"""The values that the filters of a list can take."""

from collections import Counter

from msgspec import Struct

from playhead.schemas.runs import TRIAL_TAG
from playhead.store.calls import MODEL
from playhead.store.database import Database
from playhead.store.listing import summaries_of

_MOST, _LATEST = 100, 5000
_REAL = f"runs FINAL WHERE NOT mapContains(tags, '{TRIAL_TAG}')"
_TRIALS = f"SELECT id FROM runs WHERE mapContains(tags, '{TRIAL_TAG}')"
_TAGS = "arrayMap((key, value) -> if(value = '', key, concat(key, '=', value)), mapKeys(tags), mapValues(tags))"


class Cause(Struct, frozen=True):
    signature: str
    message: str


class Choices(Struct, frozen=True):
    """The most common among the latest runs, leaving out trials."""

    models: list[str]
    tools: list[str]
    tags: list[str]  # each as KEY=VALUE
    causes: list[Cause]


def get_choices(database: Database) -> Choices:
    [(first,)] = database.query(
        f"SELECT toUnixTimestamp64Micro(min(ts)) FROM (SELECT ts FROM {_REAL} ORDER BY ts DESC LIMIT {_LATEST})"
    )
    is_late = f"ts >= fromUnixTimestamp64Micro({first}, 'UTC')"
    [(tools, tagged, by_cause)] = database.query(
        f"SELECT topKArray({_MOST})(tools.1), topKArray({_MOST})({_TAGS}), "
        f"groupArrayIf((cause, toUnixTimestamp64Micro(ts), id), cause != '') FROM {_REAL} AND {is_late}"
    )
    [(models,)] = database.query(
        f"SELECT topKIf({_MOST})(toString({MODEL}) AS name, name != '') FROM steps "
        f"WHERE {is_late} AND run NOT IN ({_TRIALS})"
    )
    by_cause = sorted(by_cause)
    latest = {cause: id.decode() for cause, _, id in by_cause}
    ids = [latest[cause] for cause, _ in Counter(cause for cause, _, _ in by_cause).most_common(_MOST)]
    causes = {run.id: run.cause for run in summaries_of(database, ids)}
    listed = [Cause(cause.signature, cause.message) for id in ids if (cause := causes.get(id))]
    return Choices(_names(models), _names(tools), _names(tagged), listed)


def _names(found: list[bytes]) -> list[str]:
    return sorted(name.decode() for name in found if name)


def served_models(database: Database) -> dict[str, list[str]]:
    """By upstream, the models that have answered there, the most used first."""
    rows = database.query(
        f"SELECT toString(upstream), toString({MODEL}) AS name FROM steps WHERE kind = 'model' AND error = '' "
        "AND name != '' AND api != 'openai-embeddings' AND length(attempts) <= 1 AND rule = '' "
        f"GROUP BY upstream, name ORDER BY count() DESC, name LIMIT {_MOST}"
    )
    found: dict[str, list[str]] = {}
    for upstream, name in rows:
        found.setdefault(upstream.decode(), []).append(name.decode())
    return found
