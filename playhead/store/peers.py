"""The table through which the recorders that share a server tell each other what they have done."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from playhead.schemas.exchange import new_id
from playhead.store.database import ClickHouse

# A run has new steps or events; a person's order is among them; it was deleted; the writer waits for others,
# and holds back the replies that it names; or only its position is new.
Kind = Literal["changed", "order", "deleted", "waiting", "mark"]
DONE = 2**62  # as `through`: the writer has nothing left that a call could follow

_COLUMNS = {"writer": "String", "version": "UInt64", "through": "Int64"} | {
    "kind": "LowCardinality(String)",
    "run": "String",
    "ids": "Array(String)",
}
_RECENT = "at > now64(6) - toIntervalSecond({seconds:UInt32})"
_AGE = "dateDiff('millisecond', at, now64(6)) / 1000"


class PeerEvent(NamedTuple):
    kind: Kind
    run: str = ""
    ids: Sequence[str] = ()  # of its steps, or of an order's event


class PeerStatus(NamedTuple):
    """A writer's latest word."""

    version: int
    through: int
    age: float  # in seconds, when it was heard
    is_waiting: bool = False


def tell(database: ClickHouse, writer: str, version: int, through: int, items: Iterable[PeerEvent]) -> None:
    database.insert("news", _COLUMNS, [(writer, version, through, *item) for item in items])


def tell_of_deletion(database: ClickHouse, runs: Iterable[str]) -> None:
    """What a recorder remembers of them is now false, such as that their pieces are stored."""
    if database.is_shared:
        tell(database, new_id(), 1, DONE, [PeerEvent("deleted", run) for run in runs])


def voices(database: ClickHouse) -> dict[str, PeerStatus]:
    rows = database.query(
        f"SELECT writer, max(version), argMax(through, version), min({_AGE}), "
        "maxIf(version, kind = 'waiting') = max(version) FROM news GROUP BY writer"
    )
    return {writer.decode(): PeerStatus(*rest) for writer, *rest in rows}


def orders(database: ClickHouse) -> list[PeerEvent]:
    """All that the table still has."""
    rows = database.query("SELECT run, ids FROM news WHERE kind = 'order'")
    return [PeerEvent("order", run.decode(), [id.decode() for id in ids]) for run, ids in rows]


def since(database: ClickHouse, heard: Mapping[str, int], seconds: int) -> list[tuple[str, PeerStatus, PeerEvent]]:
    """What each writer has told after the version that was last heard of it, oldest first."""
    known = "toUInt64OrZero(arrayElement({versions:Array(String)}, indexOf({writers:Array(String)}, writer)))"
    rows = database.query(
        f"SELECT writer, version, through, {_AGE}, CAST(kind, 'String'), run, ids FROM news "
        f"WHERE {_RECENT} AND version > {known} ORDER BY version",
        {"seconds": seconds, "writers": list(heard), "versions": list(map(str, heard.values()))},
    )
    return [
        (
            writer.decode(),
            PeerStatus(version, through, age),
            PeerEvent(kind.decode(), run.decode(), [id.decode() for id in ids]),
        )
        for writer, version, through, age, kind, run, ids in rows
    ]
