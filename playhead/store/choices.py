"""The values that the filters of a list can take."""

from msgspec import Struct

from playhead.schemas.runs import TRIAL_TAG
from playhead.store.calls import MODEL
from playhead.store.database import Database
from playhead.store.listing import summaries_of

_MOST = 100
_LATEST = f"(SELECT * FROM runs FINAL WHERE NOT mapContains(tags, '{TRIAL_TAG}') ORDER BY ts DESC LIMIT 5000)"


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
    tags = "arrayMap((key, value) -> if(value = '', key, concat(key, '=', value)), mapKeys(tags), mapValues(tags))"
    [(day, tools, tagged)] = database.query(
        f"SELECT toString(toDate(min(ts))), topKArray({_MOST})(tools.1), topKArray({_MOST})({tags}) FROM {_LATEST}"
    )
    [(models,)] = database.query(
        f"SELECT topKIf({_MOST})(toString({MODEL}) AS name, name != '') FROM steps "
        f"WHERE toDate(ts) >= {{day:Date}} AND run IN (SELECT id FROM {_LATEST})",
        {"day": day.decode()},
    )
    by_cause = f"SELECT argMax(id, ts) FROM {_LATEST} WHERE cause != '' GROUP BY cause ORDER BY count() DESC, cause"
    ids = [id.decode() for (id,) in database.query(f"{by_cause} LIMIT {_MOST}")]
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
