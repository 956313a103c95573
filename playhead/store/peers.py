"""Read and write the `news` table, through which the recorders that share a server tell each other what they did.

`recorder.peers` decides what to write and acts on what it reads.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from playhead.schemas.exchange import new_id
from playhead.store.database import ClickHouse

DONE = 2**62
"""The `through` of a writer that has nothing left to store, so that nobody needs to wait for it."""

_COLUMNS = {
    "writer": "String",
    "version": "UInt64",
    "through": "Int64",
    "kind": "LowCardinality(String)",
    "run": "String",
    "ids": "Array(String)",
}
_AGE_SECONDS = "dateDiff('millisecond', at, now64(6)) / 1000"


class PeerEvent(NamedTuple):
    """One thing that a recorder tells the others.

    | kind      | meaning                                              | `ids`                                   |
    |-----------|------------------------------------------------------|-----------------------------------------|
    | `changed` | the run has new steps or events                      | the steps that have ended               |
    | `order`   | a person stopped or resolved the run                 | the id of that event                    |
    | `deleted` | the run was deleted, or with no run, a day expired   |                                         |
    | `waiting` | the writer is holding calls back and waits for peers | "KEY TIME" for each response it holds   |
    | `mark`    | only the writer's position is new                    |                                         |
    """

    kind: Literal["changed", "order", "deleted", "waiting", "mark"]
    run: str = ""
    ids: Sequence[str] = ()


class PeerStatus(NamedTuple):
    """What a writer's latest message says about it."""

    version: int
    through: int
    """The writer has read its journal up to this time, in microseconds."""
    age_seconds: float
    is_waiting: bool


class PeerMessage(NamedTuple):
    """One row of `news`. The rows of one insert have the same writer and version."""

    writer: str
    version: int
    through: int
    event: PeerEvent


def publish(database: ClickHouse, writer: str, version: int, through: int, events: Iterable[PeerEvent]) -> None:
    database.insert("news", _COLUMNS, [(writer, version, through, *event) for event in events])


def publish_deletion(database: ClickHouse, runs: Iterable[str]) -> None:
    """Tell all recorders that their cached state for these runs, such as which pieces are stored, is now stale."""
    if database.is_shared:
        publish(database, new_id(), 1, DONE, [PeerEvent("deleted", run) for run in runs])


def get_statuses(database: ClickHouse) -> dict[str, PeerStatus]:
    """Return the status of each writer that has published in the last day."""
    rows = database.query(
        f"SELECT writer, max(version), argMax(through, version), min({_AGE_SECONDS}), "
        "maxIf(version, kind = 'waiting') = max(version) FROM news GROUP BY writer"
    )
    return {writer.decode(): PeerStatus(*status) for writer, *status in rows}


def get_orders(database: ClickHouse) -> list[PeerEvent]:
    """Return the stops and resolutions of the last day."""
    rows = database.query("SELECT run, ids FROM news WHERE kind = 'order'")
    return [PeerEvent("order", run.decode(), _decode_all(ids)) for run, ids in rows]


def get_new_messages(database: ClickHouse, known_versions: Mapping[str, int], seconds: int) -> list[PeerMessage]:
    """Return the messages of the last `seconds` that are newer than their writer's known version, oldest first."""
    known_version = "toUInt64OrZero(arrayElement({versions:Array(String)}, indexOf({writers:Array(String)}, writer)))"
    rows = database.query(
        "SELECT writer, version, through, CAST(kind, 'String'), run, ids FROM news "
        f"WHERE at > now64(6) - toIntervalSecond({{seconds:UInt32}}) AND version > {known_version} ORDER BY version",
        {
            "seconds": seconds,
            "writers": list(known_versions),
            "versions": [str(version) for version in known_versions.values()],
        },
    )
    return [
        PeerMessage(writer.decode(), version, through, PeerEvent(kind.decode(), run.decode(), _decode_all(ids)))
        for writer, version, through, kind, run, ids in rows
    ]


def _decode_all(ids: Iterable[bytes]) -> list[str]:
    return [value.decode() for value in ids]
