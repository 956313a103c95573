"""The values that the filters of a list can take."""

from msgspec import Struct

from playhead.schemas.runs import TRIAL_TAG
from playhead.store.calls import MODEL
from playhead.store.database import Database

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
    def common(value: str, source: str = _LATEST) -> list[str]:
        sql = f"SELECT {value} AS name FROM {source} WHERE name != '' GROUP BY name ORDER BY count() DESC LIMIT {_MOST}"
        return sorted(name.decode() for (name,) in database.query(sql))

    causes = database.query(
        f"SELECT cause, JSONExtractString(argMax(summary, ts), 'cause', 'message') FROM {_LATEST} WHERE cause != '' "
        f"GROUP BY cause ORDER BY count() DESC, cause LIMIT {_MOST}"
    )
    return Choices(
        common(f"toString({MODEL})", f"(SELECT * FROM steps WHERE run IN (SELECT id FROM {_LATEST}))"),
        common("arrayJoin(tools).1"),
        common("arrayJoin(arrayMap((k, v) -> if(v = '', k, concat(k, '=', v)), mapKeys(tags), mapValues(tags)))"),
        [Cause(signature.decode(), message.decode(errors="replace")) for signature, message in causes],
    )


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
