"""The statements for a cluster. The engine can parse them, and no more."""

import pytest

from playhead.schemas.errors import PlayheadError
from playhead.store.database import Topology, literal
from playhead.store.migrate import migrate, scripts

CLUSTER = Topology("main", "playhead")


def parsed(database, statement):
    return database.query(f"SELECT formatQuerySingleLine({literal(statement)})")[0][0].decode()


def test_every_table_is_replicated_and_distributed_by_its_run(database):
    made = [parsed(database, one) for script in scripts().values() for sql in script for one in CLUSTER.statements(sql)]
    assert [one for one in made if " ON CLUSTER main " not in one and not one.startswith("INSERT")] == []
    by_table = {one.split()[5]: one for one in made if one.startswith("CREATE TABLE")}
    for table, key in (
        dict.fromkeys(["pieces", "terms", "exchanges", "steps", "events"], "run") | {"runs": "id"}
    ).items():
        assert (
            f"ReplacingMergeTree('/clickhouse/tables/{{shard}}/{{database}}/{table}', '{{replica}}'"
            in by_table[f"{table}_local"]
        )
        assert by_table[table].endswith(f"Distributed('main', 'playhead', {table}_local, cityHash64({key}))")
    assert "'{replica}', version) PARTITION BY" in by_table["steps_local"]
    assert [one.split()[2] for one in made if one.startswith("ALTER")][:2] == ["steps_local", "steps"]


def test_a_store_that_was_made_for_one_node_is_not_taken_for_a_cluster(database, monkeypatch):
    monkeypatch.setattr(database, "topology", CLUSTER)
    with pytest.raises(PlayheadError, match=r"made without store\.cluster.*Nothing was changed"):
        migrate(database)
