"""Select rows by their ids. A long list of ids does not fit in one query, so most filters yield batches."""

from collections.abc import Iterable, Iterator, Sequence

from playhead.schemas.runs import JUDGED_RUN_TAG
from playhead.store.database import Database, Row, as_hex
from playhead.store.filters import IS_JUDGE, Conditions, split_ids

IDS_PER_QUERY = 200


def query_batches(database: Database, sql: str, batches: Iterable[Conditions]) -> Iterator[Row]:
    """Run a query once for each batch, with the batch's conditions in place of `$where`."""
    for where in batches:
        yield from database.query(sql.replace("$where", str(where)), where.parameters)


def by_ids(column: str, ids: Sequence[str], *terms: str, batch_size: int = IDS_PER_QUERY) -> Iterator[Conditions]:
    """Select the rows in which a column has one of these values, and which meet any further terms."""
    for batch in split_ids(ids, batch_size):
        yield Conditions(*terms).is_in(column, batch)


def by_any_id(column: str, ids: Sequence[str]) -> Iterator[Conditions]:
    """Select the rows in which an array has one of these values."""
    for batch in split_ids(ids, IDS_PER_QUERY):
        where = Conditions()
        encoded = where.bind([as_hex(text) for text in batch], "Array(String)")
        yield where.add(f"hasAny({column}, arrayMap(text -> unhex(text), {encoded}))")


def by_runs(runs: Sequence[str], *terms: str) -> Iterator[Conditions]:
    """Select the rows that belong to these runs, and which meet any further terms."""
    return by_ids("run", runs, *terms)


def judges_of(runs: Sequence[str]) -> Iterator[Conditions]:
    """Select the runs in which a judge or a simulator read one of these runs."""
    read_runs = f"mapValues(mapFilter((key, value) -> startsWith(key, '{JUDGED_RUN_TAG}'), tags))"
    for where in by_any_id(read_runs, runs):
        yield where.add(IS_JUDGE)


def steps_in_run(run: str, step_ids: Sequence[str]) -> Iterator[Conditions]:
    """Select some of a run's rows in `steps` or `exchanges`."""
    for where in by_ids("id", step_ids):
        yield where.equals("run", run)


def steps_in_runs(runs_and_ids: Sequence[tuple[str, str]], *terms: str) -> Iterator[Conditions]:
    """Select steps, each given as its run and its id. The run lets ClickHouse use the table's key."""
    for start in range(0, len(runs_and_ids), IDS_PER_QUERY):
        batch = runs_and_ids[start : start + IDS_PER_QUERY]
        step_ids = {step_id for _, step_id in batch}
        for where in by_runs(list({run for run, _ in batch}), *terms):
            yield where.is_in("id", step_ids)


def pieces_of_steps(run: str, step_ids: Sequence[str]) -> Iterator[Conditions]:
    """Select the pieces from which the requests of some of a run's steps are made."""
    for batch in split_ids(step_ids, IDS_PER_QUERY):
        where = Conditions()
        in_run = f"run = {where.bind_text(run)}"
        exchanges = f"exchanges WHERE {in_run} AND id IN {where.bind_texts(batch)}"
        yield where.add(f"{in_run} AND hash IN (SELECT arrayJoin(request_pieces) FROM {exchanges})")


def pieces_by_hash(run: str, hex_hashes: Sequence[str]) -> Iterator[Conditions]:
    """Select some of a run's pieces."""
    for batch in split_ids(hex_hashes, IDS_PER_QUERY):
        where = Conditions().equals("run", run)
        hashes = where.bind(list(batch), "Array(String)")
        yield where.add(f"hash IN (SELECT toFixedString(unhex(arrayJoin({hashes})), 16))")


def recent_steps(step_ids: list[str]) -> Conditions:
    """Select the given steps in a single query, keeping only the steps that began in the last day."""
    where = Conditions("ts > now() - INTERVAL 1 DAY")
    return where.add(f"id IN {where.bind(step_ids, 'Array(String)')}")
