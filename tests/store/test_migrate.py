"""Migrations. The embedded engine can parse the statements for a cluster, but cannot run them."""

import pytest

from playhead.schemas.errors import PlayheadError
from playhead.store.database import Topology, sql_literal
from playhead.store.migrate import adapt_to_topology, load_migrations, migrate

CLUSTER = Topology("main", "playhead")
SHARDING_KEYS = {"pieces": "run", "terms": "run", "exchanges": "run", "steps": "run", "events": "run", "runs": "id"}


def test_migrating_twice_changes_nothing(database):
    migrate(database)
    applied = [number for (number,) in database.query("SELECT DISTINCT number FROM migrations ORDER BY number")]
    assert applied == list(load_migrations())


def test_a_store_from_a_newer_playhead_is_refused(database):
    database.execute("INSERT INTO migrations (number) VALUES (9999)")
    with pytest.raises(PlayheadError, match="newer Playhead"):
        migrate(database)
    database.execute("DELETE FROM migrations WHERE number = 9999")


def test_a_store_made_for_one_node_is_refused_as_a_cluster(database, monkeypatch):
    monkeypatch.setattr(database, "topology", CLUSTER)
    with pytest.raises(PlayheadError, match=r"made without store\.cluster.*Nothing was changed"):
        migrate(database)


def parse_cluster_statements(database):
    """Return every migration's statements for a cluster, as ClickHouse prints them."""
    statements = []
    for migration in load_migrations().values():
        for statement in migration:
            statements += adapt_to_topology(statement, CLUSTER)
    return [database.query(f"SELECT formatQuerySingleLine({sql_literal(sql)})")[0][0].decode() for sql in statements]


def test_on_a_cluster_every_table_is_replicated_and_sharded_by_run(database):
    statements = parse_cluster_statements(database)
    assert [sql for sql in statements if " ON CLUSTER main " not in sql and not sql.startswith("INSERT")] == []

    creates = {sql.split()[5]: sql for sql in statements if sql.startswith("CREATE TABLE")}
    for table, key in SHARDING_KEYS.items():
        replicated = f"ReplacingMergeTree('/clickhouse/tables/{{shard}}/{{database}}/{table}', '{{replica}}'"
        assert replicated in creates[f"{table}_local"]
        assert creates[table].endswith(f"Distributed('main', 'playhead', {table}_local, cityHash64({key}))")
    assert "'{replica}', version) PARTITION BY" in creates["steps_local"]

    altered_tables = [sql.split()[2] for sql in statements if sql.startswith("ALTER")]
    assert altered_tables[:2] == ["steps_local", "steps"]
